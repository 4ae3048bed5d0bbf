//! Random tensors from a counter-based generator: each element is a function of the seed, the
//! node, the step, the iteration and its own index, and so of nothing that threads could change.

use std::f32::consts::TAU;

use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{Result, elements, with_element};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::{Distribution, Random};

use crate::elementwise::scalar::Number;

pub(super) fn kernel(&op: &Random, _: &KernelRequest<'_>) -> Result<KernelMod> {
    Ok(with_element!(op.dtype, T => KernelMod::from_fn(move |resize| plan::<T>(resize, op))))
}

/// Number `counter` of the SplitMix64 sequence that starts at `key`.
fn split_mix(key: u64, counter: u64) -> u64 {
    let bits = key.wrapping_add(counter.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ (bits >> 31)
}

/// Two independent draws.
fn pair(distribution: Distribution, bits: u64) -> [f32; 2] {
    let [a, b] = [bits >> 40, bits >> 8 & 0xFF_FFFF].map(|bits| bits as f32 / (1 << 24) as f32);
    match distribution {
        Distribution::Uniform(low, high) => [a, b].map(|unit| low + (high - low) * unit),
        // The Box-Muller transform.
        Distribution::Normal(mean, deviation) => {
            let (radius, (sin, cos)) =
                (deviation * (-2.0 * (1.0 - a).ln()).sqrt(), (TAU * b).sin_cos());
            [mean + radius * cos, mean + radius * sin]
        }
    }
}

fn plan<T: Number>(resize: &mut Resize<'_>, op: Random) -> Result {
    let count = elements(resize.output(0).shape);
    let blocks = resize.split(count * 8, count / 2);
    resize.launch(move |io| {
        let draw = io.draw();
        let key = [op.sequence, draw.step, draw.turn]
            .into_iter()
            .fold(op.seed.unwrap_or(draw.seed), split_mix);
        io.stream().for_each_run(blocks, io.output::<T>(), 2, |first, output| {
            for (counter, results) in (first as u64..).zip(output.chunks_mut(2)) {
                let values = pair(op.distribution, split_mix(key, counter));
                results
                    .iter_mut()
                    .zip(values)
                    .for_each(|(result, value)| *result = T::from_f64(value.into()));
            }
        });
        Ok(())
    })
}
