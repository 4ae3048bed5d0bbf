//! Resize: each kernel whose inputs changed picks its variant, layouts, workspace and blocks.

use bevy_ecs::prelude::*;
use smallvec::SmallVec;
use stepwell_components::entities::{Guard, Inputs, Operand, Origin, Outputs, Rate, Shape, Value};
use stepwell_components::kernel::{KernelMod, Resized};
use stepwell_components::op::{Reads, TensorInfo};
use stepwell_components::task::Tasks;
use stepwell_components::{DType, Layout, Result};

use super::infer::for_each_kernel;
use crate::actors::Segment;
use crate::runtime::{Present, Runtime};

/// A kernel that takes this many nanoseconds in one block makes its segment worth searching for
/// branches to run side by side.
const SERIAL_NANOS: usize = 2_000;

type Kernels<'w, 's> = Query<
    'w,
    's,
    (
        &'static KernelMod,
        &'static Inputs,
        &'static Outputs,
        &'static Rate,
        &'static Guard,
        &'static mut Resized,
        &'static mut Tasks,
    ),
>;
type Tensors<'w, 's> = Query<'w, 's, (&'static DType, &'static Shape, &'static mut Layout)>;

pub(crate) fn resize(
    mut runtime: ResMut<'_, Runtime>,
    mut segments: Query<'_, '_, &mut Segment>,
    (mut kernels, origins): (Kernels<'_, '_>, Query<'_, '_, &Origin>),
    (mut tensors, values): (Tensors<'_, '_>, Query<'_, '_, &Value>),
) {
    runtime.attempt(|runtime| {
        if !runtime.planning || runtime.pipeline.is_active {
            return Ok(());
        }
        let segment = segments.get_mut(runtime.segment).present()?.into_inner();
        let (changes, mut layouts) = (&mut runtime.changes, SmallVec::<[Layout; 2]>::new());
        for_each_kernel(&segment.kernels[runtime.window.clone()], &origins, |entity| {
            let (kernel, inputs, outputs, &rate, guard, mut resized, mut tasks) =
                kernels.get_mut(entity).present()?;
            if rate != Rate::PerStep
                || !(changes.has(entity) || inputs.0.iter().any(|input| changes.has(input.tensor)))
            {
                return Ok(());
            }
            layouts.clear();
            outputs.0.iter().for_each(|_| layouts.push(Layout::DENSE));
            // Whether any output has another layout now than the dense one that most get.
            let mut was_strided = false;
            if guard.0.is_none_or(|branch| {
                values.get(branch.gate).is_ok_and(|gate| gate.takes(branch.when))
            }) {
                let mut infos = SmallVec::<[TensorInfo<'_>; 6]>::new();
                for input in &inputs.0 {
                    infos.push(describe(input, &tensors, &values)?);
                }
                for output in &outputs.0 {
                    let (&dtype, shape, layout) = tensors.get(output.tensor).present()?;
                    was_strided |= !layout.is_dense();
                    infos.push(TensorInfo::dense(dtype, shape.dims()));
                }
                runtime.resizer.resize(
                    kernel,
                    infos.split_at(inputs.0.len()),
                    (&mut resized, &mut tasks),
                    &mut layouts,
                )?;
                runtime.statistics.resizes += 1;
                segment.has_serial_work |= resized.block_dim == 1 && resized.nanos >= SERIAL_NANOS;
                segment.timing.is_threaded |= resized.block_dim > 1;
            } else {
                (*resized, was_strided) = (Resized::default(), true);
                tasks.clear();
            }
            for (output, layout) in outputs.0.iter().zip(&mut layouts) {
                if (was_strided || !layout.is_dense())
                    && tensors
                        .get_mut(output.tensor)
                        .present()?
                        .2
                        .set_if_neq(std::mem::take(layout))
                {
                    changes.mark(output.tensor);
                }
            }
            Ok(())
        })?;
        if let Some(start) = runtime.pipeline.clock {
            segment.timing.resize = start.elapsed();
        }
        Ok(())
    });
}

#[inline(always)]
fn describe<'a>(
    input: &Operand,
    tensors: &'a Tensors<'_, '_>,
    values: &'a Query<'_, '_, &Value>,
) -> Result<TensorInfo<'a>> {
    let (&dtype, shape, layout) = tensors.get(input.tensor).present()?;
    let dense = TensorInfo::dense(dtype, shape.dims());
    Ok(match input.reads {
        Reads::Data => TensorInfo { layout, ..dense },
        Reads::Shape => dense,
        Reads::Value => {
            TensorInfo { value: values.get(input.tensor).present()?.0.as_deref(), ..dense }
        }
    })
}
