//! The innermost loop of a crossed product: a few scaled rows times one panel.
#![expect(unsafe_code, reason = "the inner loop cannot afford a bounds check for each load")]

use std::ops::Range;

use super::MOST_STEPS;
use super::fetch::Fetch;
use super::panels::{Format, HEADER_ROWS, VECTORS};
use super::rows::{EXCESS, INVERSE, ROW_FLOATS, listed_places, number};
use crate::InstructionSet;
use crate::head::Finish;
use crate::matrix::Matrix;
use crate::product::{Precision, Start};
use crate::simd::arithmetic::Arithmetic;
use crate::simd::halves::load_halves;
use crate::simd::{
    Floats, MAX_LANES, Simd, SimdBase, SimdFloat, accumulate, dispatch, load, splat, write,
};

// Each [`Precision`], as a constant that code can be compiled for.
const FULL: u8 = Precision::Full as u8;
const BF16: u8 = Precision::Bf16 as u8;
const F16: u8 = Precision::F16 as u8;

/// The most rows in a tile: their sums take half of the registers.
const fn tile_rows(lanes: usize) -> usize {
    lanes / 2
}

/// A band of scaled rows, over one slice of the depth.
pub(super) struct Tiles<'a> {
    pub rows: &'a [f32],
    pub steps: usize,
    pub format: &'a Format,
}

