//! Cuts the nodes into segments, and orders those and the loops between them.
//!
//! Each node goes in the earliest segment that it can: the one of its latest input, or the one
//! after that if a launched kernel computes a value that steers it. That makes the fewest.
//! Levels take turns between the host and the device, and a node skips one that is not its site's.

use stepwell_components::entities::Rate;
use stepwell_components::op::Reads;
use stepwell_components::program::Site;

use super::place::Placed;
use crate::ops::{LoopEntrance, LoopExit};
use crate::{Graph, ValueId};

/// A stop of the route, with the positions of its nodes.
pub(super) enum Stop {
    Segment(Site, Vec<usize>),
    Entrance(usize),
    Exit(usize),
}

/// When a value becomes available, counted in segments of the loop body or graph it is made in.
#[derive(Clone, Copy, Default)]
struct Ready {
    /// The number of loops around it.
    depth: usize,
    /// The segment from which kernels can read it.
    data: usize,
    /// The segment from which it can steer.
    steering: usize,
}

/// The graph or one loop body.
#[derive(Default)]
struct Region {
    /// For each level, its segment's nodes and the loops that run after it.
    levels: Vec<(Vec<usize>, Vec<Stop>)>,
    /// The level of the enclosing region after which this loop can run.
    after: usize,
    entrance: usize,
}

impl Region {
    fn level(&mut self, level: usize) -> &mut (Vec<usize>, Vec<Stop>) {
        self.levels.resize_with(self.levels.len().max(level + 1), Default::default);
        &mut self.levels[level]
    }

    fn into_stops(self) -> impl Iterator<Item = Stop> {
        self.levels.into_iter().enumerate().flat_map(|(level, (nodes, loops))| {
            (!nodes.is_empty())
                .then(|| Stop::Segment(site_of(level), nodes))
                .into_iter()
                .chain(loops)
        })
    }
}

fn site_of(level: usize) -> Site {
    if level.is_multiple_of(2) { Site::Host } else { Site::Device }
}

pub(super) fn plan(graph: &Graph, placed: &[Placed]) -> Vec<Stop> {
    let mut ready = vec![Ready::default(); graph.values.len()];
    let mut regions = vec![Region::default()];
    for (position, (node, &Placed { rate, site, .. })) in graph.nodes.iter().zip(placed).enumerate()
    {
        if node.op.is::<LoopEntrance>() {
            regions.push(Region { entrance: position, ..Region::default() });
        }
        let (depth, mut level) = (regions.len() - 1, 0);
        let mut wait_for = |value: ValueId, steers: bool| {
            let input = ready[value.index()];
            match regions.get_mut(input.depth + 1) {
                Some(inner) => inner.after = inner.after.max(input.data),
                None => level = level.max(if steers { input.steering } else { input.data }),
            }
        };
        for (input, reads) in node.reads() {
            wait_for(
                input,
                reads == Reads::Value || reads == Reads::Data && rate == Rate::PerShape,
            );
        }
        node.after.iter().for_each(|&value| wait_for(value, false));
        node.gate().into_iter().for_each(|gate| wait_for(gate, true));

        let available = if node.op.is::<LoopEntrance>() {
            Ready { depth, data: 0, steering: 0 }
        } else if node.op.is::<LoopExit>() {
            let body = regions.pop().expect("an exit follows its entrance");
            let (after, entrance) = (body.after, Stop::Entrance(body.entrance));
            let stops =
                [entrance].into_iter().chain(body.into_stops()).chain([Stop::Exit(position)]);
            regions[depth - 1].level(after).1.extend(stops);
            Ready { depth: depth - 1, data: after + 1, steering: after + 1 }
        } else {
            level += usize::from(site_of(level) != site);
            regions[depth].level(level).0.push(position);
            Ready { depth, data: level, steering: level + usize::from(rate == Rate::PerStep) }
        };
        node.outputs.iter().for_each(|output| ready[output.index()] = available);
    }
    regions.swap_remove(0).into_stops().collect()
}
