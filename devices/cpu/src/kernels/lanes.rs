//! What kernels share that work on the lanes of a tensor: the elements along some adjacent axes.

use stepwell_components::kernel::Resize;
use stepwell_components::{Dims, Layout, Result, elements};
use stepwell_graph::ops::Lane;

/// The most lanes that go through each pass together. A short lane's pass ends in a sum that the
/// next needs, so one lane at a time would mostly wait.
pub(super) const MOST_TOGETHER: usize = 16;

/// How many lanes of `length` to take together, so that they stay in the first-level cache.
pub(super) fn together(length: usize) -> usize {
    (2048 / length.max(1)).clamp(1, MOST_TOGETHER)
}

/// Takes input 0 with each lane contiguous. Returns the order of its axes, how many of the last
/// of them make a lane, and the length of a lane.
pub(super) fn arrange(resize: &mut Resize<'_>, lane: Lane) -> Result<(Dims, usize, usize)> {
    let input = resize.input(0);
    let axes = lane.axes(input.shape.len())?;
    let others = input.layout.order(input.shape).into_iter().filter(|axis| !axes.contains(axis));
    let order: Dims = others.chain(axes.clone()).collect();
    resize.require(0, Layout::packed(input.shape, &order));
    Ok((order, axes.len(), elements(&input.shape[axes])))
}
