//! What an operator means, apart from any device: its types, shapes and effects.

use std::any::Any;
use std::fmt::Debug;
use std::ops::{AddAssign, Deref};
use std::sync::Arc;

use bevy_ecs::component::Component;
use smallvec::SmallVec;

use crate::{DType, Dims, Integers, Layout, Result, Tensor, elements, ensure, error};

/// The types of a node's outputs.
pub type DTypes = SmallVec<DType, 2>;

/// The shapes of a node's outputs.
pub type Shapes = SmallVec<Dims, 1>;

/// How an operator uses one of its inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reads {
    /// Its elements, at launch.
    Data,
    /// Only its shape. The tensor's memory may be gone by the launch.
    Shape,
    /// Its elements, when the plan is made: they steer a shape or a branch. If they come from a
    /// launched kernel, a segment ends between the two.
    Value,
}

/// What running an operator does besides producing its outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Nothing. Only pure operators are folded, merged or evaluated with the plan.
    Pure,
    /// It draws from the session's random sequence.
    Random,
    /// It changes something outside the graph, so it runs even if nothing reads its outputs.
    WritesState,
}

/// One tensor, as shape rules and kernels see it when a plan is made.
#[derive(Clone, Copy, Debug)]
pub struct TensorInfo<'a> {
    /// The element type.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: &'a [usize],
    /// How the elements lie in memory. Shape rules must not depend on it.
    pub layout: &'a Layout,
    /// The elements of an input that is read as [`Reads::Value`].
    pub value: Option<&'a Tensor>,
}

/// The layout of every [`TensorInfo`] that has none of its own.
static DENSE: Layout = Layout::DENSE;

impl<'a> TensorInfo<'a> {
    /// A dense tensor whose elements are not known.
    #[inline]
    pub fn dense(dtype: DType, shape: &'a [usize]) -> Self {
        Self { dtype, shape, layout: &DENSE, value: None }
    }

    /// The elements of a steering input.
    pub fn value(&self) -> Result<&'a Tensor> {
        self.value
            .ok_or_else(|| error!(Invalid, "the operator does not read this input as a value"))
    }

    /// The elements of a steering input of integers.
    pub fn integers(&self) -> Result<Integers> {
        self.value()?.integers()
    }

    /// The only element of a steering input of integers.
    pub fn integer(&self) -> Result<i64> {
        let values = self.integers()?;
        ensure!(values.len() == 1, Invalid, "expected one element, got shape {:?}", self.shape);
        Ok(values[0])
    }

    /// The stride of each axis, in elements.
    pub fn strides(&self) -> Dims {
        self.layout.strides(self.shape)
    }
}

impl<'a> From<&'a Tensor> for TensorInfo<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self { value: Some(tensor), ..Self::dense(tensor.dtype(), tensor.shape()) }
    }
}

/// What one launch does by the operator's definition, whatever shortcuts its kernel takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    /// Multiplications and additions, for the operators that count them.
    pub flops: u64,
    /// Bytes read and written.
    pub bytes: u64,
}

impl Work {
    /// No arithmetic, and one pass over the elements that `op` reads and writes.
    pub fn traffic(
        op: &(impl Operator + ?Sized),
        inputs: &[TensorInfo<'_>],
        outputs: &[TensorInfo<'_>],
    ) -> Self {
        let read = (0..).zip(inputs).filter(|&(index, _)| op.reads(index) == Reads::Data);
        let bytes = |tensor: &TensorInfo<'_>| {
            // A broadcast view repeats its elements, and a sliced one skips some.
            let distinct = elements(tensor.shape).min(tensor.layout.extent(tensor.shape));
            (distinct * tensor.dtype.size()) as u64
        };
        Self { flops: 0, bytes: read.map(|(_, input)| input).chain(outputs).map(bytes).sum() }
    }

    /// With a multiplication and an addition more for each of `terms` of each element of `shape`.
    pub fn with_sums(self, shape: &[usize], terms: usize) -> Self {
        let flops = (2 * elements(shape) as u64).saturating_mul(terms as u64);
        Self { flops: self.flops.saturating_add(flops), ..self }
    }
}

impl AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        self.flops = self.flops.saturating_add(other.flops);
        self.bytes = self.bytes.saturating_add(other.bytes);
    }
}

/// An operator with its attributes. Implementors derive `Debug` and `PartialEq`.
pub trait Operator: Attributes + Debug + Send + Sync {
    /// The name that errors and reports use.
    fn name(&self) -> &str;

    /// Checks the number and types of the inputs, and gives the type of each output.
    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes>;

    /// Checks the shapes of the inputs, and pushes the shape of each output.
    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result;

    /// How input number `input` is used.
    fn reads(&self, input: usize) -> Reads {
        let _ = input;
        Reads::Data
    }

    /// What the operator does besides producing its outputs.
    fn effect(&self) -> Effect {
        Effect::Pure
    }

    /// Whether small inputs always give small outputs, which are cheap to keep in a plan.
    fn stays_small(&self) -> bool {
        false
    }

    /// What one launch does, for profiles. The shapes are ones that [`infer`](Self::infer) took
    /// and gave.
    fn work(&self, inputs: &[TensorInfo<'_>], outputs: &[TensorInfo<'_>]) -> Work {
        Work::traffic(self, inputs, outputs)
    }
}

/// Equality between operators of any two types. Every `PartialEq` type has it.
pub trait Attributes: Any {
    /// Whether `other` is the same operator with the same attributes.
    fn equals(&self, other: &dyn Any) -> bool;
}

impl<T: Any + PartialEq> Attributes for T {
    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

/// A shared operator: what a node or a kernel entity computes.
#[derive(Component, Clone, Debug)]
pub struct Op(Arc<dyn Operator>);

impl Op {
    /// The operator, if it is a `T`.
    pub fn downcast<T: Operator>(&self) -> Option<&T> {
        self.as_any().downcast_ref()
    }

    /// Whether the operator is a `T`.
    pub fn is<T: Operator>(&self) -> bool {
        self.as_any().is::<T>()
    }

    /// The operator, for looking up its type.
    pub fn as_any(&self) -> &dyn Any {
        &*self.0
    }
}

impl<T: Operator> From<T> for Op {
    fn from(operator: T) -> Self {
        Self(Arc::new(operator))
    }
}

impl Deref for Op {
    type Target = dyn Operator;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl PartialEq for Op {
    fn eq(&self, other: &Self) -> bool {
        self.0.equals(other.as_any())
    }
}
