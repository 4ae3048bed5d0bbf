//! Joins shape arithmetic into one node for each list of sizes that is used.
//!
//! Exporters spell a target shape as a dozen nodes, which would all run again for each new length.

use stepwell_components::{DType, Result, Tensor, elements};

use super::{Editor, simplify};
use crate::ops::rules::position;
use crate::ops::{Binary, Compare, Concat, Gather, Reshape, ShapeOf, Size, Sizes, Where};
use crate::{Graph, Node, Target, ValueId};

/// The most constants and axes in a list. A value that is used twice is written out twice.
const MOST_LEAVES: usize = 32;

/// A scalar or a vector of `i64`.
struct List {
    entries: Vec<Size<ValueId>>,
    is_scalar: bool,
}

/// PyTorch's guard against -1 in a shape to expand to takes two rounds, with folding between them.
pub(super) fn fuse(graph: &mut Graph, host: Target<'_>) -> Result {
    let mut has_work = graph.nodes.iter().any(|node| node.op.is::<ShapeOf>());
    for _ in 0..2 {
        if !std::mem::take(&mut has_work) {
            break;
        }
        graph.rewrite(|editor, node| {
            let Some(constant) = known_result(editor, node) else {
                return join(editor, node).transpose();
            };
            has_work = true;
            Ok(Some(editor.constant(constant)))
        })?;
        simplify(graph, host)?;
    }
    Ok(())
}

fn join(editor: &mut Editor, node: &Node) -> Option<Result<ValueId>> {
    let List { entries, is_scalar } = result(editor, node)?;
    if entries.iter().map(Size::leaves).sum::<usize>() > MOST_LEAVES {
        return None;
    }
    let mut inputs = Vec::new();
    let mut number = |tensor| {
        inputs.iter().position(|&input| input == tensor).unwrap_or_else(|| {
            inputs.push(tensor);
            inputs.len() - 1
        })
    };
    let entries = entries.iter().map(|size| size.rename(&mut number)).collect();
    Some(editor.apply(Sizes { entries, is_scalar }, &inputs))
}

/// The result of `node`, if it is the same whatever the sizes are.
fn known_result(editor: &Editor, node: &Node) -> Option<Tensor> {
    let vector = |index: usize| list(editor, node.inputs[index]).filter(|list| !list.is_scalar);
    if node.op.downcast() == Some(&ShapeOf::ALL) {
        return Some(Tensor::vector(&[vector(0)?.entries.len() as i64]));
    }
    node.op.downcast().filter(|&&op: &&Compare| op == Compare::Equal)?;
    let flags =
        pairs(&vector(0)?, &list(editor, node.inputs[1])?)?.into_iter().map(|pair| match pair {
            [Size::Number(a), Size::Number(b)] => Some(u8::from(a == b)),
            [Size::Axis(..), Size::Number(..0)] => Some(0),
            _ => None,
        });
    let flags: Vec<u8> = flags.collect::<Option<_>>()?;
    Tensor::from_bytes(DType::Bool, &[flags.len()], &flags).ok()
}

/// The result of `node`, if its operands are lists and it cannot fail on their shapes.
fn result(editor: &Editor, node: &Node) -> Option<List> {
    let (op, input) = (&node.op, |index: usize| list(editor, *node.inputs.get(index)?));
    let vector = |index| input(index).filter(|list| !list.is_scalar).map(|list| list.entries);
    let constant = |index: usize| {
        let tensor = editor.graph().constant(*node.inputs.get(index)?).filter(|c| is_list(c))?;
        Some((tensor.integers().ok()?, tensor.shape().is_empty()))
    };
    let (entries, is_scalar) = if let Some(Gather(0 | -1)) = op.downcast() {
        let (indices, is_scalar) = constant(1)?;
        (take(editor, node.inputs[0], &indices)?, is_scalar)
    } else if let Some(Concat(0 | -1)) = op.downcast() {
        ((0..node.inputs.len()).map(vector).collect::<Option<Vec<_>>>()?.concat(), false)
    } else if let Some(&op) = op.downcast::<Binary>() {
        let (a, b) = (input(0)?, input(1)?);
        let applied = pairs(&a, &b)?.into_iter().map(|pair| Size::Apply(op, Box::new(pair)));
        (applied.collect(), a.is_scalar && b.is_scalar)
    } else if op.is::<Where>() {
        let (flags, a, b) = (editor.graph().constant(node.inputs[0])?, input(1)?, input(2)?);
        let pairs = pairs(&a, &b).filter(|pairs| flags.shape() == [pairs.len()])?;
        let chosen = pairs.into_iter().zip(flags.bytes());
        (chosen.map(|([a, b], &flag)| if flag != 0 { a } else { b }).collect(), false)
    } else {
        let (reshape, List { entries, is_scalar }) = (op.downcast()?, input(0)?);
        match (reshape, is_scalar, entries.len(), &constant(1)?.0[..]) {
            (Reshape::Unsqueeze, true, _, [0 | -1]) | (Reshape::To, _, 1.., [-1]) => {
                (entries, false)
            }
            (Reshape::Squeeze, false, 1, [0 | -1]) => (entries, true),
            _ => return None,
        }
    };
    Some(List { entries, is_scalar })
}

fn is_list(tensor: &Tensor) -> bool {
    tensor.shape().len() <= 1 && elements(tensor.shape()) <= MOST_LEAVES
}

/// What `value` holds, if it is a constant or has been joined.
fn list(editor: &Editor, value: ValueId) -> Option<List> {
    if let Some(tensor) = editor.graph().constant(value).filter(|tensor| is_list(tensor)) {
        let entries = tensor.as_slice().ok()?.iter().copied().map(Size::Number).collect();
        return Some(List { entries, is_scalar: tensor.shape().is_empty() });
    }
    let (sizes, inputs) = editor.made_by::<Sizes>(value)?;
    let entries = sizes.entries.iter().map(|size| size.rename(&mut |input| inputs[input]));
    Some(List { entries: entries.collect(), is_scalar: sizes.is_scalar })
}

/// The entries of `vector` at `indices`. A shape needs no known rank for this.
fn take(editor: &Editor, vector: ValueId, indices: &[i64]) -> Option<Vec<Size<ValueId>>> {
    if let Some([tensor]) = editor.operands(vector, ShapeOf::ALL) {
        return Some(indices.iter().map(|&axis| Size::Axis(tensor, axis)).collect());
    }
    let entries = list(editor, vector).filter(|list| !list.is_scalar)?.entries;
    indices.iter().map(|&index| Some(entries[position(index, entries.len())?].clone())).collect()
}

/// The entries of two lists, broadcast together.
fn pairs(a: &List, b: &List) -> Option<Vec<[Size<ValueId>; 2]>> {
    let (a, b) = (&a.entries, &b.entries);
    let length = if a.len() == 1 { b.len() } else { a.len() };
    let pair = |index: usize| [a[index % a.len()].clone(), b[index % b.len()].clone()];
    (b.len() == 1 || b.len() == length).then(|| (0..length).map(pair).collect())
}
