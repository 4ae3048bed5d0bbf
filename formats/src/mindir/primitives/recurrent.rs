//! One layer of an LSTM in one direction, which is what `nn.LSTM` is exported as, and its gradient.

use stepwell_components::{Result, ensure};
use stepwell_graph::compose::{Expr, ids};
use stepwell_graph::ops::{Cell, Direction, Recurrent, SplitPart};

use super::activations::sigmoid;
use super::products::transposed;
use super::{Node, Table};

pub(super) fn register(table: &mut Table<'_>) {
    table.many("LSTM", forward).many("LSTMGrad", backward);
}

/// The weights on the input and on the state, and the bias, each with a row for each gate of each
/// unit. They are the fourth input, one after the other.
fn weights<'c>(node: &Node<'c>) -> Result<[Expr<'c>; 3]> {
    let is_plain =
        node.int("num_layers")? == 1 && !node.flag("bidirectional")? && !node.flag("proj_size")?;
    ensure!(
        is_plain,
        Unsupported,
        "several layers, two directions or a projection are not supported"
    );
    let (all, inputs, units) =
        (node.operand(3)?.flatten(), node.list("input_size")?, node.list("hidden_size")?);
    let (rows, first, second) = (units * 4, units * 4 * inputs, units * 4 * (inputs + units));
    let bias =
        if node.flag("has_bias")? { all.slice(0, second, second + rows) } else { all.zeros(rows) };
    Ok([
        all.slice(0, 0, first).reshape((rows, inputs)),
        all.slice(0, first, second).reshape((rows, units)),
        bias,
    ])
}

/// The input gate, the forget gate, the candidate and the output gate.
fn gates(x: Expr<'_>, axis: i64) -> [Expr<'_>; 4] {
    [0, 1, 2, 3].map(|index| x.apply(SplitPart { axis, index, parts: 4 }))
}

fn forward<'c>(node: &Node<'c>) -> Result<Vec<Expr<'c>>> {
    let (graph, [x, state, cell]) = (node.graph, node.operands()?);
    let [on_input, on_state, bias] = weights(node)?.map(|weights| {
        let [input, forget, candidate, output] = gates(weights, 0);
        graph.concat(0, &[input, output, forget, candidate]).unsqueeze(0)
    });
    let bias = graph.concat(1, &[bias, bias.zeros(bias.shape())]);
    let inputs =
        ids(&[x, on_input, on_state, bias, graph.scalar(i32::MAX), state, cell, x.number(0)]);
    let op = Recurrent::new(Cell::Lstm { coupled: false }, Direction::Forward);
    let results = graph.with_builder(|builder| builder.apply_many(op, &inputs))?;
    let [y, state, cell] = [0, 1, 2].map(|index| graph.value(results[index]));
    // The last two are workspace for the gradient, which needs none here.
    Ok(vec![y.squeeze(1), state, cell, x.zeros([1, 1]), x.zeros([1, 1])])
}

/// The gates of all time steps follow from the results in two products. Only the cell and the
/// gradient of the state need a loop.
fn backward<'c>(node: &Node<'c>) -> Result<Vec<Expr<'c>>> {
    let (graph, [on_input, on_state, bias]) = (node.graph, weights(node)?);
    let [x, state, cell, _, y, _, _, dy, by_state, by_cell] = node.operands()?;
    let (steps, earlier) =
        (x.shape().at(0, 0), |first, all: Expr<'c>| graph.concat(0, &[first, all.slice(0, 0, -1)]));
    let states = earlier(state, y);
    let [input, forget, candidate, output] =
        gates(x.matmul(transposed(on_input)) + states.matmul(transposed(on_state)) + bias, 2);
    let ([input, forget, output], candidate) =
        ([input, forget, output].map(sigmoid), candidate.tanh());

    let added = input * candidate;
    let (_, [cells]) = graph.repeat(steps, [cell.squeeze(0)], |time, [cell]| {
        let cell = cell * forget.gather(0, time) + added.gather(0, time);
        ([cell], [cell])
    });
    let (squashed, slope) = (cells.tanh(), |gate: Expr<'c>| gate * (1.0 - gate));
    let into_cell = output * (1.0 - squashed.square());
    let slopes = [
        candidate * slope(input),
        earlier(cell, cells) * slope(forget),
        input * (1.0 - candidate.square()),
        squashed * slope(output),
    ];
    let slopes = graph.concat(2, &slopes);

    let last = [by_state, by_cell].map(|gradient| gradient.squeeze(0));
    let ([by_state, by_cell], [by_gates]) =
        graph.repeat(steps, last, |turn, [by_state, by_cell]| {
            let now = |all: Expr<'c>| all.gather(0, -1 - turn);
            let by_state = by_state + now(dy);
            let by_cell = by_cell + by_state * now(into_cell);
            let by_gates = graph.concat(1, &[by_cell, by_cell, by_cell, by_state]) * now(slopes);
            ([by_gates.matmul(on_state), by_cell * now(forget)], [by_gates])
        });
    let by_gates = by_gates.slice_by(0, -1, i64::MIN, -1);

    let rows = |x: Expr<'c>| x.reshape((-1, x.dim(-1)));
    let mut by_weights =
        Vec::from([x, states].map(|read| transposed(rows(by_gates)).matmul(rows(read)).flatten()));
    by_weights.extend(node.flag("has_bias")?.then(|| rows(by_gates).sum(0).flatten()));
    let by_weights = graph.concat(0, &by_weights).reshape(node.shape(3)?);
    Ok(vec![by_gates.matmul(on_input), by_state.unsqueeze(0), by_cell.unsqueeze(0), by_weights])
}
