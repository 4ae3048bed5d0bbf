//! The one resource that the built-in systems share. Users' systems cannot name it.

use std::ops::Range;
use std::sync::Arc;

use bevy_ecs::prelude::*;
use stepwell_components::accelerator::RawStream;
use stepwell_components::device::{Device, DeviceRuntime};
use stepwell_components::entities::Shape;
use stepwell_components::kernel::Resizer;
use stepwell_components::memory::{Memory, Slot};
use stepwell_components::program::{Program, Site};
use stepwell_components::task::Draw;
use stepwell_components::{DType, Error, Layout, Result, catch_panic, error};

use crate::actors::{Slotted, Stop};
use crate::brevity::Effort;
use crate::control::Interrupt;
use crate::executor::Executors;
use crate::pipeline::Pipeline;
use crate::plan::PlanCache;
use crate::stages::offload::Progress;
use crate::state::States;

/// How a segment that needs a new plan is planned and launched. Results are the same under each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Strategy {
    /// `Pipeline` for the segments where measured times say that it pays and memory allows, else `Step`.
    #[default]
    Auto,
    /// Plans the whole segment, then launches it.
    Step,
    /// Infers and resizes later kernels on a thread of their own, while earlier ones launch.
    Pipeline,
}

/// What a scheduler is built with.
#[derive(Clone)]
pub struct Settings {
    /// The host, then the session's device if that is another.
    pub devices: Vec<(Device, Arc<dyn DeviceRuntime>)>,
    /// The caller's stream on the device, if that is an accelerator.
    pub stream: Option<RawStream>,
    /// The most threads that a step uses, or one a core.
    pub threads: Option<usize>,
    /// How new plans are made.
    pub strategy: Strategy,
    /// The most bytes of plans to keep besides the current ones.
    pub plan_cache_bytes: usize,
    /// The most bytes of tensors, not counting weights.
    pub memory_limit: usize,
    /// The seed of random operators.
    pub seed: u64,
}

/// Counts of a session's scheduling work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Times that a segment's plan was current or cached.
    pub plan_hits: u64,
    /// Times that one had to be made.
    pub plan_misses: u64,
    /// How many of those were made on the resize thread.
    pub pipelined: u64,
    /// Kernels resized.
    pub resizes: u64,
    /// Forks whose streams ran side by side.
    pub forks: u64,
    /// Segments that an accelerator ran with one call, such as that of a CUDA graph.
    pub replays: u64,
}

/// Where a session's memory is, in bytes. Weights belong to the model, and are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryReport {
    /// The arena, and the device's if there is one.
    pub arena: usize,
    /// The most that is live in the arena at once under the current plans.
    pub peak_live: usize,
    /// Carried state, with its room to grow.
    pub state: usize,
    /// Outputs, and tensors that pass between segments or iterations.
    pub slots: usize,
    /// Cached plans.
    pub plan_cache: usize,
    /// Copied so far because a buffer with live contents had to grow.
    pub moved: usize,
}

/// The schedule that the step needs next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Plan,
    Launch,
    End,
    /// None: the first has run the whole step.
    Done,
}

/// An input as the caller gave it.
#[derive(Default)]
pub(crate) struct Given {
    /// None if it was not given.
    pub dtype: Option<DType>,
    pub shape: Shape,
    pub layout: Layout,
}

/// The entities that changed while the current plan was being made.
#[derive(Default)]
pub(crate) struct Changes {
    /// Whether everything counts as changed, because there is no earlier plan to build on.
    pub everything: bool,
    epoch: u32,
    stamps: Vec<u32>,
}

impl Changes {
    pub(crate) fn new(entities: usize) -> Self {
        Self { stamps: vec![0; entities], ..Self::default() }
    }

    /// If the epoch wraps around, old marks only cause work that was not needed.
    pub(crate) fn start(&mut self, everything: bool) {
        (self.everything, self.epoch) = (everything, self.epoch.wrapping_add(1));
    }

    #[inline]
    pub(crate) fn mark(&mut self, entity: Entity) {
        self.stamps[entity.index_u32() as usize] = self.epoch;
    }

    #[inline]
    pub(crate) fn has(&self, entity: Entity) -> bool {
        self.stamps[entity.index_u32() as usize] == self.epoch
    }

    pub(crate) fn entities(&self) -> usize {
        self.stamps.len()
    }
}

/// An output or a pinned tensor.
pub(crate) struct Returned {
    pub tensor: Slotted,
    /// The slot to lend a caller's memory to: the tensor's own, or one that Collect copies to.
    pub loan: Slot,
}

