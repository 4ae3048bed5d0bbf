//! One pass over a graph, and the means for a rule to match and to build.

use std::sync::Arc;

use stepwell_components::entities::Origin;
use stepwell_components::op::{Op, Operator, Reads};
use stepwell_components::tap::Tap;
use stepwell_components::{DType, Result, Tensor, elements};

use crate::compose::Composer;
use crate::ops::{Binary, LoopEntrance};
use crate::{Graph, GraphBuilder, Node, Scope, ValueId};

/// The part of a graph that precedes the node that a rule is shown.
pub struct Editor {
    builder: GraphBuilder,
    /// For each value, the position of its node.
    producers: Vec<Option<usize>>,
    uses: Vec<u32>,
    replacements: Vec<Option<ValueId>>,
    scope: Scope,
}

impl Graph {
    /// Shows each pure node with one output to `rule`, which may return a value that replaces
    /// that output. Dead code is removed afterwards.
    pub fn rewrite(
        &mut self,
        mut rule: impl FnMut(&mut Editor, &Node) -> Result<Option<ValueId>>,
    ) -> Result {
        self.edit(|editor, node| {
            if !node.is_pure() || node.outputs.len() != 1 {
                return Ok(Some(node));
            }
            let (first_node, first_value) =
                (editor.graph().nodes.len(), editor.graph().values.len());
            let Some(replacement) = rule(editor, &node)? else { return Ok(Some(node)) };
            if replacement.index() >= first_value {
                let name = editor.graph().value(node.outputs[0]).name.clone();
                editor.builder.name(replacement, name);
                editor.record_absorbed(&node, first_node);
            }
            editor.replace(node.outputs[0], replacement);
            Ok(None)
        })
    }

    /// Passes each node, with earlier replacements applied, through `visit`, which returns it
    /// to keep it.
    pub(crate) fn edit(
        &mut self,
        mut visit: impl FnMut(&mut Editor, Node) -> Result<Option<Node>>,
    ) -> Result {
        let (uses, count) = (self.count_uses(), self.values.len());
        let nodes = std::mem::take(&mut self.nodes);
        let mut builder = GraphBuilder::new();
        builder.graph = std::mem::take(self);
        builder.graph.nodes.reserve(nodes.len());
        let (producers, replacements) = (vec![None; count], vec![None; count]);
        let mut editor = Editor { builder, producers, uses, replacements, scope: Scope::Root };
        for mut node in nodes {
            for value in node.inputs.iter_mut().chain(&mut node.after) {
                *value = editor.current(*value);
            }
            if let Scope::Branch(gate, _) = &mut node.scope {
                *gate = editor.current(*gate);
            }
            editor.enter(&node);
            if let Some(node) = visit(&mut editor, node)? {
                let position = editor.graph().nodes.len();
                node.outputs
                    .iter()
                    .for_each(|output| editor.producers[output.index()] = Some(position));
                // No rule may look through a watched value: later nodes must read what was seen.
                if node.op.is::<Tap>() {
                    editor.producers.resize(editor.graph().values.len(), None);
                    node.inputs.iter().for_each(|input| editor.producers[input.index()] = None);
                }
                editor.set_scope(&node);
                editor.builder.graph.nodes.push(node);
            }
        }
        let mut outputs = std::mem::take(&mut editor.builder.graph.outputs);
        outputs.iter_mut().for_each(|(_, value)| *value = editor.current(*value));
        *self = Graph { outputs, ..editor.builder.graph };
        self.remove_dead_code();
        Ok(())
    }
}

impl Editor {
    /// The graph so far.
    pub fn graph(&self) -> &Graph {
        &self.builder.graph
    }

    /// The pure node that computes `value`, if it runs whenever the rule's node does.
    pub fn producer(&self, value: ValueId) -> Option<&Node> {
        let node = &self.graph().nodes[self.producers.get(value.index()).copied()??];
        (node.scope == self.scope && node.is_pure()).then_some(node)
    }

    /// The operator and inputs of that node, if it is a `T`.
    pub fn made_by<T: Operator>(&self, value: ValueId) -> Option<(&T, &[ValueId])> {
        let node = self.producer(value)?;
        Some((node.op.downcast()?, &node.inputs))
    }

    /// The inputs of that node, if its operator equals `op` and it has `N`.
    pub fn operands<T: Operator + PartialEq, const N: usize>(
        &self,
        value: ValueId,
        op: T,
    ) -> Option<[ValueId; N]> {
        self.made_by::<T>(value).filter(|(found, _)| **found == op)?.1.try_into().ok()
    }

    /// Whether at most one node needs the elements of `value`, so that fusing it repeats no work.
    pub fn is_single_use(&self, value: ValueId) -> bool {
        self.uses.get(value.index()).is_none_or(|&uses| uses <= 1)
    }

    /// The element of an `f32` constant that has one, and at most `rank` axes.
    pub fn scalar(&self, value: ValueId, rank: usize) -> Option<f32> {
        let is_scalar = |shape: &[usize]| shape.len() <= rank && elements(shape) == 1;
        let constant = self.graph().constant(value).filter(|tensor| is_scalar(tensor.shape()))?;
        match constant.as_slice() {
            Ok(&[element]) => Some(element),
            _ => None,
        }
    }

