//! The right operand of a crossed product: columns that are scaled and laid out by step.

use std::ops::Range;

use half::f16;

use super::rows::SIGNS;
use super::{MOST_STEPS, balance};
use crate::InstructionSet;
use crate::product::{BLOCK, Precision, blocks};
use crate::simd::halves::write_halves;
use crate::simd::{
    Floats, MAX_LANES, Select, Simd, SimdBase, SimdFloat, SimdMask, dispatch, read, splat, write,
};

/// The vectors in a row of a panel.
pub(super) const VECTORS: usize = 2;

/// The rows of a panel before its steps: each column's excess, negated, and its inverse scale.
pub(super) const HEADER_ROWS: usize = 2;

/// The largest sum of sizes of a column.
const LARGEST_TOTAL: f32 = 500_000.0;

/// A column with a smaller inverse scale holds nothing but zeros and underflow.
const DEAD_INVERSE: f32 = 1e-34;

/// How one matrix is stored: for each slice of the depth, each panel of columns in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Format {
    pub depth: usize,
    pub columns: usize,
    /// The columns in a panel. The last is padded with zeros.
    pub width: usize,
    /// In `bf16`, each float holds one of each vector of a row, the first in its low half.
    pub precision: Precision,
    /// The depth of each slice but the last.
    slice_depth: usize,
}

impl Format {
    /// The format of such a matrix, if crossing it is faster. `is_gathered` says that the rows
    /// that it will multiply are in pieces.
    pub(crate) fn if_faster(
        isa: InstructionSet,
        (depth, columns): (usize, usize),
        precision: Precision,
        is_gathered: bool,
    ) -> Option<Self> {
        let (lanes, width) = (isa.lanes(), VECTORS * isa.lanes());
        // Hundredths of a cycle for one row.
        let (vectors, padded) = (columns.div_ceil(lanes), columns.div_ceil(width) * VECTORS);
        let scaling = depth / lanes * if is_gathered { 400 } else { 200 } + 3000;
        let is_faster = (37 * depth + 100) * padded + scaling < 50 * depth * vectors;
        // No other form keeps `f16` at half width, which is worth a little arithmetic.
        let suits = match precision {
            Precision::F16 => isa.has_spare_adders(),
            _ => isa.feeds_spare_adders(),
        };
        (suits && is_faster).then(|| Self::new(isa, (depth, columns), precision))
    }

    /// The format of a matrix with a depth of at least four.
    pub(crate) fn new(
        isa: InstructionSet,
        (depth, columns): (usize, usize),
        precision: Precision,
    ) -> Self {
        // Whole vectors in each third, unless that leaves the last slice too little.
        let even = depth.div_ceil(depth.div_ceil(3 * MOST_STEPS)).next_multiple_of(3 * MAX_LANES);
        let slice_depth = if (1..4).contains(&(depth % even)) { even - 3 } else { even };
        Self { depth, columns, width: VECTORS * isa.lanes(), precision, slice_depth }
    }

    /// Scales bring the excess to 4 to this power. A high level makes every column's scale at least
    /// 1, which is exact. A low one keeps each scaled weight within the range of `f16`.
    pub(super) fn level(&self) -> u32 {
        if self.precision == Precision::F16 { 2 } else { 20 }
    }

    /// How a panel lies once it is widened to `f32`.
    pub(super) fn widened(self) -> Self {
        Self { precision: Precision::Full, ..self }
    }

    pub(super) fn slices(&self) -> usize {
        self.depth.div_ceil(self.slice_depth)
    }

    pub(super) fn depths(&self, slice: usize) -> Range<usize> {
        slice * self.slice_depth..self.depth.min((slice + 1) * self.slice_depth)
    }

    pub(super) fn panels(&self) -> usize {
        self.columns.div_ceil(self.width)
    }

    pub(super) fn columns_of(&self, panels: Range<usize>) -> Range<usize> {
        panels.start * self.width..self.columns.min(panels.end * self.width)
    }

    /// The floats that hold one depth of a panel.
    fn row_floats(&self) -> usize {
        self.width >> usize::from(self.precision != Precision::Full)
    }

    pub(super) fn panel_floats(&self, steps: usize) -> usize {
        HEADER_ROWS * self.width + 3 * steps * self.row_floats()
    }

    /// Where a slice has the strength of each depth, a third at a time, and then its panels.
    pub(super) fn slice(&self, slice: usize) -> [Range<usize>; 2] {
        let floats = |slice| {
            let steps = self.depths(slice).len().div_ceil(3);
            (3 * steps.next_multiple_of(MAX_LANES), self.panels() * self.panel_floats(steps))
        };
        let (first, (strengths, panels)) = (slice * (floats(0).0 + floats(0).1), floats(slice));
        [first..first + strengths, first + strengths..first + strengths + panels]
    }

