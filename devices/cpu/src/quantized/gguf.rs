//! Decodes GGUF's blocks. Each byte of codes holds an element of the first half of its block in
//! its low bits, and one of the second half in its high bits.

use half::f16;
use stepwell_components::elements;
use stepwell_components::kernel::KernelMod;
use stepwell_graph::ops::GgufFormat;

const LENGTH: usize = GgufFormat::ELEMENTS;

const NON_LINEAR: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice each float of 4 bits.
const DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

pub(super) fn kernel(format: GgufFormat) -> KernelMod {
    KernelMod::from_fn(move |resize| {
        let count = elements(resize.output(0).shape);
        let blocks = resize.split(count, count / LENGTH);
        resize.launch(move |io| {
            let (input, output) = (io.input::<u8>(0), io.output::<[f32; LENGTH]>());
            io.stream().for_each_run(blocks, output, 1, |first, output| {
                let blocks = input[first * format.bytes()..].chunks(format.bytes());
                output.iter_mut().zip(blocks).for_each(|(to, block)| *to = decode(format, block));
            });
            Ok(())
        })
    })
}

fn decode(format: GgufFormat, block: &[u8]) -> [f32; LENGTH] {
    let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
    let (before, codes) = block.split_at(block.len() - LENGTH / 2);
    let nibble = |at: usize| codes[at % 16] >> (at / 16 * 4) & 15;
    let five_bits =
        |at: usize| nibble(at) | (before[before.len() - 4 + at / 8] >> (at % 8) & 1) << 4;
    let [scale, offset] = match (format, block[0]) {
        // Half the power of two.
        (GgufFormat::Mxfp4, exponent) => [2f64.powi(i32::from(exponent) - 128) as f32, 0.0],
        _ => [half(0), half(2)],
    };
    std::array::from_fn(|at| match format {
        GgufFormat::Q4_0 => scale * (f32::from(nibble(at)) - 8.0),
        GgufFormat::Q4_1 => scale * f32::from(nibble(at)) + offset,
        GgufFormat::Q5_0 => scale * (f32::from(five_bits(at)) - 16.0),
        GgufFormat::Q5_1 => scale * f32::from(five_bits(at)) + offset,
        GgufFormat::Q8_0 | GgufFormat::Q8_1 => {
            scale * f32::from(block[block.len() - LENGTH + at] as i8)
        }
        GgufFormat::Iq4Nl => scale * f32::from(NON_LINEAR[usize::from(nibble(at))]),
        GgufFormat::Mxfp4 => scale * f32::from(DOUBLED[usize::from(nibble(at))]),
    })
}
