//! Times the stages of a step.

use std::ops::Range;
use std::time::{Duration, Instant};

use bevy_ecs::prelude::*;

use crate::{Engine, Plugin, Stage};

/// Adds up each stage's time in a session's [`StageTimes`].
///
/// A stage's time runs from the end of the one before it, so it includes the systems that were
/// added around it before this plugin, and one reading of the clock. Like any system at
/// [`Stage::Launch`], this keeps loops from turning inside that stage.
#[derive(Clone, Copy, Debug, Default)]
pub struct StageClock;

impl Plugin for StageClock {
    fn build(self, engine: &mut Engine) {
        engine.add_setup(|world| _ = world.init_resource::<StageTimes>());
        engine.add_system(Stage::Prepare.before(), |mut times: ResMut<'_, StageTimes>| {
            times.latest.end = Instant::now();
        });
        for stage in Stage::ALL {
            engine.add_system(stage.after(), move |mut times: ResMut<'_, StageTimes>| {
                times.end(stage)
            });
        }
    }
}

/// The time that each stage has taken.
#[derive(Resource, Clone, Debug)]
pub struct StageTimes {
    totals: [(Duration, u64); Stage::ALL.len()],
    latest: Range<Instant>,
}

impl Default for StageTimes {
    fn default() -> Self {
        Self { totals: Default::default(), latest: Instant::now()..Instant::now() }
    }
}

impl StageTimes {
    /// The time spent in `stage`.
    pub fn time(&self, stage: Stage) -> Duration {
        self.totals[stage as usize].0
    }

    /// How often `stage` has fired.
    pub fn firings(&self, stage: Stage) -> u64 {
        self.totals[stage as usize].1
    }

    /// When the stage that ended last began and ended.
    pub fn latest(&self) -> Range<Instant> {
        self.latest.clone()
    }

    fn end(&mut self, stage: Stage) {
        self.latest = self.latest.end..Instant::now();
        let (time, firings) = &mut self.totals[stage as usize];
        (*time, *firings) = (*time + (self.latest.end - self.latest.start), *firings + 1);
    }
}
