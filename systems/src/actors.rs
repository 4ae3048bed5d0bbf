//! The components of actors: the stops on a step's route, and its two ends.

use std::ops::Range;

use bevy_ecs::prelude::*;
use stepwell_components::memory::{Address, Slot};
use stepwell_components::port::Port;
use stepwell_components::program::{Import, LoopDef, Site};
use stepwell_components::{DType, Dims};

use crate::pipeline::Timing;
use crate::plan::Plan;

/// A stop on the route.
#[derive(Clone, Copy)]
pub(crate) enum Stop {
    Segment(Entity),
    Entrance(Entity),
    /// The exit of the loop with this entrance.
    Exit(Entity),
}

/// The position on the route of the actor that gives a tensor its shape.
#[derive(Component, Clone, Copy)]
pub struct Owner(pub(crate) Option<usize>);

/// An actor that plans and launches a run of kernels whose shapes are all known before the first.
#[derive(Component)]
pub struct Segment {
    pub(crate) position: usize,
    pub(crate) kernels: Vec<Entity>,
    pub(crate) imports: Vec<Import<Entity>>,
    pub(crate) forks: Vec<Range<usize>>,
    /// The loop whose whole body this is, if the values that it hands on steer nothing.
    pub(crate) turns_inside: Option<Entity>,
    /// Whether a kernel has been heavy enough that running it beside others might pay.
    pub(crate) has_serial_work: bool,
    pub(crate) plan: Plan,
    pub(crate) timing: Timing,
    /// Whether its last new plan would waste much of the arena if it were not packed.
    pub(crate) needs_packing: bool,
}

impl Segment {
    /// Its position among the actors of a step.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Where its kernels run.
    pub fn site(&self) -> Site {
        self.plan.site
    }

    /// Its kernels, in execution order.
    pub fn kernels(&self) -> &[Entity] {
        &self.kernels
    }

    /// The kernels that its current plan launches, in order.
    pub fn launches(&self) -> &[Entity] {
        &self.plan.launches
    }
}

/// A tensor that has a slot of its own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slotted {
    pub entity: Entity,
    pub slot: Slot,
    pub dtype: DType,
}

/// The actor that starts a loop, and holds its progress.
#[derive(Component)]
pub(crate) struct LoopEntrance {
    pub def: LoopDef<Slotted>,
    /// Its own position on the route.
    pub position: usize,
    pub trips: i64,
    /// The iterations that have finished.
    pub finished: i64,
    /// Whether the last of them was the loop's last.
    pub ended: bool,
    /// Where the body left its condition.
    pub again: Address,
    /// The shape and address of each scanned element.
    pub elements: Vec<(Dims, Address)>,
}

/// The actor that checks and binds a step's inputs.
#[derive(Component)]
pub(crate) struct DataPrepare {
    pub inputs: Vec<(Port, Slotted)>,
}

/// The actor that counts steps, and decides whether another follows.
#[derive(Component, Clone, Copy, Debug, Default)]
pub struct LoopCount {
    pub(crate) current: u64,
    pub(crate) total: u64,
    pub(crate) wanted: u64,
    /// Whether the two counts include a step that is not yet committed.
    pub(crate) provisional: bool,
}

impl LoopCount {
    /// The steps finished in this call.
    pub fn current(&self) -> u64 {
        self.current
    }

    /// The steps finished in this session.
    pub fn total(&self) -> u64 {
        self.total
    }

    /// Makes the running step the last of this call. It still finishes.
    pub fn stop(&mut self) {
        self.wanted = 0;
    }

    pub(crate) fn goes_again(&self) -> bool {
        self.current < self.wanted
    }
}
