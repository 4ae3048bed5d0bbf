//! What a step on the GPU costs the host, when nothing reads its results.
//!
//! Each call is a few steps, so that the driver's queue never fills. Criterion would time the wait
//! at the end of the call too.

use std::time::Instant;

use stepwell::{Engine, Inputs, Result, SessionOptions, Tensor};
use stepwell_benches::{graphs, plain_options};

const CALLS: usize = 50;
const STEPS: u64 = 8;

fn main() -> Result {
    if !stepwell::cuda::is_installed() {
        println!("there is no GPU to time");
        return Ok(());
    }
    println!("| Chain of additions | Host, µs a step | Until its result, µs |\n|---|--:|--:|");
    for kernels in [10, 1000] {
        let options = SessionOptions { device: "cuda".parse()?, ..plain_options() };
        let mut session = Engine::new().model(graphs::chain(kernels)?).session_with(options)?;
        let (x, mut on_host, mut whole) = (Tensor::vector(&[0f32; 16]), Vec::new(), Vec::new());
        for _ in 0..CALLS {
            let mut ends = Vec::with_capacity(STEPS as usize);
            // An input that is not set again keeps its value, and is uploaded again.
            let batches = [Inputs::from([("x", x.clone())])]
                .into_iter()
                .chain(std::iter::repeat_with(Inputs::new));
            session.run_steps(STEPS, batches, |_| {
                ends.push(Instant::now());
                Ok(())
            })?;
            on_host.extend(ends[..ends.len() - 1].windows(2).map(|pair| pair[1] - pair[0]));
            let start = Instant::now();
            session.run([("x", x.view())])?;
            whole.push(start.elapsed());
        }
        let [on_host, whole] = [on_host, whole].map(|mut times| {
            times.sort_unstable();
            times[times.len() / 2].as_secs_f64() * 1e6
        });
        println!("| {kernels} | {on_host:.1} | {whole:.0} |");
    }
    Ok(())
}
