//! Einsum, as views, sums and matrix products. Operands are contracted from left to right.

use stepwell_components::{MAX_RANK, Result, ensure};
use stepwell_graph::ValueId;
use stepwell_graph::ops::{
    Binary, Concat, Expand, MatMul, Reduce, ReduceAxes, Reduction, Relabel, Reshape, ShapeOf,
    Subscripts, Transpose,
};

use super::{Node, Table};
use crate::onnx::node::required;

/// Each contraction looks at all the operands after it.
const MOST_OPERANDS: usize = 256;

pub(super) fn register(table: &mut Table<'_>) {
    table.one("Einsum", einsum);
}

/// A value whose axes are those of the ellipsis, and then one for each label.
struct Term {
    value: ValueId,
    labels: Vec<char>,
    /// Whether it comes from a constant alone.
    is_weight: bool,
}

fn parse(text: &str) -> Result<Subscripts> {
    let (ellipsis, labels) = (text.find("..."), text.replacen("...", "", 1));
    let is_valid = labels.len() <= MAX_RANK && labels.chars().all(|c| c.is_ascii_alphabetic());
    ensure!(is_valid, Format, "'{text}' is not a list of subscripts");
    Ok(Subscripts { labels: labels.chars().collect(), ellipsis })
}

/// The subscripts of the inputs and of the output.
fn parse_equation(equation: &str) -> Result<(Vec<Subscripts>, Subscripts)> {
    let equation = equation.replace(' ', "");
    let (left, right) = equation.split_once("->").unzip();
    let inputs = left.unwrap_or(&equation).split(',').map(parse).collect::<Result<Vec<_>>>()?;
    let mut all: Vec<char> = inputs.iter().flat_map(|input| &input.labels).copied().collect();
    all.sort_unstable();
    let Some(output) = right.map(parse).transpose()? else {
        let once = all.chunk_by(char::eq).filter(|same| same.len() == 1);
        return Ok((inputs, leading_ellipsis(once.flatten().copied().collect())));
    };
    let is_valid = distinct(&output.labels) == output.labels
        && output.labels.iter().all(|label| all.contains(label));
    ensure!(is_valid, Format, "the output of '{equation}' repeats or invents a subscript");
    Ok((inputs, output))
}

fn leading_ellipsis(labels: Vec<char>) -> Subscripts {
    Subscripts { labels, ellipsis: Some(0) }
}

fn distinct(labels: &[char]) -> Vec<char> {
    let is_first = |&(at, label): &(usize, &char)| !labels[..at].contains(label);
    labels.iter().enumerate().filter(is_first).map(|(_, &label)| label).collect()
}

fn einsum(node: Node<'_, '_, '_>) -> Result<ValueId> {
    let (subscripts, output) = parse_equation(required("equation", node.text("equation")?)?)?;
    let (values, count) = (node.inputs_from(0)?, subscripts.len());
    ensure!(values.len() == count, Format, "expected {count} inputs, got {}", values.len());
    ensure!(count <= MOST_OPERANDS, Unsupported, "{count} inputs are over {MOST_OPERANDS}");

    let mut result = None::<Term>;
    for (index, (value, from)) in values.into_iter().zip(&subscripts).enumerate() {
        let is_weight = node.builder.graph().constant(value).is_some();
        let later = || subscripts[index + 1..].iter().chain([&output]);
        let is_needed = |label: &char| later().any(|other| other.labels.contains(label));
        let is_shared = |label: &char| result.as_ref().is_some_and(|so| so.labels.contains(label));
        let (labels, summed): (Vec<char>, Vec<char>) = (distinct(&from.labels).into_iter())
            .partition(|label| is_needed(label) || is_shared(label));
        let to = leading_ellipsis([&labels[..], &summed].concat());
        let mut value = node.apply(Relabel { from: from.clone(), to }, &[value])?;
        if !summed.is_empty() {
            let axes = node.builder.integers(&Vec::from_iter(-(summed.len() as i64)..0));
            value = node.apply(over(Reduction::Sum, false), &[value, axes])?;
        }
        let term = Term { value, labels, is_weight };
        result = Some(match result {
            Some(left) => contract(node, &left, &term, is_needed)?,
            None => term,
        });
    }
    let Term { value, labels, .. } = required("input", result)?;
    node.apply(Relabel { from: leading_ellipsis(labels), to: output }, &[value])
}

