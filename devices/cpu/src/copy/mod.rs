//! Copies between strided layouts.

mod rectangle;

use std::ops::Range;

use bytemuck::Pod;
use smallvec::SmallVec;
use stepwell_components::kernel::Resize;
use stepwell_components::task::Io;
use stepwell_components::{ALIGNMENT, Layout, Result, elements};
use stepwell_graph::kernels::{Copier, Piece, Side};

pub(crate) use self::rectangle::{FASTEST, copy_rectangle, transpose_floats};
use crate::nest::Nest;

/// Evaluates `$body` with `$T` naming the unsigned integer of `$size` bytes.
macro_rules! with_size {
    ($size:expr, $T:ident => $body:expr) => {
        match $size {
            1 => {
                type $T = u8;
                $body
            }
            2 => {
                type $T = u16;
                $body
            }
            4 => {
                type $T = u32;
                $body
            }
            _ => {
                type $T = u64;
                $body
            }
        }
    };
}
pub(crate) use with_size;

/// The least that a block copies, in elements.
const GRAIN: usize = 16;

/// A copy of one box of elements.
#[derive(Clone, Debug)]
pub(crate) struct BoxCopy {
    nest: Nest,
    from: usize,
    to: usize,
    count: usize,
}

impl BoxCopy {
    /// It walks in the order of the target, whose strides must not be negative.
    pub(crate) fn new(shape: &[usize], from: Side, to: Side) -> Self {
        let order = Layout::strided(shape, &to.1).order(shape);
        let nest = Nest::new(shape, &order, &[from.1, to.1]);
        Self { nest, from: from.0, to: to.0, count: elements(shape) }
    }

    /// The estimated time for elements of `size` bytes.
    pub(crate) fn nanos(&self, size: usize) -> usize {
        if self.nest.column_stride(0) <= 1 { self.count * size / 32 } else { self.count / 2 }
    }

    pub(crate) fn run<T: Pod>(&self, source: &[T], target: &mut [T]) {
        self.nest.for_each_plane([self.from, self.to], |[from, to], rows, columns| {
            copy_rectangle((source, from), (target, to), rows, columns);
        });
    }

    /// Copies the elements that land in `target`, which is the whole one from `skipped` on.
    pub(crate) fn run_within<T: Pod>(&self, source: &[T], target: &mut [T], skipped: usize) {
        // Each element lands after the one before.
        let landing_before = |bound: usize| {
            let (mut low, mut high) = (0, self.count);
            while low < high {
                let middle = low.midpoint(high);
                match self.to + self.nest.offset(1, middle) < bound {
                    true => low = middle + 1,
                    false => high = middle,
                }
            }
            low
        };
        let part = landing_before(skipped)..landing_before(skipped + target.len());
        self.run_part(source, target, part, skipped);
    }

    /// Copies some of the elements, to a `target` that lacks its first `skipped`.
    fn run_part<T: Pod>(&self, source: &[T], target: &mut [T], part: Range<usize>, skipped: usize) {
        if part.len() == self.count && skipped == 0 {
            return self.run(source, target);
        }
        self.nest.for_each_patch(part, |first, rows, columns| {
            let (mut from, mut to) = (self.nest.grid(0, first), self.nest.grid(1, first));
            (from.first, to.first) =
                (from.first.wrapping_add(self.from), to.first + self.to - skipped);
            copy_rectangle((source, from), (target, to), rows, columns);
        });
    }
}

/// The CPU's copies.
pub(crate) struct Copies;

impl Copier for Copies {
    fn copy(resize: &mut Resize<'_>, shape: &[usize], from: Side, layout: &Layout) -> Result {
        let size = resize.accept(0).dtype.size();
        let copy = BoxCopy::new(shape, from, Side(0, layout.strides(shape)));
        let blocks = resize.split(copy.nanos(size), copy.count / GRAIN);
        let unit = if copy.nest.rows() >= blocks { copy.nest.columns() } else { GRAIN };
        resize.launch(move |io| {
            with_size!(size, T => {
                let (source, target) = (io.input::<T>(0), io.output::<T>());
                io.stream().for_each_run(blocks, target, unit, |first, run| {
                    let (first, count) = (first * unit, run.len());
                    copy.run_part(source, run, first..first + count, first);
                });
            });
            Ok(())
        })
    }

    fn boxes(resize: &mut Resize<'_>, pieces: impl IntoIterator<Item = Piece>) -> Result {
        let copy = |Piece { input, shape, from, to }| (input, BoxCopy::new(&shape, from, to));
        let boxes: SmallVec<_, 2> = pieces.into_iter().map(copy).collect();
        let size = resize.output(0).dtype.size();
        let nanos = boxes.iter().map(|(_, copy)| copy.nanos(size)).sum::<usize>();
        // Each block searches each box for its own part, which many small boxes do not repay.
        let blocks = resize.split(nanos, nanos / 1000 / boxes.len().max(1));
        resize.launch(move |io| {
            with_size!(size, T => {
                let output = io.output::<T>();
                io.stream().for_each_run(blocks, output, GRAIN, |grain, run| {
                    for (input, copy) in &boxes {
                        match blocks {
                            1 => copy.run(io.input(*input), run),
                            _ => copy.run_within(io.input(*input), run, grain * GRAIN),
                        }
                    }
                });
            });
            Ok(())
        })
    }
}

/// The kernel of `Export`: it copies input 0 to the layout of output 0.
pub(crate) fn relayout(resize: &mut Resize<'_>) -> Result {
    let (input, layout) = (resize.accept(0), resize.output(0).layout);
    if input.layout != layout {
        return Copies::copy(resize, input.shape, Side(0, input.strides()), layout);
    }
    resize.is_plain_copy();
    let bytes = layout.extent(input.shape) * input.dtype.size();
    let blocks = resize.split(bytes / 48, bytes);
    resize.launch(move |io: &mut Io<'_>| {
        let (input, line) = (io.input::<u8>(0), ALIGNMENT);
        io.stream().for_each_run(blocks, io.output::<u8>(), line, |first, run| {
            run.copy_from_slice(&input[first * line..][..run.len()]);
        });
        Ok(())
    })
}
