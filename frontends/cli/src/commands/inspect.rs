//! `stepwell inspect`

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use clap::Args;
use serde::Serialize;
use stepwell::world::{
    Address, Name, Op, Origin, Rate, Resized, Segment, Site, StreamId, Task, Tasks,
};
use stepwell::{Dim, Port, Result, Session, error};

use crate::inputs::{InputOptions, views};
use crate::options::ModelOptions;

const HOST: &str = "cpu:0";

#[derive(Args)]
pub(crate) struct Arguments {
    /// Print JSON, which also lists each kernel
    #[arg(long)]
    json: bool,
    /// List the recorded tasks, with their streams, block counts and addresses
    #[arg(long)]
    tasks: bool,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    inputs: InputOptions,
}

#[derive(Serialize)]
struct Report {
    inputs: Vec<Declared>,
    outputs: Vec<Declared>,
    nodes: usize,
    segments: usize,
    kernels: Vec<Kernel>,
    /// These two are for the given inputs, and are left out if seeded ones do not run.
    arena_bytes: Option<usize>,
    peak_live_bytes: Option<usize>,
}

#[derive(Serialize)]
struct Declared {
    name: String,
    dtype: String,
    /// Each is a size, a name or null.
    shape: Option<Vec<serde_json::Value>>,
}

#[derive(Serialize)]
struct Kernel {
    name: String,
    operator: String,
    rate: &'static str,
    segment: usize,
    /// Where its segment runs.
    device: String,
    /// Whether it has a task under the current plan.
    launched: bool,
    /// The nodes of the model that it stands for.
    nodes: Vec<String>,
    stream: u32,
    /// What it launches: any copies that stage its inputs, then its own task.
    tasks: Vec<RecordedTask>,
}

#[derive(Serialize)]
struct RecordedTask {
    blocks: usize,
    reads: Vec<String>,
    writes: Vec<String>,
}

fn declared(port: &Port) -> Declared {
    let dim = |dim: &Dim| match dim {
        Dim::Fixed(size) => (*size).into(),
        Dim::Named(name) => name.to_string().into(),
        Dim::Any => serde_json::Value::Null,
    };
    let shape = port.dims.as_ref().map(|dims| dims.iter().map(dim).collect());
    Declared { name: port.name.to_string(), dtype: port.dtype.to_string(), shape }
}

fn recorded(tasks: &Tasks, resized: &Resized) -> Vec<RecordedTask> {
    let list = |addresses: &[Address]| {
        let is_used = |address: &&Address| **address != Address::default();
        addresses.iter().filter(is_used).map(Address::to_string).collect()
    };
    let blocks = resized.staged.iter().map(|staged| staged.block_dim).chain([resized.block_dim]);
    let describe = |(task, blocks): (&Task, _)| RecordedTask {
        blocks,
        reads: list(task.reads()),
        writes: list(task.writes()),
    };
    tasks.iter().zip(blocks).map(describe).collect()
}

fn list_tasks(kernels: &[Kernel], out: &mut impl Write) -> Result {
    writeln!(out, "\n{:>7} {:>6} {:>6}  task", "segment", "stream", "blocks")?;
    for Kernel { name, operator, segment, stream, tasks, .. } in kernels {
        for (later, RecordedTask { blocks, reads, writes }) in (0..tasks.len()).rev().zip(tasks) {
            let (name, kind) = (name.escape_debug(), if later > 0 { "copy for " } else { "" });
            write!(out, "{segment:>7} {stream:>6} {blocks:>6}  {kind}{operator} '{name}': ")?;
            writeln!(out, "{} -> {}", reads.join(", "), writes.join(", "))?;
        }
    }
    Ok(())
}

