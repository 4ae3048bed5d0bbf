//! Lowering: from a graph to the entities of a [`Program`].
//!
//! It decides each node's rate, site and kernel, cuts the nodes into as few segments as their
//! sites and steering values allow, and gives a slot to each tensor that outlives its segment.

mod emit;
mod place;
mod rates;
mod route;
mod segment;
mod state;

pub use place::Targets;
use stepwell_components::Result;
use stepwell_components::program::{Carry, Program};

use crate::{Graph, Node};

/// Lowers `graph`. A carry may come back as
/// [`Append`](stepwell_components::program::CarryMode::Append).
pub fn lower(mut graph: Graph, carries: &[Carry], targets: Targets<'_>) -> Result<Program> {
    graph.remove_dead_code();
    let carries = state::isolate(&mut graph, carries);
    // A device's rewrites may make nodes that only it has kernels for.
    let can_evaluate = |node: &Node| {
        let dtypes = node.inputs.iter().map(|&input| graph.value(input).dtype);
        targets.device.is_none() || !targets.host.refuses(&node.op, dtypes)
    };
    let placed = place::assign(&graph, &rates::assign(&graph, can_evaluate), targets)?;
    let route = route::plan(&graph, &placed);
    emit::program(&graph, &placed, &route, carries, targets)
}
