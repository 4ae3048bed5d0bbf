//! `stepwell profile`

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use stepwell::observe::{Profile, Profiler};
use stepwell::{Error, Result};

use crate::inputs::InputOptions;
use crate::options::ModelOptions;
use crate::progress;
use crate::stepper::{LengthOptions, Stepper};

#[derive(Args)]
pub(crate) struct Arguments {
    /// Print JSON in place of the tables: each operator's nanoseconds, arithmetic and bytes a step
    #[arg(long)]
    json: bool,
    /// Write the timeline as Chrome trace JSON, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Write a page with the timeline, the hottest kernels and the arena
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    length: LengthOptions,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    inputs: InputOptions,
}

pub(crate) fn profile(arguments: &Arguments, out: &mut impl Write) -> Result {
    let mut stepper =
        Stepper::new(arguments.model.open_with(Profiler::default())?, &arguments.inputs)?;
    let spinner = progress::spinner("profiling".into());
    stepper.step()?;
    let first = Profile::take(&mut stepper.session)?;
    stepper.warm_up()?;
    Profile::take(&mut stepper.session)?;
    stepper.measure(&arguments.length)?;
    let profile = Profile::take(&mut stepper.session)?;
    drop(spinner);

    if arguments.json {
        writeln!(out, "{}", by_operator(&profile))?;
    } else {
        let (total, scheduling) = (first.total(), first.scheduling());
        writeln!(out, "the first step took {total:.2?}, {scheduling:.2?} of it scheduling")?;
        write!(out, "after warming up, {profile}")?;
    }
    if let Some(path) = &arguments.trace {
        save(path, |file| profile.write_trace(file))?;
    }
    if let Some(path) = &arguments.html {
        save(path, |file| profile.write_html(&arguments.model.path().to_string_lossy(), file))?;
    }
    Ok(())
}

fn by_operator(profile: &Profile) -> serde_json::Value {
    let steps = profile.steps.max(1);
    let operators = profile.operators().into_iter().map(|totals| {
        let [ns, flops, bytes] =
            [totals.time.as_nanos() as u64, totals.work.flops, totals.work.bytes]
                .map(|total| total / steps);
        (totals.operator, serde_json::json!({ "ns": ns, "flops": flops, "bytes": bytes }))
    });
    operators.collect()
}

fn save(path: &Path, write: impl FnOnce(&mut BufWriter<File>) -> Result) -> Result {
    let save = || {
        let mut file = BufWriter::new(File::create(path)?);
        write(&mut file)?;
        Ok(file.flush()?)
    };
    save().map_err(|error: Error| error.context(path.display()))
}
