//! An operator that is given as functions, for when a type and a kernel of its own are too much.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use smallvec::SmallVec;
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::op::{DTypes, Operator, Shapes, TensorInfo};
use stepwell_components::{DType, Dims, Element, Result, TensorView, ensure};

use super::rules::{arity, give, one};

type TypeRule = dyn Fn(&[DType]) -> Result<DTypes> + Send + Sync;
type ShapeRule = dyn Fn(&[TensorInfo<'_>], &mut Shapes) -> Result + Send + Sync;
type Compute = dyn Fn(&[TensorView<'_>], &mut [CustomOutput<'_>]) -> Result + Send + Sync;

/// A pure operator that runs a function on dense tensors, on one thread of the CPU.
#[derive(Clone)]
pub struct Custom {
    name: Arc<str>,
    dtypes: Arc<TypeRule>,
    shapes: Arc<ShapeRule>,
    compute: Arc<Compute>,
}

/// A dense output for a [`Custom`] operator to fill. Its old contents are arbitrary.
#[derive(Debug)]
pub struct CustomOutput<'a> {
    /// Its element type.
    pub dtype: DType,
    /// Its shape.
    pub shape: &'a [usize],
    /// Its memory.
    pub bytes: &'a mut [u8],
}

impl CustomOutput<'_> {
    /// The elements, if they are of type `T`.
    pub fn as_mut_slice<T: Element + Pod>(&mut self) -> Result<&mut [T]> {
        ensure!(self.dtype == T::DTYPE, Invalid, "expected {}, got {}", T::DTYPE, self.dtype);
        Ok(bytemuck::cast_slice_mut(self.bytes))
    }
}

impl Custom {
    /// An operator with these rules, as in [`Operator::dtypes`] and [`Operator::infer`], whose
    /// outputs `compute` fills.
    pub fn new(
        name: &str,
        dtypes: impl Fn(&[DType]) -> Result<DTypes> + Send + Sync + 'static,
        shapes: impl Fn(&[TensorInfo<'_>], &mut Shapes) -> Result + Send + Sync + 'static,
        compute: impl Fn(&[TensorView<'_>], &mut [CustomOutput<'_>]) -> Result + Send + Sync + 'static,
    ) -> Self {
        let (dtypes, shapes, compute) = (Arc::new(dtypes), Arc::new(shapes), Arc::new(compute));
        Self { name: name.into(), dtypes, shapes, compute }
    }

    /// One whose only output has the type and shape of its first input.
    pub fn like_input(
        name: &str,
        compute: impl Fn(&[TensorView<'_>], &mut [CustomOutput<'_>]) -> Result + Send + Sync + 'static,
    ) -> Self {
        let dtypes = |inputs: &[DType]| arity(inputs, 1..=usize::MAX).and_then(|()| one(inputs[0]));
        Self::new(name, dtypes, |inputs, outputs| give(outputs, inputs[0].shape), compute)
    }

    /// The kernel that calls the function.
    pub fn kernel(&self) -> KernelMod {
        let compute = Arc::clone(&self.compute);
        KernelMod::from_fn(move |resize| launch(resize, Arc::clone(&compute)))
    }
}

fn launch(resize: &mut Resize<'_>, compute: Arc<Compute>) -> Result {
    let own = |tensors: &[TensorInfo<'_>]| -> Vec<(DType, Dims)> {
        tensors.iter().map(|tensor| (tensor.dtype, Dims::from(tensor.shape))).collect()
    };
    let (inputs, outputs) = (own(resize.inputs()), own(resize.outputs()));
    resize.launch(move |io| {
        let view = |(index, (dtype, shape)): (usize, _)| -> Result<TensorView<'_>> {
            TensorView::strided(dtype, shape, &[], io.input(index))
        };
        let inputs = inputs.iter().map(|(dtype, shape)| (*dtype, &shape[..])).enumerate();
        let inputs = inputs.map(view).collect::<Result<SmallVec<_, 8>>>()?;
        let outputs = outputs.iter();
        let outputs =
            outputs.map(|(dtype, shape)| CustomOutput { dtype: *dtype, shape, bytes: io.output() });
        compute(&inputs, &mut outputs.collect::<SmallVec<_, 4>>())
    })
}

impl Operator for Custom {
    fn name(&self) -> &str {
        &self.name
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        (self.dtypes)(inputs)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        (self.shapes)(inputs, outputs)
    }
}

impl PartialEq for Custom {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.compute, &other.compute)
    }
}

impl fmt::Debug for Custom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Custom").field(&self.name).finish()
    }
}
