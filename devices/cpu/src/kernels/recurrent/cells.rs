//! The elementwise part of a time step. Gates hold one row of a batch, in ONNX's order.

use stepwell_graph::ops::{Activation, Cell};

use crate::InstructionSet;
use crate::simd::{
    Floats, Select, Simd, SimdBase, SimdFloat, dispatch, for_each_vector, math, read, splat, write,
};

/// The functions of one pass over the sequence.
#[derive(Clone, Copy)]
pub(super) struct Gating<'a> {
    pub isa: InstructionSet,
    pub activations: &'a [Activation],
    pub clip: f32,
}

impl Gating<'_> {
    /// Applies activation number `which` to `gates`, clipped.
    pub(super) fn open(&self, which: usize, gates: &mut [f32]) {
        activate(self.isa, self.activations[which], self.clip, gates);
    }

    /// Ends a GRU's step, whose update and reset gates are open. The product of the state for the
    /// candidate is in `recalled`, and is still to be reset if `reset_after`.
    pub(super) fn gru(
        &self,
        reset_after: bool,
        gates: &mut [f32],
        recalled: &[f32],
        state: &mut [f32],
    ) {
        let (update, rest) = gates.split_at_mut(state.len());
        let (reset, candidate) = rest.split_at_mut(state.len());
        for ((sum, reset), recalled) in candidate.iter_mut().zip(reset).zip(recalled) {
            *sum += if reset_after { *reset * recalled } else { *recalled };
        }
        self.open(1, candidate);
        for ((state, update), candidate) in state.iter_mut().zip(update).zip(candidate) {
            *state = (1.0 - *update) * *candidate + *update * *state;
        }
    }

    /// An LSTM's step. The `peepholes` are empty if there are none.
    pub(super) fn lstm(
        &self,
        coupled: bool,
        peepholes: &[f32],
        gates: &mut [f32],
        (state, memory): (&mut [f32], &mut [f32]),
    ) {
        let is_usual = self.activations == Cell::Lstm { coupled }.activations();
        if is_usual && !coupled && peepholes.is_empty() && self.clip == f32::INFINITY {
            return dispatch!(self.isa, simd => usual_lstm(simd, gates, state, memory));
        }
        let mut gates = gates.chunks_exact_mut(state.len());
        let [input, output, forget, candidate] =
            std::array::from_fn(|_| gates.next().expect("an LSTM has four gates"));
        let open = |number: usize, gate: &mut [f32], memory: &[f32]| {
            let weights = peepholes.iter().skip(number * memory.len()).zip(memory);
            gate.iter_mut().zip(weights).for_each(|(sum, (weight, seen))| *sum += weight * seen);
            self.open(0, gate);
        };
        open(0, input, memory);
        open(2, forget, memory);
        self.open(1, candidate);
        for (at, memory) in memory.iter_mut().enumerate() {
            let kept = if coupled { 1.0 - input[at] } else { forget[at] };
            *memory = kept * *memory + input[at] * candidate[at];
        }
        open(1, output, memory);
        state.copy_from_slice(memory);
        activate(self.isa, self.activations[2], f32::INFINITY, state);
        state.iter_mut().zip(output).for_each(|(state, output)| *state *= *output);
    }
}

/// The step of an LSTM with no options, in one pass.
#[inline(always)]
fn usual_lstm<S: Simd>(simd: S, gates: &[f32], state: &mut [f32], cell: &mut [f32]) {
    let hidden = state.len();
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

fn activate(isa: InstructionSet, activation: Activation, clip: f32, values: &mut [f32]) {
    #[inline(always)]
    fn generic<S: Simd>(simd: S, activation: Activation, clip: f32, values: &mut [f32]) {
        for_each_vector!(S, values.len(), |at, count| {
            let x = clamp(simd, read(simd, values, at, count), -clip, clip);
            write(simd, evaluate(simd, activation, x), values, at, count);
        });
    }
    dispatch!(isa, simd => generic(simd, activation, clip, values));
}

#[inline(always)]
fn clamp<S: Simd>(simd: S, x: Floats<S>, low: f32, high: f32) -> Floats<S> {
    x.simd_lt(low).select(splat(simd, low), x.simd_gt(high).select(splat(simd, high), x))
}

#[inline(always)]
fn evaluate<S: Simd>(simd: S, activation: Activation, x: Floats<S>) -> Floats<S> {
    match activation {
        Activation::Sigmoid => math::sigmoid(simd, x),
        Activation::Tanh(alpha, beta) => math::tanh(simd, x * beta) * alpha,
        Activation::LeakyRelu(alpha) => x.simd_lt(0.0).select(x * alpha, x),
        Activation::Threshold(alpha) => x.simd_le(alpha).select(splat(simd, 0.0), x),
        Activation::Affine(alpha, beta) => x.mul_add(alpha, beta),
        Activation::HardSigmoid(alpha, beta) => clamp(simd, x.mul_add(alpha, beta), 0.0, 1.0),
        Activation::Elu(alpha) => x.simd_lt(0.0).select((math::exp(simd, x) - 1.0) * alpha, x),
        Activation::Softsign => x / (x.abs() + 1.0),
        Activation::Softplus => math::softplus(simd, x),
    }
}
