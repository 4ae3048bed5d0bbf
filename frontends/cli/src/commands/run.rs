//! `stepwell run`

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::Args;
use stepwell::{Error, Outputs, Port, Result, TensorView, Value, ensure, files};

use crate::batches::Batches;
use crate::inputs::InputOptions;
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
    /// The number of steps [default: 1, or with --batch one for each batch]
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// Give each step the next N rows of the inputs, starting again when they run out
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// Start from the weights and the carried state in this safetensors file
    #[arg(long, value_name = "FILE")]
    load_state: Option<PathBuf>,
    /// Write the weights and the carried state to this safetensors file after the last step
    #[arg(long, value_name = "FILE")]
    save_state: Option<PathBuf>,
    #[command(flatten)]
    model: ModelOptions,
    #[command(flatten)]
    inputs: InputOptions,
}

pub(crate) fn run(arguments: &Arguments, out: &mut impl Write) -> Result {
    let (mut session, carried) = arguments.model.open()?;
    let model = session.model().clone();
    // It is better to learn this before the steps than after them.
    if let Some(path) = &arguments.save_state {
        let has_folder = std::path::absolute(path)?.parent().is_some_and(Path::is_dir);
        ensure!(has_folder, Io, "{}: its folder does not exist", path.display());
    }
    if let Some(path) = &arguments.load_state {
        session.restore_state(path)?;
    }
    let sets = arguments.inputs.read(&model, &carried)?;
    let fed: Vec<&Port> =
        model.inputs().iter().filter(|port| !carried.contains(&&*port.name)).collect();
    let cut =
        |set| arguments.batch.map_or(Ok(Batches::whole(set)), |size| Batches::new(set, &fed, size));
    let sets = sets.iter().map(cut).collect::<Result<Vec<_>>>()?;
    let round = sets.iter().flat_map(|set| (0..set.count()).map(move |number| (set, number)));
    let steps =
        arguments.steps.unwrap_or(arguments.batch.map_or(1, |_| round.clone().count() as u64));
    if let Some(folder) = &arguments.output {
        std::fs::create_dir_all(folder)
            .map_err(|error| Error::from(error).context(folder.display()))?;
    }
    // What is given for a state only starts it.
    let updated = model.weights().iter().filter(|weight| weight.is_updated());
    let states: Vec<&str> = updated.map(|weight| &*weight.port.name).chain(carried).collect();
    let bar = progress::bar(steps, "steps");
    for (step, (set, number)) in (0..steps).zip(round.cycle()) {
        let inputs =
            set.get(number)?.into_iter().filter(|(name, _)| step == 0 || !states.contains(name));
        let outputs = session.run(inputs)?;
        if !bar.is_hidden()
            && let Ok(loss) = outputs.get("loss").and_then(|loss| loss.to_f64())
            && let [loss] = loss[..]
        {
            bar.set_message(format!("steps, loss {loss:.4}"));
        }
        bar.inc(1);
        if step + 1 == steps {
            bar.finish_and_clear();
            report(arguments, outputs, model.outputs(), out)?;
        }
    }
    if let Some(path) = &arguments.save_state {
        session.save_state(path)?;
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
