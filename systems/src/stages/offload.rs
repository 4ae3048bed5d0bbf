//! What the stages do besides when the session runs on an accelerator.

use std::ops::Range;
use std::sync::Arc;

use ahash::AHashMap;
use bevy_ecs::prelude::*;
use stepwell_components::accelerator::{Pending, Recorder, Submission};
use stepwell_components::kernel::Resized;
use stepwell_components::memory::{Memory, Slot, SlotUse};
use stepwell_components::task::Tasks;
use stepwell_components::{Error, Result};

use super::launch::Kernels;
use crate::plan::{Plan, PlannedFork};
use crate::runtime::Runtime;

/// Branches that write more than this fill the device by themselves.
const FORK_BYTES: usize = 16 << 20;

/// A fork and its join cost about as much as one small launch.
const LEAST_OVERLAPPED: usize = 2;

/// How far a session's accelerator has got.
#[derive(Default)]
pub(crate) struct Progress {
    /// Whether the stream is the caller's, who then waits for it.
    pub is_shared: bool,
    /// The steps that have been committed since the device last had nothing to do.
    pub unconfirmed: u64,
    /// Whether the next launch is timed.
    pub is_timed: bool,
    /// The time that it then took.
    pub elapsed: Option<std::time::Duration>,
    key: Vec<u64>,
}

/// Whether running a fork's streams side by side saves enough launches to keep their memory apart.
pub(super) fn fork_pays<'a>(kernels: impl Iterator<Item = (usize, &'a Resized)>) -> bool {
    let (mut launches, mut bytes) = ([0; 8], 0usize);
    for (stream, resized) in kernels {
        let written = resized.outputs.iter().filter(|output| output.view_of.is_none());
        let written = written.map(|output| output.bytes).sum::<usize>();
        launches[stream % 8] += usize::from(written > 0 && !resized.is_plain_copy);
        bytes = bytes.saturating_add(written);
    }
    let longest = launches.into_iter().max().unwrap_or(0);
    bytes <= FORK_BYTES && launches.iter().sum::<usize>() - longest >= LEAST_OVERLAPPED
}

/// The slots that `launches` use, apart from constants.
pub(super) fn slot_uses<'a>(
    runtime: &Runtime,
    launches: impl Iterator<Item = Result<&'a Tasks>>,
) -> Result<Vec<SlotUse>> {
    let (mut uses, mut positions) = (Vec::<SlotUse>::new(), AHashMap::new());
    for tasks in launches {
        for task in tasks?.iter() {
            let reads = task.reads().iter().map(|address| (address, false));
            for (address, is_written) in reads.chain(task.writes().iter().map(|at| (at, true))) {
                let slot = address.slot;
                if address.bytes == 0 || runtime.memory.is_constant(slot) {
                    continue;
                }
                let position = *positions.entry(slot).or_insert_with(|| {
                    uses.push(SlotUse { slot, kept: appended_to(runtime, slot), written: 0 });
                    uses.len() - 1
                });
                match &mut uses[position] {
                    used if is_written => used.written = used.written.max(address.end()),
                    used if used.written == 0 => used.kept = used.kept.max(address.end()),
                    _ => {}
                }
            }
        }
    }
    Ok(uses)
}

/// The bytes that `slot` starts with, if it holds a cache that grows in place.
fn appended_to(runtime: &Runtime, slot: Slot) -> usize {
    let mut states = runtime.states.all.iter();
    let cache = states.find(|state| state.input.slot == slot && state.output.slot == slot);
    let address = cache.and_then(|cache| cache.address(cache.shape.as_ref()?).ok());
    address.map_or(0, |address| address.bytes)
}

/// Brings what `plan` reads to its site. If it `resumes`, what it has written is kept too.
pub(super) fn stage(memory: &mut Memory, plan: &Plan, resumes: bool) -> Result {
    plan.uses.iter().try_for_each(|&used| {
        let kept = if resumes { used.kept.max(used.written) } else { used.kept };
        memory.stage(plan.site, SlotUse { kept, ..used })
    })
}

