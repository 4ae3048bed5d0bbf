//! Fuses a log-softmax that a model spells out. The fused one also keeps the small terms that the
//! spelled-out sum rounds away.

use stepwell_components::{DType, Result};

use super::Editor;
use crate::ops::{Binary, Cast, Lane, Reduce, ReduceAxes, Reduction, Softmax, Unary};
use crate::{Node, ValueId};

pub(super) fn fuse(editor: &mut Editor, node: &Node) -> Result<Option<ValueId>> {
    let Some((input, axis)) = find(editor, node) else { return Ok(None) };
    let (op, dtype) =
        (Softmax { lane: Lane::Along(axis), log: true }, editor.graph().value(input).dtype);
    if !dtype.is_half() {
        return editor.apply(op, &[input]).map(Some);
    }
    let wide = editor.apply(Cast(DType::F32), &[input])?;
    let result = editor.apply(op, &[wide])?;
    editor.apply(Cast(dtype), &[result]).map(Some)
}

/// `x` and the axis in `shifted - log(sum(exp(shifted)))`, where `shifted` is `x - max(x)`.
fn find(editor: &Editor, node: &Node) -> Option<(ValueId, i64)> {
    let (Some(Binary::Sub), &[shifted, log]) = (node.op.downcast(), &node.inputs[..]) else {
        return None;
    };
    let [sum] = editor.operands(log, Unary::Log)?;
    let (powers, axis) = reduced(editor, sum, Reduction::Sum)?;
    let [x, peak] = editor.operands(shifted, Binary::Sub)?;
    let fits = editor.operands(powers, Unary::Exp)? == [shifted]
        && reduced(editor, peak, Reduction::Max)? == (x, axis);
    fits.then_some((x, axis))
}

/// The input and the one axis of a reduction that keeps it.
fn reduced(editor: &Editor, value: ValueId, reduction: Reduction) -> Option<(ValueId, i64)> {
    let op = Reduce { reduction, axes: ReduceAxes::ListedOrAll, keep_dims: true };
    let [input, axes] = editor.operands(value, op)?;
    let &[axis] = editor.graph().constant(axes)?.as_slice().ok()? else { return None };
    Some((input, axis))
}
