//! Trains a classifier that MindSpore exported on scikit-learn's digits: once without a break, and
//! once stopped half way and resumed from its saved state. Both must end with the same weights.
//!
//!     python engine/examples/train_digits/data.py digits.npz
//!     cargo run --release --example train_digits -- digits.npz trained.safetensors

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::mpsc::sync_channel;

use clap::Parser;
use stepwell::{Element, Engine, Result, Session, SessionOptions, Tensor, ensure, error, files};

/// `export.py` makes these: a training step with dropout and Adam, and the network alone.
const STEP: &[u8] = include_bytes!("step.mindir");
const NETWORK: &[u8] = include_bytes!("network.mindir");
const BATCH: usize = 32;
const STEPS: u64 = 2000;

#[derive(Parser)]
struct Arguments {
    /// The file that data.py wrote
    digits: PathBuf,
    /// Where to save the state, half way and at the end
    state: PathBuf,
}

/// The rows of batch number `step`, going round and round the data.
fn batch<T: Element>(data: &Tensor, step: u64) -> Result<Tensor> {
    let (values, rest) = (data.as_slice::<T>()?, &data.shape()[1..]);
    let length = BATCH * rest.iter().product::<usize>();
    let rows = values.chunks_exact(length).cycle().nth(step as usize);
    Tensor::new(&[&[BATCH], rest].concat(), rows.unwrap_or_default())
}

/// Trains until the optimiser has made `last` steps, on batches that another thread queues.
fn train(session: &mut Session, images: &Tensor, labels: &Tensor, last: u64) -> Result {
    let done =
        session.state("global_step")?.ok_or_else(|| error!(Invalid, "it counts no steps"))?;
    let (model, mut step) = (session.model().clone(), done.integers()?[0] as u64);
    let [x, y] = [0, 1].map(|position| &*model.inputs()[position].name);
    let (sender, queue) = sync_channel(4);
    std::thread::scope(|scope| {
        let feeder = scope.spawn(move || {
            for step in step..last {
                let inputs = [(x, batch::<f32>(images, step)?), (y, batch::<i32>(labels, step)?)];
                if sender.send(inputs).is_err() {
                    break;
                }
            }
            Ok(())
        });
        session.run_steps(last - step, queue, |outputs| {
            step += 1;
            if step % 500 == 0 {
                println!("  step {step}: loss {:.4}", outputs.get("loss")?.as_slice::<f32>()?[0]);
            }
            Ok(())
        })?;
        feeder.join().expect("the feeder does not panic")
    })
}

/// The share of `images` that the network, with the weights in `state`, labels rightly.
fn accuracy(state: &Path, images: &Tensor, labels: &[i32]) -> Result<f64> {
    let model = Engine::new().load_bytes(NETWORK)?;
    let mut session = model.session()?;
    session.restore_state(state)?;
    let outputs = session.run([(&*model.inputs()[0].name, images.view())])?;
    let scores = outputs.get("output_0")?.as_slice::<f32>()?.chunks(10);
    let best =
        |scores: &[f32]| (0..).zip(scores).max_by(|a, b| a.1.total_cmp(b.1)).map(|best| best.0);
    let right = scores.zip(labels).filter(|&(scores, &label)| best(scores) == Some(label));
    Ok(right.count() as f64 / labels.len() as f64)
}

fn run(Arguments { digits, state }: &Arguments) -> Result {
    let data: HashMap<_, _> = files::read_tensors(digits)?.into_iter().collect();
    let array = |name| data.get(name).ok_or_else(|| error!(Format, "the data has no '{name}'"));
    let (images, labels) = (array("images")?, array("labels")?);
    let model = Engine::new().load_bytes(STEP)?;
    let start = || model.session_with(SessionOptions { seed: Some(0), ..Default::default() });

    println!("without a break:");
    let mut unbroken = start()?;
    train(&mut unbroken, images, labels, STEPS)?;

    println!("to half way:");
    let mut stopped = start()?;
    train(&mut stopped, images, labels, STEPS / 2)?;
    stopped.save_state(state)?;
    drop(stopped);

    println!("resumed from {}:", state.display());
    let mut resumed = model.session()?;
    resumed.restore_state(state)?;
    train(&mut resumed, images, labels, STEPS)?;
    resumed.save_state(state)?;

    for weight in model.weights() {
        let name = &weight.port.name;
        ensure!(resumed.state(name)? == unbroken.state(name)?, Invalid, "'{name}' differs");
    }
    println!("all {} weights are the same in both runs", model.weights().len());
    let accuracy = accuracy(state, array("held_images")?, array("held_labels")?.as_slice()?)?;
    println!("accuracy on held-back digits: {:.1}%", 100.0 * accuracy);
    Ok(())
}

fn main() -> ExitCode {
    run(&Arguments::parse()).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
