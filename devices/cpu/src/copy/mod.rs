//! Copies between strided layouts.

mod rectangle;

use std::ops::Range;

use bytemuck::Pod;
use stepwell_components::kernel::Resize;
use stepwell_components::task::Io;
use stepwell_components::{Dims, Layout, Result, elements};

pub(crate) use self::rectangle::copy_rectangle;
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

/// One side of a copy: the offset of its first element, and its strides.
pub(crate) struct Side(pub usize, pub Dims);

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
        self.run_part(source, target, 0..self.count, 0);
    }

    /// Copies some of the elements, to a `target` that lacks its first `skipped`.
    fn run_part<T: Pod>(&self, source: &[T], target: &mut [T], part: Range<usize>, skipped: usize) {
        self.nest.for_each_patch(part, |first, rows, columns| {
            let (mut from, mut to) = (self.nest.grid(0, first), self.nest.grid(1, first));
            (from.first, to.first) =
                (from.first.wrapping_add(self.from), to.first + self.to - skipped);
            copy_rectangle((source, from), (target, to), rows, columns);
        });
    }
}

/// Sets a task that reads input 0 as `shape` from `from`, and writes it to output 0 in `layout`,
/// which has no gaps.
pub(crate) fn launch_copy(
    resize: &mut Resize<'_>,
    shape: &[usize],
    from: Side,
    layout: &Layout,
) -> Result {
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

/// The kernel of `Export`: it copies input 0 to the layout of output 0.
pub(crate) fn relayout(resize: &mut Resize<'_>) -> Result {
    let (input, layout) = (resize.accept(0), resize.output(0).layout);
    if input.layout != layout {
        return launch_copy(resize, input.shape, Side(0, input.strides()), layout);
    }
    resize.is_plain_copy();
    resize.launch(|io: &mut Io<'_>| {
        io.output::<u8>().copy_from_slice(io.input(0));
        Ok(())
    })
}
