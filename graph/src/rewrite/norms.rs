//! Fuses layer and RMS normalisation that a model spells out. Scale and bias stay elementwise
//! operators, so they broadcast as before.

use stepwell_components::Result;

use super::Editor;
use crate::ops::{Binary, Lane, Normalize, Reduce, ReduceAxes, Reduction, Unary};
use crate::{Node, ValueId};

pub(super) fn fuse(editor: &mut Editor, node: &Node) -> Result<Option<ValueId>> {
    let found = match (node.op.downcast(), &node.inputs[..]) {
        (Some(Binary::Div), &[x, root]) => normalized(editor, x, root),
        (Some(Binary::Mul), &[a, b]) => [(a, b), (b, a)]
            .into_iter()
            .find_map(|(x, inverse)| normalized(editor, x, inverted(editor, inverse)?)),
        _ => None,
    };
    found.map(|(normalize, input)| editor.apply(normalize, &[input])).transpose()
}

/// `x` in `1 / x`.
fn inverted(editor: &Editor, value: ValueId) -> Option<ValueId> {
    if let Some([x]) = editor.operands(value, Unary::Reciprocal) {
        return Some(x);
    }
    let [one, x] = editor.operands(value, Binary::Div)?;
    (editor.scalar(one, 1)? == 1.0).then_some(x)
}

/// The input and lanes of a mean that keeps its axes.
fn mean_of(editor: &Editor, value: ValueId) -> Option<(ValueId, Lane)> {
    let (reduce, &[input, axes]) = editor.made_by::<Reduce>(value)? else { return None };
    let is_mean = reduce.reduction == Reduction::Mean
        && reduce.keep_dims
        && reduce.axes != ReduceAxes::Spatial;
    let lane = match editor.graph().constant(axes)?.integers().ok()?[..] {
        [axis] => Lane::Along(axis),
        ref axes if !axes.is_empty() && axes.iter().copied().eq(-(axes.len() as i64)..0) => {
            Lane::From(axes[0])
        }
        _ => return None,
    };
    is_mean.then_some((input, lane))
}

/// Matches `root` to `sqrt(mean(x * x) + epsilon)`, and `x` to `input - mean(input)` if it can.
fn normalized(editor: &Editor, x: ValueId, root: ValueId) -> Option<(Normalize, ValueId)> {
    let [shifted] = editor.operands(root, Unary::Sqrt)?;
    let (variance, epsilon) = editor.with_scalar(shifted, Binary::Add, 1)?;
    let (squares, lane) = mean_of(editor, variance)?;
    if editor.operands(squares, Unary::Square)? != [x] {
        return None;
    }
    let centered = editor.operands(x, Binary::Sub);
    let input = centered.filter(|&[input, mean]| mean_of(editor, mean) == Some((input, lane)));
    Some((
        Normalize { lane, center: input.is_some(), epsilon },
        input.map_or(x, |[input, _]| input),
    ))
}
