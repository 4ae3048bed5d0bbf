//! The options that say how a model is run.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::{Args, ValueEnum};
use stepwell::cpu::InstructionSet;
use stepwell::cuda::Precision;
use stepwell::{Device, Engine, Plugin, Port, Result, Session, SessionOptions, Strategy, error};

use crate::observers::ObserverOptions;
use crate::progress;

#[derive(Clone, Copy, ValueEnum)]
enum StrategyName {
    /// Whichever measures faster
    Auto,
    /// Plan a segment, then launch it
    Step,
    /// Plan later kernels while earlier ones launch
    Pipeline,
}

#[derive(Args)]
#[command(next_help_heading = "Engine")]
pub(crate) struct EngineOptions {
    /// The most threads to use [default: one a core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// The device to run on
    #[arg(long, value_name = "NAME[:N]", default_value = "cpu")]
    device: Device,
    /// The CPU's instruction set, as `devices` lists them [default: the fastest]
    #[arg(long, value_name = "NAME")]
    isa: Option<InstructionSet>,
    /// Let a GPU round the factors of large f32 products and convolutions to 11 bits
    #[arg(long)]
    tf32: bool,
    /// Do not fold constants or fuse operators
    #[arg(long)]
    no_optimize: bool,
    /// How plans for new shapes are made
    #[arg(long, value_enum, default_value = "auto")]
    strategy: StrategyName,
    /// The most memory for tensors, not counting weights
    #[arg(long, value_name = "BYTES")]
    memory_limit: Option<usize>,
    /// The most memory for cached plans
    #[arg(long, value_name = "BYTES", default_value_t = SessionOptions::default().plan_cache_bytes)]
    plan_cache: usize,
    /// The seed of random operators [default: a new one each time]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Fail if a model runs for longer than this, not counting its loading
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    #[command(flatten)]
    observers: ObserverOptions,
}

pub(crate) fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().map_err(|_| "expected a number of seconds")?;
    Duration::try_from_secs_f64(seconds).map_err(|error| error.to_string())
}

impl EngineOptions {
    /// Loads and compiles a model.
    pub(crate) fn open(&self, path: &Path) -> Result<Session> {
        self.open_with(path, |_: &mut Engine| {})
    }

    fn open_with(&self, path: &Path, plugin: impl Plugin) -> Result<Session> {
        let engine =
            self.isa.map_or_else(Engine::new, |isa| Engine::new().with_instruction_set(isa));
        let engine = if self.tf32 { engine.with_cuda_precision(Precision::Tf32) } else { engine };
        let options = SessionOptions {
            device: self.device.clone(),
            stream: None,
            threads: self.threads.map(usize::from),
            optimize: !self.no_optimize,
            strategy: match self.strategy {
                StrategyName::Auto => Strategy::Auto,
                StrategyName::Step => Strategy::Step,
                StrategyName::Pipeline => Strategy::Pipeline,
            },
            plan_cache_bytes: self.plan_cache,
            memory_limit: self.memory_limit,
            seed: self.seed,
        };
        let model = self.observers.load(engine, |engine| engine.with_plugin(plugin).load(path))?;
        let mut session = model.session_with(options)?;
        self.start_clock(&mut session);
        Ok(session)
    }

    /// Starts the timeout again.
    pub(crate) fn start_clock(&self, session: &mut Session) {
        session.set_deadline(self.timeout.and_then(|timeout| Instant::now().checked_add(timeout)));
    }
}

/// A model, with what is carried and pinned in it.
#[derive(Args)]
pub(crate) struct ModelOptions {
    /// An ONNX or MindIR file
    model: PathBuf,
    /// Feed an output back as an input from each step to the next
    #[arg(long, value_name = "OUTPUT=INPUT", value_parser = pair)]
    carry: Vec<String>,
    /// Show an intermediate tensor beside the outputs
    #[arg(long, value_name = "TENSOR")]
    pub summary: Vec<String>,
    #[command(flatten)]
    engine: EngineOptions,
}

fn pair(text: &str) -> Result<String, &'static str> {
    text.contains('=').then(|| text.to_owned()).ok_or("expected OUTPUT=INPUT")
}

/// Splits `NAME=REST` after the longest name of a port, since names may hold `=` themselves.
pub(crate) fn split_at_port<'a>(text: &'a str, ports: &[Port]) -> Option<(&'a str, &'a str)> {
    let mut splits = text.rmatch_indices('=').map(|(at, _)| (&text[..at], &text[at + 1..]));
    splits.find(|(name, _)| ports.iter().any(|port| *port.name == **name))
}

impl ModelOptions {
    pub(crate) fn path(&self) -> &Path {
        &self.model
    }

    /// Opens the model. Returns its session, and the names of the inputs that are carried.
    pub(crate) fn open(&self) -> Result<(Session, Vec<&str>)> {
        self.open_with(|_: &mut Engine| {})
    }

    /// As [`open`](Self::open), with one more plugin.
    pub(crate) fn open_with(&self, plugin: impl Plugin) -> Result<(Session, Vec<&str>)> {
        let _spinner = progress::spinner(format!("loading {}", self.model.display()));
        let (mut session, mut carried) = (self.engine.open_with(&self.model, plugin)?, Vec::new());
        for carry in &self.carry {
            let names = split_at_port(carry, session.model().outputs()).or(carry.split_once('='));
            let (output, input) =
                names.ok_or_else(|| error!(Invalid, "expected OUTPUT=INPUT, got '{carry}'"))?;
            session.carry(output, input)?;
            carried.push(input);
        }
        self.summary.iter().try_for_each(|name| session.pin(name))?;
        // Compiles the carries and pins now, so that it counts as loading.
        session.world()?;
        self.engine.start_clock(&mut session);
        Ok((session, carried))
    }
}
