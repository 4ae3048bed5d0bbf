//! Continues a text greedily with a decoder that Hugging Face's exporter wrote, such as SmolLM2.
//! The session carries the keys and values of each layer, and appends to them in place.
//!
//!     cargo run --release --example generate_text -- models/smollm2 "The harbour was quiet"

use std::error::Error;
use std::ops::{ControlFlow, Range};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use stepwell::{Engine, Inputs, Tensor};
use tokenizers::{DecodeOptions, EncodeOptions};

#[derive(Parser)]
struct Arguments {
    /// A folder with model.onnx and tokenizer.json
    folder: PathBuf,
    /// The start of the text
    prompt: String,
    /// How many tokens to add
    #[arg(long, default_value_t = 64)]
    tokens: u64,
    /// Print the numbers of the new tokens instead of the text
    #[arg(long)]
    ids: bool,
}

/// Sets the inputs for the tokens at `positions`. Those before them are in the cache.
fn feed(inputs: &mut Inputs, tokens: &[u32], positions: Range<usize>) -> stepwell::Result {
    let row = |values: Vec<i64>| Tensor::new(&[1, values.len()], &values);
    inputs.set(
        "input_ids",
        row(tokens[positions.clone()].iter().map(|&token| token.into()).collect())?,
    );
    inputs.set("attention_mask", row(vec![1; positions.end])?);
    inputs.set("position_ids", row(positions.map(|position| position as i64).collect())?);
    Ok(())
}

fn generate(arguments: &Arguments) -> Result<(), Box<dyn Error + Send + Sync>> {
    let model = Engine::new().load(arguments.folder.join("model.onnx"))?;
    let tokenizer = tokenizers::from_file(arguments.folder.join("tokenizer.json"))?;
    let mut tokens = tokenizer.encode(&arguments.prompt[..], &EncodeOptions::default()).wait()?[0]
        .ids()
        .to_vec();
    let prompt_length = tokens.len();
    if prompt_length == 0 {
        return Err("the prompt is empty".into());
    }

    let mut session = model.session()?;
    for output in model.outputs() {
        if let Some(layer) = output.name.strip_prefix("present.") {
            session.carry(&output.name, &format!("past_key_values.{layer}"))?;
        }
    }
    let (mut first, start) = (Inputs::new(), Instant::now());
    feed(&mut first, &tokens, 0..prompt_length)?;
    let steps = session.run_steps_with(arguments.tokens, first, |outputs, next| {
        let logits = outputs.get("logits")?;
        let last = logits.as_slice::<f32>()?.rchunks(logits.shape()[2]).next().unwrap_or_default();
        let best = (0..).zip(last).max_by(|a, b| a.1.total_cmp(b.1));
        tokens.extend(best.map(|(token, _)| token));
        feed(next, &tokens, tokens.len() - 1..tokens.len()).map(ControlFlow::Continue)
    })?;

    let (rate, memory) = (steps as f64 / start.elapsed().as_secs_f64(), session.memory());
    match arguments.ids {
        true => println!("{:?}", &tokens[prompt_length..]),
        false => println!("{}", tokenizer.decode(&tokens, &DecodeOptions::default())?),
    }
    eprintln!(
        "{rate:.0} tokens a second; {} bytes of cache moved; {} bytes of plans",
        memory.moved, memory.plan_cache
    );
    Ok(())
}

fn main() -> ExitCode {
    generate(&Arguments::parse())
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
