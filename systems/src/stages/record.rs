//! Record: points each kernel's tasks at their memory, so that Launch looks up no tensor.

use std::ops::Range;

use bevy_ecs::prelude::*;
use stepwell_components::Result;
use stepwell_components::entities::{Inputs, Operand, Origin, Outputs, StreamId, Workspace};
use stepwell_components::kernel::Resized;
use stepwell_components::memory::Address;
use stepwell_components::op::Reads;
use stepwell_components::task::{Fork, Tasks};

use super::infer::for_each_kernel;
use crate::actors::Segment;
use crate::runtime::{Present, Runtime};

type Kernels<'w, 's> =
    Query<'w, 's, (&'static Inputs, &'static Outputs, &'static Resized, &'static mut Tasks)>;

pub(super) fn record(
    mut runtime: ResMut<'_, Runtime>,
    mut segments: Query<'_, '_, &mut Segment>,
    (mut kernels, origins): (Kernels<'_, '_>, Query<'_, '_, &Origin>),
    (workspaces, streams): (Query<'_, '_, &Workspace>, Query<'_, '_, &StreamId>),
    addresses: Query<'_, '_, &Address>,
) {
    runtime.attempt(|runtime| {
        if !runtime.planning {
            return Ok(());
        }
        let segment = segments.get_mut(runtime.segment).present()?.into_inner();
        // An operand that is missing or not read gets an empty address.
        let address = |operand: &Operand| match addresses.get(operand.tensor) {
            Ok(&address) if operand.reads == Reads::Data => address,
            _ => Address::default(),
        };
        let launches = &mut segment.plan.launches;
        for_each_kernel(&segment.kernels[runtime.window.clone()], &origins, |kernel| {
            let (inputs, outputs, resized, mut tasks) = kernels.get_mut(kernel).present()?;
            if tasks.needs_binding() {
                let scratch = if resized.scratch_bytes() > 0 {
                    workspaces.get(kernel).present()?.0
                } else {
                    Address::default()
                };
                tasks.bind(
                    resized,
                    inputs.0.iter().map(address),
                    outputs.0.iter().map(address),
                    scratch,
                )?;
                if !tasks.is_empty() {
                    launches.push(kernel);
                }
            }
            Ok(())
        })?;
        let mut searched = 0;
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
        segment.plan.is_complete = runtime.window.end == segment.kernels.len();
        Ok(())
    });
}

/// Groups the tasks of a fork's kernels by stream, and finds them in `launches[searched..]`.
fn record_fork(
    members: &[Entity],
    launches: &[Entity],
    searched: &mut usize,
    kernels: &Kernels<'_, '_>,
    streams: &Query<'_, '_, &StreamId>,
) -> Result<Option<(Range<usize>, Fork, Vec<Entity>)>> {
    let mut launched = Vec::new();
    for &kernel in members {
        let tasks = kernels.get(kernel).present()?.3;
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
    Ok(Some((
        start..*searched,
        Fork::new(branches.collect())?,
        launched.iter().map(|&(_, kernel, _)| kernel).collect(),
    )))
}
