//! Infer and Resize on the resize thread, ahead of the launches.
//!
//! The thread has a second world of the same program, and runs the same two systems on it, one
//! window of kernels at a time. It sends a snapshot of each window, which the step's thread
//! installs, allocates and launches while the next is being made.

use std::collections::VecDeque;
use std::mem::swap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use bevy_ecs::prelude::*;
use bevy_ecs::system::SystemState;

use stepwell_components::entities::{Shape, Value};

use stepwell_components::program::Site;
use stepwell_components::{Layout, Result, ensure};

use crate::actors::Segment;
use crate::plan::{Planned, Snapshot};
use crate::resize_actor::{ResizeActor, Ticket};
use crate::runtime::{Present, Runtime, Settings, Strategy, missing};
use crate::stages::{self, infer};

/// With this many windows, the first one's resize and the last one's launch, which overlap
/// nothing, are a small part of the whole.
const WINDOWS: usize = 24;

/// What the pipeline costs for each segment and for each kernel, with a margin.
const START_COST: Duration = Duration::from_micros(150);
const KERNEL_COST: Duration = Duration::from_nanos(600);

/// With room for this many more of a segment's last arena, the memory limit is far off.
const AMPLE_ARENAS: usize = 64;

/// How long a segment's last new plan took to infer and resize, and to launch.
#[derive(Clone, Copy, Default)]
pub(crate) struct Timing {
    pub resize: Duration,
    pub launch: Duration,
    /// Whether a kernel has used the other cores, which then have no time for the resize thread.
    pub is_threaded: bool,
}

impl Timing {
    fn favours_pipeline(&self, kernels: usize) -> bool {
        let saved = self.resize.min(self.launch);
        let needed = if self.is_threaded { self.launch / 2 } else { Duration::ZERO };
        saved > needed + START_COST + KERNEL_COST * kernels as u32
    }
}

/// One window, as the resize thread left it.
struct Piece {
    window: Range<usize>,
    snapshot: Snapshot,
    resizes: u64,
    time: Duration,
}

/// The resize thread's world.
struct Shadow {
    world: World,
    schedule: Schedule,
    planned: SystemState<Planned<'static, 'static>>,
    /// What the last segment's imports replaced. It belongs to this world's plans of other
    /// segments, which may differ from the cached ones that the step is using.
    displaced: Vec<Imported>,
}

type Imported = (Entity, Shape, Layout, Value);

impl Shadow {
    fn begin(&mut self, segment: Entity, key: Vec<u64>, mut imports: Vec<Imported>) -> Result {
        let mut planned = self.planned.get_mut(&mut self.world).present()?;
        for (tensor, shape, layout, value) in self.displaced.iter_mut().chain(&mut imports) {
            let mut own = planned.tensors.get_mut(*tensor).present()?;
            swap(&mut *own.0, shape);
            swap(&mut *own.1, layout);
            swap(&mut *own.2, value);
        }
        self.displaced = imports;
        self.world.resource_scope(|world, mut runtime: Mut<'_, Runtime>| {
            (runtime.segment, runtime.key, runtime.failure) = (segment, key, None);
            infer::begin_plan(&mut runtime, &mut *world.get_mut(segment).ok_or_else(missing)?);
            Ok(())
        })
    }

    fn resize(&mut self, window: Range<usize>) -> Result<Piece> {
        let (start, mut runtime) = (Instant::now(), self.world.resource_mut::<Runtime>());
        ensure!(runtime.failure.is_none(), Cancelled, "an earlier window failed");
        (runtime.window, runtime.statistics.resizes) = (window.clone(), 0);
        self.schedule.run(&mut self.world);
        let (time, runtime) = (start.elapsed(), self.world.resource::<Runtime>());
        runtime.failure.clone().map_or(Ok(()), Err)?;

        let (segment, resizes) = (runtime.segment, runtime.statistics.resizes);
        let mut segment = self.world.get_mut::<Segment>(segment).ok_or_else(missing)?;
        segment.plan.is_complete = window.end == segment.kernels.len();
        let kernels = segment.kernels[window.clone()].to_vec();
        let snapshot = self.planned.get_mut(&mut self.world).present()?.snapshot(&kernels)?;
        Ok(Piece { window, snapshot, resizes, time })
    }
}

/// A session's resize thread, which starts on first need, and the windows that it owes.
pub(crate) struct Pipeline {
    settings: Settings,
    actor: Option<ResizeActor>,
    shadow: Option<Arc<Mutex<Shadow>>>,
    /// The mutex only makes it `Sync`, and is never locked.
    tickets: Mutex<VecDeque<Ticket<Piece>>>,
    /// Whether the current plan comes from the resize thread.
    pub is_active: bool,
    /// When the stage that is being timed for `Auto` began.
    pub clock: Option<Instant>,
}

