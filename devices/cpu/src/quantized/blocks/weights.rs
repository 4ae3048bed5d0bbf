//! Narrow weights in panels.
//!
//! A panel holds each block of its columns in turn: a row of scales, a row of offsets unless all
//! zeros are equal, and then rows of words of codes, the first depth in the lowest bits. A weight
//! is `code * scale + offset`.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use stepwell_components::{Buffer, DType, Result, bail, byte_size};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::BlockMatMul;

use crate::simd::{Floats, Simd, SimdBase, prefetch, read, splat};

/// How far ahead of the words in use the next are fetched.
const LOOKAHEAD: usize = 1024;

#[derive(Clone)]
pub(super) struct Weights {
    pub op: BlockMatMul,
    /// The columns in a panel. The last is padded to as many.
    pub width: usize,
    /// The zero of every block, if they have the same.
    zero: Option<f32>,
    /// The rows of words that a block takes.
    height: usize,
    packed: Arc<Buffer>,
}

impl Weights {
    pub(super) fn new(op: BlockMatMul, width: usize, request: &KernelRequest<'_>) -> Result<Self> {
        let &[_, Some(codes), Some(scales), Some(zeros)] = request.constants else {
            bail!(Unsupported, "weights that are not constant are not supported");
        };
        let columns = op.columns([codes, scales, zeros].map(|tensor| tensor.shape()))?;
        let form = (op.bits, width, scales.bytes(), zeros.bytes());
        let (scales, zeros) = (scales.as_slice::<f32>()?, zeros.as_slice::<f32>()?);
        let zero = zeros
            .first()
            .copied()
            .filter(|first| zeros.iter().all(|zero| zero.to_bits() == first.to_bits()));
        let height = op.block / 16 * op.bits / 2 + if zero.is_some() { 1 } else { 2 };
        let pack = || {
            let shape = [columns.div_ceil(width), op.blocks(), height, width];
            let mut buffer = Buffer::lasting(byte_size(DType::U32, &shape)?)?;
            let packed = cast_slice_mut::<_, u32>(&mut buffer);
            for (index, codes) in codes.bytes().chunks(op.block / 8 * op.bits).enumerate() {
                let (column, block, scale) =
                    (index / op.blocks(), index % op.blocks(), scales[index]);
                let offset = zero.is_none().then(|| -zeros[index] * scale);
                let codes = codes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
                let words = [scale].into_iter().chain(offset).map(f32::to_bits).chain(codes);
                let first =
                    (column / width * op.blocks() + block) * height * width + column % width;
                words.enumerate().for_each(|(row, word)| packed[first + row * width] = word);
            }
            Ok(buffer)
        };
        let packed = request.weights.get_or_prepare(codes, form, pack)?;
        Ok(Self { op, width, zero, height, packed })
    }

    /// The panel that starts at column `first`.
    pub(super) fn panel(&self, first: usize) -> &[f32] {
        let length = self.op.blocks() * self.height;
        &cast_slice(&self.packed)[first * length..][..self.width * length]
    }

    /// Block number `index` of a panel that is `VECTORS` vectors wide.
    #[inline(always)]
    pub(super) fn block<'a, S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        panel: &'a [f32],
        index: usize,
    ) -> Block<'a, S, VECTORS> {
        let width = VECTORS * Floats::<S>::LEN;
        let words = &panel[index * self.height * width..][..self.height * width];
        let scales = row::<S, VECTORS>(simd, words);
        let mut offsets = [splat(simd, 0.0); VECTORS];
        match self.zero {
            Some(zero) => (0..VECTORS).for_each(
                #[inline(always)]
                |at| offsets[at] = scales[at] * -zero,
            ),
            None => offsets = row(simd, &words[width..]),
        }
        Block { scales, offsets, codes: self.codes(panel, index) }
    }

    /// The rows of codes of that block.
    #[inline(always)]
    pub(super) fn codes<'a>(&self, panel: &'a [f32], index: usize) -> &'a [f32] {
        let first = index * self.height + if self.zero.is_some() { 1 } else { 2 };
        &panel[first * self.width..(index + 1) * self.height * self.width]
    }
}

pub(super) struct Block<'a, S: Simd, const VECTORS: usize> {
    pub scales: [Floats<S>; VECTORS],
    pub offsets: [Floats<S>; VECTORS],
    /// Rows of words.
    pub codes: &'a [f32],
}

/// The vectors that `words` starts with.
#[inline(always)]
pub(super) fn row<S: Simd, const VECTORS: usize>(simd: S, words: &[f32]) -> [Floats<S>; VECTORS] {
    let (lanes, mut row) = (Floats::<S>::LEN, [splat(simd, 0.0); VECTORS]);
    let words = &words[..VECTORS * lanes];
    for (index, vector) in row.iter_mut().enumerate() {
        prefetch(words.as_ptr().wrapping_add(LOOKAHEAD + index * lanes));
        *vector = read(simd, words, index * lanes, lanes);
    }
    row
}
