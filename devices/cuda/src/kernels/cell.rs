//! Recurrent layers: one product for the inputs of all time steps, then a product and a cell each.

use stepwell_components::kernel::KernelMod;
use stepwell_components::{Layout, Result};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::{Activation, Cell, Direction, Recurrent};

use super::THREADS;
use super::formula::{Formula, Map, Operands};
use super::product::Multiplier;
use crate::Precision;
use crate::recipe::{self, Args, Recipe, Region};
use crate::source::Source;

/// What one launch of `cell.cu` does.
#[derive(Clone, Copy, PartialEq)]
enum Update {
    Plain,
    Reset,
    Gru,
    GruResetAfter,
    Lstm,
    CoupledLstm,
}

impl Update {
    fn of(cell: Cell) -> Self {
        match cell {
            Cell::Plain => Self::Plain,
            Cell::Gru { reset_after: false } => Self::Gru,
            Cell::Gru { reset_after: true } => Self::GruResetAfter,
            Cell::Lstm { coupled: false } => Self::Lstm,
            Cell::Lstm { coupled: true } => Self::CoupledLstm,
        }
    }
}

struct Layer {
    op: Recurrent,
    source: Source,
    multiplier: Multiplier,
    spread: Map,
}

pub(super) fn kernel(
    precision: Precision,
    op: &Recurrent,
    request: &KernelRequest<'_>,
) -> Result<KernelMod> {
    let (dtype, lengths) = (request.dtypes[0], format!("typedef {} Length;\n", request.dtypes[4]));
    let plain = Formula::unchanged(dtype);
    let layer = Layer {
        op: op.clone(),
        source: plain.within(&[&lengths, include_str!("cell.cu")]),
        multiplier: Multiplier::new(precision, dtype, &plain),
        spread: Formula::new(dtype, &[Some(dtype)], "x0").map(),
    };
    Ok(recipe::kernel(move |recipe| layer.plan(recipe)))
}

fn add_activation(args: Args, activation: &Activation) -> Args {
    let (kind, alpha, beta) = match *activation {
        Activation::Sigmoid => (0, 0.0, 0.0),
        Activation::Tanh(alpha, beta) => (1, alpha, beta),
        Activation::LeakyRelu(alpha) => (2, alpha, 0.0),
        Activation::Threshold(alpha) => (3, alpha, 0.0),
        Activation::Affine(alpha, beta) => (4, alpha, beta),
        Activation::HardSigmoid(alpha, beta) => (5, alpha, beta),
        Activation::Elu(alpha) => (6, alpha, 0.0),
        Activation::Softsign => (7, 0.0, 0.0),
        Activation::Softplus => (8, 0.0, 0.0),
    };
    args.numbers([kind]).real(alpha).real(beta)
}

/// Adds a `Spread` of `input` from element `first` on.
fn add_spread(args: Args, input: &Region, first: usize) -> Args {
    let step = usize::from(!input.shape.is_empty());
    args.pointer(&input.dense(first * step, &[])).numbers([step])
}

/// What the passes over the sequence write.
struct Results {
    sequence: Region,
    states: Region,
    memories: Region,
    /// See `Args` in `cell.cu`.
    given: Region,
    recalled: Region,
    candidates: Region,
}

impl Layer {
    fn plan(&self, recipe: &mut Recipe<'_, '_>) -> Result {
        let (x, width) = (recipe.dense_input(0), recipe.resize.input(2).shape[1]);
        let states = self.start(recipe, 0)?;
        let (time, batch, hidden) = (x.shape[0], x.shape[1], states.shape[2]);
        let results = Results {
            sequence: recipe.output(0, Layout::DENSE),
            memories: if self.op.cell.has_memory() { self.start(recipe, 1)? } else { x.nowhere() },
            states,
            given: recipe.scratch(x.dtype, &[time * batch, width])?,
            recalled: recipe.scratch(x.dtype, &[batch, width])?,
            candidates: recipe.scratch(x.dtype, &[batch, hidden])?,
        };
        let passes = if time > 0 { self.op.direction.passes() } else { 0 };
        (0..passes).try_for_each(|pass| self.pass(recipe, &results, pass))
    }

    /// Fills the output of the states, or of the memories, with their initial values.
    fn start(&self, recipe: &mut Recipe<'_, '_>, number: usize) -> Result<Region> {
        let (initial, result) =
            (recipe.input(5 + number), recipe.output(1 + number, Layout::DENSE));
        self.spread.launch(recipe, &Operands::new(&result, &[initial])).map(|()| result)
    }

    fn pass(&self, recipe: &mut Recipe<'_, '_>, results: &Results, pass: usize) -> Result {
        let Results { sequence, given, recalled, candidates, .. } = results;
        let [time, passes, batch, hidden] = [0, 1, 2, 3].map(|axis| sequence.shape[axis]);
        let (op, x, width, size) =
            (&self.op, recipe.dense_input(0), given.shape[1], batch * hidden);
        let states = results.states.dense(pass * size, &[batch, hidden]);
        let memories = results.memories.dense(pass * size, &[batch, hidden]);
        // By the pass's weights in input `index`, for its gates from column `first` on.
        let multiply = |recipe: &mut Recipe<'_, '_>, [from, to]: [&Region; 2], index, first| {
            let (depth, start) = (from.shape[1], pass * width + first);
            let weights =
                recipe.dense_input(index).part(start * depth, &[depth, width - first], &[1, depth]);
            self.multiplier.multiply(recipe, [from, &weights, to], None)
        };
        multiply(recipe, [&x.dense(0, &[time * batch, x.shape[2]]), given], 1, 0)?;

        let activations = op.activations.chunks(op.cell.activations().len()).nth(pass);
        let activations = activations.unwrap_or_default().iter().cycle().take(3);
        let mut shared = Args::default().fault(true).numbers([batch, hidden, width, time]);
        shared = activations.fold(shared.real(op.clip), add_activation);
        shared = add_spread(shared, &recipe.dense_input(3), pass * 2 * width);
        shared = match op.cell.has_memory() {
            true => add_spread(shared, &recipe.dense_input(7), pass * 3 * hidden),
            false => shared.numbers([0, 0]),
        };
        shared = add_spread(shared, &recipe.dense_input(4), 0);
        shared = shared.pointers([recalled, candidates, &states, &memories]);

        let is_reversed = op.direction == Direction::Reverse || pass == 1;
        for step in (0..time).map(|step| if is_reversed { time - 1 - step } else { step }) {
            let shown = sequence.dense((step * passes + pass) * size, &[batch, hidden]);
            let launch = |recipe: &mut Recipe<'_, '_>, update: Update| {
                let args =
                    shared.clone().pointers([&given.dense(step * batch * width, &[]), &shown]);
                let grid = ([size.div_ceil(THREADS), 1], THREADS);
                recipe.launch(self.source, grid, args.numbers([update as usize, step]))
            };
            multiply(recipe, [&states, recalled], 2, 0)?;
            if Update::of(op.cell) == Update::Gru {
                launch(recipe, Update::Reset)?;
                multiply(recipe, [&shown, candidates], 2, 2 * hidden)?;
            }
            launch(recipe, Update::of(op.cell))?;
        }
        Ok(())
    }
}