impl Tiles<'_> {
    /// The steps that all the tiles take over one panel.
    pub(super) fn steps_a_panel(&self) -> usize {
        (self.rows.len() / ROW_FLOATS).div_ceil(tile_rows(self.format.width / VECTORS)) * self.steps
    }

    pub(super) fn panels_from<'a>(&self, slice: &'a [f32], panel: usize) -> &'a [f32] {
        &slice[panel * self.format.panel_floats(self.steps)..]
    }

    /// Fetches one panel ahead, from `panel` on. Past the last lie the next slice, or the weights
    /// that were packed next, which are mostly those of the next kernel.
    pub(super) fn fetch_after(&self, slice: &[f32], panel: usize) -> Fetch {
        let floats = self.format.panel_floats(self.steps);
        let next = self.panels_from(slice, panel + 1).as_ptr();
        Fetch::of(next..next.wrapping_add(floats), self.steps_a_panel())
    }

    /// Multiplies the rows by as many `panels` as `result` has columns for. It starts at `corner`
    /// of what `finish` is for. Unless `widened` is empty, each panel is widened into it first.
    pub(super) fn multiply(
        &self,
        (isa, widened): (InstructionSet, &mut [f32]),
        operands: (&[f32], Start<'_>),
        (result, finish, corner): (&mut Matrix<'_>, &Finish<'_>, (usize, usize)),
        fetch: &mut Fetch,
    ) {
        if !widened.is_empty() {
            let (format, floats) = (&self.format.widened(), self.format.panel_floats(self.steps));
            let (tiles, rows) = (Tiles { format, ..*self }, result.rows());
            for (index, first) in (0..result.columns()).step_by(format.width).enumerate() {
                let columns = first..result.columns().min(first + format.width);
                let (panel, wide) = (&operands.0[index * floats..][..floats], &mut *widened);
                dispatch!(isa, simd => match self.format.precision {
                    Precision::Bf16 => widen::<_, BF16>(simd, panel, wide),
                    _ => widen::<_, F16>(simd, panel, wide),
                });
                let operands = (&*widened, operands.1.within(&columns));
                let result =
                    (&mut result.part(0..rows, columns), finish, (corner.0, corner.1 + first));
                tiles.multiply((isa, &mut []), operands, result, fetch);
            }
            return;
        }
        let result = (&finish.over(corner, result), result);
        macro_rules! stored_as {
            ($($precision:ident $stored:ident),+) => {
                match self.format.precision {
                    $(Precision::$precision => {
                        dispatch!(isa, simd => self.all::<_, $stored>(simd, operands, result, fetch))
                    })+
                }
            };
        }
        stored_as!(Full FULL, Bf16 BF16, F16 F16)
    }

    #[inline(always)]
    fn all<S: Simd, const STORED: u8>(
        &self,
        simd: S,
        (panels, start): (&[f32], Start<'_>),
        (finish, result): (&Finish<'_>, &mut Matrix<'_>),
        fetch: &mut Fetch,
    ) {
        let (lanes, rows, columns) = (Floats::<S>::LEN, result.rows(), result.columns());
        let (width, most) = (VECTORS * lanes, tile_rows(lanes));
        // No set with narrower vectors has spare adders, so this also keeps their code out.
        assert!(lanes >= 8 && width == self.format.width && STORED == self.format.precision as u8);
        assert!(self.steps <= MOST_STEPS && rows * ROW_FLOATS == self.rows.len());
        let row = |index: usize| &self.rows[index * ROW_FLOATS..];
        let crossed =
            (0..rows).rfind(|&index| !row(index)[INVERSE].is_nan()).map_or(0, |last| last + 1);
        let floats = self.format.panel_floats(self.steps);
        let mut apart = [[0.0; VECTORS * MAX_LANES]; tile_rows(MAX_LANES)];
        for (index, first) in (0..columns).step_by(width).enumerate() {
            let (panel, columns) =
                (&panels[index * floats..][..floats], first..columns.min(first + width));
            let (start, mut slot) = (start.within(&columns), 0);
            let tile = |slot| Tile { rows: row(slot), panel, steps: self.steps };
            // The pace is rounded up, and must not run away over many panels.
            let following = fetch.next.wrapping_add(floats);
            while slot < crossed {
                // Two tiles of middling height are faster than a full one and a flat one.
                let left = crossed - slot;
                let height =
                    most.min(if STORED == FULL && left > most { left.div_ceil(2) } else { left });
                // Narrow panels are for few rows, where memory is the limit, and need less code.
                let height = if STORED == FULL { height } else { 1 << height.ilog2() };
                let (top, numbers) =
                    (number(row(slot)), (slot..slot + height).map(|slot| number(row(slot))));
                let is_adjacent = number(row(slot + height - 1)) == top + height - 1;
                assert!(top + height <= rows);
                let plain = &Finish::default();
                let target = if is_adjacent {
                    Target {
                        result: result.reborrow(),
                        finish,
                        start,
                        top,
                        columns: columns.clone(),
                    }
                } else {
                    // Rows with listed ones between them are summed apart, and finished one by one.
                    for (number, sums) in numbers.clone().zip(&mut apart) {
                        start
                            .fill(&mut sums[..columns.len()], &result.row(number)[columns.clone()]);
                    }
                    let result = Matrix::new(apart.as_flattened_mut(), most, VECTORS * MAX_LANES);
                    Target {
                        result,
                        finish: plain,
                        start: Start::Existing,
                        top: 0,
                        columns: 0..width,
                    }
                };
                macro_rules! by_height {
                    ($($height:literal)+) => {
                        match height {
                            $($height if $height <= most && (STORED == FULL || usize::is_power_of_two($height)) => {
                                // SAFETY: the rows, the panel and the bias were cut to size above.
                                unsafe { tile(slot).run::<S, $height, STORED>(simd, target, fetch) }
                            })+
                            _ => unreachable!(),
                        }
                    };
                }
                by_height!(1 2 3 4 5 6 7 8);
                for (number, sums) in numbers.zip(&apart).filter(|_| !is_adjacent) {
                    let counts = [columns.len().min(lanes), columns.len().saturating_sub(lanes)];
                    // SAFETY: `sums` has a row of a panel. The result has row `number`, which was
                    // read above.
                    unsafe {
                        let sums = [panel_row::<S, FULL>(simd, sums.as_ptr())];
                        finish.store(simd, sums, (result, (number, first)), (1, counts));
                    }
                }
                slot += height;
            }
            for slot in crossed..rows {
                // A few rows read too little of the next panel to fetch it all.
                if rows >= most {
                    (0..self.steps / most).for_each(|_| fetch.step());
                }
                let top = number(row(slot));
                assert!(top < rows);
                let target = Target {
                    result: result.reborrow(),
                    finish,
                    start,
                    top,
                    columns: columns.clone(),
                };
                // SAFETY: as above.
                unsafe { tile(slot).run_listed::<S, STORED>(simd, target) };
            }
            fetch.next = fetch.next.min(following);
        }
    }
}

#[inline(always)]
fn widen<S: Simd, const STORED: u8>(simd: S, panel: &[f32], wide: &mut [f32]) {
    let lanes = Floats::<S>::LEN;
    let (header, rows) = panel.split_at(HEADER_ROWS * VECTORS * lanes);
    wide[..header.len()].copy_from_slice(header);
    let targets = wide[header.len()..].chunks_exact_mut(VECTORS * lanes);
    for (row, target) in rows.chunks_exact(lanes).zip(targets) {
        // SAFETY: a narrow row is one vector of floats.
        let [low, high] = unsafe { panel_row::<S, STORED>(simd, row.as_ptr()) };
        write(simd, low, target, 0, lanes);
        write(simd, high, target, lanes, lanes);
    }
}

struct Tile<'a> {
    rows: &'a [f32],
    panel: &'a [f32],
    steps: usize,
}

