//! Resize: each kernel whose inputs changed picks its variant, layouts, workspace and blocks.

use bevy_ecs::prelude::*;
use smallvec::SmallVec;
use stepwell_components::entities::{Guard, Inputs, Origin, Outputs, Rate, Shape, Value};
use stepwell_components::kernel::{KernelMod, Resized};
use stepwell_components::op::{Reads, TensorInfo};
use stepwell_components::task::Tasks;
use stepwell_components::{DType, Layout};

use super::infer::for_each_kernel;
use crate::actors::Segment;
use crate::rows::Tables;
use crate::runtime::{Present, Runtime};

/// A kernel that takes this many nanoseconds in one block makes its segment worth searching for
/// branches to run side by side.
const SERIAL_NANOS: usize = 2_000;

type Kernel = (
    &'static KernelMod,
    &'static Inputs,
    &'static Outputs,
    &'static Rate,
    &'static Guard,
    &'static mut Resized,
    &'static mut Tasks,
);
type Tensor = (&'static DType, &'static Shape, &'static mut Layout, &'static Value);

pub(crate) fn resize(
    mut runtime: ResMut<'_, Runtime>,
    mut segments: Query<'_, '_, &mut Segment>,
    (mut kernels, mut tensors): (Tables<'_, '_, Kernel>, Tables<'_, '_, Tensor>),
    origins: Query<'_, '_, &Origin>,
) {
    runtime.attempt(|runtime| {
        if !runtime.planning || runtime.pipeline.is_active {
            return Ok(());
        }
        let segment = segments.get_mut(runtime.segment).present()?.into_inner();
        let (mut kernels, mut tensors) = (kernels.rows()?, tensors.rows()?);
        let resizer = &runtime.executors[segment.plan.site].resizer;
        let (changes, mut layouts) = (&mut runtime.changes, Vec::new());
        for_each_kernel(&segment.kernels[runtime.window.clone()], &origins, |entity| {
            let (kernel, inputs, outputs, &rate, guard, mut resized, mut tasks) =
                kernels.get_mut(entity)?;
            let is_stale =
                changes.has(entity) || inputs.0.iter().any(|input| changes.has(input.tensor));
            if rate != Rate::PerStep || !is_stale {
                return Ok(());
            }
            let (resized, tasks) = (resized.get_mut(), tasks.get_mut());
            // Between kernels, every one of these is dense.
            layouts.resize(layouts.len().max(outputs.0.len()), Layout::DENSE);
            let (layouts, mut was_strided) = (&mut layouts[..outputs.0.len()], false);
            if guard.0.map_or(Ok(true), |branch| {
                tensors.get(branch.gate).map(|gate| gate.3.takes(branch.when))
            })? {
                let mut infos = SmallVec::<TensorInfo<'_>, 6>::new();
                for input in &inputs.0 {
                    let (&dtype, shape, layout, value) = tensors.get(input.tensor)?;
                    let dense = TensorInfo::dense(dtype, shape.dims());
                    infos.push(match input.reads {
                        Reads::Data => TensorInfo { layout, ..dense },
                        Reads::Shape => dense,
                        Reads::Value => TensorInfo { value: value.0.as_deref(), ..dense },
                    });
                }
                for output in &outputs.0 {
                    let (&dtype, shape, layout, _) = tensors.get(output.tensor)?;
                    was_strided |= !layout.is_dense();
                    infos.push(TensorInfo::dense(dtype, shape.dims()));
                }
                resizer.resize(
                    kernel,
                    infos.split_at(inputs.0.len()),
                    (resized, tasks),
                    layouts,
                )?;
                runtime.statistics.resizes += 1;
                segment.has_serial_work |= resized.block_dim == 1 && resized.nanos >= SERIAL_NANOS;
                segment.timing.is_threaded |= resized.block_dim > 1;
            } else {
                (*resized, was_strided) = (Resized::default(), true);
                tasks.clear();
            }
            for (output, layout) in outputs.0.iter().zip(layouts) {
                if (was_strided || !layout.is_dense())
                    && tensors.get_mut(output.tensor)?.2.set(std::mem::take(layout))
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
