//! The `stepwell` command. It exits with 0 when done, 1 if a model, an input or a check failed,
//! and 2 on wrong usage.
#![forbid(unsafe_code)]

mod batches;
mod commands;
mod inputs;
mod observers;
mod options;
mod progress;
mod stepper;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

use crate::commands::{bench, check, devices, inspect, profile, run};

/// Runs, checks, times and inspects ONNX and MindIR models.
#[derive(Parser)]
#[command(name = "stepwell", version)]
enum Command {
    /// Run a model and summarise its outputs
    Run(run::Arguments),
    /// Compare models in the ONNX model-zoo layout with their expected outputs
    Check(check::Arguments),
    /// Measure a model's latency
    Bench(bench::Arguments),
    /// Show a model's inputs, outputs, kernels and memory
    Inspect(inspect::Arguments),
    /// Time a model by stage, operator and kernel
    Profile(profile::Arguments),
    /// List the device runtimes
    Devices,
}

fn main() -> ExitCode {
    let out = &mut std::io::stdout().lock();
    let outcome = match Command::parse() {
        Command::Run(arguments) => run::run(&arguments, out),
        Command::Check(arguments) => check::check(&arguments, out),
        Command::Bench(arguments) => bench::bench(&arguments, out),
        Command::Inspect(arguments) => inspect::inspect(&arguments, out),
        Command::Profile(arguments) => profile::profile(&arguments, out),
        Command::Devices => devices::devices(out),
    };
    match outcome.and_then(|()| Ok(out.flush()?)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if is_broken_pipe(&error) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Whether the reader of the output has left, as `head` does. That deserves no message.
fn is_broken_pipe(error: &stepwell::Error) -> bool {
    let cause =
        std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<std::io::Error>());
    cause.is_some_and(|cause| cause.kind() == std::io::ErrorKind::BrokenPipe)
}
