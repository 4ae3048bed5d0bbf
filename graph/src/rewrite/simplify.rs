//! Constant folding, removal of operators that do nothing, and merging of repeated nodes.

use std::any::TypeId;
use std::sync::Arc;

use ahash::AHashMap;
use smallvec::SmallVec;

use stepwell_components::kernel::Resizer;
use stepwell_components::op::{Op, Shapes, TensorInfo};
use stepwell_components::{DType, Dims, Result, Tensor, byte_size, catch_panic, ensure, evaluate};

use super::Editor;
use super::weights::swaps_axes;
use crate::ops::{Binary, Cast, Concat, Dequantize, Gather, Identity, Merge, Unary};
use crate::{Graph, Node, Scope, Target, ValueId};

/// Folding may make a constant this many bytes larger than its inputs. A larger result, such as
/// a fill or a mask, is cheaper to compute on each step than to keep.
const FOLD_GROWTH: usize = 64 << 10;

/// The same for a gather, such as that of a table of position biases, which is slow to repeat.
const GATHER_GROWTH: usize = 4 << 20;

/// One pass may make this many bytes, and this many more for each byte of the graph's constants.
/// What is past that is computed by steps, under their limits.
const FOLD_BUDGET: (usize, usize) = (64 << 20, 16);

/// Constants up to this many bytes are merged by content, so that the nodes on them merge too.
const SMALL_CONSTANT: usize = 64;

/// Only this many nodes with the same operator type and inputs are compared with a new one.
const MERGE_CANDIDATES: usize = 16;

/// What two nodes must share to be worth comparing: the operator's type, the scope and the inputs.
type Signature = (TypeId, Scope, SmallVec<ValueId, 3>);

/// Folds constants with the kernels of `host`, resolves branches on constants, drops identities,
/// merges repeated nodes and removes dead code.
pub fn simplify(graph: &mut Graph, host: Target<'_>) -> Result {
    simplify_except(graph, host, |_| false)
}

/// The same, without folding the operators that pass `is_kept`.
pub(super) fn simplify_except(
    graph: &mut Graph,
    host: Target<'_>,
    is_kept: fn(&Op) -> bool,
) -> Result {
    // Weights packed only to fold a product are not worth keeping with the model.
    let host = Target { weights: &Arc::default(), ..host };
    let resizer = Resizer { copy: host.copy()?, threads: 1 };
    let weights =
        graph.values.iter().filter_map(|value| Some(value.constant.as_ref()?.byte_size()));
    let mut budget =
        weights.fold(FOLD_BUDGET.0, |sum, bytes| sum.saturating_add(FOLD_BUDGET.1 * bytes));
    let mut constants = AHashMap::new();
    let mut seen = AHashMap::<Signature, SmallVec<usize, 1>>::with_capacity(graph.nodes.len());

    graph.edit(|editor, mut node| {
        node.scope = effective_scope(editor.graph(), node.scope);
        for input in &mut node.inputs {
            if let Some(small) =
                editor.graph().constant(*input).filter(|c| c.byte_size() <= SMALL_CONSTANT)
            {
                let bytes = SmallVec::<u8, SMALL_CONSTANT>::from(small.bytes());
                let shape = Dims::from(small.shape());
                *input = *constants.entry((small.dtype(), shape, bytes)).or_insert(*input);
            }
        }
        if !node.is_pure() {
            return Ok(Some(node));
        }
        if let Some(same) = passes_through(editor, &node) {
            editor.replace(node.outputs[0], same);
            return Ok(None);
        }
        // A node that fails to fold may be on a branch that is never taken. If it is reached,
        // it fails then, with its name.
        let foldable = !is_kept(&node.op)
            && node.inputs.iter().all(|&input| editor.graph().constant(input).is_some());
        if foldable
            && let Ok(results) =
                catch_panic(|| fold(editor.graph(), &node, host, &resizer, &mut budget))
        {
            node.outputs
                .iter()
                .zip(results)
                .for_each(|(&output, result)| editor.fold(output, result));
            editor.set_scope(&node);
            return Ok(None);
        }
        if squares(editor, &node) {
            node.op = Unary::Square.into();
            node.inputs.truncate(1);
        }
        let twins =
            seen.entry((node.op.as_any().type_id(), node.scope, node.inputs.clone())).or_default();
        let nodes = editor.graph().nodes();
        if let Some(twin) =
            twins.iter().map(|&position| &nodes[position]).find(|twin| twin.op == node.op)
        {
            let outputs = twin.outputs.clone();
            node.outputs.iter().zip(outputs).for_each(|(&old, new)| editor.replace(old, new));
            return Ok(None);
        }
        if twins.len() < MERGE_CANDIDATES {
            twins.push(nodes.len());
        }
        Ok(Some(node))
    })
}

