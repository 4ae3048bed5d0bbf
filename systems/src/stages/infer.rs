//! Infer: switches to a cached plan if there is one. Otherwise it infers the shapes that follow
//! from the imports that changed, and evaluates the per-shape kernels among them.

use std::sync::Arc;

use bevy_ecs::change_detection::ContiguousMut;
use bevy_ecs::prelude::*;
use smallvec::SmallVec;
use stepwell_components::entities::{Guard, Inputs, Origin, Outputs, Rate, Shape, Value};
use stepwell_components::kernel::{KernelMod, Resizer};
use stepwell_components::op::{Op, Reads, Shapes, TensorInfo};
use stepwell_components::{DType, Error, Result, Tensor, TensorView};
use stepwell_components::{byte_size, catch_panic, ensure, evaluate};

use super::route::reserve;
use crate::actors::Segment;
use crate::pipeline;
use crate::plan::{Planned, key_parts};
use crate::rows::{Rows, Tables};
use crate::runtime::{Phase, Present, Runtime};

pub(super) fn switch_plan(
    mut runtime: ResMut<'_, Runtime>,
    mut segments: Query<'_, '_, &mut Segment>,
    dtypes: Query<'_, '_, &DType>,
    mut planned: Planned<'_, '_>,
) {
    runtime.attempt(|runtime| {
        let segment = segments.get_mut(runtime.segment).present()?.into_inner();
        runtime.phase = Phase::Launch;
        if !runtime.pipeline.is_active {
            if restore(runtime, segment, &mut planned)? {
                return reserve(runtime, &segment.plan);
            }
            if segment.plan.is_complete
                && segment.plan.is_reused
                && runtime.cache.could_hold(segment.kernels.len())
            {
                runtime.cache.keep(
                    runtime.segment,
                    segment.plan.clone(),
                    planned.snapshot(&segment.kernels)?,
                );
            }
            runtime.statistics.plan_misses += 1;
            begin_plan(runtime, segment);
            segment.plan.id = runtime.statistics.plan_misses;
            segment.plan.is_reused = runtime.cache.note(runtime.segment, &segment.plan.key);
            read_steering_values(runtime, segment, &dtypes, &mut planned)?;
            pipeline::start(runtime, segment, &planned)?;
        }
        if runtime.pipeline.is_active {
            pipeline::install(runtime, segment, &mut planned)
        } else {
            Ok(())
        }
    });
}

/// Trades the current plan for the cached one with the wanted key. Returns whether there is one.
fn restore(
    runtime: &mut Runtime,
    segment: &mut Segment,
    planned: &mut Planned<'_, '_>,
) -> Result<bool> {
    let Some(mut cached) = runtime.cache.take(runtime.segment, &runtime.key) else {
        return Ok(false);
    };
    let was_complete = std::mem::take(&mut segment.plan.is_complete);
    planned.exchange(&segment.kernels, &mut cached.snapshot)?;
    std::mem::swap(&mut segment.plan, &mut cached.plan);
    if was_complete {
        cached.plan.is_complete = true;
        runtime.cache.put_back(cached);
    }
    segment.plan.is_reused = true;
    runtime.statistics.plan_hits += 1;
    Ok(true)
}

/// Starts a plan for the wanted key, and marks the imports in which that differs from the last.
pub(crate) fn begin_plan(runtime: &mut Runtime, segment: &mut Segment) {
    let plan = &mut segment.plan;
    runtime.changes.start(!plan.is_complete);
    for (import, (old, new)) in
        segment.imports.iter().zip(key_parts(&plan.key).zip(key_parts(&runtime.key)))
    {
        if old != new {
            runtime.changes.mark(import.tensor);
        }
    }
    plan.key.clone_from(&runtime.key);
    plan.is_complete = false;
    plan.launches.clear();
    plan.nanos = 0;
    plan.forks.clear();
    plan.reservations.clear();
    (runtime.planning, runtime.window) = (true, 0..segment.kernels.len());
}

/// Copies the steering values that launched kernels or the caller wrote to where shape rules look.
fn read_steering_values(
    runtime: &Runtime,
    segment: &Segment,
    dtypes: &Query<'_, '_, &DType>,
    planned: &mut Planned<'_, '_>,
) -> Result {
    for import in segment.imports.iter().filter(|import| import.steers && import.in_memory) {
        let (shape, layout, mut value, address) =
            planned.tensors.get_mut(import.tensor).present()?;
        let read = |dims| {
            let (dtype, bytes) =
                (*dtypes.get(import.tensor).present()?, runtime.memory.read(*address)?);
            TensorView::strided(dtype, dims, layout.explicit_strides(), bytes)?
                .to_tensor()
                .map(Arc::new)
        };
        value.0 = shape.get().map(read).transpose()?;
    }
    Ok(())
}

