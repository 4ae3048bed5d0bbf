//! What is certain about each value's rank before any shape is known.

use crate::ops::{Binary, Cast, Compare, Concat, Conv, Expand, MatMul, Reshape};
use crate::ops::{Gather, Pad, Slice, Softmax, SplitPart, Tile, Transpose, Unary, Where};
use crate::{Graph, Node, ValueId};

/// A lower bound on a rank.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Rank {
    pub least: usize,
    /// Whether the rank equals the bound.
    pub exact: bool,
}

impl Rank {
    fn exactly(least: usize) -> Self {
        Self { least, exact: true }
    }

    fn broadcast(self, other: Self) -> Self {
        Self { least: self.least.max(other.least), exact: self.exact && other.exact }
    }
}

/// The rank of each value, by its index.
pub(super) struct Ranks(Vec<Rank>);

impl Ranks {
    /// Nothing is known of a value that was added since.
    pub fn of(&self, value: ValueId) -> Rank {
        self.0.get(value.index()).copied().unwrap_or_default()
    }

    fn of_result(&self, graph: &Graph, node: &Node) -> Option<Rank> {
        let (op, first) = (&node.op, self.of(*node.inputs.first()?));
        let all = || node.inputs.iter().map(|&input| self.of(input));
        let listed = || Some(graph.constant(*node.inputs.get(1)?)?.integers().ok()?.len());
        if op.is::<Binary>() || op.is::<Compare>() || op.is::<Where>() {
            return all().reduce(Rank::broadcast);
        }
        let keeps_shape = op.is::<Unary>() || op.is::<Cast>() || op.is::<Softmax>();
        if keeps_shape
            || op.is::<Slice>()
            || op.is::<SplitPart>()
            || op.is::<Pad>()
            || op.is::<Tile>()
        {
            return Some(first);
        }
        if op.is::<Gather>() {
            let indices = self.of(node.inputs[1]);
            let least = first.least.saturating_sub(1) + indices.least;
            return Some(Rank { least, exact: first.exact && indices.exact });
        }
        if op.is::<Concat>() || op.is::<Conv>() {
            return all().take(2).max_by_key(|rank| (rank.exact, rank.least));
        }
        if op.is::<MatMul>() {
            return all().all(|rank| rank.least >= 2).then(|| all().reduce(Rank::broadcast))?;
        }
        if op.is::<Expand>() {
            return Some(Rank { exact: false, ..first });
        }
        if let Some(transpose) = op.downcast() {
            return Some(if let Transpose::To(axes) = transpose {
                Rank::exactly(axes.len())
            } else {
                first
            });
        }
        match op.downcast()? {
            Reshape::To | Reshape::ToLiteral => Some(Rank::exactly(listed()?)),
            Reshape::Unsqueeze => Some(Rank { least: first.least + listed()?, ..first }),
            Reshape::Squeeze => Some(Rank { least: first.least.checked_sub(listed()?)?, ..first }),
            Reshape::Flatten(_) => Some(Rank::exactly(2)),
            Reshape::PerChannel => None,
        }
    }
}

/// Declared input ranks can be trusted, since each step checks them.
pub(super) fn infer(graph: &Graph) -> Ranks {
    let constant_rank =
        |value: &crate::ValueInfo| Some(Rank::exactly(value.constant.as_ref()?.shape().len()));
    let mut ranks =
        Ranks(graph.values.iter().map(|value| constant_rank(value).unwrap_or_default()).collect());
    for (port, value) in &graph.inputs {
        ranks.0[value.index()] =
            port.dims.as_ref().map_or(Rank::default(), |dims| Rank::exactly(dims.len()));
    }
    for node in &graph.nodes {
        if let Some(rank) = ranks.of_result(graph, node) {
            ranks.0[node.outputs[0].index()] = rank;
        }
    }
    ranks
}
