//! Running one kernel outside any plan, for constant folding and per-shape kernels.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::device::SerialStream;
use crate::kernel::{KernelMod, Resized, Resizer};
use crate::memory::{Address, Memory, Slot};
use crate::op::TensorInfo;
use crate::task::{Context, Draw, Tasks};
use crate::{Buffer, Layout, Result, Tensor, TensorView};

/// Runs `kernel` on the host, and returns its dense results.
///
/// `values` has the elements of each of `inputs` that the kernel reads at launch, and `outputs`
/// has the types and shapes that the operator inferred.
pub fn evaluate(
    resizer: &Resizer,
    kernel: &KernelMod,
    (inputs, outputs): (&[TensorInfo<'_>], &[TensorInfo<'_>]),
    values: &[Option<&Arc<Tensor>>],
) -> Result<SmallVec<Arc<Tensor>, 1>> {
    let (mut resized, mut tasks) = (Resized::default(), Tasks::default());
    let mut layouts: SmallVec<Layout, 1> =
        std::iter::repeat_n(Layout::DENSE, outputs.len()).collect();
    resizer.resize(kernel, (inputs, outputs), (&mut resized, &mut tasks), &mut layouts)?;

    let mut buffers: SmallVec<Buffer, 1> = SmallVec::new();
    if let Some(bytes) = tasks.known() {
        buffers.push(Buffer::copy_of(bytes)?);
    } else if !tasks.is_empty() {
        buffers = launch(&resized, &mut tasks, values)?;
    }
    let results = outputs.iter().zip(&resized.outputs).zip(&layouts).enumerate();
    let results = results.map(|(index, ((output, placement), layout))| {
        let (dtype, shape) = (output.dtype, output.shape);
        let buffer = buffers.get_mut(index).map(std::mem::take).unwrap_or_default();
        let viewed = placement.view_of.and_then(|(input, offset)| Some((values[input]?, offset)));
        let bytes = match viewed {
            Some((whole, 0)) if layout.is_dense() && whole.shape() == shape => {
                return Ok(whole.clone());
            }
            Some((whole, offset)) if placement.bytes > 0 => &whole.bytes()[offset..],
            _ if layout.is_dense() => {
                return Ok(Arc::new(Tensor::from_buffer(dtype, shape, buffer)?));
            }
            _ => &buffer,
        };
        let view = TensorView::strided(dtype, shape, layout.explicit_strides(), bytes)?;
        Ok(Arc::new(if layout.is_dense() { view.to_tensor()? } else { densify(resizer, view)? }))
    });
    results.collect()
}

/// Returns the buffer of each output.
fn launch(
    resized: &Resized,
    tasks: &mut Tasks,
    values: &[Option<&Arc<Tensor>>],
) -> Result<SmallVec<Buffer, 1>> {
    let input_slot = |index: usize| Slot(1 + index as u32);
    let output_slot = |index: usize| input_slot(values.len() + index);
    let mut memory = Memory::new(1 + values.len() + resized.outputs.len());
    let scratch = Address::start_of(Slot::ARENA, resized.scratch_bytes());
    memory.reallocate(scratch.slot, scratch.bytes, 0)?;
    for (index, value) in values.iter().enumerate() {
        if let Some(value) = value {
            memory.share(input_slot(index), Arc::clone(value));
        }
    }
    for (index, placement) in resized.outputs.iter().enumerate() {
        memory.reallocate(output_slot(index), placement.bytes, 0)?;
    }
    let whole = |slot| Address::start_of(slot, memory.capacity(slot));
    let results = (0..resized.outputs.len()).map(output_slot);
    let mut operands =
        (0..values.len()).map(input_slot).chain(results.clone()).map(whole).collect();
    tasks.bind(resized, &mut operands, values.len(), scratch)?;
    tasks.run(&mut memory, &Context { stream: &SerialStream, draw: Draw::default() })?;
    Ok(results.map(|slot| memory.replace(slot, Buffer::default())).collect())
}

/// Uses the device's copy, which is far faster on large weights than [`TensorView::to_tensor`].
fn densify(resizer: &Resizer, view: TensorView<'_>) -> Result<Tensor> {
    let (dtype, layout) = (view.dtype(), view.layout());
    let flat =
        Arc::new(Tensor::from_bytes(dtype, &[view.bytes().len() / dtype.size()], view.bytes())?);
    let output = TensorInfo::dense(dtype, view.shape());
    let operands = (&[TensorInfo { layout: &layout, ..output }][..], &[output][..]);
    let mut results = evaluate(resizer, &resizer.copy, operands, &[Some(&flat)])?;
    Ok(Arc::unwrap_or_clone(results.remove(0)))
}