    /// The floats in the matrix.
    pub(crate) fn length(&self) -> usize {
        self.slice(self.slices() - 1)[1].end
    }

    /// For each slice, its depths and where it has the panel of `column`.
    fn parts(&self, column: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        (0..self.slices()).map(move |slice| {
            let floats = self.panel_floats(self.depths(slice).len().div_ceil(3));
            let first = self.slice(slice)[1].start + column / self.width * floats;
            (self.depths(slice), first..first + floats)
        })
    }

    /// Stores in `matrix` what `fill(columns, block)` gives: for each depth, a row of [`BLOCK`]
    /// floats that starts with those columns. Returns false if some column cannot be stored
    /// exactly, or if so many depths are weak that few rows could be crossed.
    pub(crate) fn pack(
        &self,
        isa: InstructionSet,
        block: &mut [f32],
        matrix: &mut [f32],
        mut fill: impl FnMut(Range<usize>, &mut [f32]),
    ) -> bool {
        let unit = (1 << self.level()) as f32;
        (0..self.slices()).for_each(|slice| matrix[self.slice(slice)[0].clone()].fill(unit));
        let is_exact = blocks(self.columns).all(|columns| {
            fill(columns.clone(), block);
            if columns.len() < BLOCK {
                block
                    .as_chunks_mut::<BLOCK>()
                    .0
                    .iter_mut()
                    .for_each(|row| row[columns.len()..].fill(0.0));
            }
            columns.step_by(self.width).all(|column| self.pack_panel(isa, block, column, matrix))
        });
        let is_strong = |slice| {
            let depth = self.depths(slice).len();
            let least = unit / (depth as f32).sqrt() / 32.0;
            let strengths = &matrix[self.slice(slice)[0].clone()];
            2 * strengths.iter().filter(|&&strength| strength < least).count() < depth
        };
        is_exact && (0..self.slices()).all(is_strong)
    }

    fn pack_panel(
        &self,
        isa: InstructionSet,
        block: &[f32],
        column: usize,
        matrix: &mut [f32],
    ) -> bool {
        self.parts(column).enumerate().all(|(number, (depths, place))| {
            let [strengths, panel] = matrix
                .get_disjoint_mut([self.slice(number)[0].clone(), place])
                .expect("both are in the matrix");
            let rows = &block[depths.start * BLOCK + column % BLOCK..];
            let slice = Slice { format: self, rows, depth: depths.len() };
            let (header, steps) = panel.split_at_mut(HEADER_ROWS * self.width);
            dispatch!(isa, simd => slice.pack(simd, (header, steps), strengths))
        })
    }

    /// Gives back, exactly, some `columns` of one panel, as rows that are `pitch` apart.
    pub(crate) fn unpack(
        &self,
        matrix: &[f32],
        columns: Range<usize>,
        (target, pitch): (&mut [f32], usize),
    ) {
        let (first, lanes) = (columns.start % self.width, self.width / VECTORS);
        for (depths, place) in self.parts(columns.start) {
            let (header, stored) = matrix[place].split_at(HEADER_ROWS * self.width);
            let (inverses, steps) = (&header[self.width + first..], depths.len().div_ceil(3));
            for (index, stored) in stored.chunks_exact(self.row_floats()).enumerate() {
                let (step, third) = (index / 3, index % 3);
                let depth = depths.start + third * steps + step;
                if depth >= depths.end {
                    continue;
                }
                let sign = if third == 1 { SIGNS[step % 2] } else { 1.0 };
                let row = target[depth * pitch..][..columns.len()].iter_mut().zip(inverses);
                match self.precision {
                    Precision::Full => {
                        for ((value, inverse), stored) in row.zip(&stored[first..]) {
                            *value = stored * inverse * sign;
                        }
                    }
                    Precision::Bf16 => {
                        for (column, (value, inverse)) in (first..).zip(row) {
                            let bits = match column.checked_sub(lanes) {
                                None => stored[column].to_bits() << 16,
                                Some(lane) => stored[lane].to_bits() & 0xFFFF_0000,
                            };
                            *value = f32::from_bits(bits) * inverse * sign;
                        }
                    }
                    Precision::F16 => {
                        let stored = &bytemuck::cast_slice::<_, f16>(stored)[first..];
                        for ((value, inverse), stored) in row.zip(stored) {
                            *value = stored.to_f32() * inverse * sign;
                        }
                    }
                }
            }
        }
    }
}

/// One slice of the depth of one panel, as it is given.
#[derive(Clone, Copy)]
struct Slice<'a> {
    format: &'a Format,
    /// They are [`BLOCK`] apart.
    rows: &'a [f32],
    depth: usize,
}

