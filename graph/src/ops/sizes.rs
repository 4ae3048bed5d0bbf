//! Shape arithmetic as one operator.

use stepwell_components::op::{DTypes, Operator, Reads, Shapes, TensorInfo};
use stepwell_components::{DType, Result};

use super::Binary;
use super::rules::{give, one};

/// An integer that follows from shapes. A `T` stands for a tensor.
#[derive(Clone, Debug, PartialEq)]
pub enum Size<T> {
    /// A constant.
    Number(i64),
    /// The size of an axis, which may count from the end. One out of range fails the step.
    Axis(T, i64),
    /// An operator's result on two others.
    Apply(Binary, Box<[Self; 2]>),
}

impl<T: Copy> Size<T> {
    /// The same, with each tensor under another name.
    pub(crate) fn rename<U>(&self, name: &mut impl FnMut(T) -> U) -> Size<U> {
        match self {
            Self::Number(number) => Size::Number(*number),
            Self::Axis(tensor, axis) => Size::Axis(name(*tensor), *axis),
            Self::Apply(op, pair) => {
                Size::Apply(*op, Box::new(pair.each_ref().map(|size| size.rename(name))))
            }
        }
    }

    /// The number of constants and axes in it.
    pub(crate) fn leaves(&self) -> usize {
        if let Self::Apply(_, pair) = self { pair[0].leaves() + pair[1].leaves() } else { 1 }
    }
}

/// Gives `i64`s that follow from the shapes of its inputs, which it knows by their positions.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sizes {
    /// The elements of the result.
    pub entries: Vec<Size<usize>>,
    /// Whether the result is the only entry, and not a vector.
    pub is_scalar: bool,
}

impl Operator for Sizes {
    fn name(&self) -> &str {
        "Sizes"
    }

    fn dtypes(&self, _: &[DType]) -> Result<DTypes> {
        one(DType::I64)
    }

    fn infer(&self, _: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        give(outputs, &[self.entries.len()][usize::from(self.is_scalar)..])
    }

    fn reads(&self, _: usize) -> Reads {
        Reads::Shape
    }

    fn stays_small(&self) -> bool {
        true
    }
}
