//! Dimensions, and how elements lie in memory.

use bevy_ecs::component::Component;
use smallvec::SmallVec;

use crate::{DType, Result, ensure, error};

/// The most dimensions that a tensor may have.
pub const MAX_RANK: usize = 32;

/// One number an axis: sizes, strides or axis indices.
pub type Dims = SmallVec<usize, 4>;

/// The number of elements in a shape that [`byte_size`] has accepted.
#[inline]
pub fn elements(shape: &[usize]) -> usize {
    shape.iter().product()
}

/// The bytes in a dense tensor. Fails if any product of its sizes would overflow.
#[inline]
pub fn byte_size(dtype: DType, shape: &[usize]) -> Result<usize> {
    let rank = shape.len();
    ensure!(rank <= MAX_RANK, Unsupported, "rank {rank} is over the limit of {MAX_RANK}");
    let (mut bound, mut bytes) = (dtype.size(), dtype.size());
    for &size in shape {
        (bound, bytes) = (bound.saturating_mul(size.max(1)), bytes.wrapping_mul(size));
    }
    // The margin lets the planner add sizes and padding without checks of its own.
    if bound > usize::MAX >> (usize::BITS / 32 * 8 - 7) {
        return Err(error!(OutOfMemory, "a tensor of {dtype} {shape:?} is too large"));
    }
    Ok(bytes)
}

/// The strides of a row-major tensor, in elements.
pub fn dense_strides(shape: &[usize]) -> Dims {
    packed_strides(shape, 0..shape.len())
}

fn packed_strides(shape: &[usize], order: impl DoubleEndedIterator<Item = usize>) -> Dims {
    let mut strides: Dims = std::iter::repeat_n(0, shape.len()).collect();
    let mut stride = 1;
    for axis in order.rev() {
        strides[axis] = stride;
        stride *= shape[axis];
    }
    strides
}

/// The strides of a tensor, in elements. A stride of 0 repeats an element along its axis.
///
/// The form is canonical: two layouts of one shape are equal exactly when they address the same
/// elements. The default is dense row-major, which stores nothing.
#[derive(Component, Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout(Dims);

impl Layout {
    /// Row-major, without gaps.
    pub const DENSE: Self = Self(Dims::new());

    /// The layout of `shape` with the given strides.
    pub fn strided(shape: &[usize], strides: &[usize]) -> Self {
        let mut expected = 1;
        let dense = shape.iter().zip(strides).rev().all(|(&size, &stride)| {
            let fits = size == 1 || stride == expected;
            expected *= size;
            fits
        });
        if dense || shape.contains(&0) {
            return Self::DENSE;
        }
        let significant = |(&size, &stride)| if size == 1 { 0 } else { stride };
        Self(shape.iter().zip(strides).map(significant).collect())
    }

    /// A layout without gaps whose axes nest in `order`, outermost first.
    pub fn packed(shape: &[usize], order: &[usize]) -> Self {
        Self::strided(shape, &packed_strides(shape, order.iter().copied()))
    }

    /// The layout that grows along `axis` by adding bytes at its end, with no stride changing.
    pub fn growing(shape: &[usize], axis: usize) -> Self {
        let others = (0..shape.len()).filter(|&other| other != axis);
        Self::strided(shape, &packed_strides(shape, [axis].into_iter().chain(others)))
    }

    /// Whether this is row-major without gaps.
    #[inline]
    pub fn is_dense(&self) -> bool {
        self.0.is_empty()
    }

    /// The stored strides: none if the layout is dense.
    #[inline]
    pub fn explicit_strides(&self) -> &[usize] {
        &self.0
    }

    /// The stride of each axis of `shape`.
    pub fn strides(&self, shape: &[usize]) -> Dims {
        if self.is_dense() { dense_strides(shape) } else { self.0.clone() }
    }

    /// The elements from the first to the last of `shape`, gaps included.
    #[inline]
    pub fn extent(&self, shape: &[usize]) -> usize {
        extent(shape, &self.0)
    }

    /// The axes from outermost to innermost. One with no stride follows the axis before it.
    pub fn order(&self, shape: &[usize]) -> Dims {
        let mut order: Dims = (0..shape.len()).collect();
        if !self.is_dense() {
            let mut last = usize::MAX;
            let inherit = |&stride: &usize| {
                last = if stride == 0 { last } else { stride };
                last
            };
            let keys: Dims = self.0.iter().map(inherit).collect();
            order.sort_by_key(|&axis| std::cmp::Reverse(keys[axis]));
        }
        order
    }
}

/// See [`Layout::extent`]. Empty `strides` mean dense.
#[inline]
pub(crate) fn extent(shape: &[usize], strides: &[usize]) -> usize {
    if strides.is_empty() || shape.contains(&0) {
        return elements(shape);
    }
    let reach = shape.iter().zip(strides).map(|(size, stride)| (size - 1).saturating_mul(*stride));
    reach.fold(1, usize::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strides_of_unit_axes_do_not_matter() {
        assert!(Layout::strided(&[2, 1, 3], &[3, 77, 1]).is_dense());
        assert_eq!(Layout::strided(&[2, 1, 3], &[1, 5, 2]), Layout::packed(&[2, 1, 3], &[2, 1, 0]));
    }

    #[test]
    fn order_recovers_channels_last() {
        let shape = [1, 8, 4, 5];
        let layout = Layout::packed(&shape, &[0, 2, 3, 1]);
        assert_eq!(layout.order(&shape)[..], [0, 2, 3, 1]);
        assert_eq!(layout.extent(&shape), 160);
    }

    #[test]
    fn growing_keeps_its_strides() {
        let strides = |time| Layout::growing(&[2, 3, time, 4], 2).strides(&[2, 3, time, 4]);
        assert_eq!(strides(2), strides(9));
    }

    #[test]
    fn an_empty_shape_cannot_hide_an_overflow() {
        assert!(byte_size(DType::F32, &[0, usize::MAX / 2, 8]).is_err());
    }
}
