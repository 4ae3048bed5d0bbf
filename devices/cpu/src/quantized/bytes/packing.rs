//! The right operand of an integer product, as signed bytes in panels.

use stepwell_components::{Buffer, DType, Result, byte_size};

use crate::InstructionSet;

/// The depths in a word, which one instruction multiplies and adds.
pub(super) const QUAD: usize = 4;

/// How a matrix is found in a tensor, and packed. Each pair is a length and a stride.
///
/// Depth is the tap and then the channel, with the channels padded to whole words. A panel holds
/// some columns, padded to whole vectors, for each word of depth in turn. The sum of each column
/// follows the last panel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Packing {
    pub taps: usize,
    pub channels: (usize, usize),
    pub columns: (usize, usize),
    /// Whether the tensor is of `u8`, from which 128 is taken.
    pub is_unsigned: bool,
    lanes: usize,
    /// The columns in each panel but the last.
    pub width: usize,
}

impl Packing {
    /// The taps are contiguous in the tensor.
    pub(super) fn new(
        isa: InstructionSet,
        dtype: DType,
        taps: usize,
        [channels, columns]: [(usize, usize); 2],
    ) -> Self {
        let (lanes, width) = (isa.lanes(), isa.panel_width());
        Self { taps, channels, columns, is_unsigned: dtype == DType::U8, lanes, width }
    }

    /// The words in a column.
    pub(super) fn quads(&self) -> usize {
        self.taps * self.channels.0.div_ceil(QUAD)
    }

    pub(super) fn padded_columns(&self) -> usize {
        self.columns.0.next_multiple_of(self.lanes)
    }

    /// The words in a packed matrix.
    pub(super) fn length(&self) -> usize {
        (self.quads() + 1).saturating_mul(self.padded_columns())
    }

    /// The panels of a packed matrix, and the sums of its columns.
    pub(super) fn split<'a>(&self, packed: &'a [i32]) -> (&'a [i32], &'a [i32]) {
        packed[..self.length()].split_at(self.quads() * self.padded_columns())
    }

    /// Whether, in some packed matrices, the sum of two neighbouring products with any unsigned
    /// bytes fits in 16 bits. It does for weights of 7 bits, which quantisers offer for that reason.
    pub(super) fn pairs_fit(&self, packed: &[i32]) -> bool {
        packed.chunks(self.length().max(1)).all(|matrix| {
            let pairs: &[[i8; 2]] = bytemuck::cast_slice(self.split(matrix).0);
            // With opposite signs, it is no larger than one product.
            let size = |&[a, b]: &[i8; 2]| (i16::from(a) + i16::from(b)).abs();
            pairs.chunks(4096).all(|pairs| pairs.iter().map(size).fold(0, i16::max) <= 128)
        })
    }

    pub(super) fn pack(&self, source: &[u8], target: &mut [i32]) {
        let ((channels, down), (columns, across)) = (self.channels, self.columns);
        let flip = if self.is_unsigned { 0x80 } else { 0 };
        target[..self.length()].fill(0);
        let (mut panels, sums) = target.split_at_mut(self.quads() * self.padded_columns());
        for (left, sums) in (0..).step_by(self.width).zip(sums[..columns].chunks_mut(self.width)) {
            let width = sums.len().next_multiple_of(self.lanes);
            for (tap, quad) in (0..self.taps)
                .flat_map(|tap| (0..channels).step_by(QUAD).map(move |quad| (tap, quad)))
            {
                let words = panels.split_off_mut(..width).expect("the target is long enough");
                for channel in quad..channels.min(quad + QUAD) {
                    let source = &source[tap + channel * down + left * across..];
                    let put = |(word, sum): (&mut i32, &mut i32), byte: u8| {
                        *word |= i32::from(byte ^ flip) << (channel % QUAD * 8);
                        *sum = sum.wrapping_add(((byte ^ flip) as i8).into());
                    };
                    let places = words.iter_mut().zip(&mut *sums);
                    match across {
                        1 => places.zip(source).for_each(|(place, &byte)| put(place, byte)),
                        _ => places
                            .enumerate()
                            .for_each(|(at, place)| put(place, source[at * across])),
                    }
                }
            }
        }
    }

    /// Packs `count` matrices that lie one after another.
    pub(super) fn to_buffer(self, source: &[u8], count: usize) -> Result<Buffer> {
        let mut buffer = Buffer::zeroed(byte_size(DType::I32, &[count, self.length()])?)?;
        let targets = bytemuck::cast_slice_mut(&mut buffer).chunks_mut(self.length().max(1));
        for (index, target) in targets.enumerate() {
            self.pack(&source[index * (source.len() / count)..], target);
        }
        Ok(buffer)
    }
}