/// Hands some of the launches of a staged plan to the accelerator.
#[expect(unsafe_code, reason = "vouches for the key under which commands are replayed")]
pub(super) fn launch(
    runtime: &mut Runtime,
    plan: &Plan,
    range: Range<usize>,
    kernels: &Kernels<'_, '_, '_>,
) -> Result {
    let Runtime { memory, progress, interrupt, statistics, .. } = runtime;
    let Some(accelerator) = memory.accelerator().map(Arc::clone) else { return Ok(()) };
    interrupt.check()?;
    progress.key.clear();
    progress.key.push(plan.id);
    progress.key.extend(plan.uses.iter().map(|used| memory.mirror_span(used.slot).pointer));
    let key = (range.len() == plan.launches.len()).then_some(&progress.key[..]);
    let is_within =
        |fork: &&PlannedFork| range.start <= fork.launches.start && fork.launches.end <= range.end;
    let forks = plan.forks.iter().filter(is_within);
    statistics.forks += forks.clone().count() as u64;

    let mut record = |recorder: &mut dyn Recorder| {
        let mut in_turn = |launches: &[Entity], recorder: &mut dyn Recorder| {
            launches.iter().try_for_each(|&kernel| {
                let origin = kernels.origin(kernel)?;
                recorder.begin_kernel(kernel.to_bits(), origin);
                kernels.tasks(kernel)?.record(memory, recorder).map_err(|error| origin.blame(error))
            })
        };
        let mut first = range.start;
        for PlannedFork { launches, fork, members } in forks.clone() {
            in_turn(&plan.launches[first..launches.start], recorder)?;
            let mut members = &members[..];
            for length in fork.lengths() {
                recorder.branch();
                in_turn(members.split_off(..length).unwrap_or_default(), recorder)?;
            }
            recorder.join();
            first = launches.end;
        }
        in_turn(&plan.launches[first..range.end], recorder)
    };
    let submission = Submission { key, is_timed: progress.is_timed };
    // SAFETY: the key has the plan and the address of each slot that it uses, which staging has
    // made large enough. Constants stay where they are for as long as the session.
    let launched = unsafe { accelerator.launch(submission, &mut record)? };
    progress.elapsed = launched.elapsed;
    statistics.replays += u64::from(launched.is_replayed);
    Ok(())
}

/// Waits for the accelerator before a step is committed, if anything depends on how it went: the
/// caller when the step `is_last`, or the state when a kernel may yet reject its data.
pub(super) fn confirm(runtime: &mut Runtime, is_last: bool) -> Result {
    let Some(accelerator) = runtime.memory.accelerator() else { return Ok(()) };
    let progress = &mut runtime.progress;
    let goes_on = match accelerator.pending() {
        Pending::Nothing => false,
        Pending::Work => !is_last || progress.is_shared,
        Pending::Checks => !is_last && runtime.states.all.is_empty(),
    };
    if !goes_on {
        accelerator.wait()?;
    }
    progress.unconfirmed = if goes_on { progress.unconfirmed + 1 } else { 0 };
    Ok(())
}

/// Makes the accelerator usable after `error`, and says if that may be an earlier step's.
#[cold]
pub(crate) fn recover(runtime: &mut Runtime, error: &mut Error, committed: u64) {
    let Some(accelerator) = runtime.memory.accelerator() else { return };
    let unconfirmed = std::mem::take(&mut runtime.progress.unconfirmed);
    if accelerator.wait().is_err() && unconfirmed > 0 {
        let confirmed = committed.saturating_sub(unconfirmed);
        error.add_note(format_args!("the device had confirmed {confirmed} of {committed} steps"));
    }
    accelerator.recover();
}

/// Waits for the steps of a call that has ended before its last.
pub(crate) fn settle(runtime: &mut Runtime, committed: u64) -> Result {
    let unconfirmed = runtime.progress.unconfirmed;
    let mut outcome = confirm(runtime, true);
    runtime.progress.unconfirmed = runtime.progress.unconfirmed.min(unconfirmed);
    if let Err(error) = &mut outcome {
        recover(runtime, error, committed);
    }
    outcome
}
