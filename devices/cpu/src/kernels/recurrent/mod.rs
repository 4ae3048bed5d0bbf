//! Recurrent layers: one product for the inputs of all time steps, then one a step for the state.
#![expect(unsafe_code, reason = "two threads write the interleaved rows of one sequence")]

mod cells;

use std::sync::Arc;

use stepwell_components::device::Stream;
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::task::Io;
use stepwell_components::{DType, Result, byte_size, ensure};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::{Cell, Direction, Recurrent};

use self::cells::Gating;
use crate::InstructionSet;
use crate::head::{Tail, require_f32};
use crate::matrix::{Matrix, share};
use crate::product::{Axis, Packing, Product, Start, Weights};

/// The product of one time step is worth sharing between threads from this many nanoseconds on.
const SHARED_STEP_NANOS: usize = 16_000;

pub(super) fn kernel(
    isa: InstructionSet,
    op: &Recurrent,
    request: &KernelRequest<'_>,
) -> Result<KernelMod> {
    require_f32(request)?;
    let pack = |index| {
        Weights::new(request, index, |shape| {
            (shape.len() == 3).then(|| packing(isa, op.cell, index, shape))
        })
    };
    let (weights, op) = ([pack(1)?, pack(2)?], Arc::new(op.clone()));
    Ok(KernelMod::from_fn(move |resize| {
        let layer = Layer::new(isa, resize, Arc::clone(&op), weights.clone())?;
        resize.launch(move |io| layer.run(io))
    }))
}

/// The matrices that the weights of input `index` make in each pass. A GRU that resets its state
/// ahead of the last product multiplies gate by gate.
fn matrices(cell: Cell, index: usize) -> usize {
    if index == 2 && cell == (Cell::Gru { reset_after: false }) { cell.gates() } else { 1 }
}

fn packing(isa: InstructionSet, cell: Cell, index: usize, shape: &[usize]) -> Packing {
    let count = matrices(cell, index);
    Packing::new(isa, Axis::strided(shape[2], 1), Axis::strided(shape[1] / count, shape[2]))
        .repeated(shape[0] * count)
}

/// Copies part number `index` of `from`, or repeats it if it is a scalar.
fn spread(from: &[f32], index: usize, to: &mut [f32]) {
    match from {
        [scalar] => to.fill(*scalar),
        _ => to.copy_from_slice(&from[index * to.len()..][..to.len()]),
    }
}

/// A layer at known sizes.
struct Layer {
    isa: InstructionSet,
    op: Arc<Recurrent>,
    weights: [Weights; 2],
    /// Of the input, and of the state.
    products: [Product; 2],
    time: usize,
    batch: usize,
    hidden: usize,
    /// The type of the lengths, and whether each row has its own.
    lengths: (DType, bool),
    /// 2 if the two directions run side by side, and else 1.
    blocks: usize,
}

/// What one pass over the sequence reads and writes.
struct Pass<'a> {
    stream: &'a dyn Stream,
    gating: Gating<'a>,
    /// The packed recurrent weights of all passes, and the number of this one.
    weights: (&'a [f32], usize),
    /// The bias of the product with the state.
    bias: &'a [f32],
    peepholes: &'a [f32],
    states: &'a mut [f32],
    memories: &'a mut [f32],
    /// Room for two more batches of gates, which a GRU needs.
    scratch: &'a mut [f32],
}

