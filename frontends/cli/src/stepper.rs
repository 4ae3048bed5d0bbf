//! Runs a model over and over on the inputs from the command line, for timing it.

use std::hint::black_box;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use clap::Args;
use stepwell::{Result, Session};

use crate::inputs::{InputOptions, Named, views};
use crate::options::seconds;

/// Enough to make and cache a plan for each set of inputs, and to touch the memory.
const WARM_UP_ROUNDS: usize = 2;
const LEAST_STEPS: usize = 5;

#[derive(Args)]
pub(crate) struct LengthOptions {
    /// How long to measure for
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "1")]
    seconds: Duration,
    /// Measure this many steps instead
    #[arg(long, value_name = "N", conflicts_with = "seconds")]
    steps: Option<NonZeroUsize>,
    /// Wait this long before each measured step, as a program that handles a live stream does
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pause: Option<Duration>,
}

pub(crate) struct Stepper<'a> {
    pub session: Session,
    carried: Vec<&'a str>,
    sets: Vec<Named>,
    steps: usize,
}

impl<'a> Stepper<'a> {
    pub(crate) fn new(
        (session, carried): (Session, Vec<&'a str>),
        inputs: &InputOptions,
    ) -> Result<Self> {
        let sets = inputs.read(session.model(), &carried)?;
        Ok(Self { session, carried, sets, steps: 0 })
    }

    /// Runs a step on the next set of inputs, and returns its time.
    pub(crate) fn step(&mut self) -> Result<Duration> {
        let inputs =
            views(&self.sets[self.steps % self.sets.len()], &self.carried, self.steps == 0);
        self.steps += 1;
        let start = Instant::now();
        let outputs = self.session.run(inputs)?;
        // A caller looks at its outputs, but would leave carried ones on their device.
        if self.carried.is_empty() {
            outputs.iter().for_each(|output| _ = black_box(output));
        }
        Ok(start.elapsed())
    }

    pub(crate) fn warm_up(&mut self) -> Result {
        (self.steps..WARM_UP_ROUNDS * self.sets.len()).try_for_each(|_| self.step().map(drop))
    }

    /// The time of each step, for as long as `length` says.
    pub(crate) fn measure(&mut self, length: &LengthOptions) -> Result<Vec<Duration>> {
        let (mut times, mut total) = (Vec::new(), Duration::ZERO);
        let is_done = |count, total| match length.steps {
            Some(steps) => count >= steps.get(),
            None => count >= LEAST_STEPS && total >= length.seconds,
        };
        while !is_done(times.len(), total) {
            let pause = length.pause.inspect(|&pause| std::thread::sleep(pause));
            times.push(self.step()?);
            total += times[times.len() - 1] + pause.unwrap_or_default();
        }
        Ok(times)
    }
}
