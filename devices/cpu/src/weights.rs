//! Where weights have the matrices that products take, and the pass that packs those in place of
//! the plain ones.

use std::sync::Arc;

use stepwell_components::{Result, elements};
use stepwell_graph::Graph;
use stepwell_graph::ops::{Conv, Gather, MatMul};
use stepwell_graph::rewrite::Use;

use crate::InstructionSet;
use crate::product::{Axis, Packed, Packing, Rows, Stowed};

/// Shorter runs, as the first layer on an image has, are best read where they lie.
const LEAST_GATHERED_RUN: usize = 48;

/// Replaces each large constant that only products read by its packed form. Anything else that
/// reads one later has it unpacked, so no result can change.
pub(crate) fn stow(isa: InstructionSet, graph: &mut Graph) -> Result {
    graph.stow_constants(|weights, uses| {
        let wanted = |using: &Use<'_>| form(isa, weights.shape(), using);
        let Some((packing, rows)) = uses.iter().find_map(wanted) else { return Ok(None) };
        let is_served = |using: &Use<'_>| {
            let looks_up = using.node.op.downcast() == Some(&Gather(0)) && using.input == 0;
            wanted(using) == Some((packing, rows))
                || looks_up && !using.is_transposed && has_packed_rows(weights.shape(), &packing)
        };
        if Stowed::of(weights).is_some() || !uses.iter().all(is_served) {
            return Ok(None);
        }
        let packed = Arc::new(Packed::of(isa, &packing, weights.as_slice()?, rows)?);
        Stowed::tensor(packed, packing, weights.shape()).map(Some)
    })
}

/// How a constant of `shape` is packed for this use, if it is.
fn form(isa: InstructionSet, shape: &[usize], using: &Use<'_>) -> Option<(Packing, Rows)> {
    match (&using.node.op, using.is_transposed) {
        _ if using.input != 1 => None,
        (op, false) if op.is::<MatMul>() => Some((matrix_packing(isa, shape)?, Rows::Contiguous)),
        (op, true) if op.is::<MatMul>() => {
            Some((matrix_packing(isa, &[shape[1], shape[0]])?.in_transpose()?, Rows::Contiguous))
        }
        (op, false) if !using.is_scaled => filter_matrices(isa, op.downcast()?, shape),
        _ => None,
    }
}

/// Whether each row of a table of `shape` is a column of its packed form.
pub(crate) fn has_packed_rows(shape: &[usize], packing: &Packing) -> bool {
    shape.len() == 2 && packing.is_column_major() && packing.depth.length == shape[1]
}

/// Where a dense right operand of `shape` has its matrix, if it is only one. A vector is a column.
pub(crate) fn matrix_packing(isa: InstructionSet, shape: &[usize]) -> Option<Packing> {
    let (batch, &[depth, columns]) = match shape {
        &[depth] => (&[][..], &[depth, 1]),
        _ => shape.split_last_chunk()?,
    };
    let axes = (Axis::strided(depth, columns), Axis::strided(columns, 1));
    (elements(batch) == 1).then(|| Packing::new(isa, axes.0, axes.1))
}

/// Where `weights` of this shape have the matrices that a product takes, and how its rows lie.
pub(crate) fn filter_matrices(
    isa: InstructionSet,
    op: &Conv,
    weights: &[usize],
) -> Option<(Packing, Rows)> {
    let is_product = weights.len() > 2 && !is_depthwise(op, weights);
    (is_product && weights[0].is_multiple_of(op.groups)).then(|| {
        // The taps of a line are mostly one run, unless other groups' channels come between.
        let run = weights[1] * if op.groups == 1 { weights[weights.len() - 1] } else { 1 };
        let rows = match elements(&weights[2..]) {
            1 => Rows::Contiguous,
            _ if run >= LEAST_GATHERED_RUN => Rows::Gathered,
            _ => Rows::Scattered,
        };
        (filter_packing(isa, op, weights), rows)
    })
}

pub(crate) fn is_depthwise(op: &Conv, weights: &[usize]) -> bool {
    op.groups > 1 && weights[..2] == [op.groups, 1]
}

/// Depth is the tap and then the input channel. A column is an output channel.
pub(crate) fn filter_packing(isa: InstructionSet, op: &Conv, weights: &[usize]) -> Packing {
    let (channels, taps) = (weights[1], elements(&weights[2..]));
    let (isa, groups) =
        if is_depthwise(op, weights) { (isa.uniform(), 1) } else { (isa, op.groups) };
    let (depth, columns) = (
        Axis::nested((taps, 1), (channels, taps)),
        Axis::strided(weights[0] / groups, channels * taps),
    );
    Packing::new(isa, depth, columns).repeated(groups)
}
