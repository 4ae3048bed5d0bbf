//! Fuses scaled dot-product attention as exporters spell it, grouped-query forms included.

use stepwell_components::Result;

use super::Editor;
use super::ranks::Ranks;
use crate::ops::{
    Attention, Binary, Compare, Concat, Expand, Lane, MatMul, Reshape, Softmax, Transpose, Where,
};
use crate::{Node, ValueId};

pub(super) fn fuse(editor: &mut Editor, node: &Node, ranks: &Ranks) -> Result<Option<ValueId>> {
    let found = node.op.is::<MatMul>().then(|| find(editor, node, ranks)).flatten();
    found.map(|(attention, inputs)| editor.apply(attention, &inputs)).transpose()
}

fn find(editor: &Editor, node: &Node, ranks: &Ranks) -> Option<(Attention, Vec<ValueId>)> {
    let (weights, value) = (node.inputs[0], node.inputs[1]);
    let guarded = without_nan_guard(editor, weights);
    let (&Softmax { lane, log: false }, &[logits]) = editor.made_by(guarded.unwrap_or(weights))?
    else {
        return None;
    };
    let (Lane::Along(axis) | Lane::From(axis), rank) = (lane, ranks.of(logits));
    let over_keys = axis == -1 || rank.exact && axis + 1 == rank.least as i64;
    if !(over_keys && editor.is_f32(weights) && editor.is_single_use(weights)) {
        return None;
    }

    let product = |scores| {
        let (unscaled, scale) = without_scale(editor, scores, 2);
        let operands: [ValueId; 2] = editor.operands(unscaled, MatMul)?;
        (editor.is_single_use(scores) && editor.is_single_use(unscaled))
            .then_some((operands, scale))
    };
    let (([query, key], scale), mask) = match editor.operands(logits, Binary::Add) {
        Some([a, b]) => product(a).zip(Some(Some(b))).or_else(|| product(b).zip(Some(Some(a))))?,
        None => (product(logits)?, None),
    };
    let (query, query_scale) = without_scale(editor, query, 2);
    let (key, key_scale) = without_scale(editor, key, 2);
    let is_matrix = |value| ranks.of(value).least >= 2 || repeats_heads(editor, value).is_some();
    if ![query, key, value].into_iter().all(is_matrix) {
        return None;
    }

    let untransposed = without_matrix_transpose(editor, key);
    let key = untransposed.unwrap_or(key);
    let attention = Attention {
        scale: scale * query_scale * key_scale,
        transpose_key: untransposed.is_some(),
        zero_nan: guarded.is_some(),
    };
    let source = |operand| repeats_heads(editor, operand).unwrap_or(operand);
    let inputs = [query, source(key), key, source(value), value].into_iter().chain(mask);
    attention.scale.is_normal().then(|| (attention, inputs.collect()))
}

/// `x` in `Where(IsNaN(x), 0, x)`.
fn without_nan_guard(editor: &Editor, value: ValueId) -> Option<ValueId> {
    let [is_nan, zero, x] = editor.operands(value, Where)?;
    let guards = editor.operands(is_nan, Compare::NotEqual)? == [x, x];
    (guards && editor.scalar(zero, 2)? == 0.0).then_some(x)
}

/// Strips a product with, or a division by, a scalar. Returns what is left and the factor.
fn without_scale(editor: &Editor, value: ValueId, rank: usize) -> (ValueId, f32) {
    let divided = || editor.with_scalar(value, Binary::Div, rank).map(|(x, by)| (x, by.recip()));
    editor.with_scalar(value, Binary::Mul, rank).or_else(divided).unwrap_or((value, 1.0))
}

/// The input of a transpose that swaps only the last two axes.
fn without_matrix_transpose(editor: &Editor, value: ValueId) -> Option<ValueId> {
    let (Transpose::To(permutation), &[input]) = editor.made_by(value)? else { return None };
    let last = permutation.len() as i64 - 1;
    (0..last - 1).chain([last, last - 1]).eq(permutation.iter().copied()).then_some(input)
}

/// The result of `Expand` in `Reshape(Expand(..), Concat(..))` with two sizes or more: a view
/// that repeats each head without a copy.
fn repeats_heads(editor: &Editor, value: ValueId) -> Option<ValueId> {
    let (Reshape::To | Reshape::ToLiteral, &[expanded, shape]) = editor.made_by(value)? else {
        return None;
    };
    editor.made_by::<Expand>(expanded)?;
    let constant_sizes = |list| Some(editor.graph().constant(list)?.integers().ok()?.len());
    let sizes = |part| {
        let unsqueezed = editor.operands::<_, 2>(part, Reshape::Unsqueeze).map(|_| 1);
        constant_sizes(part).or(unsqueezed).unwrap_or(0)
    };
    let joined = || Some(editor.made_by::<Concat>(shape)?.1.iter().map(|&part| sizes(part)).sum());
    (constant_sizes(shape).or_else(joined)? >= 2).then_some(expanded)
}
