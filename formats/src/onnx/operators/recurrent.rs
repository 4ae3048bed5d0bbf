//! RNN, GRU and LSTM.

use stepwell_components::{Result, bail};
use stepwell_graph::ValueId;
use stepwell_graph::ops::{Activation, Cell, Direction, Recurrent, Transpose};

use super::{Node, Table};

pub(super) fn register(table: &mut Table<'_>) {
    table
        .many("RNN", |node| layer(node, Cell::Plain))
        .many("GRU", |node| {
            layer(node, Cell::Gru { reset_after: node.flag("linear_before_reset", false)? })
        })
        .many("LSTM", |node| {
            layer(node, Cell::Lstm { coupled: node.flag("input_forget", false)? })
        });
}

/// Each activation takes as many of the alphas and betas as it has parameters.
fn activations(node: Node<'_, '_, '_>) -> Result<Vec<Activation>> {
    let mut alphas = node.floats("activation_alpha")?.unwrap_or_default().iter().copied();
    let mut betas = node.floats("activation_beta")?.unwrap_or_default().iter().copied();
    let mut alpha = |default| alphas.next().unwrap_or(default);
    let mut beta = |default| betas.next().unwrap_or(default);
    let parse = |name: &str| {
        Ok(match &name.to_ascii_lowercase()[..] {
            "sigmoid" => Activation::Sigmoid,
            "tanh" => Activation::Tanh(1.0, 1.0),
            "scaledtanh" => Activation::Tanh(alpha(1.0), beta(1.0)),
            "relu" => Activation::Threshold(0.0),
            "thresholdedrelu" => Activation::Threshold(alpha(1.0)),
            "leakyrelu" => Activation::LeakyRelu(alpha(0.01)),
            "affine" => Activation::Affine(alpha(1.0), beta(0.0)),
            "hardsigmoid" => Activation::HardSigmoid(alpha(0.2), beta(0.5)),
            "elu" => Activation::Elu(alpha(1.0)),
            "softsign" => Activation::Softsign,
            "softplus" => Activation::Softplus,
            _ => bail!(Format, "'{name}' is not an activation"),
        })
    };
    node.texts("activations")?.into_iter().map(parse).collect()
}

fn layer(node: Node<'_, '_, '_>, cell: Cell) -> Result<Vec<ValueId>> {
    // The weights have the same size.
    node.ignore(&["hidden_size"]);
    let direction = match node.text("direction")?.unwrap_or("forward") {
        "forward" => Direction::Forward,
        "reverse" => Direction::Reverse,
        "bidirectional" => Direction::Both,
        other => bail!(Format, "'{other}' is not a direction"),
    };
    let (mut op, mut listed) = (Recurrent::new(cell, direction), activations(node)?);
    if !listed.is_empty() {
        // The default list of RNN has two, whatever the direction.
        listed.truncate(op.activations.len());
        op.activations = listed;
    }
    op.clip = node.float("clip")?.unwrap_or(op.clip);

    let is_batch_first = node.flag("layout", false)?;
    let permute = |node: Node<'_, '_, '_>, value, axes: &[i64]| match is_batch_first {
        true => node.apply(Transpose::To(axes.to_vec()), &[value]),
        false => Ok(value),
    };
    let mut inputs =
        vec![permute(node, node.input(0)?, &[1, 0, 2])?, node.input(1)?, node.input(2)?];
    let zero = node.number(0.0, inputs[0])?;
    for index in 3..if cell.has_memory() { 8 } else { 6 } {
        inputs.push(match (index, node.optional(index)) {
            (5 | 6, Some(state)) => permute(node, state, &[1, 0, 2])?,
            (_, Some(given)) => given,
            (4, None) => node.builder.scalar(i64::MAX),
            (_, None) => zero,
        });
    }
    let outputs = node.builder.apply_many(op, &inputs)?;
    let orders = [&[2, 0, 1, 3][..], &[1, 0, 2], &[1, 0, 2]];
    outputs.into_iter().zip(orders).map(|(output, axes)| permute(node, output, axes)).collect()
}
