//! What the kernels of all devices share: the arithmetic of strides, and with it every operator
//! that only shows or moves elements.

mod boxes;
mod heads;
pub mod nest;
mod taps;
mod views;

pub use boxes::padding;
pub use heads::Heads;
use stepwell_components::kernel::Resize;
use stepwell_components::{Dims, Layout, Result, elements};
pub use taps::Taps;
pub use views::{show, show_position};

use crate::Backend;
use crate::ops::Lane;

/// One side of a copy: the offset of its first element, and its strides. Arithmetic on them wraps,
/// so a negative stride is its two's complement.
pub struct Side(pub usize, pub Dims);

/// A box of elements that a kernel copies to its output.
pub struct Piece {
    /// The input that it comes from.
    pub input: usize,
    /// Its sizes.
    pub shape: Dims,
    /// Where it lies in that input.
    pub from: Side,
    /// Where it goes. These strides are not negative.
    pub to: Side,
}

/// How a device moves elements.
pub trait Copier: 'static {
    /// Sets a task that reads input 0 as `shape` from `from`, and writes it to output 0 in
    /// `layout`, which has no gaps.
    fn copy(resize: &mut Resize<'_>, shape: &[usize], from: Side, layout: &Layout) -> Result;

    /// Sets a task that fills output 0 with `pieces`. Any that overlap agree there.
    fn boxes(resize: &mut Resize<'_>, pieces: impl IntoIterator<Item = Piece>) -> Result;
}

/// Adds the kernels of the views, and of `Concat`, `Append`, `Pad` and `Tile`.
pub fn register<C: Copier>(backend: &mut Backend) {
    views::register::<C>(backend);
    boxes::register::<C>(backend);
}

/// Takes input 0 with each lane contiguous. Returns the order of its axes, how many of the last
/// of them make a lane, and the length of a lane.
pub fn arrange_lanes(resize: &mut Resize<'_>, lane: Lane) -> Result<(Dims, usize, usize)> {
    let input = resize.input(0);
    let axes = lane.axes(input.shape.len())?;
    let others = input.layout.order(input.shape).into_iter().filter(|axis| !axes.contains(axis));
    let order: Dims = others.chain(axes.clone()).collect();
    resize.require(0, Layout::packed(input.shape, &order));
    Ok((order, axes.len(), elements(&input.shape[axes])))
}
