//! `stepwell bench`

use std::io::Write;
use std::time::Instant;

use clap::Args;
use stepwell::Result;

use crate::inputs::InputOptions;
use crate::options::ModelOptions;
use crate::progress;
use crate::stepper::{LengthOptions, Stepper};

#[derive(Args)]
pub(crate) struct Arguments {
    /// Print JSON, with times in nanoseconds
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    length: LengthOptions,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    inputs: InputOptions,
}

pub(crate) fn bench(arguments: &Arguments, out: &mut impl Write) -> Result {
    let start = Instant::now();
    let opened = arguments.model.open()?;
    let load = start.elapsed();
    let mut stepper = Stepper::new(opened, &arguments.inputs)?;

    let spinner = progress::spinner("measuring".into());
    let first = stepper.step()?;
    stepper.warm_up()?;
    let mut times = stepper.measure(&arguments.length)?;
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