/// Lists the segments, with the operators that the device leaves to the CPU.
fn list_split(kernels: &[Kernel], out: &mut impl Write) -> Result {
    writeln!(out, "\n{:>7} {:<8} {:>9}  on the CPU", "segment", "device", "launched")?;
    for members in kernels.chunk_by(|a, b| a.segment == b.segment) {
        let (Kernel { segment, device, .. }, launched) =
            (&members[0], members.iter().filter(|kernel| kernel.launched));
        let on_host = launched.clone().filter(|_| device == HOST).map(|kernel| &*kernel.operator);
        let operators = Vec::from_iter(BTreeSet::from_iter(on_host)).join(", ");
        let line = format!("{segment:>7} {device:<8} {:>9}  {operators}", launched.count());
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}

fn kernels(session: &mut Session) -> Result<Vec<Kernel>> {
    let (device, mut kernels) = (session.device().to_string(), Vec::new());
    let world = session.world()?;
    let mut described = world.query::<(&Name, &Op, &Rate, &Origin, &StreamId, &Tasks, &Resized)>();
    let mut segments: Vec<&Segment> = world.query::<&Segment>().iter(world).collect();
    segments.sort_by_key(|segment| segment.position());
    for (number, segment) in segments.into_iter().enumerate() {
        let mut launches = segment.launches().iter().peekable();
        for kernel in segment.kernels() {
            let (name, op, rate, origin, stream, tasks, resized) =
                described.get(world, *kernel).map_err(|error| error!(System, "{error}"))?;
            kernels.push(Kernel {
                name: name.to_string(),
                operator: op.name().to_owned(),
                rate: match rate {
                    Rate::PerStep => "step",
                    Rate::PerShape | Rate::ShapeOnly => "shape",
                },
                segment: number,
                device: if segment.site() == Site::Device { device.clone() } else { HOST.into() },
                launched: launches.next_if_eq(&kernel).is_some(),
                nodes: origin.0.iter().map(|node| node.name.to_string()).collect(),
                stream: stream.0,
                tasks: recorded(tasks, resized),
            });
        }
    }
    Ok(kernels)
}

pub(crate) fn inspect(arguments: &Arguments, out: &mut impl Write) -> Result {
    let (mut session, carried) = arguments.model.open()?;
    let model = session.model().clone();
    let run = |sets: Vec<_>| {
        sets.iter().try_for_each(|set| session.run(views(set, &carried, true)).map(drop))
    };
    let memory = match arguments.inputs.read(&model, &carried).and_then(run) {
        Ok(()) => Some(session.memory()),
        Err(error) if arguments.inputs.is_given() => return Err(error),
        Err(error) => {
            eprintln!("memory is unknown, because the model does not run on those: {error}");
            None
        }
    };
    let kernels = kernels(&mut session)?;
    let report = Report {
        inputs: model.inputs().iter().map(declared).collect(),
        outputs: model.outputs().iter().map(declared).collect(),
        nodes: model.graph().nodes().len(),
        segments: kernels.last().map_or(0, |last| last.segment + 1),
        kernels,
        arena_bytes: memory.map(|memory| memory.arena),
        peak_live_bytes: memory.map(|memory| memory.peak_live),
    };
    if arguments.json {
        serde_json::to_writer(&mut *out, &report).map_err(std::io::Error::from)?;
        return Ok(writeln!(out)?);
    }

    for (kind, ports) in [("input ", model.inputs()), ("output", model.outputs())] {
        ports.iter().try_for_each(|port| writeln!(out, "{kind}  {}: {port}", port.name))?;
    }
    let mut counts = BTreeMap::<&str, [usize; 3]>::new();
    for kernel in &report.kernels {
        let counts = counts.entry(&kernel.operator).or_default();
        counts[usize::from(kernel.rate == "step")] += 1;
        counts[2] += usize::from(kernel.launched);
    }
    writeln!(
        out,
        "\nnodes: {}, kernels: {}, segments: {}\n",
        report.nodes,
        report.kernels.len(),
        report.segments
    )?;
    writeln!(out, "{:<20} {:>9} {:>9} {:>9}", "operator", "per shape", "per step", "launched")?;
    for (operator, [per_shape, per_step, launched]) in counts {
        writeln!(out, "{operator:<20} {per_shape:>9} {per_step:>9} {launched:>9}")?;
    }
    if session.device().to_string() != HOST {
        list_split(&report.kernels, out)?;
    }
    if let Some(memory) = memory {
        writeln!(out, "\narena: {} bytes, for a peak of {} live", memory.arena, memory.peak_live)?;
    }
    if arguments.tasks { list_tasks(&report.kernels, out) } else { Ok(()) }
}