impl Pipeline {
    pub(crate) fn new(settings: &Settings) -> Self {
        let (settings, tickets) = (settings.clone(), Mutex::default());
        Self { settings, actor: None, shadow: None, tickets, is_active: false, clock: None }
    }

    pub(crate) fn actor(&mut self) -> Result<&ResizeActor> {
        let actor = match self.actor.take().filter(ResizeActor::is_running) {
            Some(actor) => actor,
            None => {
                self.shadow = None;
                ResizeActor::spawn()?
            }
        };
        Ok(self.actor.insert(actor))
    }

    fn tickets(&mut self) -> &mut VecDeque<Ticket<Piece>> {
        self.tickets.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// Ends the current plan. The thread skips the windows that it has not begun.
    #[inline]
    pub(crate) fn finish(&mut self) {
        if self.is_active {
            self.tickets().clear();
        }
        (self.is_active, self.clock) = (false, None);
    }

    /// Frees the second world.
    pub(crate) fn trim(&mut self) {
        self.shadow = None;
    }
}

/// The pipeline cannot pack the arena, and measured times must not decide whether a step fits.
fn can_spare_memory(runtime: &Runtime, segment: &Segment) -> bool {
    let is_ample = runtime.memory.spare() / AMPLE_ARENAS >= segment.plan.arena_bytes;
    is_ample && !segment.needs_packing && !runtime.is_reserved
}

/// Decides how the segment's new plan is made, and if it is by the pipeline, starts that.
pub(crate) fn start(
    runtime: &mut Runtime,
    segment: &mut Segment,
    planned: &Planned<'_, '_>,
) -> Result {
    // An accelerator's launches overlap the host's work by themselves.
    if runtime.is_offloaded(segment.plan.site) {
        return Ok(());
    }
    let kernels = segment.kernels.len();
    let may_choose = runtime.strategy == Strategy::Auto
        && runtime.executors[Site::Host].resizer.threads > 1
        && kernels >= 4;
    let is_wanted = runtime.strategy == Strategy::Pipeline
        || may_choose
            && segment.timing.favours_pipeline(kernels)
            && can_spare_memory(runtime, segment);
    if may_choose {
        (segment.timing.resize, segment.timing.launch) = Default::default();
        runtime.pipeline.clock = Some(Instant::now());
    }
    if !is_wanted {
        return Ok(());
    }

    let import = |tensor: Entity| {
        let (shape, layout, value, _) = planned.tensors.get(tensor).present()?;
        Ok((tensor, shape.clone(), layout.clone(), value.clone()))
    };
    let imports =
        segment.imports.iter().map(|found| import(found.tensor)).collect::<Result<Vec<_>>>()?;
    let mut beginning = Some((runtime.segment, segment.plan.key.clone(), imports));
    let (actor, shadow) = (runtime.pipeline.actor()?.clone(), shadow(runtime)?);
    let length = kernels.div_ceil(WINDOWS);
    for first in (0..kernels).step_by(length) {
        let (shadow, beginning) = (Arc::clone(&shadow), beginning.take());
        runtime.pipeline.tickets().push_back(actor.submit(move || {
            let mut shadow = shadow.lock().unwrap_or_else(PoisonError::into_inner);
            beginning
                .map_or(Ok(()), |(segment, key, imports)| shadow.begin(segment, key, imports))?;
            shadow.resize(first..kernels.min(first + length))
        }));
    }
    runtime.pipeline.is_active = true;
    runtime.statistics.pipelined += 1;
    Ok(())
}

fn shadow(runtime: &mut Runtime) -> Result<Arc<Mutex<Shadow>>> {
    let pipeline = &mut runtime.pipeline;
    if pipeline.shadow.is_none() {
        let mut world = crate::spawn::world(&runtime.program, &pipeline.settings)?;
        let mut schedule = stages::serial_schedule();
        schedule.add_systems((infer::infer_shapes, stages::resize::resize).chain());
        let planned = SystemState::new(&mut world);
        pipeline.shadow =
            Some(Arc::new(Mutex::new(Shadow { world, schedule, planned, displaced: Vec::new() })));
    }
    pipeline.shadow.clone().ok_or_else(missing)
}

/// Waits for the next window, and puts it in the world.
pub(crate) fn install(
    runtime: &mut Runtime,
    segment: &mut Segment,
    planned: &mut Planned<'_, '_>,
) -> Result {
    let mut piece = runtime.pipeline.tickets().pop_front().ok_or_else(missing)?.wait()?;
    planned.exchange(&segment.kernels[piece.window.clone()], &mut piece.snapshot)?;
    runtime.window = piece.window;
    runtime.statistics.resizes += piece.resizes;
    segment.timing.resize += piece.time;
    Ok(())
}