fn over(reduction: Reduction, keep_dims: bool) -> Reduce {
    Reduce { reduction, axes: ReduceAxes::ListedOrAll, keep_dims }
}

fn arrange(node: Node<'_, '_, '_>, term: &Term, groups: [&[char]; 3]) -> Result<ValueId> {
    let (from, to) = (leading_ellipsis(term.labels.clone()), leading_ellipsis(groups.concat()));
    node.apply(Relabel { from, to }, &[term.value])
}

/// Multiplies two terms, and sums over the shared labels that are not needed.
fn contract(
    node: Node<'_, '_, '_>,
    left: &Term,
    right: &Term,
    is_needed: impl Fn(&char) -> bool,
) -> Result<Term> {
    let (shared, rows): (Vec<char>, Vec<char>) =
        left.labels.iter().partition(|label| right.labels.contains(label));
    let (batch, depth): (Vec<char>, Vec<char>) = shared.iter().partition(|label| is_needed(label));
    let columns: Vec<char> = right.labels.iter().copied().filter(|c| !shared.contains(c)).collect();
    let labels = [&batch[..], &rows, &columns].concat();
    if depth.is_empty() {
        let [a, b] = [left, right].map(|term| arrange(node, term, [&batch, &rows, &columns]));
        return Ok(Term { value: node.apply(Binary::Mul, &[a?, b?])?, labels, is_weight: false });
    }

    let a = arrange(node, left, [&batch, &rows, &depth])?;
    let mut b = arrange(node, right, [&batch, &columns, &depth])?;
    // A summed axis of size 1 broadcasts too. Weights are left alone, so that they stay constant.
    let depth_sizes = sizes(node, b, depth.len(), 0)?;
    let a = node.apply(Expand, &[a, depth_sizes])?;
    if !right.is_weight {
        let depth_sizes = sizes(node, a, depth.len(), 0)?;
        b = node.apply(Expand, &[b, depth_sizes])?;
    }
    let (a, row_sizes) = as_matrices(node, a, rows.len(), depth.len())?;
    let (b, column_sizes) = as_matrices(node, b, columns.len(), depth.len())?;
    let b = node.apply(Transpose::Matrices, &[b])?;
    let product = node.apply(MatMul, &[a, b])?;
    let leading = node.apply(ShapeOf { start: 0, end: -2 }, &[product])?;
    let shape = node.apply(Concat(0), &[leading, row_sizes, column_sizes])?;
    Ok(Term { value: node.apply(Reshape::ToLiteral, &[product, shape])?, labels, is_weight: false })
}

/// The sizes of `count` axes, which are followed by `after` more.
fn sizes(node: Node<'_, '_, '_>, value: ValueId, count: usize, after: usize) -> Result<ValueId> {
    let end = if after == 0 { i64::MAX } else { -(after as i64) };
    node.apply(ShapeOf { start: -((count + after) as i64), end }, &[value])
}

/// Merges the last `depth` axes into one, and the `kept` before them, whose sizes it also returns.
fn as_matrices(
    node: Node<'_, '_, '_>,
    value: ValueId,
    kept: usize,
    depth: usize,
) -> Result<(ValueId, ValueId)> {
    let leading = node.apply(ShapeOf { start: 0, end: -((kept + depth) as i64) }, &[value])?;
    let groups = [sizes(node, value, kept, depth)?, sizes(node, value, depth, 0)?];
    let [rows, columns] = groups.map(|sizes| node.apply(over(Reduction::Prod, true), &[sizes]));
    let shape = node.apply(Concat(0), &[leading, rows?, columns?])?;
    Ok((node.apply(Reshape::ToLiteral, &[value, shape])?, groups[0]))
}