impl Slice<'_> {
    /// The three depths of `step`, in vector number `vector`, with their signs.
    #[inline(always)]
    fn step<S: Simd>(&self, simd: S, step: usize, vector: usize) -> [Floats<S>; 3] {
        let (lanes, steps) = (Floats::<S>::LEN, self.depth.div_ceil(3));
        let mut thirds = [splat(simd, 0.0); 3];
        for (third, value) in thirds.iter_mut().enumerate() {
            let depth = third * steps + step;
            if depth < self.depth {
                *value = read(simd, self.rows, depth * BLOCK + vector * lanes, lanes);
            }
        }
        thirds[1] *= SIGNS[step % 2];
        thirds
    }

    /// The scale of each column of a vector and its inverse, if all have one.
    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, vector: usize) -> Option<[Floats<S>; 2]> {
        // Training leaves dead columns, whose products would underflow without this lift.
        const LIFT: f32 = (1u64 << 40) as f32;
        let [mut unsigned, mut total] = [splat(simd, 0.0); 2];
        for step in 0..self.depth.div_ceil(3) {
            let [x, y, z] = self.step(simd, step, vector);
            unsigned += ((x * LIFT) * (y * LIFT)).abs();
            total += x.abs() + y.abs() + z.abs();
        }
        let (mut scales, mut inverses) = (total, total);
        for (lane, &total) in total.as_slice().iter().enumerate() {
            if total.is_nan() || total > LARGEST_TOTAL {
                return None;
            }
            let (scale, inverse) =
                balance(unsigned.as_slice()[lane], total * LIFT, self.format.level());
            scales.as_mut_slice()[lane] = scale * LIFT;
            inverses.as_mut_slice()[lane] = if total == 0.0 { 0.0 } else { inverse / LIFT };
        }
        Some([scales, inverses])
    }

    #[inline(always)]
    fn pack<S: Simd>(
        &self,
        simd: S,
        (header, steps): (&mut [f32], &mut [f32]),
        strengths: &mut [f32],
    ) -> bool {
        let (lanes, row_floats) = (Floats::<S>::LEN, self.format.row_floats());
        // As in the tiles.
        assert!(lanes >= 8);
        let (Some(first), Some(second)) = (self.scales(simd, 0), self.scales(simd, 1)) else {
            return false;
        };
        let (scales, mut excess) = ([first, second], [splat(simd, 0.0); VECTORS]);
        // A column of zeros, or of what training left of one, makes no depth weak.
        let (never, zero) = (splat(simd, f32::INFINITY), splat(simd, 0.0));
        let dead = [
            first[1].simd_lt(DEAD_INVERSE).select(never, zero),
            second[1].simd_lt(DEAD_INVERSE).select(never, zero),
        ];
        let live =
            dead.iter().flat_map(|dead| dead.as_slice()).filter(|&&lane| lane == 0.0).count();
        let (share, pitch) = ((live as f32).recip(), strengths.len() / 3);
        // Among more columns, chance alone makes the least weight smaller.
        let allowance = 16.0 * self.format.columns as f32;
        for (step, target) in steps.chunks_exact_mut(3 * row_floats).enumerate() {
            let given = [self.step(simd, step, 0), self.step(simd, step, 1)];
            let mut values = given;
            for ((values, excess), [scale, _]) in values.iter_mut().zip(&mut excess).zip(scales) {
                *values = [values[0] * scale, values[1] * scale, values[2] * scale];
                *excess = (-values[0]).mul_add(values[1], *excess);
            }
            for (third, row) in target.chunks_exact_mut(row_floats).enumerate() {
                let (low, high) = (values[0][third], values[1][third]);
                if live > 0 {
                    let mean = (low.abs() + high.abs()).reduce_sum() * share;
                    let least = (low.abs() + dead[0]).min(high.abs() + dead[1]).reduce_min();
                    let strength = &mut strengths[third * pitch + step];
                    *strength = strength.min(mean).min(least * allowance);
                }
                match self.format.precision {
                    Precision::Full => {
                        write(simd, low, row, 0, lanes);
                        write(simd, high, row, lanes, lanes);
                    }
                    Precision::Bf16 => {
                        let both = Floats::<S>::from_bits(low.to_bits() >> 16 | high.to_bits());
                        write(simd, both, row, 0, lanes);
                    }
                    Precision::F16 => {
                        let row = bytemuck::cast_slice_mut(row);
                        let low = write_halves(simd, low, row) * first[1];
                        let high = write_halves(simd, high, &mut row[lanes..]) * second[1];
                        if !(low.simd_eq(given[0][third]) & high.simd_eq(given[1][third]))
                            .all_true()
                        {
                            return false;
                        }
                    }
                }
            }
        }
        for (vector, (excess, [_, inverse])) in excess.into_iter().zip(scales).enumerate() {
            write(simd, excess, header, vector * lanes, lanes);
            write(simd, inverse, header, (VECTORS + vector) * lanes, lanes);
        }
        true
    }
}
