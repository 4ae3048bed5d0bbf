//! The arena as a picture: which bytes are in use by what, and for how long.

use ahash::AHashMap;
use bevy_ecs::prelude::*;
use serde::Serialize;

use crate::world::{Address, Inputs, Lifetime, Name, Op, Outputs, Resized, Segment, Workspace};

/// A tensor with its views, or a kernel's workspace.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ArenaBlock {
    /// The tensor's name, or the kernel's.
    pub name: String,
    /// The operator that writes it.
    pub operator: String,
    /// Whether it is a workspace.
    pub is_workspace: bool,
    /// Where it starts in its segment's arena.
    pub offset: usize,
    /// Its size.
    pub bytes: usize,
    /// The number, among a step's launches, of the one that writes it.
    pub first: usize,
    /// That of the last one that needs it.
    pub last: usize,
}

pub(super) fn blocks(world: &mut World) -> Vec<ArenaBlock> {
    let mut segments = world.query::<&Segment>();
    let mut kernels = world.query::<(&Name, &Op, &Inputs, &Outputs, &Resized, &Workspace)>();
    let mut tensors = world.query::<(&Name, &Address, &Lifetime)>();
    let mut segments: Vec<&Segment> = segments.iter(world).collect();
    segments.sort_by_key(|segment| segment.position());

    let (mut blocks, mut launched) = (Vec::<ArenaBlock>::new(), 0);
    for segment in segments {
        let numbers = launch_numbers(segment, launched);
        launched += segment.launches().len();
        let mut holders = AHashMap::<Entity, usize>::new();
        for (&kernel, &first) in segment.kernels().iter().zip(&numbers) {
            let Ok((name, op, inputs, outputs, resized, workspace)) = kernels.get(world, kernel)
            else {
                continue;
            };
            let block = |name: &Name, at: &Address, is_workspace, last| {
                let (name, operator) = (name.to_string(), op.name().to_owned());
                let Address { slot, offset, bytes } = *at;
                let block = ArenaBlock { name, operator, is_workspace, offset, bytes, first, last };
                (slot == segment.site().arena() && bytes > 0).then_some(block)
            };
            for (output, placement) in outputs.0.iter().zip(&resized.outputs) {
                let Ok((name, address, lifetime)) = tensors.get(world, output.tensor) else {
                    continue;
                };
                let last = numbers.get(lifetime.last as usize).copied().unwrap_or(first);
                let holder = match placement.view_of {
                    Some((input, _)) => {
                        inputs.0.get(input).and_then(|input| holders.get(&input.tensor)).copied()
                    }
                    None => block(name, address, false, last).map(|block| {
                        blocks.push(block);
                        blocks.len() - 1
                    }),
                };
                if let Some(holder) = holder {
                    blocks[holder].last = blocks[holder].last.max(last);
                    holders.insert(output.tensor, holder);
                }
            }
            if resized.scratch_bytes() > 0 {
                blocks.extend(block(name, &workspace.0, true, first));
            }
        }
    }
    blocks
}

/// For each kernel of `segment`, the number of its launch, or else of the launch before it.
fn launch_numbers(segment: &Segment, earlier: usize) -> Vec<usize> {
    let (mut launches, mut count) = (segment.launches().iter().peekable(), earlier);
    let number = |kernel| {
        count += usize::from(launches.next_if_eq(&kernel).is_some());
        count.saturating_sub(1)
    };
    segment.kernels().iter().map(number).collect()
}