impl Layer {
    fn new(
        isa: InstructionSet,
        resize: &mut Resize<'_>,
        op: Arc<Recurrent>,
        weights: [Weights; 2],
    ) -> Result<Self> {
        let (input, hidden, lengths) =
            (resize.input(0).shape, resize.input(2).shape[2], resize.input(4));
        let (time, batch, passes) = (input[0], input[1], op.direction.passes());
        let packings = [1, 2].map(|index| packing(isa, op.cell, index, resize.input(index).shape));
        let mut products = [
            Product::plain(isa, packings[0], time * batch, input[2]),
            Product::plain(isa, packings[1], batch, hidden),
        ];
        let (step, workers) = (products[1].nanos(), resize.workers(2));
        let nanos =
            step.saturating_mul(time).saturating_add(products[0].nanos()).saturating_mul(passes);
        // More threads gain from sharing each step only if it is long.
        let is_apart = workers == passes || step < SHARED_STEP_NANOS;
        let blocks = resize.split(nanos, if is_apart { passes } else { 1 });
        if blocks == 1 {
            products = products.map(|product| product.threaded(resize, 1));
        }
        let packed = weights[0].workspace(&packings[0]) + weights[1].workspace(&packings[1]);
        let gates = [resize.workers(blocks), (time + 2) * batch + 3, op.cell.gates() * hidden];
        resize.workspace::<f32>(packed + byte_size(DType::U8, &gates)?)?;
        let lengths = (lengths.dtype, !lengths.shape.is_empty());
        Ok(Self { isa, op, weights, products, time, batch, hidden, lengths, blocks })
    }

    fn length(&self, io: &Io<'_>, row: usize) -> i64 {
        let at = if self.lengths.1 { row } else { 0 };
        let length = match self.lengths.0 {
            DType::I32 => io.input::<i32>(4)[at].into(),
            _ => io.input::<i64>(4)[at],
        };
        if self.lengths.1 { length } else { length.min(self.time as i64) }
    }

    fn run(&self, io: &mut Io<'_>) -> Result {
        let (&Self { time, batch, hidden, .. }, op) = (self, &*self.op);
        let (passes, size) = (op.direction.passes(), batch * hidden);
        let sequence = Matrix::new(io.output(), time, passes * size);
        let states = Matrix::new(io.output(), 1, passes * size);
        let memories = op.cell.has_memory().then(|| Matrix::new(io.output(), 1, passes * size));
        let mut workspace = io.workspace::<f32>();
        let io = &*io;
        for length in (0..batch).map(|row| self.length(io, row)) {
            let fits = (0..=time as i64).contains(&length);
            ensure!(fits, Invalid, "length {length} does not fit a sequence of {time}");
        }
        let packed = [0, 1].map(|index| {
            let packing = &self.products[index].packing;
            self.weights[index].get(packing, io.input(index + 1), &mut workspace)
        });
        io.stream().for_each_block(self.blocks, workspace, |block, workspace| {
            for number in share(passes, self.blocks, block) {
                let own = |whole| {
                    let columns = number * size..(number + 1) * size;
                    // SAFETY: each pass is in one block, and has columns of its own.
                    unsafe { Matrix::shared_part(whole, 0..Matrix::rows(whole), columns) }
                };
                let (mut states, mut memories) = (own(&states), memories.as_ref().map(own));
                let memories = memories.as_mut().map(|own| own.row(0)).unwrap_or_default();
                self.sweep(
                    io,
                    (packed, number),
                    (own(&sequence), states.row(0), memories),
                    workspace,
                );
            }
        });
        Ok(())
    }

