//! Route: moves along the actors until a segment needs planning or launching, or the step ends.

use bevy_ecs::prelude::*;
use bevy_ecs::system::SystemParam;
use stepwell_components::entities::{Shape, Value};
use stepwell_components::memory::Address;
use stepwell_components::{Layout, Result};

use crate::actors::{LoopEntrance, Segment, Stop};
use crate::brevity::Effort;
use crate::plan::{Plan, push_key};
use crate::runtime::{Phase, Present, Runtime};

/// The components of tensors that actors give their shapes.
pub(super) type RoutedTensors<'w, 's> =
    Query<'w, 's, (&'static mut Shape, &'static mut Layout, &'static Value, &'static mut Address)>;

/// What it takes to move along the route.
#[derive(SystemParam)]
pub(crate) struct Router<'w, 's> {
    pub segments: Query<'w, 's, &'static mut Segment>,
    pub loops: Query<'w, 's, &'static mut LoopEntrance>,
    pub tensors: RoutedTensors<'w, 's>,
}

pub(super) fn route(mut runtime: ResMut<'_, Runtime>, mut router: Router<'_, '_>) {
    router.leave(&mut runtime);
}

/// Describes a tensor that no kernel writes. Returns whether its shape changed.
#[inline]
pub(super) fn set(
    tensors: &mut RoutedTensors<'_, '_>,
    tensor: Entity,
    dims: Option<&[usize]>,
    layout: &Layout,
    address: Address,
) -> Result<bool> {
    let (mut shape, mut own_layout, _, mut own_address) = tensors.get_mut(tensor).present()?;
    let changed = shape.bypass_change_detection().set(dims);
    if changed {
        shape.set_changed();
    }
    if !(layout.is_dense() && own_layout.is_dense()) && *own_layout != *layout {
        *own_layout = layout.clone();
    }
    own_address.set_if_neq(address);
    Ok(changed)
}

/// Makes sure that the slots are as large as `plan` needs.
#[inline]
pub(super) fn reserve(runtime: &mut Runtime, plan: &Plan) -> Result {
    runtime.reserve(plan.site.arena(), plan.arena_bytes)?;
    plan.reservations.iter().try_for_each(|&(slot, bytes)| runtime.reserve(slot, bytes))
}

impl Router<'_, '_> {
    /// See [`set`].
    #[inline]
    pub(super) fn set(
        &mut self,
        tensor: Entity,
        dims: Option<&[usize]>,
        layout: &Layout,
        address: Address,
    ) -> Result {
        set(&mut self.tensors, tensor, dims, layout, address).map(drop)
    }

    /// Moves on from the segment that has launched, unless more of it is being planned.
    #[inline]
    pub(super) fn leave(&mut self, runtime: &mut Runtime) {
        runtime.attempt(|runtime| {
            if runtime.pipeline.is_active
                && !self.segments.get(runtime.segment).present()?.plan.is_complete
            {
                runtime.phase = Phase::Plan;
                return Ok(());
            }
            runtime.pipeline.finish();
            runtime.cursor += 1;
            self.advance(runtime)
        });
    }

    /// Runs the actors from the cursor on, and stops at the first segment.
    #[inline]
    pub(super) fn advance(&mut self, runtime: &mut Runtime) -> Result {
        while let Some(&stop) = runtime.route.get(runtime.cursor) {
            runtime.visited[runtime.cursor] = runtime.attempt;
            match stop {
                Stop::Segment(segment) => {
                    if runtime.cursor > 0 {
                        runtime.interrupt.check()?;
                    }
                    return self.enter(runtime, segment);
                }
                Stop::Entrance(actor) | Stop::Exit(actor) => {
                    runtime.effort.spend(Effort::UNKNOWN)?;
                    let mut actor = self.loops.get_mut(actor).present()?;
                    let runs_body = match stop {
                        Stop::Entrance(_) => actor.enter(runtime, &mut self.tensors),
                        _ => actor.exit(runtime, &mut self.tensors),
                    };
                    let runs_body = runs_body.map_err(|error| actor.def.origin.blame(error))?;
                    runtime.cursor = 1 + if runs_body { actor.position } else { actor.def.exit };
                }
            }
        }
        runtime.phase = Phase::End;
        Ok(())
    }

    /// Builds the key of the plan that the segment needs, and compares it with the current one.
    #[inline]
    fn enter(&mut self, runtime: &mut Runtime, entity: Entity) -> Result {
        let segment = self.segments.get_mut(entity).present()?.into_inner();
        (runtime.segment, runtime.launched, runtime.planning) = (entity, 0, false);
        runtime.key.clear();
        for import in &segment.imports {
            let (shape, layout, value, address) = self.tensors.get(import.tensor).present()?;
            let value = match &value.0 {
                _ if !import.steers || shape.get().is_none() => &[],
                Some(value) if !import.in_memory => value.bytes(),
                _ => runtime.memory.read(*address)?,
            };
            push_key(&mut runtime.key, shape, layout, value);
        }
        if !(segment.plan.is_complete && segment.plan.key == runtime.key) {
            runtime.phase = Phase::Plan;
            return runtime.effort.spend(Effort::UNKNOWN);
        }
        runtime.effort.spend(segment.plan.nanos)?;
        segment.plan.is_reused = true;
        runtime.statistics.plan_hits += 1;
        runtime.phase = Phase::Launch;
        reserve(runtime, &segment.plan)
    }
}