    /// For `op` of a value and such a scalar, the two. `Add` and `Mul` may have either order.
    pub fn with_scalar(&self, value: ValueId, op: Binary, rank: usize) -> Option<(ValueId, f32)> {
        self.split_scalar(self.operands(value, op)?, op, rank)
    }

    /// As [`with_scalar`](Self::with_scalar), given the operands.
    pub fn split_scalar(
        &self,
        [a, b]: [ValueId; 2],
        op: Binary,
        rank: usize,
    ) -> Option<(ValueId, f32)> {
        let commutes = matches!(op, Binary::Add | Binary::Mul);
        let swapped = || self.scalar(a, rank).filter(|_| commutes).map(|scalar| (b, scalar));
        self.scalar(b, rank).map(|scalar| (a, scalar)).or_else(swapped)
    }

    /// Whether a rule added `value` in this pass.
    pub fn is_new(&self, value: ValueId) -> bool {
        value.index() >= self.replacements.len()
    }

    /// Whether `value` is of `f32`.
    pub fn is_f32(&self, value: ValueId) -> bool {
        self.graph().value(value).dtype == DType::F32
    }

    /// Adds a node before the rule's, in its scope, and returns its first output.
    pub fn apply(&mut self, op: impl Into<Op>, inputs: &[ValueId]) -> Result<ValueId> {
        self.build(|builder| Ok(builder.push_unchecked(op, inputs)?[0]))
    }

    /// Adds the nodes of a [formula](crate::compose) there.
    pub fn compose<T>(&mut self, write: impl FnOnce(&Composer) -> Result<T>) -> Result<T> {
        self.build(|builder| builder.compose(write))
    }

    fn build<T>(&mut self, add: impl FnOnce(&mut GraphBuilder) -> Result<T>) -> Result<T> {
        let (first, result) = (self.graph().nodes.len(), add(&mut self.builder)?);
        self.producers.resize(self.graph().values.len(), None);
        for (position, node) in self.builder.graph.nodes.iter().enumerate().skip(first) {
            node.outputs.iter().for_each(|output| self.producers[output.index()] = Some(position));
        }
        Ok(result)
    }

    /// Adds a constant.
    pub fn constant(&mut self, tensor: Tensor) -> ValueId {
        self.builder.constant(tensor)
    }

    /// Makes `value` a constant.
    pub(crate) fn fold(&mut self, value: ValueId, tensor: Arc<Tensor>) {
        self.builder.graph.values[value.index()].constant = Some(tensor);
    }

    /// Makes later nodes read `new` instead of `old`.
    pub(crate) fn replace(&mut self, old: ValueId, new: ValueId) {
        self.replacements[old.index()] = Some(new);
        self.uses.resize(self.graph().values.len(), 0);
        self.uses[new.index()] += self.uses[old.index()];
    }

    fn current(&self, value: ValueId) -> ValueId {
        self.replacements.get(value.index()).copied().flatten().unwrap_or(value)
    }

    fn enter(&mut self, node: &Node) {
        self.scope = node.scope;
        self.builder.scopes.clear();
        self.builder.scopes.push(node.scope);
        self.builder.origin = Some(node.origin.clone());
    }

    /// Moves the outputs of `node` to its scope, except those that belong to a loop's body.
    pub(crate) fn set_scope(&mut self, node: &Node) {
        if !node.op.is::<LoopEntrance>() {
            let values = &mut self.builder.graph.values;
            node.outputs.iter().for_each(|output| values[output.index()].scope = node.scope);
        }
    }

    /// Gives the last node added the origins of all the nodes between its inputs and `replaced`.
    fn record_absorbed(&mut self, replaced: &Node, first_new: usize) {
        const MOST: usize = 64;
        let new = &self.graph().nodes[first_new..];
        let is_kept = |value: &ValueId| new.iter().any(|node| node.inputs.contains(value));
        let (mut absorbed, mut pending) = (Vec::new(), replaced.needs().collect::<Vec<_>>());
        while let Some(value) = pending.pop().filter(|_| absorbed.len() < MOST) {
            let position = self.producer(value).and(self.producers[value.index()]);
            if let Some(position) = position.filter(|at| !is_kept(&value) && !absorbed.contains(at))
            {
                absorbed.push(position);
                let data = self.graph().nodes[position].reads();
                pending.extend(
                    data.filter(|(_, reads)| *reads == Reads::Data).map(|(input, _)| input),
                );
            }
        }
        absorbed.sort_unstable();
        let mut origin = Origin(Default::default());
        let origins = absorbed.iter().map(|&position| &self.graph().nodes[position].origin);
        for source in origins.chain([&replaced.origin]).flat_map(|origin| &origin.0) {
            if !origin.0.contains(source) {
                origin.0.push(source.clone());
            }
        }
        if let Some(node) = self.builder.graph.nodes[first_new..].last_mut() {
            node.origin = origin;
        }
    }
}
