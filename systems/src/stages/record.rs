//! Record: points each kernel's tasks at their memory, so that Launch looks up no tensor.

use bevy_ecs::change_detection::ContiguousMut;
use bevy_ecs::prelude::*;
use stepwell_components::Result;
use stepwell_components::entities::{Inputs, Origin, Outputs, StreamId, Workspace};
use stepwell_components::kernel::Resized;
use stepwell_components::memory::Address;
use stepwell_components::op::Reads;
use stepwell_components::task::{Fork, Tasks};

use super::infer::for_each_kernel;
use super::offload;
use crate::actors::Segment;
use crate::plan::{Plan, PlannedFork};
use crate::rows::{Rows, Tables};
use crate::runtime::{Present, Runtime};

type Kernel = (&'static Inputs, &'static Outputs, &'static Resized, &'static mut Tasks);
type Kernels<'a> = Rows<'a, (&'a [Inputs], &'a [Outputs], &'a [Resized], ContiguousMut<'a, Tasks>)>;

pub(super) fn record(
    mut runtime: ResMut<'_, Runtime>,
    mut segments: Query<'_, '_, &mut Segment>,
    (mut kernels, mut addresses): (Tables<'_, '_, Kernel>, Tables<'_, '_, &'static Address>),
    (workspaces, streams): (Query<'_, '_, &Workspace>, Query<'_, '_, &StreamId>),
    origins: Query<'_, '_, &Origin>,
) {
    runtime.attempt(|runtime| {
        if !runtime.planning {
            return Ok(());
        }
        let segment = segments.get_mut(runtime.segment).present()?.into_inner();
        let (mut kernels, addresses) = (kernels.rows()?, addresses.rows()?);
        let (Plan { launches, nanos, .. }, mut operands) = (&mut segment.plan, Vec::new());
        for_each_kernel(&segment.kernels[runtime.window.clone()], &origins, |kernel| {
            let (inputs, outputs, resized, mut tasks) = kernels.get_mut(kernel)?;
            if !tasks.get().needs_binding() {
                return Ok(());
            }
            operands.clear();
            for input in &inputs.0 {
                let is_read = input.reads == Reads::Data;
                operands.push(if is_read {
                    *addresses.get(input.tensor)?
                } else {
                    Address::default()
                });
            }
            for output in &outputs.0 {
                operands.push(*addresses.get(output.tensor)?);
            }
            let has_scratch = resized.scratch_bytes() > 0;
            let scratch =
                if has_scratch { workspaces.get(kernel).present()?.0 } else { Address::default() };
            let tasks = tasks.get_mut();
            tasks.bind(resized, &mut operands, inputs.0.len(), scratch)?;
            if !tasks.is_empty() {
                launches.push(kernel);
                let own = if resized.nanos == 0 { usize::MAX } else { resized.nanos };
                *nanos = nanos.saturating_add(own);
            }
            Ok(())
        })?;
        let (launches, mut searched) = (&segment.plan.launches, 0);
        for fork in &runtime.forks {
            if let Some(fork) = record_fork(
                &segment.kernels[fork.clone()],
                launches,
                &mut searched,
                &kernels,
                &streams,
            )? {
                segment.plan.forks.push(fork);
            }
        }
        if runtime.memory.accelerator().is_some() {
            let tasks = launches.iter().map(|&kernel| Ok(kernels.get(kernel)?.3));
            segment.plan.uses = offload::slot_uses(runtime, tasks)?;
        }
        segment.plan.is_complete = runtime.window.end == segment.kernels.len();
        Ok(())
    });
}

/// Groups the tasks of a fork's kernels by stream, and finds them in `launches[searched..]`.
fn record_fork(
    members: &[Entity],
    launches: &[Entity],
    searched: &mut usize,
    kernels: &Kernels<'_>,
    streams: &Query<'_, '_, &StreamId>,
) -> Result<Option<PlannedFork>> {
    let mut launched = Vec::new();
    for &kernel in members {
        let tasks = kernels.get(kernel)?.3;
        if !tasks.is_empty() {
            launched.push((streams.get(kernel).present()?.0, kernel, tasks));
        }
    }
    let Some(skipped) = launches[*searched..]
        .iter()
        .position(|&kernel| launched.first().is_some_and(|first| first.1 == kernel))
    else {
        return Ok(None);
    };
    let start = *searched + skipped;
    *searched = start + launched.len();
    launched.sort_by_key(|&(stream, ..)| stream);
    let branches = launched
        .chunk_by(|a, b| a.0 == b.0)
        .map(|branch| branch.iter().map(|&(.., tasks)| tasks.clone()).collect());
    let (fork, members) =
        (Fork::new(branches.collect())?, launched.iter().map(|&(_, kernel, _)| kernel).collect());
    Ok(Some(PlannedFork { launches: start..*searched, fork, members }))
}
