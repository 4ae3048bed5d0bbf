//! Callbacks as ONNX operators.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::Arc;

use smallvec::SmallVec;
use stepwell::extend::{Dims, Shapes, TensorInfo};
use stepwell::onnx::{AttributeValue, OnnxNode};
use stepwell::ops::{Custom, CustomOutput, rules};
use stepwell::{DType, Result, Tensor, TensorView, ValueId, error};

use crate::callback::{self, StepwellContext};
use crate::engine::StepwellEngine;
use crate::status::{StepwellStatus, c_string, report};
use crate::tensor::{self, StepwellOutput, StepwellTensor, StepwellType};
use crate::{handle, pointer};

/// The most axes that a tensor may have.
pub const STEPWELL_MAX_RANK: usize = 32;

/// A shape that an operator infers.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct StepwellShape {
    /// The number of axes.
    pub rank: usize,
    /// The size of each.
    pub sizes: [usize; STEPWELL_MAX_RANK],
}

/// One node of an operator, during a callback.
#[repr(C)]
pub struct StepwellNode {
    /// Its attributes: integers as I64, floats as F32, and a string as U8 with its final zero.
    pub attributes: *const StepwellTensor,
    /// How many there are.
    pub attribute_count: usize,
    /// Its inputs, dense. They have no data while shapes are inferred.
    pub inputs: *const StepwellTensor,
    /// How many there are.
    pub input_count: usize,
}

/// Fills in the shape of each output.
pub type StepwellInferCallback = Option<
    unsafe extern "C" fn(
        data: *mut c_void,
        node: *const StepwellNode,
        shapes: *mut StepwellShape,
    ) -> c_int,
>;

/// Fills the buffer of each output, whose `tensor` has its shape.
pub type StepwellComputeCallback = Option<
    unsafe extern "C" fn(
        data: *mut c_void,
        node: *const StepwellNode,
        outputs: *const StepwellOutput,
    ) -> c_int,
>;

/// An operator whose outputs depend only on its inputs and attributes.
#[repr(C)]
pub struct StepwellOperator {
    /// Its ONNX domain.
    pub domain: *const c_char,
    /// Its name.
    pub name: *const c_char,
    /// The type of each output.
    pub output_types: *const StepwellType,
    /// How many there are.
    pub output_count: usize,
    /// The shape rule. If it is NULL, each output has the shape of the first input.
    pub infer: StepwellInferCallback,
    /// The kernel.
    pub compute: StepwellComputeCallback,
}

struct Definition {
    name: String,
    dtypes: Vec<DType>,
    infer: StepwellInferCallback,
    compute: unsafe extern "C" fn(*mut c_void, *const StepwellNode, *const StepwellOutput) -> c_int,
    context: StepwellContext,
}

/// A definition with one node's attributes.
struct Instance {
    definition: Arc<Definition>,
    attributes: Vec<(CString, Tensor)>,
}

type List<T> = SmallVec<T, 8>;

impl Instance {
    fn call(
        &self,
        inputs: impl Iterator<Item = StepwellTensor>,
        callback: impl FnOnce(*mut c_void, &StepwellNode) -> c_int,
    ) -> Result {
        let named = |(name, value): &(CString, Tensor)| StepwellTensor {
            name: name.as_ptr(),
            ..value.view().into()
        };
        let (attributes, inputs): (List<_>, List<_>) =
            (self.attributes.iter().map(named).collect(), inputs.collect());
        let node = StepwellNode {
            attributes: attributes.as_ptr(),
            attribute_count: attributes.len(),
            inputs: inputs.as_ptr(),
            input_count: inputs.len(),
        };
        callback::call(|| callback(self.definition.context.data, &node))
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let Definition { dtypes, infer, .. } = &*self.definition;
        let Some(infer) = infer else {
            rules::arity(
                &inputs.iter().map(|input| input.dtype).collect::<List<_>>(),
                1..=usize::MAX,
            )?;
            return dtypes.iter().try_for_each(|_| rules::give(outputs, inputs[0].shape));
        };
        let mut shapes = vec![StepwellShape::default(); dtypes.len()];
        let inputs =
            inputs.iter().map(|input| StepwellTensor::without_data(input.dtype, input.shape));
        // SAFETY: C gave the callback with its data, and there is a shape for each output.
        self.call(inputs, |data, node| unsafe { infer(data, node, shapes.as_mut_ptr()) })?;
        for StepwellShape { rank, sizes } in &shapes {
            let sizes =
                sizes.get(..*rank).ok_or_else(|| error!(Invalid, "rank {rank} is too high"))?;
            outputs.push(Dims::from(sizes));
        }
        Ok(())
    }

    fn compute(&self, inputs: &[TensorView<'_>], outputs: &mut [CustomOutput<'_>]) -> Result {
        let describe = |output: &mut CustomOutput<'_>| {
            let tensor = StepwellTensor::without_data(output.dtype, output.shape);
            let (buffer, capacity) = (output.bytes.as_mut_ptr().cast(), output.bytes.len());
            StepwellOutput { name: tensor.name, dtype: tensor.dtype, buffer, capacity, tensor }
        };
        let outputs: List<_> = outputs.iter_mut().map(describe).collect();
        self.call(inputs.iter().map(|&input| input.into()), |data, node| {
            // SAFETY: C gave the callback with its data, and the buffers are borrowed exclusively.
            unsafe { (self.definition.compute)(data, node, outputs.as_ptr()) }
        })
    }
}

fn read_node(definition: &Arc<Definition>, node: &mut OnnxNode<'_, '_>) -> Result<Vec<ValueId>> {
    let attributes = node.attributes()?.into_iter().map(|(name, value)| match value {
        AttributeValue::Text(text) => {
            (c_string(name), Tensor::vector(c_string(text).as_bytes_with_nul()))
        }
        AttributeValue::Numbers(tensor) => (c_string(name), tensor),
    });
    let instance =
        Arc::new(Instance { definition: Arc::clone(definition), attributes: attributes.collect() });
    let (shaper, dtypes) = (Arc::clone(&instance), definition.dtypes.clone());
    let op = Custom::new(
        &definition.name,
        move |_| Ok(dtypes[..].into()),
        move |inputs, outputs| shaper.infer(inputs, outputs),
        move |inputs, outputs| instance.compute(inputs, outputs),
    );
    node.forward_many(op)
}

/// Has the ONNX reader run nodes of this operator with its callbacks, in place of any built-in one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_engine_add_operator(
    engine: *mut StepwellEngine,
    definition: *const StepwellOperator,
    context: StepwellContext,
) -> StepwellStatus {
    report(|| {
        // SAFETY: the header's contract.
        let (engine, given) = unsafe {
            (handle::borrow(engine)?, &pointer::slice("the operator", definition, 1)?[0])
        };
        // SAFETY: the header's contract.
        let (domain, name, types) = unsafe {
            let types = pointer::slice("the output types", given.output_types, given.output_count)?;
            (
                pointer::text("the domain", given.domain)?,
                pointer::text("the name", given.name)?,
                types,
            )
        };
        let definition = Arc::new(Definition {
            name: name.into(),
            dtypes: types.iter().copied().map(tensor::dtype).collect::<Result<_>>()?,
            infer: given.infer,
            compute: given.compute.ok_or_else(|| error!(Invalid, "the kernel is null"))?,
            context,
        });
        engine.lock().onnx().add_operator(domain, name, move |node| read_node(&definition, node));
        Ok(())
    })
}
