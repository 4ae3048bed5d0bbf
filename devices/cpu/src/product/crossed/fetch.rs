//! Prefetching that is spread over the steps of a product.

use std::ops::Range;

use crate::simd::prefetch;

/// Memory that will be read next, of which each step fetches a little.
#[derive(Clone, Copy)]
pub(super) struct Fetch {
    pub next: *const f32,
    /// The floats for each step.
    pace: usize,
}

impl Fetch {
    /// Spreads `floats` over `steps`.
    pub(super) fn of(floats: Range<*const f32>, steps: usize) -> Self {
        let length = (floats.end.addr() - floats.start.addr()) / size_of::<f32>();
        Self { next: floats.start, pace: length.div_ceil(steps) }
    }

    #[inline(always)]
    pub(super) fn step(&mut self) {
        const LINE: usize = 16;
        prefetch(self.next);
        if self.pace > LINE {
            (1..3).for_each(|line| prefetch(self.next.wrapping_add(line * LINE)));
            if self.pace > 3 * LINE {
                (3..6).for_each(|line| prefetch(self.next.wrapping_add(line * LINE)));
            }
        }
        self.next = self.next.wrapping_add(self.pace);
    }
}
