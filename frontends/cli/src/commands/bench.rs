//! `stepwell bench`

use std::io::Write;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use clap::Args;
use stepwell::Result;

use crate::inputs::{InputOptions, views};
use crate::options::{ModelOptions, seconds};
use crate::progress;

/// Enough to make and cache a plan for each set of inputs, and to touch the memory.
const WARM_UP_ROUNDS: usize = 2;
const LEAST_STEPS: usize = 5;

#[derive(Args)]
pub(crate) struct Arguments {
    /// Print JSON, with times in nanoseconds
    #[arg(long)]
    json: bool,
    /// How long to measure for
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "1")]
    seconds: Duration,
    /// Measure this many steps instead
    #[arg(long, value_name = "N", conflicts_with = "seconds")]
    steps: Option<NonZeroUsize>,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    inputs: InputOptions,
}

pub(crate) fn bench(arguments: &Arguments, out: &mut impl Write) -> Result {
    let start = Instant::now();
    let (mut session, carried) = arguments.model.open()?;
    let load = start.elapsed();
    let sets = arguments.inputs.read(session.model().inputs(), &carried)?;
    let mut turns = sets.iter().cycle().enumerate();
    let mut step = || {
        let (number, set) = turns.next().expect("there is a set of inputs");
        let start = Instant::now();
        session.run(views(set, &carried, number == 0)).map(|_| start.elapsed())
    };

    let spinner = progress::spinner("measuring".into());
    let first = step()?;
    (1..WARM_UP_ROUNDS * sets.len()).try_for_each(|_| step().map(drop))?;
    let (mut times, mut total) = (Vec::new(), Duration::ZERO);
    let is_done = |count, total| {
        arguments.steps.map_or(count >= LEAST_STEPS && total >= arguments.seconds, |steps| {
            count >= steps.get()
        })
    };
    while !is_done(times.len(), total) {
        times.push(step()?);
        total += times[times.len() - 1];
    }
    drop(spinner);

    times.sort_unstable();
    let (steps, median, p99) = (times.len(), times[times.len() / 2], times[times.len() * 99 / 100]);
    if arguments.json {
        let [load, first, least, median, p99] =
            [load, first, times[0], median, p99].map(|time| time.as_nanos() as u64);
        let report = serde_json::json!({
            "load_ns": load, "first_ns": first, "steps": steps,
            "min_ns": least, "median_ns": median, "p99_ns": p99,
        });
        return Ok(writeln!(out, "{report}")?);
    }
    Ok(writeln!(
        out,
        "median {median:.3?}, p99 {p99:.3?} over {steps} steps; \
         load {load:.1?}, first step {first:.1?}"
    )?)
}
