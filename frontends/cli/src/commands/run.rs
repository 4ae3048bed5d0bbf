//! `stepwell run`

use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use stepwell::{Error, Outputs, Port, Result, TensorView, Value, files};

use crate::inputs::{InputOptions, views};
use crate::observers::report_overflow;
use crate::options::ModelOptions;
use crate::progress;

/// How many of a tensor's elements are shown.
const SHOWN: usize = 6;

#[derive(Args)]
pub(crate) struct Arguments {
    /// Write the last step's outputs here as output_N.npy, and its summaries as summary_N.npy
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// The number of steps
    #[arg(long, value_name = "N", default_value_t = 1)]
    steps: u64,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    inputs: InputOptions,
}

pub(crate) fn run(arguments: &Arguments, out: &mut impl Write) -> Result {
    let (mut session, carried) = arguments.model.open()?;
    let model = session.model().clone();
    let sets = arguments.inputs.read(model.inputs(), &carried)?;
    if let Some(folder) = &arguments.output {
        std::fs::create_dir_all(folder)
            .map_err(|error| Error::from(error).context(folder.display()))?;
    }
    let bar = progress::bar(arguments.steps, "steps");
    for (step, set) in (0..arguments.steps).zip(sets.iter().cycle()) {
        let outputs = session.run(views(set, &carried, step == 0))?;
        bar.inc(1);
        if step + 1 == arguments.steps {
            bar.finish_and_clear();
            report(arguments, outputs, model.outputs(), out)?;
        }
    }
    report_overflow(&mut session)
}

fn report(
    arguments: &Arguments,
    outputs: Outputs<'_>,
    ports: &[Port],
    out: &mut impl Write,
) -> Result {
    let mut show = |file: String, name: &str, tensor: TensorView<'_>| {
        if let Some(folder) = &arguments.output {
            files::write_npy(folder.join(file), tensor)?;
        }
        Ok::<_, Error>(writeln!(out, "{name}: {}", summarise(tensor)?)?)
    };
    for (index, Port { name, .. }) in ports.iter().enumerate() {
        match outputs.value(name)? {
            Value::Tensor(tensor) => show(format!("output_{index}.npy"), name, tensor.view())?,
            Value::Sequence(items) if !items.is_empty() => {
                for (at, item) in items.iter().enumerate() {
                    show(
                        format!("output_{index}_{at}.npy"),
                        &format!("{name}[{at}]"),
                        item.view(),
                    )?;
                }
            }
            _ => eprintln!("output '{name}' is empty"),
        }
    }
    for (index, name) in arguments.model.summary.iter().enumerate() {
        match outputs.get(name) {
            Ok(tensor) => show(format!("summary_{index}.npy"), name, tensor)?,
            Err(error) => eprintln!("{error}"),
        }
    }
    Ok(())
}

fn summarise(tensor: TensorView<'_>) -> Result<String> {
    let values = tensor.to_f64()?;
    let real = |value: f64| format!("{:?}", value as f32);
    let number =
        |value: f64| if tensor.dtype().is_float() { real(value) } else { value.to_string() };
    let first: Vec<String> = values.iter().take(SHOWN).copied().map(number).collect();
    let mut line = format!("{} {:?}  [{}", tensor.dtype(), tensor.shape(), first.join(", "));
    if values.len() <= SHOWN {
        return Ok(line + "]");
    }
    let extreme = |pick: fn(f64, f64) -> f64| number(values.iter().copied().fold(f64::NAN, pick));
    let mean = real(values.iter().sum::<f64>() / values.len() as f64);
    line += &format!(", ...]  min {}, max {}, mean {mean}", extreme(f64::min), extreme(f64::max));
    Ok(line)
}
