//! Allocate: turns lifetimes into addresses.
//!
//! One walk in execution order groups tensors into blocks. A view joins the block of its source,
//! an in-place result takes over that of an input that dies, and a tensor that is only copied to
//! a slot is made in that slot instead. The [`Arena`] then places the blocks.

use std::ops::Range;

use bevy_ecs::change_detection::ContiguousMut;
use bevy_ecs::prelude::*;
use stepwell_components::Result;
use stepwell_components::entities::{Inputs, Operand, Outputs, StreamId, Workspace};
use stepwell_components::kernel::{Placement, Resized};
use stepwell_components::memory::{Address, Slot};

use super::offload;
use super::route::reserve;
use crate::actors::Segment;
use crate::arena::{Arena, BlockId};
use crate::rows::{Rows, Tables};
use crate::runtime::{Present, Runtime};

/// A fork must save this many nanoseconds to be worth waking a worker and keeping memory apart.
const FORK_NANOS: usize = 20_000;

/// A search for a tighter placement would be repeated for every new shape, and costs a small model a
/// few percent of a step. So after the first plan, an arena may rather waste this many bytes.
const REPLAN_SLACK: usize = 1 << 20;

/// Where a tensor is in its block.
#[derive(Clone, Copy)]
struct Place {
    block: BlockId,
    offset: usize,
    bytes: usize,
}

/// The state of the walk, kept for its storage and for the pipeline's next window.
#[derive(Default)]
pub(super) struct Planner {
    arena: Arena,
    /// For each tensor entity that the planner places, where it is while it is live.
    places: Vec<Option<Place>>,
    /// The tensors and the kernels whose addresses are to be written.
    tensors: Vec<(Entity, Place)>,
    scratch: Vec<(Entity, Place)>,
    /// Blocks before this one belong to earlier windows, and have been written to.
    first_movable: BlockId,
    /// Inside a fork: its first block, and the blocks to release when it ends.
    fork: Option<(BlockId, Vec<BlockId>)>,
}

type Addresses<'a> = Rows<'a, ContiguousMut<'a, Address>>;