type Tensors<'a> = Rows<'a, (&'a [DType], ContiguousMut<'a, Shape>, ContiguousMut<'a, Value>)>;
type Infos<'a> = SmallVec<TensorInfo<'a>, 4>;

/// Attributes an error to the nodes that `kernel` came from.
#[cold]
pub(super) fn blame(origins: &Query<'_, '_, &Origin>, kernel: Entity, error: Error) -> Error {
    match origins.get(kernel) {
        Ok(origin) => origin.blame(error),
        Err(_) => error,
    }
}

/// Calls `visit` on each kernel. An error or a panic is attributed to the one that it came from.
#[inline(always)]
pub(super) fn for_each_kernel(
    kernels: &[Entity],
    origins: &Query<'_, '_, &Origin>,
    mut visit: impl FnMut(Entity) -> Result,
) -> Result {
    let mut current = Entity::PLACEHOLDER;
    let outcome = catch_panic(|| {
        for &kernel in kernels {
            current = kernel;
            visit(kernel)?;
        }
        Ok(())
    });
    outcome.map_err(|error| blame(origins, current, error))
}

type Kernel = (&'static Op, &'static Inputs, &'static Outputs, &'static Rate, &'static Guard);

pub(crate) fn infer_shapes(
    mut runtime: ResMut<'_, Runtime>,
    segments: Query<'_, '_, &Segment>,
    mut kernels: Tables<'_, '_, Kernel>,
    mut tensors: Tables<'_, '_, (&'static DType, &'static mut Shape, &'static mut Value)>,
    (mods, origins): (Query<'_, '_, &KernelMod>, Query<'_, '_, &Origin>),
) {
    runtime.attempt(|runtime| {
        if !runtime.planning || runtime.pipeline.is_active {
            return Ok(());
        }
        let window = &segments.get(runtime.segment).present()?.kernels[runtime.window.clone()];
        let (kernels, mut tensors) = (kernels.rows()?, tensors.rows()?);
        let (changes, mut shapes) = (&mut runtime.changes, Shapes::new());
        for_each_kernel(window, &origins, |kernel| {
            let (op, inputs, outputs, &rate, guard) = kernels.get(kernel)?;
            let is_stale = changes.everything
                || inputs.0.iter().any(|input| changes.has(input.tensor))
                || guard.0.is_some_and(|branch| changes.has(branch.gate));
            if !is_stale {
                return Ok(());
            }
            changes.mark(kernel);
            shapes.clear();
            let mut results = None;
            if guard.0.map_or(Ok(true), |branch| {
                tensors.get(branch.gate).map(|gate| gate.2.takes(branch.when))
            })? {
                let mut infos = Infos::new();
                for input in &inputs.0 {
                    let (&dtype, shape, value) = tensors.get(input.tensor)?;
                    let value = if input.reads == Reads::Value { value.0.as_deref() } else { None };
                    infos.push(TensorInfo { value, ..TensorInfo::dense(dtype, shape.dims()) });
                }
                op.infer(&infos, &mut shapes)?;
                ensure!(
                    shapes.len() == outputs.0.len(),
                    Invalid,
                    "the shape rule gave {} shapes",
                    shapes.len()
                );
                if rate == Rate::PerShape {
                    let kernel = mods.get(kernel).present()?;
                    results = Some(evaluate_kernel(
                        (&runtime.host_resizer, runtime.memory.spare()),
                        kernel,
                        (inputs, &infos),
                        (outputs, &shapes),
                        &tensors,
                    )?);
                }
            }
            // With no shapes, the outputs are on a branch that is not taken.
            for (index, output) in outputs.0.iter().enumerate() {
                let (&dtype, mut shape, mut value) = tensors.get_mut(output.tensor)?;
                let dims = shapes.get(index).map(|dims| &dims[..]);
                byte_size(dtype, dims.unwrap_or_default())?;
                let mut changed = shape.update(|shape| shape.set(dims));
                if rate == Rate::PerShape {
                    changed |= value
                        .set(Value(results.as_ref().map(|results| Arc::clone(&results[index]))));
                }
                if changed {
                    changes.mark(output.tensor);
                }
            }
            Ok(())
        })
    });
}

#[inline(never)]
fn evaluate_kernel(
    (resizer, spare): (&Resizer, usize),
    kernel: &KernelMod,
    (inputs, infos): (&Inputs, &[TensorInfo<'_>]),
    (outputs, shapes): (&Outputs, &Shapes),
    tensors: &Tensors<'_>,
) -> Result<SmallVec<Arc<Tensor>, 1>> {
    let mut results = Infos::new();
    for (output, shape) in outputs.0.iter().zip(shapes) {
        let dtype = *tensors.get(output.tensor)?.0;
        let bytes = byte_size(dtype, shape)?;
        ensure!(bytes <= spare, OutOfMemory, "{bytes} bytes are needed, but only {spare} are left");
        results.push(TensorInfo::dense(dtype, shape));
    }
    let known: SmallVec<_, 4> =
        inputs.0.iter().map(|input| tensors.get(input.tensor).ok()?.2.0.as_ref()).collect();
    evaluate(resizer, kernel, (infos, &results), &known)
}
