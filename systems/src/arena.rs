//! Gives offsets to blocks of memory, so that no two that are live together overlap.
//!
//! A quick pass, in constant time a block, reuses a freed block of the same size. Only if that
//! would make the arena grow well past the peak of live bytes does a slower search pack them.

use std::cmp::Reverse;

use ahash::AHashMap;
use stepwell_components::ALIGNMENT;
use stepwell_components::memory::Slot;

/// An attempt at packing takes steps quadratic in the blocks, so over 8,192 of them get none.
const SEARCH_STEPS: usize = 8192 * 8192;
const MOST_ATTEMPTS: usize = 32;

/// An index into [`Arena::blocks`].
pub(crate) type BlockId = u32;

const NONE: BlockId = BlockId::MAX;

/// Memory that one or more tensors share.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    /// If this is not the arena, the block is not placed, and its offset is fixed.
    pub slot: Slot,
    pub offset: usize,
    pub bytes: usize,
    /// The live tensors in it.
    pub holders: u32,
    /// The block of the same size that was freed before it.
    next_free: BlockId,
}

impl Block {
    fn padded(&self) -> usize {
        self.bytes.next_multiple_of(ALIGNMENT)
    }
}

#[derive(Clone, Copy)]
enum Event {
    Acquire(BlockId),
    Release(BlockId),
}

/// The blocks of one plan.
#[derive(Default)]
pub(crate) struct Arena {
    pub blocks: Vec<Block>,
    events: Vec<Event>,
    placed_events: usize,
    /// For each size, the block that was freed last.
    free: AHashMap<usize, BlockId>,
    live: usize,
    live_padded: usize,
    peak_padded: usize,
    pub size: usize,
    pub peak_live: usize,
}

impl Arena {
    pub(crate) fn clear(&mut self) {
        self.blocks.clear();
        self.events.clear();
        self.free.clear();
        (self.placed_events, self.size) = (0, 0);
        (self.live, self.live_padded, self.peak_live, self.peak_padded) = (0, 0, 0, 0);
    }

    /// A block with one holder that is somewhere else.
    #[inline]
    pub(crate) fn foreign(&mut self, slot: Slot, offset: usize, bytes: usize) -> BlockId {
        self.blocks.push(Block { slot, offset, bytes, holders: 1, next_free: NONE });
        self.blocks.len() as BlockId - 1
    }

    /// A block with one holder that is live from now on.
    #[inline]
    pub(crate) fn acquire(&mut self, bytes: usize) -> BlockId {
        let block = self.foreign(Slot::ARENA, 0, bytes);
        self.events.push(Event::Acquire(block));
        block
    }

    /// Blocks acquired from now on may overlap this one.
    #[inline]
    pub(crate) fn release(&mut self, block: BlockId) {
        self.events.push(Event::Release(block));
    }

    /// Places the blocks acquired since the last call. Earlier ones stay where they are.
    pub(crate) fn place(&mut self) {
        for &event in &self.events[self.placed_events..] {
            let (Event::Acquire(id) | Event::Release(id)) = event;
            let block = self.blocks[id as usize];
            if block.slot != Slot::ARENA || block.bytes == 0 {
                continue;
            }
            let last_free = self.free.entry(block.padded()).or_insert(NONE);
            if let Event::Release(_) = event {
                self.blocks[id as usize].next_free = std::mem::replace(last_free, id);
                self.live = self.live.saturating_sub(block.bytes);
                self.live_padded = self.live_padded.saturating_sub(block.padded());
                continue;
            }
            self.blocks[id as usize].offset = match self.blocks.get(*last_free as usize) {
                Some(freed) => {
                    *last_free = freed.next_free;
                    freed.offset
                }
                None => self.size,
            };
            self.size =
                self.size.max(self.blocks[id as usize].offset.saturating_add(block.padded()));
            self.live = self.live.saturating_add(block.bytes);
            self.live_padded = self.live_padded.saturating_add(block.padded());
            self.peak_live = self.peak_live.max(self.live);
            self.peak_padded = self.peak_padded.max(self.live_padded);
        }
        self.placed_events = self.events.len();
    }

    /// Whether the blocks fit in `capacity`, or in little more than any placement needs.
    fn is_good_enough(&self, capacity: usize) -> bool {
        // Padding is part of that.
        self.size <= capacity.max(self.peak_padded.saturating_add(self.peak_padded / 32))
    }

