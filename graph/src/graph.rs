//! The graph: a flat list of nodes in dependency order.
//!
//! Control flow does not nest graphs. Each node names the [`Scope`] it is in, so a rewrite sees
//! the inside of a branch or a loop like any other part of the list.

use std::sync::Arc;

use smallvec::SmallVec;
use stepwell_components::entities::{Name, Origin};
use stepwell_components::op::{Effect, Op, Reads};
use stepwell_components::port::Port;
use stepwell_components::{DType, Result, Tensor, error};

use crate::ops::LoopExit;
use crate::sources::Source;
use crate::{Metadata, Weight};

/// A tensor of a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(pub(crate) u32);

impl ValueId {
    /// The position among the graph's values.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// When a node runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Scope {
    /// Once a step.
    #[default]
    Root,
    /// When a [`Gate`](crate::ops::Gate) has this result.
    Branch(ValueId, bool),
    /// Once for each iteration of the loop with this iteration number.
    Body(ValueId),
}

/// What is known of a value without running anything.
#[derive(Clone, Debug)]
pub struct ValueInfo {
    /// Its name in the model.
    pub name: Name,
    /// Whether the model gave it that name, as opposed to its being made up for messages.
    pub is_named: bool,
    /// Its element type.
    pub dtype: DType,
    /// Its elements, if they never change.
    pub constant: Option<Arc<Tensor>>,
    /// Where it exists.
    pub scope: Scope,
}

/// One application of an operator.
#[derive(Clone, Debug)]
pub struct Node {
    /// The nodes of the model that this one stands for.
    pub origin: Origin,
    /// What it computes.
    pub op: Op,
    /// What it reads.
    pub inputs: SmallVec<ValueId, 3>,
    /// What it writes.
    pub outputs: SmallVec<ValueId, 1>,
    /// Ordering edges: values that it does not read, but must be computed before it runs.
    pub after: Vec<ValueId>,
    /// When it runs.
    pub scope: Scope,
}

impl Node {
    /// The inputs, each with how it is read.
    pub fn reads(&self) -> impl Iterator<Item = (ValueId, Reads)> + '_ {
        self.inputs.iter().enumerate().map(|(index, &input)| (input, self.op.reads(index)))
    }

    /// The inputs whose elements matter, and the values of the ordering edges.
    pub fn needs(&self) -> impl Iterator<Item = ValueId> + '_ {
        let read = self.reads().filter(|&(_, reads)| reads != Reads::Shape);
        read.map(|(input, _)| input).chain(self.after.iter().copied()).chain(self.gate())
    }

    /// The gate of the branch that the node is on.
    pub fn gate(&self) -> Option<ValueId> {
        match self.scope {
            Scope::Branch(gate, _) => Some(gate),
            _ => None,
        }
    }

    /// Whether the node may be folded, merged, fused or moved.
    pub fn is_pure(&self) -> bool {
        self.op.effect() == Effect::Pure && self.after.is_empty() && !crate::ops::is_loop(&self.op)
    }
}

/// A computation, built with a [`GraphBuilder`](crate::GraphBuilder) or read from a file.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// What its file says about it.
    pub metadata: Arc<Metadata>,
    pub(crate) values: Vec<ValueInfo>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) inputs: Vec<(Port, ValueId)>,
    pub(crate) outputs: Vec<(Port, ValueId)>,
    /// How many of the outputs, at the end, are pinned tensors.
    pub(crate) summaries: usize,
    /// The last of the inputs.
    pub(crate) weights: Vec<Weight>,
    /// Empty once the nodes have moved.
    pub(crate) sources: Arc<Vec<Source>>,
}

impl Graph {
    /// The nodes, each after those it depends on.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The number of values. Each later one has a higher index.
    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    /// What is known of `value`.
    pub fn value(&self, value: ValueId) -> &ValueInfo {
        &self.values[value.index()]
    }

    /// The elements of `value`, if it is a constant.
    pub fn constant(&self, value: ValueId) -> Option<&Arc<Tensor>> {
        self.value(value).constant.as_ref()
    }

