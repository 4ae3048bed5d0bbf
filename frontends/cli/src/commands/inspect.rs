//! `stepwell inspect`

use std::collections::BTreeMap;
use std::io::Write;

use clap::Args;
use serde::Serialize;
use stepwell::world::{Name, Op, Origin, Rate, Segment};
use stepwell::{Dim, Port, Result, Session, error};

use crate::inputs::{InputOptions, views};
use crate::options::ModelOptions;

#[derive(Args)]
pub(crate) struct Arguments {
    /// Print JSON, which also lists each kernel
    #[arg(long)]
    json: bool,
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
    /// Whether it has a task under the current plan.
    launched: bool,
    /// The nodes of the model that it stands for.
    nodes: Vec<String>,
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

fn kernels(session: &mut Session) -> Result<Vec<Kernel>> {
    let (world, mut kernels) = (session.world()?, Vec::new());
    let mut described = world.query::<(&Name, &Op, &Rate, &Origin)>();
    let mut segments: Vec<&Segment> = world.query::<&Segment>().iter(world).collect();
    segments.sort_by_key(|segment| segment.position());
    for (number, segment) in segments.into_iter().enumerate() {
        let mut launches = segment.launches().iter().peekable();
        for kernel in segment.kernels() {
            let (name, op, rate, origin) =
                described.get(world, *kernel).map_err(|error| error!(System, "{error}"))?;
            kernels.push(Kernel {
                name: name.to_string(),
                operator: op.name().to_owned(),
                rate: match rate {
                    Rate::PerStep => "step",
                    Rate::PerShape | Rate::ShapeOnly => "shape",
                },
                segment: number,
                launched: launches.next_if_eq(&kernel).is_some(),
                nodes: origin.0.iter().map(|node| node.name.to_string()).collect(),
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
    let memory = match arguments.inputs.read(model.inputs(), &carried).and_then(run) {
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
    if let Some(memory) = memory {
        writeln!(out, "\narena: {} bytes, for a peak of {} live", memory.arena, memory.peak_live)?;
    }
    Ok(())
}
