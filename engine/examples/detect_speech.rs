//! Finds the speech in a WAV file with Silero VAD, whose recurrent state the session carries.
//!
//!     cargo run --release --example detect_speech -- models/silero_vad/model.onnx talk.wav

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use hound::{SampleFormat, WavReader};
use stepwell::{Engine, Tensor};

/// Speech starts above the first probability and ends below the second.
const THRESHOLDS: (f32, f32) = (0.5, 0.35);

#[derive(Parser)]
struct Arguments {
    /// Silero VAD's ONNX file
    model: PathBuf,
    /// A recording at 8 or 16 kHz
    wav: PathBuf,
}

/// The samples between -1 and 1 with the channels mixed, and their rate.
fn read_mono(path: &Path) -> hound::Result<(Vec<f32>, u32)> {
    let mut reader = WavReader::open(path)?;
    let spec = reader.spec();
    let full_scale = 2f32.powi(i32::from(spec.bits_per_sample) - 1);
    let samples: Vec<f32> = match spec.sample_format {
        SampleFormat::Float => reader.samples().collect::<Result<_, _>>()?,
        SampleFormat::Int => reader
            .samples::<i32>()
            .map(|sample| sample.map(|sample| sample as f32 / full_scale))
            .collect::<Result<_, _>>()?,
    };
    let frames = samples.chunks(spec.channels.into());
    Ok((
        frames.map(|frame| frame.iter().sum::<f32>() / frame.len() as f32).collect(),
        spec.sample_rate,
    ))
}

fn detect(Arguments { model, wav }: &Arguments) -> Result<(), Box<dyn Error>> {
    let (samples, rate) = read_mono(wav).map_err(|error| format!("{}: {error}", wav.display()))?;
    if ![8_000, 16_000].contains(&rate) {
        return Err(format!("the model needs 8000 or 16000 samples a second, not {rate}").into());
    }
    // The model takes 32 ms at a time, after the last 4 ms of the chunk before.
    let (hop, context) = (rate as usize * 32 / 1000, rate as usize * 4 / 1000);
    let mut padded = [vec![0.0; context], samples].concat();
    padded.resize(context + (padded.len() - context).next_multiple_of(hop), 0.0);
    let chunks = padded.windows(context + hop).step_by(hop).map(|chunk| {
        let chunk = Tensor::new(&[1, chunk.len()], chunk).expect("the shape fits");
        [("input", chunk), ("sr", Tensor::scalar(i64::from(rate)))]
    });

    let mut session = Engine::new().load(model)?.session()?;
    session.carry("stateN", "state")?;
    let mut probabilities = Vec::new();
    session.run_steps(u64::MAX, chunks, |outputs| {
        probabilities.push(outputs.get("output")?.as_slice::<f32>()?[0]);
        Ok(())
    })?;

    let mut start = None;
    for (chunk, &probability) in probabilities.iter().chain(&[0.0]).enumerate() {
        let seconds = chunk as f64 * 0.032;
        if probability > THRESHOLDS.0 {
            start.get_or_insert(seconds);
        } else if let Some(start) = start.take_if(|_| probability < THRESHOLDS.1) {
            println!("speech from {start:.2} s to {seconds:.2} s");
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    detect(&Arguments::parse())
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
