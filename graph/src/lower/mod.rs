//! Lowering: from a graph to the entities of a [`Program`].
//!
//! It decides each node's rate, cuts the nodes into as few segments as their steering values
//! allow, chooses kernels, and gives a slot to each tensor that outlives its segment.

mod emit;
mod rates;
mod route;
mod segment;
mod state;

use stepwell_components::Result;
use stepwell_components::program::{Carry, Program};

use crate::{Graph, Target};

/// Lowers `graph` for `device`. Per-shape kernels come from `host`.
///
/// A carry may come back as [`Append`](stepwell_components::program::CarryMode::Append).
pub fn lower(
    mut graph: Graph,
    carries: &[Carry],
    device: Target<'_>,
    host: Target<'_>,
) -> Result<Program> {
    graph.remove_dead_code();
    let carries = state::isolate(&mut graph, carries);
    let rates = rates::assign(&graph);
    let route = route::plan(&graph, &rates);
    emit::program(&graph, &rates, &route, carries, device, host)
}