    /// The inputs that a caller supplies.
    pub fn inputs(&self) -> impl ExactSizeIterator<Item = &Port> {
        self.inputs[..self.inputs.len() - self.weights.len()].iter().map(|(port, _)| port)
    }

    /// The outputs that a caller gets.
    pub fn outputs(&self) -> impl ExactSizeIterator<Item = &Port> {
        let listed = self.outputs.len() - self.summaries - self.updates().len();
        self.outputs[..listed].iter().map(|(port, _)| port)
    }

    /// The last value that was given `name`. Names that values got by default do not count.
    pub fn find(&self, name: &str) -> Option<ValueId> {
        let index = self.values.iter().rposition(|value| value.is_named && *value.name == *name)?;
        Some(ValueId(index as u32))
    }

    /// Keeps the tensor called `name` readable after a step, whatever is rewritten around it.
    pub fn pin(&mut self, name: &str) -> Result {
        let value =
            self.find(name).ok_or_else(|| error!(Invalid, "the model has no tensor '{name}'"))?;
        self.outputs.push((Port::new(name, self.value(value).dtype, None), value));
        self.summaries += 1;
        Ok(())
    }

    pub(crate) fn add_value(&mut self, value: ValueInfo) -> ValueId {
        self.values.push(value);
        ValueId(u32::try_from(self.values.len() - 1).expect("a graph has under 2^32 values"))
    }

    /// For each value, how many nodes and outputs need its elements.
    pub(crate) fn count_uses(&self) -> Vec<u32> {
        let mut uses = vec![0; self.values.len()];
        let mut last_user = vec![usize::MAX; self.values.len()];
        for (position, node) in self.nodes.iter().enumerate() {
            for value in node.needs().map(ValueId::index) {
                uses[value] +=
                    u32::from(std::mem::replace(&mut last_user[value], position) != position);
            }
        }
        self.outputs.iter().for_each(|(_, value)| uses[value.index()] += 1);
        uses
    }

    /// Removes the nodes that no output or effect depends on, and frees unused constants.
    pub fn remove_dead_code(&mut self) {
        let (keep, live) = self.find_live();
        let mut keep = keep.into_iter();
        self.nodes.retain(|_| keep.next() == Some(true));
        self.sources = Arc::default();
        for (value, _) in self.values.iter_mut().zip(live).filter(|(_, live)| !live) {
            value.constant = None;
        }
    }

    /// For each node, and for each value, whether an output or an effect depends on it.
    pub(crate) fn find_live(&self) -> (Vec<bool>, Vec<bool>) {
        let mut live = vec![false; self.values.len()];
        self.outputs.iter().for_each(|(_, value)| live[value.index()] = true);
        // A loop's exit comes after its body, so an effect in the body needs a second sweep.
        let mut keep = vec![false; self.nodes.len()];
        while self.mark_live(&mut keep, &mut live) {}
        (keep, live)
    }

    /// One backward sweep. Returns whether it found a live loop whose exit it had passed.
    fn mark_live(&self, keep: &mut [bool], live: &mut [bool]) -> bool {
        let mut skipped_loops = Vec::new();
        for (node, keep) in self.nodes.iter().zip(keep).rev().filter(|(_, keep)| !**keep) {
            let iteration = node.op.is::<LoopExit>().then(|| node.inputs[0].index());
            *keep = node.op.effect() == Effect::WritesState
                || node.outputs.iter().any(|output| live[output.index()])
                || iteration.is_some_and(|iteration| live[iteration]);
            if !*keep {
                skipped_loops.extend(iteration);
                continue;
            }
            node.inputs.iter().chain(&node.after).for_each(|input| live[input.index()] = true);
            if let Scope::Branch(owner, _) | Scope::Body(owner) = node.scope {
                live[owner.index()] = true;
            }
        }
        skipped_loops.into_iter().any(|iteration| live[iteration])
    }
}