pub(super) fn allocate(
    mut runtime: ResMut<'_, Runtime>,
    mut planner: Local<'_, Planner>,
    mut segments: Query<'_, '_, &mut Segment>,
    mut kernels: Tables<'_, '_, (&'static Inputs, &'static Outputs, &'static Resized)>,
    mut addresses: Tables<'_, '_, &'static mut Address>,
    (streams, mut workspaces): (
        Query<'_, '_, (&StreamId, &Resized)>,
        Query<'_, '_, &mut Workspace>,
    ),
) {
    runtime.attempt(|runtime| {
        if !runtime.planning {
            return Ok(());
        }
        let (segment, planner) =
            (segments.get_mut(runtime.segment).present()?.into_inner(), &mut *planner);
        let (window, is_whole) = (runtime.window.clone(), !runtime.pipeline.is_active);
        planner.begin(window.start == 0, runtime.changes.entities());
        runtime.forks.clear();
        let (executor, slot) = (&runtime.executors[segment.plan.site], segment.plan.site.arena());
        let threads = executor.resizer.threads;
        if runtime.is_offloaded(segment.plan.site) {
            let pays = |fork: &&Range<usize>| {
                let kernels = streams.iter_many(&segment.kernels[(*fork).clone()]).flatten();
                offload::fork_pays(kernels.map(|(stream, resized)| (stream.0 as usize, resized)))
            };
            runtime.forks.extend(segment.forks.iter().filter(pays).cloned());
        } else if is_whole && segment.has_serial_work && threads > 1 && executor.queue.is_none() {
            let pays = |fork: &&Range<usize>| {
                fork_pays(&segment.kernels[(*fork).clone()], &streams, threads)
            };
            runtime.forks.extend(segment.forks.iter().filter(pays).cloned());
        }

        let (kernels, mut addresses) = (kernels.rows()?, addresses.rows()?);
        let mut forks = runtime.forks.iter().peekable();
        for (position, &kernel) in window.clone().zip(&segment.kernels[window.clone()]) {
            if forks.peek().is_some_and(|fork| fork.start == position) {
                planner.fork = Some((planner.arena.blocks.len() as BlockId, Vec::new()));
            }
            let (inputs, outputs, resized) = kernels.get(kernel)?;
            planner.visit(
                kernel,
                (&inputs.0, &outputs.0),
                resized,
                &addresses,
                &mut segment.plan.reservations,
            )?;
            if forks.next_if(|fork| fork.end == position + 1).is_some() {
                planner
                    .fork
                    .take()
                    .into_iter()
                    .flat_map(|(_, freed)| freed)
                    .for_each(|block| planner.arena.release(block));
            }
        }

        let (arena, capacity) = (&mut planner.arena, runtime.memory.capacity(slot));
        arena.place();
        segment.needs_packing = !arena.is_compact();
        if is_whole {
            let is_tight = segment.plan.arena_bytes == 0 || capacity == 0 || runtime.is_reserved;
            let slack = if is_tight { 0 } else { REPLAN_SLACK.min(runtime.memory.spare() / 16) };
            arena.pack(capacity.max(arena.peak_live.saturating_add(slack)));
        }
        if window.start > 0 && arena.size > capacity {
            runtime.grow(slot, arena.size, segment.plan.arena_bytes)?;
        }
        (segment.plan.arena_bytes, segment.plan.peak_live_bytes) = (arena.size, arena.peak_live);
        reserve(runtime, &segment.plan)?;

        for &(tensor, place) in &planner.tensors {
            addresses.get_mut(tensor)?.set(planner.address(place, slot));
        }
        for &(kernel, place) in &planner.scratch {
            workspaces
                .get_mut(kernel)
                .present()?
                .set_if_neq(Workspace(planner.address(place, slot)));
        }
        Ok(())
    });
}

/// Compares running a fork's kernels in turn, each on as many threads as it can use, with
/// running its streams side by side.
fn fork_pays(
    kernels: &[Entity],
    streams: &Query<'_, '_, (&StreamId, &Resized)>,
    threads: usize,
) -> bool {
    let (mut in_turn, mut by_stream) = (0usize, [0usize; 8]);
    for (stream, resized) in streams.iter_many(kernels).flatten() {
        let total = &mut by_stream[stream.0 as usize % 8];
        *total = total.saturating_add(resized.nanos);
        in_turn = in_turn.saturating_add(resized.nanos / resized.block_dim.clamp(1, threads));
    }
    let shared = by_stream.iter().fold(0usize, |sum, nanos| sum.saturating_add(nanos / threads));
    let side_by_side = by_stream.into_iter().fold(shared, usize::max);
    in_turn.saturating_sub(side_by_side) >= FORK_NANOS.max(in_turn / 8)
}

impl Planner {
    fn begin(&mut self, is_new_plan: bool, entities: usize) {
        if is_new_plan {
            self.arena.clear();
            self.places.resize(entities, None);
        }
        self.tensors.clear();
        self.scratch.clear();
        (self.first_movable, self.fork) = (self.arena.blocks.len() as BlockId, None);
    }

    /// Blocks say [`Slot::ARENA`] for whichever `arena` their segment has.
    fn address(&self, Place { block, offset, bytes }: Place, arena: Slot) -> Address {
        let block = &self.arena.blocks[block as usize];
        let slot = if block.slot == Slot::ARENA { arena } else { block.slot };
        Address { slot, offset: block.offset + offset, bytes }
    }

    #[inline]
    fn place_of(&self, operand: &Operand) -> Option<Place> {
        self.places[operand.tensor.index_u32() as usize].filter(|_| operand.planned)
    }

    #[inline]
    fn visit(
        &mut self,
        kernel: Entity,
        (inputs, outputs): (&[Operand], &[Operand]),
        resized: &Resized,
        addresses: &Addresses<'_>,
        reservations: &mut Vec<(Slot, usize)>,
    ) -> Result {
        for (index, output) in outputs.iter().enumerate() {
            let place = match resized.outputs.get(index) {
                None => None,
                Some(&Placement { bytes, .. }) if !output.planned => {
                    let slot = addresses.get(output.tensor)?.slot;
                    reservations.push((slot, bytes));
                    Some(self.in_slot(
                        slot,
                        bytes,
                        inputs.first().filter(|_| resized.is_plain_copy),
                    ))
                }
                Some(&Placement { bytes, view_of: Some((input, offset)) }) => {
                    Some(self.view(&inputs[input], offset, bytes, addresses)?)
                }
                Some(&Placement { bytes, view_of: None }) => {
                    let taken_over =
                        if index == 0 { self.take_over(inputs, resized, bytes) } else { None };
                    Some(Place {
                        block: taken_over.unwrap_or_else(|| self.arena.acquire(bytes)),
                        offset: 0,
                        bytes,
                    })
                }
            };
            self.places[output.tensor.index_u32() as usize] = place;
            if let Some(place) = place {
                self.tensors.push((output.tensor, place));
            }
        }
        if let bytes @ 1.. = resized.scratch_bytes() {
            let block = self.arena.acquire(bytes);
            self.scratch.push((kernel, Place { block, offset: 0, bytes }));
            self.let_go(block);
        }
        // This holds for a kernel that is skipped too, or its inputs would stay live to the end.
        for operand in inputs.iter().chain(outputs).filter(|operand| operand.last_use) {
            if let Some(place) = self.place_of(operand) {
                self.let_go(place.block);
            }
        }
        Ok(())
    }

    #[inline]
    fn let_go(&mut self, block: BlockId) {
        let holders = &mut self.arena.blocks[block as usize].holders;
        *holders -= 1;
        match &mut self.fork {
            _ if *holders > 0 => {}
            // Another stream may still be reading it.
            Some((_, freed)) => freed.push(block),
            None => self.arena.release(block),
        }
    }

    fn view(
        &mut self,
        source: &Operand,
        offset: usize,
        bytes: usize,
        addresses: &Addresses<'_>,
    ) -> Result<Place> {
        if let Some(place) = self.place_of(source) {
            self.arena.blocks[place.block as usize].holders += 1;
            return Ok(Place { offset: place.offset + offset, bytes, ..place });
        }
        let address = addresses.get(source.tensor)?;
        Ok(Place {
            block: self.arena.foreign(address.slot, address.offset, address.bytes),
            offset,
            bytes,
        })
    }

    /// The block in the arena that `operand` fills with exactly `bytes`.
    #[inline]
    fn whole_block(&self, operand: &Operand, bytes: usize) -> Option<BlockId> {
        let place = self.place_of(operand)?;
        let block = &self.arena.blocks[place.block as usize];
        (block.slot == Slot::ARENA && block.bytes == bytes && place.bytes == bytes)
            .then_some(place.block)
    }

    /// The block of an input that the kernel may overwrite, and that nothing needs afterwards.
    #[inline]
    fn take_over(
        &mut self,
        inputs: &[Operand],
        resized: &Resized,
        bytes: usize,
    ) -> Option<BlockId> {
        let first_private = self.fork.as_ref().map_or(0, |(first, _)| *first);
        let block = inputs.iter().filter(|input| input.last_use).find_map(|input| {
            let block = self.whole_block(input, bytes)?;
            let is_free = self.arena.blocks[block as usize].holders == 1 && block >= first_private;
            let mut uses = inputs
                .iter()
                .enumerate()
                .filter(|(_, other)| other.planned && other.tensor == input.tensor);
            (is_free && uses.all(|(index, _)| resized.may_overwrite(index))).then_some(block)
        })?;
        self.arena.blocks[block as usize].holders += 1;
        Some(block)
    }

    /// A tensor in a slot of its own. If it is a copy of all of a block, the block moves there.
    fn in_slot(&mut self, slot: Slot, bytes: usize, copied: Option<&Operand>) -> Place {
        let movable = copied
            .and_then(|source| self.whole_block(source, bytes))
            .filter(|&block| block >= self.first_movable);
        if let Some(block) = movable {
            self.arena.blocks[block as usize].slot = slot;
        }
        Place { block: self.arena.foreign(slot, 0, bytes), offset: 0, bytes }
    }
}