    /// Whether the placement is within a quarter of the least that any needs.
    pub(crate) fn is_compact(&self) -> bool {
        self.size <= self.peak_padded.saturating_add(self.peak_padded / 4)
    }

    /// Searches for a smaller placement of all blocks, unless they fit in `capacity` already.
    pub(crate) fn pack(&mut self, capacity: usize) {
        if self.is_good_enough(capacity) {
            return;
        }
        let mut spans = self.spans();
        spans.sort_unstable_by_key(|span| (Reverse(span.bytes), span.first));
        // Largest first is usually at the bound. If not, the block that stuck out goes first.
        for _ in 0..(SEARCH_STEPS / spans.len().pow(2)).min(MOST_ATTEMPTS) {
            let size = fit(&mut spans);
            if size < self.size {
                self.size = size;
                spans.iter().for_each(|span| self.blocks[span.block as usize].offset = span.offset);
            }
            if self.is_good_enough(capacity) {
                break;
            }
            let highest =
                spans.iter().rposition(|span| span.offset.saturating_add(span.bytes) == size);
            spans[..=highest.unwrap_or(0)].rotate_right(1);
        }
    }

    fn spans(&self) -> Vec<Span> {
        let (mut spans, mut positions) = (Vec::new(), vec![usize::MAX; self.blocks.len()]);
        for (time, &event) in self.events.iter().enumerate() {
            let (Event::Acquire(id) | Event::Release(id)) = event;
            let block = &self.blocks[id as usize];
            match event {
                _ if block.slot != Slot::ARENA || block.bytes == 0 => {}
                Event::Acquire(_) => {
                    positions[id as usize] = spans.len();
                    let (bytes, last) = (block.padded(), self.events.len());
                    spans.push(Span { block: id, bytes, first: time, last, offset: 0 });
                }
                Event::Release(_) => spans[positions[id as usize]].last = time,
            }
        }
        spans
    }
}

/// A block's life, in events.
#[derive(Clone, Copy)]
struct Span {
    block: BlockId,
    bytes: usize,
    first: usize,
    last: usize,
    offset: usize,
}

/// Puts each span, in turn, in the smallest gap between those that it meets. Returns the size.
fn fit(spans: &mut [Span]) -> usize {
    let (mut by_offset, mut size) = (Vec::<Span>::with_capacity(spans.len()), 0);
    for span in spans {
        let (mut floor, mut best) = (0, None);
        for other in
            by_offset.iter().filter(|other| other.first < span.last && span.first < other.last)
        {
            let gap = other.offset.saturating_sub(floor);
            if gap >= span.bytes && best.is_none_or(|(smallest, _)| gap < smallest) {
                best = Some((gap, floor));
            }
            floor = floor.max(other.offset.saturating_add(other.bytes));
        }
        span.offset = best.map_or(floor, |(_, offset)| offset);
        size = size.max(span.offset.saturating_add(span.bytes));
        by_offset.insert(by_offset.partition_point(|other| other.offset <= span.offset), *span);
    }
    size
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_disjoint(arena: &Arena) {
        let spans = arena.spans();
        let range = |span: &Span| {
            let offset = arena.blocks[span.block as usize].offset;
            offset..offset + span.bytes
        };
        for (index, a) in spans.iter().enumerate() {
            assert!(range(a).end <= arena.size);
            for b in spans[..index].iter().filter(|b| b.last > a.first) {
                assert!(range(a).start >= range(b).end || range(b).start >= range(a).end);
            }
        }
    }

    #[test]
    fn live_blocks_never_overlap_and_packing_never_hurts() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut arena, mut live) = (Arena::default(), Vec::new());
            for _ in 0..60 {
                live.push(arena.acquire(random.usize(..6) * random.usize(..400)));
                while !live.is_empty() && random.bool() {
                    arena.release(live.swap_remove(random.usize(..live.len())));
                }
                if random.u8(..) < 30 {
                    arena.place();
                }
            }
            arena.place();
            assert_disjoint(&arena);
            let quick = arena.size;
            arena.pack(0);
            assert_disjoint(&arena);
            assert!((arena.peak_live..=quick).contains(&arena.size));
        }
    }
}