    /// Runs pass `number`, and fills its part of each output.
    fn sweep(
        &self,
        io: &Io<'_>,
        (packed, number): ([&[f32]; 2], usize),
        (mut sequence, states, memories): (Matrix<'_>, &mut [f32], &mut [f32]),
        workspace: &mut [f32],
    ) {
        let (&Self { time, batch, hidden, .. }, op) = (self, &*self.op);
        let width = op.cell.gates() * hidden;
        let (gates, rest) = workspace.split_at_mut(time * batch * width);
        let (biases, rest) = rest.split_at_mut(2 * width);
        let (peepholes, scratch) = rest.split_at_mut(width);
        let has_peepholes = op.cell.has_memory() && io.input::<f32>(7) != [0.0];
        let peepholes = &mut peepholes[..if has_peepholes { 3 * hidden } else { 0 }];
        spread(io.input(3), number, biases);
        for (index, part) in [(5, &mut *states), (6, &mut *memories), (7, &mut *peepholes)] {
            if !part.is_empty() {
                spread(io.input(index), number, part);
            }
        }
        let (own_bias, bias) = biases.split_at_mut(width);
        // Only a GRU keeps the product of the state apart from that of the input.
        if !matches!(op.cell, Cell::Gru { .. }) {
            own_bias.iter_mut().zip(&*bias).for_each(|(sum, term)| *sum += term);
        }
        let (stream, product) = (io.stream(), &self.products[0]);
        let right = product.packing.matrix(packed[0], number);
        let result = Matrix::new(gates, time * batch, width);
        let operands = (io.input(0), right, Start::Bias(own_bias));
        product.run(stream, operands, result, (&Tail::default(), (0, 0)));

        let count = op.cell.activations().len();
        let activations = &op.activations[number * count..][..count];
        let (gating, weights) =
            (Gating { isa: self.isa, activations, clip: op.clip }, (packed[1], number));
        let mut pass = Pass { stream, gating, weights, bias, peepholes, states, memories, scratch };
        let is_reversed = op.direction == Direction::Reverse || number == 1;
        for step in (0..time).map(|step| if is_reversed { time - 1 - step } else { step }) {
            let gates = &mut gates[step * batch * width..][..batch * width];
            self.recall(&mut pass, gates);
            let shown = sequence.row(step).chunks_mut(hidden);
            for (row, (gates, shown)) in gates.chunks_mut(width).zip(shown).enumerate() {
                match (step as i64) < self.length(io, row) {
                    true => shown.copy_from_slice(self.advance(&mut pass, row, gates)),
                    false => shown.fill(0.0),
                }
            }
        }
    }

    /// Adds the states' part to the `gates` of a step. A GRU also opens its first two, and leaves
    /// the states' part of its third in the scratch.
    fn recall(&self, pass: &mut Pass<'_>, gates: &mut [f32]) {
        let (&Self { batch, hidden, .. }, product) = (self, &self.products[1]);
        let (width, count) = (pass.bias.len(), matrices(self.op.cell, 2));
        let multiply = |left: &[f32], index: usize, has_bias: bool, result: &mut [f32]| {
            let columns = index * width / count..(index + 1) * width / count;
            let start =
                if has_bias { Start::Bias(&pass.bias[columns.clone()]) } else { Start::Existing };
            let right = product.packing.matrix(pass.weights.0, pass.weights.1 * count + index);
            let mut result = Matrix::new(result, batch, width);
            let part = result.part(0..batch, columns);
            product.run(pass.stream, (left, right, start), part, (&Tail::default(), (0, 0)));
        };
        let Cell::Gru { reset_after } = self.op.cell else {
            return multiply(pass.states, 0, false, gates);
        };
        let (recalled, reset) = pass.scratch.split_at_mut(batch * width);
        (0..count.min(2)).for_each(|index| multiply(pass.states, index, true, recalled));
        for (gates, recalled) in gates.chunks_mut(width).zip(recalled.chunks(width)) {
            let gates = &mut gates[..2 * hidden];
            gates.iter_mut().zip(recalled).for_each(|(sum, term)| *sum += term);
            pass.gating.open(0, gates);
        }
        if !reset_after {
            let rows = gates.chunks(width).zip(pass.states.chunks(hidden));
            for (reset, (gates, state)) in reset.chunks_mut(hidden).zip(rows) {
                let factors = gates[hidden..].iter().zip(state);
                reset.iter_mut().zip(factors).for_each(|(to, (gate, state))| *to = gate * state);
            }
            multiply(reset, 2, true, recalled);
        }
    }

    /// Moves one row of the batch on by a step, and returns its state.
    fn advance<'a>(&self, pass: &'a mut Pass<'_>, row: usize, gates: &mut [f32]) -> &'a [f32] {
        let own = row * self.hidden..(row + 1) * self.hidden;
        let state = &mut pass.states[own.clone()];
        match self.op.cell {
            Cell::Plain => {
                pass.gating.open(0, gates);
                state.copy_from_slice(gates);
            }
            Cell::Gru { reset_after } => {
                let recalled = &pass.scratch[row * gates.len() + 2 * self.hidden..];
                pass.gating.gru(reset_after, gates, recalled, state);
            }
            Cell::Lstm { coupled } => {
                pass.gating.lstm(coupled, pass.peepholes, gates, (state, &mut pass.memories[own]));
            }
        }
        state
    }
}