impl Tile<'_> {
    /// # Safety
    /// There are `ROWS` rows here and in the target. The panel has all the steps.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
    unsafe fn run<S: Simd, const ROWS: usize, const STORED: u8>(
        &self,
        simd: S,
        mut target: Target<'_>,
        fetch: &mut Fetch,
    ) {
        let (lanes, rows, header) = (Floats::<S>::LEN, self.rows.as_ptr(), self.panel.as_ptr());
        let (mut sums, mut ahead) = ([[splat(simd, 0.0); VECTORS]; ROWS], *fetch);
        target
            .finish
            .fetch::<S, ROWS, VECTORS>((&mut target.result, (target.top, target.columns.start)));
        // SAFETY: every access is to the result, the bias, the panel or one of the rows.
        unsafe {
            let excess = panel_row::<S, FULL>(simd, header);
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    sums[row][vector] = excess[vector] + *rows.add(row * ROW_FLOATS + EXCESS);
                }
            }
            let (mut left, mut right) = (rows, header.add(HEADER_ROWS * VECTORS * lanes));
            for _ in 0..self.steps {
                ahead.step();
                cross::<S, ROWS, STORED>(simd, &mut sums, left, right);
                (left, right) = (left.add(1), right.add(3 * row_floats::<S, STORED>()));
            }
            *fetch = ahead;

            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    sums[row][vector] *= *rows.add(row * ROW_FLOATS + INVERSE);
                }
            }
            target.store(simd, sums, panel_row::<S, FULL>(simd, header.add(VECTORS * lanes)));
        }
    }

    /// Multiplies the listed elements of one row plainly, with the columns' scales undone first.
    /// The weights are finite, so the zeros that the list leaves out add nothing.
    ///
    /// # Safety
    /// As for [`run`](Self::run), with one row that is listed.
    #[inline(always)]
    unsafe fn run_listed<S: Simd, const STORED: u8>(&self, simd: S, target: Target<'_>) {
        let (lanes, row, header) = (Floats::<S>::LEN, self.rows.as_ptr(), self.panel.as_ptr());
        // Two sums hide some of the latency of one.
        let mut sums = [[splat(simd, 0.0); VECTORS]; 2];
        // SAFETY: each place is at one of the steps.
        unsafe {
            let inverses = panel_row::<S, FULL>(simd, header.add(VECTORS * lanes));
            let steps = header.add(HEADER_ROWS * VECTORS * lanes);
            for pair in listed_places(self.rows).chunks(2) {
                for (sum, &place) in sums.iter_mut().zip(pair) {
                    let (third, step) =
                        (usize::from(place) / MOST_STEPS, usize::from(place) % MOST_STEPS);
                    let from = steps.add((3 * step + third) * row_floats::<S, STORED>());
                    let [a, b] = panel_row::<S, STORED>(simd, from);
                    add_plainly(
                        simd,
                        sum,
                        *row.add(place.into()),
                        [a * inverses[0], b * inverses[1]],
                    );
                }
            }
            let sum = [sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]];
            target.store(simd, [sum], [splat(simd, 1.0); VECTORS]);
        }
    }
}

/// The floats that hold one depth of a panel.
#[inline(always)]
fn row_floats<S: Simd, const STORED: u8>() -> usize {
    Floats::<S>::LEN * if STORED == FULL { VECTORS } else { 1 }
}

/// Takes one step.
///
/// # Safety
/// `left` is at a step of the first of `ROWS` rows, and `right` at a step of a panel.
#[inline(always)]
unsafe fn cross<S: Simd, const ROWS: usize, const STORED: u8>(
    simd: S,
    sums: &mut [[Floats<S>; VECTORS]; ROWS],
    left: *const f32,
    right: *const f32,
) {
    const LAG: usize = 3;
    let (lanes, row_floats) = (Floats::<S>::LEN, row_floats::<S, STORED>());
    // SAFETY: a step has three depths in each row and in the panel.
    unsafe {
        let factor = |row: usize, third: usize| *left.add(row * ROW_FLOATS + third * MOST_STEPS);
        let first = panel_row::<S, STORED>(simd, right);
        let second = panel_row::<S, STORED>(simd, right.add(row_floats));
        // With registers for it, each row's plain depth follows the crossing of a later row. That
        // keeps adders and multipliers busy together, in the same order for every sum.
        let early = (lanes == 16).then(
            #[inline(always)]
            || panel_row::<S, STORED>(simd, right.add(2 * row_floats)),
        );
        for row in 0..ROWS {
            let (x, y) = (splat(simd, factor(row, 0)), splat(simd, factor(row, 1)));
            for (vector, sum) in sums[row].iter_mut().enumerate() {
                accumulate(simd, sum, x + second[vector], y + first[vector]);
            }
            if let (Some(third), Some(row)) = (early, row.checked_sub(LAG)) {
                add_plainly(simd, &mut sums[row], factor(row, 2), third);
            }
        }
        let (third, done) = match early {
            Some(third) => (third, ROWS.saturating_sub(LAG)),
            None => (panel_row::<S, STORED>(simd, right.add(2 * row_floats)), 0),
        };
        for (row, sums) in sums.iter_mut().enumerate() {
            if row >= done {
                add_plainly(simd, sums, factor(row, 2), third);
            }
        }
    }
}

