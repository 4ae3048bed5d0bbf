//! Recurrent layers: one product for the inputs of all time steps, then a product and a cell a
//! step.

use stepwell_components::kernel::KernelMod;
use stepwell_components::{Layout, Result};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::{Activation, Cell, Direction, Recurrent};

use super::THREADS;
use super::formula::{Formula, Map, Operands};
use super::product::Multiplier;
use crate::Precision;
use crate::recipe::{self, Args, Place, Recipe, Region};
use crate::source::Source;

/// The `Cell` of `cell.cu` that only resets a GRU's state.
const RESET: usize = 1;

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
fn add_spread(args: Args, (input, first): (Region, usize)) -> Args {
    let step = usize::from(!input.shape.is_empty());
    args.pointer(&input.dense(first * step, &[])).numbers([step])
}

impl Layer {
    fn plan(&self, recipe: &mut Recipe<'_, '_>) -> Result {
        let (op, [x, w, r]) = (&self.op, [0, 1, 2].map(|index| recipe.dense_input(index)));
        let ([time, batch, depth], [width, hidden]) =
            ([0, 1, 2].map(|axis| x.shape[axis]), [1, 2].map(|axis| r.shape[axis]));
        let (sequence, size, passes) =
            (recipe.output(0, Layout::DENSE), batch * hidden, op.direction.passes());
        let nowhere = Region { place: Place::Nowhere, ..x.dense(0, &[]) };
        let mut carried = [nowhere.clone(), nowhere.clone()];
        for (number, result) in
            carried.iter_mut().enumerate().take(1 + usize::from(op.cell.has_memory()))
        {
            let initial = recipe.input(5 + number);
            *result = recipe.output(1 + number, Layout::DENSE);
            self.spread.launch(recipe, &Operands::new(result, &[initial]))?;
        }
        let given = recipe.scratch(x.dtype, &[time * batch, width])?;
        let recalled = recipe.scratch(x.dtype, &[batch, width])?;
        let candidates = recipe.scratch(x.dtype, &[batch, hidden])?;
        let cell = match op.cell {
            Cell::Plain => 0,
            Cell::Gru { reset_after } => 2 + usize::from(reset_after),
            Cell::Lstm { coupled } => 4 + usize::from(coupled),
        };

        for (pass, activations) in
            op.activations.chunks(op.cell.activations().len()).enumerate().filter(|_| time > 0)
        {
            let [states, memories] =
                carried.each_ref().map(|all| all.dense(pass * size, &[batch, hidden]));
            let weights = w.part(pass * width * depth, &[depth, width], &[1, depth]);
            self.multiplier.multiply(
                recipe,
                [&x.dense(0, &[time * batch, depth]), &weights, &given],
                None,
            )?;
            // The columns of the state's weights from `first` on.
            let recall = |recipe: &mut Recipe<'_, '_>, from: &Region, first: usize, to: &Region| {
                let weights =
                    r.part((pass * width + first) * hidden, &[hidden, width - first], &[1, hidden]);
                self.multiplier.multiply(recipe, [from, &weights, to], None)
            };
            let peepholes =
                if op.cell.has_memory() { recipe.dense_input(7) } else { nowhere.clone() };
            let spreads = [
                (recipe.dense_input(3), pass * 2 * width),
                (peepholes, pass * 3 * hidden),
                (recipe.dense_input(4), 0),
            ];
            let is_reversed = op.direction == Direction::Reverse || pass == 1;
            for step in (0..time).map(|step| if is_reversed { time - 1 - step } else { step }) {
                let shown = sequence.dense((step * passes + pass) * size, &[batch, hidden]);
                let advance = |recipe: &mut Recipe<'_, '_>, cell: usize| {
                    let args = Args::default()
                        .fault(true)
                        .numbers([cell, batch, hidden, width, step, time]);
                    let args =
                        activations.iter().cycle().take(3).fold(args.real(op.clip), add_activation);
                    let products =
                        [&given.dense(step * batch * width, &[]), &recalled, &candidates];
                    let args = spreads
                        .clone()
                        .into_iter()
                        .fold(products.into_iter().fold(args, Args::pointer), add_spread);
                    let args = [&states, &memories, &shown].into_iter().fold(args, Args::pointer);
                    recipe.launch(self.source, ([size.div_ceil(THREADS), 1], THREADS), args)
                };
                recall(recipe, &states, 0, &recalled)?;
                if op.cell == (Cell::Gru { reset_after: false }) {
                    advance(recipe, RESET)?;
                    recall(recipe, &shown, 2 * hidden, &candidates)?;
                }
                advance(recipe, cell)?;
            }
        }
        Ok(())
    }
}