/// A session's memory, and the progress of its step.
#[derive(Resource)]
pub struct Runtime {
    pub(crate) phase: Phase,
    pub(crate) failure: Option<Error>,
    /// The position on the route.
    pub(crate) cursor: usize,
    /// The segment at that position.
    pub(crate) segment: Entity,
    /// Its kernels that are being planned: all, unless they come from the pipeline in parts.
    pub(crate) window: Range<usize>,
    /// Its launches that have run already.
    pub(crate) launched: usize,
    /// The key of the plan that it needs.
    pub(crate) key: Vec<u64>,
    /// Whether Infer to Record have a plan to make, as opposed to one having been restored.
    pub(crate) planning: bool,
    /// Whether the caller has sized the arena, which then grows only if no placement fits.
    pub(crate) is_reserved: bool,
    pub(crate) changes: Changes,
    /// The segment's forks that Allocate has kept apart, for Record.
    pub(crate) forks: Vec<Range<usize>>,

    pub(crate) route: Vec<Stop>,
    /// For each stop, the last attempt that reached it.
    pub(crate) visited: Vec<u64>,
    /// The steps begun, failed ones included.
    pub(crate) attempt: u64,
    /// The length of a call that is beginning.
    pub(crate) new_call: Option<u64>,
    pub(crate) data_prepare: Entity,
    pub(crate) loop_count: Entity,
    pub(crate) given: Vec<Given>,
    pub(crate) returned: Vec<Returned>,
    /// The outputs that Collect must copy to the caller's memory.
    pub(crate) copied_outputs: Vec<usize>,
    pub(crate) states: States,

    pub(crate) program: Arc<Program>,
    pub(crate) memory: Memory,
    pub(crate) executors: Executors,
    pub(crate) progress: Progress,
    /// For per-shape kernels.
    pub(crate) host_resizer: Resizer,
    pub(crate) cache: PlanCache,
    pub(crate) pipeline: Pipeline,
    pub(crate) strategy: Strategy,
    /// Whether an added system must see each iteration of a loop.
    pub(crate) is_watched: bool,
    pub(crate) interrupt: Interrupt,
    pub(crate) effort: Effort,
    pub(crate) draw: Draw,
    pub(crate) statistics: Statistics,
}

impl Runtime {
    /// Does one system's work, unless the step has failed. An error or a panic fails the step.
    #[inline]
    pub(crate) fn attempt(&mut self, work: impl FnOnce(&mut Self) -> Result) {
        if self.failure.is_none()
            && let Err(error) = catch_panic(|| work(self))
        {
            self.fail(error);
        }
    }

    #[cold]
    pub(crate) fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.phase = Phase::End;
    }

    /// Whether the kernels at `site` run on an accelerator.
    #[inline]
    pub(crate) fn is_offloaded(&self, site: Site) -> bool {
        site == Site::Device && self.memory.accelerator().is_some()
    }

    /// Whether the step has reached the actor at `position`. Inputs and constants have none.
    pub(crate) fn has_reached(&self, position: Option<usize>) -> bool {
        position.is_none_or(|position| self.visited[position] == self.attempt)
    }

    /// Makes `slot` at least `bytes` long. Only carried state keeps its contents.
    #[inline]
    pub(crate) fn reserve(&mut self, slot: Slot, bytes: usize) -> Result {
        if self.memory.capacity(slot) >= bytes { Ok(()) } else { self.grow(slot, bytes, 0) }
    }

    #[cold]
    pub(crate) fn grow(&mut self, slot: Slot, bytes: usize, keep: usize) -> Result {
        if self.memory.is_lent(slot) {
            return Err(self.too_small(slot, bytes));
        }
        if self.states.grow(&mut self.memory, slot, bytes)? {
            return Ok(());
        }
        // What has grown once tends to grow again, as a decoder's scores do with each token.
        let room = if self.memory.capacity(slot) > 0 { bytes / 16 } else { 0 };
        let padded = (bytes + room).min(self.memory.headroom(slot)).max(bytes);
        self.memory.reallocate(slot, padded, keep)
    }

    pub(crate) fn too_small(&self, loan: Slot, bytes: usize) -> Error {
        let mut outputs = self.returned.iter().zip(&self.program.outputs);
        let name = outputs
            .find(|(returned, _)| returned.loan == loan)
            .map_or("", |(_, (port, _))| &port.name);
        let capacity = self.memory.capacity(loan);
        error!(Invalid, "output '{name}' needs {bytes} bytes, but its buffer has {capacity}")
    }
}

/// Turns a failed look-up into the step's error.
pub(crate) trait Present<T> {
    fn present(self) -> Result<T>;
}

impl<T, E> Present<T> for Result<T, E> {
    #[inline(always)]
    fn present(self) -> Result<T> {
        self.map_err(|_| missing())
    }
}

#[cold]
pub(crate) fn missing() -> Error {
    error!(System, "a system has removed an entity or a component that the engine needs")
}