#[inline(always)]
fn add_plainly<S: Simd>(
    simd: S,
    sums: &mut [Floats<S>; VECTORS],
    factor: f32,
    weights: [Floats<S>; VECTORS],
) {
    for (sum, weight) in sums.iter_mut().zip(weights) {
        accumulate(simd, sum, splat(simd, factor), weight);
    }
}

/// # Safety
/// One row of a panel is readable at `from`.
#[inline(always)]
unsafe fn panel_row<S: Simd, const STORED: u8>(simd: S, from: *const f32) -> [Floats<S>; VECTORS] {
    let lanes = Floats::<S>::LEN;
    // SAFETY: the caller's promise.
    unsafe {
        match STORED {
            BF16 => simd.unpair(load(simd, from, lanes)),
            F16 => [load_halves(simd, from.cast()), load_halves(simd, from.add(lanes / 2).cast())],
            _ => [load(simd, from, lanes), load(simd, from.add(lanes), lanes)],
        }
    }
}

/// Where a tile goes: at most a panel's `columns` of `result`, from row `top` on.
struct Target<'a> {
    result: Matrix<'a>,
    /// It is over the whole of `result`.
    finish: &'a Finish<'a>,
    /// A bias has a value for each of the columns.
    start: Start<'a>,
    top: usize,
    columns: Range<usize>,
}

impl Target<'_> {
    /// Finishes and stores the start plus the sums times their columns' inverse scales.
    ///
    /// # Safety
    /// The target has `ROWS` rows.
    #[inline(always)]
    unsafe fn store<S: Simd, const ROWS: usize>(
        self,
        simd: S,
        sums: [[Floats<S>; VECTORS]; ROWS],
        inverses: [Floats<S>; VECTORS],
    ) {
        let (lanes, columns) = (Floats::<S>::LEN, self.columns.len());
        // SAFETY: the caller's promise, and the counts add up to the columns.
        unsafe {
            if columns == VECTORS * lanes {
                self.store_counted(simd, (sums, inverses), [lanes; VECTORS])
            } else {
                self.store_counted(
                    simd,
                    (sums, inverses),
                    [columns.min(lanes), columns.saturating_sub(lanes)],
                )
            }
        }
    }

    /// # Safety
    /// The target has `ROWS` rows of `counts` floats.
    #[inline(always)]
    unsafe fn store_counted<S: Simd, const ROWS: usize>(
        mut self,
        simd: S,
        (mut sums, inverses): ([[Floats<S>; VECTORS]; ROWS], [Floats<S>; VECTORS]),
        counts: [usize; VECTORS],
    ) {
        static ZEROS: [f32; VECTORS * MAX_LANES] = [0.0; _];
        let (corner, stride) = ((self.top, self.columns.start), self.result.stride());
        let first = self.result.as_mut_ptr().wrapping_add(corner.0 * stride + corner.1);
        let (mut from, pitch) = match self.start {
            Start::Zero => (ZEROS.as_ptr(), 0),
            Start::Bias(bias) => (bias.as_ptr(), 0),
            Start::Existing => (first.cast_const(), stride),
        };
        // SAFETY: the caller's promise. With a count of 0, nothing is accessed.
        unsafe {
            for sums in &mut sums {
                for (vector, sum) in sums.iter_mut().enumerate() {
                    let start =
                        load(simd, from.wrapping_add(vector * Floats::<S>::LEN), counts[vector]);
                    *sum = sum.mul_add(inverses[vector], start);
                }
                from = from.wrapping_add(pitch);
            }
            self.finish.store(simd, sums, (&mut self.result, corner), (ROWS, counts));
        }
    }
}
