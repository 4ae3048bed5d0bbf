//! LSTM: one product for the inputs of all time steps, then one a step for the state.

use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{DType, Result, byte_size};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::{Direction, Lstm};

use crate::InstructionSet;
use crate::head::{Tail, require_f32};
use crate::matrix::Matrix;
use crate::product::{Axis, Packing, Product, Start, Weights};
use crate::simd::{Simd, SimdBase, SimdFloat, dispatch, for_each_vector, math, read, write};

pub(super) fn kernel(
    isa: InstructionSet,
    &Lstm(direction): &Lstm,
    request: &KernelRequest<'_>,
) -> Result<KernelMod> {
    require_f32(request)?;
    let pack = |index| {
        Weights::new(request, index, |shape| (shape.len() == 3).then(|| packing(isa, shape)))
    };
    let weights = [pack(1)?, pack(2)?];
    Ok(KernelMod::from_fn(move |resize| plan(isa, resize, direction, weights.clone())))
}

fn packing(isa: InstructionSet, shape: &[usize]) -> Packing {
    Packing::new(isa, Axis::strided(shape[2], 1), Axis::strided(shape[1], shape[2]))
        .repeated(shape[0])
}

/// Copies `from`, or repeats it if it is a scalar.
fn spread(from: &[f32], to: &mut [f32]) {
    if let [scalar] = from { to.fill(*scalar) } else { to.copy_from_slice(from) }
}

fn plan(
    isa: InstructionSet,
    resize: &mut Resize<'_>,
    direction: Direction,
    weights: [Weights; 2],
) -> Result {
    let (input, hidden) = (resize.input(0).shape, resize.input(2).shape[2]);
    let (time, batch, passes, width) = (input[0], input[1], direction.passes(), 4 * hidden);
    let packings = [1, 2].map(|index| packing(isa, resize.input(index).shape));
    let from_input =
        Product::plain(isa, packings[0], time * batch, input[2]).threaded(resize, passes);
    let from_state =
        Product::plain(isa, packings[1], batch, hidden).threaded(resize, passes * time);
    let packed_length = weights[0].workspace(&packings[0]) + weights[1].workspace(&packings[1]);
    resize.workspace::<f32>(packed_length + byte_size(DType::U8, &[time * batch + 1, width])?)?;

    resize.launch(move |io| {
        let [sequence, states, cells]: [&mut [f32]; 3] = std::array::from_fn(|_| io.output());
        let mut workspace = io.workspace::<f32>();
        let packed = [0, 1]
            .map(|index| weights[index].get(&packings[index], io.input(index + 1), &mut workspace));
        let (bias, gates) = workspace.split_at_mut(width);
        spread(io.input(4), states);
        spread(io.input(5), cells);
        let (stream, plain) = (io.stream(), (&Tail::default(), (0, 0)));

        let states =
            states.chunks_exact_mut(batch * hidden).zip(cells.chunks_exact_mut(batch * hidden));
        for (pass, (state, cell)) in states.enumerate() {
            match io.input::<f32>(3) {
                [scalar] => bias.fill(2.0 * scalar),
                halves => {
                    let (first, second) = halves[2 * pass * width..].split_at(width);
                    bias.iter_mut()
                        .zip(first.iter().zip(second))
                        .for_each(|(sum, (a, b))| *sum = a + b);
                }
            }
            let operands = (io.input(0), packings[0].matrix(packed[0], pass), Start::Bias(bias));
            from_input.run(stream, operands, Matrix::new(gates, time * batch, width), plain);

            for step in 0..time {
                let step = if direction == Direction::Reverse || pass == 1 {
                    time - 1 - step
                } else {
                    step
                };
                let gates = &mut gates[step * batch * width..][..batch * width];
                let operands = (&*state, packings[1].matrix(packed[1], pass), Start::Existing);
                from_state.run(stream, operands, Matrix::new(gates, batch, width), plain);
                let (next, cell) = (&mut *state, &mut *cell);
                dispatch!(isa, simd => advance(simd, hidden, gates, next, cell));
                sequence[(step * passes + pass) * state.len()..][..state.len()]
                    .copy_from_slice(state);
            }
        }
        Ok(())
    })
}

/// Updates each row of the state and the cell from its input, output, forget and cell gates.
#[inline(always)]
fn advance<S: Simd>(simd: S, hidden: usize, gates: &[f32], states: &mut [f32], cells: &mut [f32]) {
    let rows = states.chunks_exact_mut(hidden).zip(cells.chunks_exact_mut(hidden));
    for (gates, (state, cell)) in gates.chunks_exact(4 * hidden).zip(rows) {
        for_each_vector!(S, hidden, |at, count| {
            let candidate = math::tanh(simd, read(simd, gates, 3 * hidden + at, count));
            let added = math::gated(simd, candidate, read(simd, gates, at, count));
            let kept = math::sigmoid(simd, read(simd, gates, 2 * hidden + at, count));
            let memory = kept.mul_add(read(simd, cell, at, count), added);
            write(simd, memory, cell, at, count);
            let shown =
                math::gated(simd, math::tanh(simd, memory), read(simd, gates, hidden + at, count));
            write(simd, shown, state, at, count);
        });
    }
}