fn constant_flag(graph: &Graph, value: ValueId) -> Option<bool> {
    Some(*graph.constant(value)?.bytes().first()? != 0)
}

/// A branch that is always taken is part of the scope around it.
fn effective_scope(graph: &Graph, scope: Scope) -> Scope {
    match scope {
        Scope::Branch(gate, when) if constant_flag(graph, gate) == Some(when) => {
            graph.value(gate).scope
        }
        _ => scope,
    }
}

/// The input that `node` gives unchanged.
fn passes_through(editor: &Editor, node: &Node) -> Option<ValueId> {
    let (op, first) = (&node.op, *node.inputs.first()?);
    if op.is::<Merge>() {
        return Some(node.inputs[if constant_flag(editor.graph(), first)? { 1 } else { 2 }]);
    }
    if op.downcast() == Some(&Binary::Mul) {
        let (other, factor) = editor.split_scalar([first, node.inputs[1]], Binary::Mul, 0)?;
        return (factor == 1.0).then_some(other);
    }
    let unchanged = op.is::<Identity>()
        || op.downcast() == Some(&Cast(editor.graph().value(first).dtype))
        || op.is::<Concat>() && node.inputs.len() == 1;
    unchanged.then_some(first)
}

fn squares(editor: &Editor, node: &Node) -> bool {
    match node.op.downcast() {
        Some(Binary::Pow) => editor.scalar(node.inputs[1], 0) == Some(2.0),
        Some(Binary::Mul) => {
            node.inputs[0] == node.inputs[1]
                && editor.graph().value(node.inputs[0]).dtype == DType::F32
        }
        _ => false,
    }
}

fn fold(
    graph: &Graph,
    node: &Node,
    host: Target<'_>,
    resizer: &Resizer,
    budget: &mut usize,
) -> Result<SmallVec<Arc<Tensor>, 1>> {
    let values: Vec<_> = node.inputs.iter().map(|&input| graph.constant(input)).collect();
    if let [Some(matrix)] = values[..]
        && let Some(transposed) = matrix.stored_transpose().filter(|_| swaps_axes(node, matrix))
    {
        return Ok([Arc::new(transposed)].into());
    }
    let inputs: Vec<TensorInfo<'_>> =
        values.iter().flatten().map(|&value| (&**value).into()).collect();
    let mut shapes = Shapes::new();
    node.op.infer(&inputs, &mut shapes)?;

    let growth = if node.op.is::<Gather>() { GATHER_GROWTH } else { FOLD_GROWTH };
    let limit = values.iter().flatten().map(|value| value.byte_size()).sum::<usize>() + growth;
    // Weights that no product reads as codes would be widened, and packed, on every step.
    let limit = if node.op.is::<Dequantize>() { usize::MAX } else { limit };
    let mut outputs = Vec::new();
    for (&output, shape) in node.outputs.iter().zip(&shapes) {
        let dtype = graph.value(output).dtype;
        let bytes = byte_size(dtype, shape)?;
        ensure!(bytes <= limit.min(*budget), Unsupported, "too large to fold");
        *budget -= bytes;
        outputs.push(TensorInfo::dense(dtype, shape));
    }
    ensure!(outputs.len() == node.outputs.len(), Invalid, "the shape rule left out an output");
    let kernel =
        host.kernel(&node.op, inputs.iter().map(|input| input.dtype).zip(values.iter().copied()))?;
    evaluate(resizer, &kernel, (&inputs, &outputs), &values)
}
