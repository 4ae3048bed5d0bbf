//! The nodes of a model as it was written, which watchers choose from.

use std::sync::Arc;

use smallvec::SmallVec;
use stepwell_components::entities::{Origin, SourceNode};
use stepwell_components::tap::{NodePort, Side, Tap};

use crate::{Graph, GraphBuilder, Node, Scope, ValueId};

/// A node of the model, which any number of the graph's nodes compute.
#[derive(Clone, Debug)]
pub(crate) struct Source {
    node: SourceNode,
    /// Its inputs, then its outputs. One that is left out keeps its place.
    operands: SmallVec<Option<ValueId>, 4>,
    inputs: usize,
    scope: Scope,
    /// The number of the graph's nodes up to its last.
    end: usize,
}

impl GraphBuilder {
    /// Records that the nodes added so far complete `node` of the model, so that it can be
    /// watched. A node that is added with no origin set is recorded without this.
    pub fn record_source(
        &mut self,
        node: SourceNode,
        inputs: impl IntoIterator<Item = Option<ValueId>>,
        outputs: impl IntoIterator<Item = Option<ValueId>>,
    ) {
        let mut operands: SmallVec<_, 4> = inputs.into_iter().collect();
        let inputs = operands.len();
        operands.extend(outputs);
        for operand in &mut operands {
            *operand = operand.filter(|&value| self.visible(value).is_ok());
        }
        let (scope, end) =
            (self.scopes.last().copied().unwrap_or_default(), self.graph.nodes.len());
        Arc::make_mut(&mut self.graph.sources).push(Source { node, operands, inputs, scope, end });
    }
}

impl Graph {
    /// The nodes of the model as it was written. A graph that was rewritten has none.
    pub fn sources(&self) -> impl Iterator<Item = &SourceNode> {
        self.sources.iter().map(|source| &source.node)
    }

    /// Follows each of the [`sources`](Self::sources) with a [`Tap`] for each watcher that
    /// `watchers` gives for it. Operands that no output depends on are left out.
    pub fn tap(&mut self, watchers: impl Fn(&SourceNode) -> Vec<usize>) {
        let (_, live) = self.find_live();
        let mut nodes = std::mem::take(&mut self.nodes).into_iter();
        let mut moved = 0;
        for source in std::mem::take(&mut self.sources).iter() {
            self.nodes.extend(nodes.by_ref().take(source.end - moved));
            moved = source.end;
            for watcher in watchers(&source.node) {
                self.nodes.extend(self.tap_of(source, watcher, &live));
            }
        }
        self.nodes.extend(nodes);
    }

    fn tap_of(&self, source: &Source, watcher: usize, live: &[bool]) -> Option<Node> {
        let operand = |(index, value): (usize, &Option<ValueId>)| {
            let value = value.filter(|value| live[value.index()])?;
            let output = index.checked_sub(source.inputs).map(|slot| (Side::Output, slot));
            let (side, slot) = output.unwrap_or((Side::Input, index));
            Some((NodePort { side, slot, name: self.value(value).name.clone() }, value))
        };
        let (ports, inputs): (Vec<_>, _) =
            source.operands.iter().enumerate().filter_map(operand).unzip();
        ports.last().filter(|last| last.side == Side::Output)?;
        Some(Node {
            origin: Origin([source.node.clone()].into()),
            op: Tap { watcher, node: source.node.clone(), ports }.into(),
            inputs,
            outputs: SmallVec::new(),
            after: Vec::new(),
            scope: source.scope,
        })
    }
}
