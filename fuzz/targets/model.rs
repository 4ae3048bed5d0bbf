//! Loads bytes as an ONNX or a MindIR model, and runs what loads. Any panic is a finding, though
//! the engine would turn it into an error.
#![no_main]

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use stepwell::{Dim, Engine, Port, Result, SessionOptions, Tensor, Value, ensure};

const MEMORY: usize = 16 << 20;

/// Zeros, or the bytes of `seed`, with `open` for each open size.
fn input(port: &Port, open: usize, seed: &[u8]) -> Result<Value> {
    let size = |dim: &Dim| if let Dim::Fixed(size) = *dim { size } else { open };
    let shape: Vec<usize> = port.dims.iter().flatten().map(size).collect();
    ensure!(
        shape.iter().fold(8, |bytes, &size| size.saturating_mul(bytes)) < MEMORY,
        Invalid,
        "large"
    );
    let mut tensor = Tensor::zeros(port.dtype, &shape)?;
    let low_bytes = tensor.bytes_mut().iter_mut().step_by(port.dtype.size());
    low_bytes.zip(seed.iter().rev().cycle()).for_each(|(byte, seed)| *byte = seed % 5);
    Ok(if port.form.is_sequence() { vec![tensor; open].into() } else { tensor.into() })
}

fn run(bytes: &[u8]) -> Result {
    static ENGINE: LazyLock<Engine> = LazyLock::new(Engine::new);
    let model = ENGINE.load_bytes(bytes)?;
    let (threads, optimize) = (Some(1 + bytes.len() / 2 % 2), !bytes.len().is_multiple_of(4));
    let options =
        SessionOptions { threads, optimize, memory_limit: Some(MEMORY), ..Default::default() };
    let mut session = model.session_with(options)?;
    session.set_deadline(Some(Instant::now() + Duration::from_millis(200)));
    for (open, seed) in [(3, bytes), (0, &[]), (1, &[1])] {
        let inputs = model.inputs().iter().map(|port| Ok((&*port.name, input(port, open, seed)?)));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        _ = session.run_values(inputs.iter().map(|(name, value)| (name, value)));
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(run(bytes)));
