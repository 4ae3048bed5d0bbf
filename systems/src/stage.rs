//! The stages of a step, and the positions around them.

use bevy_ecs::prelude::*;

/// The stages of a step, in order.
#[derive(SystemSet, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stage {
    /// Checks and binds the inputs, and finds the first segment's plan. Once a step.
    Prepare,
    /// Infers the shapes that changed. This and the next three fire whenever a segment's plan
    /// changes, and under the pipeline once for each window of its kernels.
    Infer,
    /// Lets each changed kernel pick its variant, layouts, workspace and block count.
    Resize,
    /// Turns lifetimes into addresses.
    Allocate,
    /// Points each kernel's tasks at those addresses.
    Record,
    /// Runs the tasks. This and the next fire for each segment or window, in each iteration.
    Launch,
    /// Reads steering values, turns loops, and finds the next segment's plan.
    Route,
    /// Hands the outputs over. Once a step.
    Collect,
    /// Counts the step. State is committed after every system of this stage has succeeded.
    Count,
}

impl Stage {
    /// Every stage, in order.
    pub const ALL: [Self; 9] = {
        use Stage::*;
        [Prepare, Infer, Resize, Allocate, Record, Launch, Route, Collect, Count]
    };

    /// Before the stage's own systems.
    pub const fn before(self) -> Position {
        Position { stage: self, rank: 0 }
    }

    /// After the stage's own systems, and after those that were added in it.
    pub const fn after(self) -> Position {
        Position { stage: self, rank: 2 }
    }
}

/// Where a system runs. A [`Stage`] itself stands for right after that stage's own systems.
/// Systems at one position run in the order in which they were added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub(crate) stage: Stage,
    rank: u8,
}

impl From<Stage> for Position {
    fn from(stage: Stage) -> Self {
        Self { stage, rank: 1 }
    }
}
