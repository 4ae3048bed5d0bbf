//! The start of a tail that is cheap enough to apply to sums while they are in registers: a bias,
//! a residual, and ReLU or clipping.
#![expect(unsafe_code, reason = "one bounds check serves all the tiles of a rectangle")]

use smallvec::SmallVec;
use stepwell_graph::ops::{Binary, Chain, Link, Term, Unary};

use crate::elementwise::program::Operand;
use crate::matrix::Matrix;
use crate::simd::arithmetic::Arithmetic;
use crate::simd::{prefetch, prefetch_to_write};

const MOST_ADDENDS: usize = 2;

/// What the first links of a chain do to its first input.
#[derive(Default)]
pub(super) struct Opening {
    /// The inputs that are added, in order.
    addends: SmallVec<usize, MOST_ADDENDS>,
    /// What the sum is then clipped to.
    bounds: Option<[f32; 2]>,
}

impl Opening {
    /// The opening of a chain, and the chain that is left, whose first input is its result.
    pub(super) fn split(Chain(links): &Chain) -> (Self, Chain) {
        let (mut opening, mut rest) = (Self::default(), links.clone());
        while let Some((&link, later)) = rest.split_first()
            && opening.bounds.is_none()
            && !later.iter().any(|link| link.terms().contains(&Term::Input(0)))
        {
            const SUM: Term = Term::Input(0);
            match link {
                Link::Binary(Binary::Add, SUM, Term::Input(input @ 1..))
                | Link::Binary(Binary::Add, Term::Input(input @ 1..), SUM)
                    if opening.addends.len() < MOST_ADDENDS =>
                {
                    opening.addends.push(input)
                }
                Link::Unary(Unary::Relu, SUM) => opening.bounds = Some([0.0, f32::INFINITY]),
                Link::Unary(Unary::Clip(low, high), SUM) if low <= high => {
                    opening.bounds = Some([low, high])
                }
                _ => break,
            }
            let renumber = |term| match term {
                Term::Result(link) => link.checked_sub(1).map_or(SUM, Term::Result),
                input => input,
            };
            rest = later.iter().map(|link| link.map(renumber)).collect();
        }
        (opening, Chain(rest))
    }

    /// The opening on these inputs, if each addend has a value for each column.
    pub(super) fn bind<'a>(&self, operands: &[Operand<'a>]) -> Option<Finish<'a>> {
        let mut finish = Finish { bounds: self.bounds, ..Finish::default() };
        for (addend, &input) in finish.addends.iter_mut().zip(&self.addends) {
            let Operand { data, stride, repeats } = operands[input];
            *addend = Some((data.filter(|_| !repeats)?, stride));
        }
        Some(finish)
    }
}

/// An opening with its inputs, from some element of the result on. The default does nothing.
#[derive(Clone, Copy, Default)]
pub(crate) struct Finish<'a> {
    /// Each with the distance between two rows.
    addends: [Option<(&'a [f32], usize)>; MOST_ADDENDS],
    bounds: Option<[f32; 2]>,
}

impl Finish<'_> {
    /// The same for `part`, which starts at `row` and `column`. Panics if an input is too short.
    #[inline]
    pub(crate) fn over(mut self, (row, column): (usize, usize), part: &Matrix<'_>) -> Self {
        for (data, stride) in self.addends.iter_mut().flatten() {
            let reach = part.rows().checked_sub(1).map(|rows| rows * *stride + part.columns());
            *data = reach.map_or(&[], |reach| &data[row * *stride + column..][..reach]);
        }
        self
    }

    /// Starts to fetch what [`store`](Self::store) will read and write for `ROWS` rows of `VECTORS`
    /// vectors.
    #[inline(always)]
    pub(crate) fn fetch<S: Arithmetic, const ROWS: usize, const VECTORS: usize>(
        &self,
        (result, (top, left)): (&mut Matrix<'_>, (usize, usize)),
    ) {
        for row in top..top + ROWS {
            for at in (0..VECTORS * S::LANES).step_by(16) {
                prefetch_to_write(
                    result.as_mut_ptr().wrapping_add(row * result.stride() + left + at),
                );
            }
        }
        for &(data, stride) in self.addends.iter().flatten().filter(|(_, stride)| *stride > 0) {
            for row in top..top + ROWS {
                for at in (0..VECTORS * S::LANES).step_by(16) {
                    prefetch(data.as_ptr().wrapping_add(row * stride + left + at));
                }
            }
        }
    }

    /// Finishes the first `height` rows of `sums`, and stores them from `top` and `left` on. Each
    /// vector has as many floats as `counts` says.
    ///
    /// # Safety
    /// `self` came from [`over`](Self::over) for `result`, and those floats are inside it.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
    pub(crate) unsafe fn store<S: Arithmetic, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        mut sums: [[S::Vector; VECTORS]; ROWS],
        (result, (top, left)): (&mut Matrix<'_>, (usize, usize)),
        (height, counts): (usize, [usize; VECTORS]),
    ) {
        let lanes = S::LANES;
        for addend in &self.addends {
            let Some((data, stride)) = *addend else { break };
            let mut from = data.as_ptr().wrapping_add(top * stride + left);
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    if row < height {
                        let from = from.wrapping_add(vector * lanes);
                        // SAFETY: the addend covers the result. A count of 0 accesses nothing.
                        let addend = unsafe { simd.load(from, counts[vector]) };
                        sums[row][vector] = simd.add(sums[row][vector], addend);
                    }
                }
                from = from.wrapping_add(stride);
            }
        }
        if let Some(bounds) = self.bounds {
            for row in 0..ROWS {
                for sum in &mut sums[row] {
                    *sum = simd.clip(*sum, bounds);
                }
            }
        }
        let stride = result.stride();
        let mut to = result.as_mut_ptr().wrapping_add(top * stride + left);
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                if row < height {
                    let to = to.wrapping_add(vector * lanes);
                    // SAFETY: the caller's promise.
                    unsafe { simd.store(sums[row][vector], to, counts[vector]) };
                }
            }
            to = to.wrapping_add(stride);
        }
    }
}
