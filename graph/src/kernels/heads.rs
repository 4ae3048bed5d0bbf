//! Where attention finds each head of an operand.

use stepwell_components::kernel::Resize;
use stepwell_components::{Dims, dense_strides};

use super::nest::{Nest, in_order};
use crate::ops::rules::broadcast_strides;

/// One operand of attention as a matrix for each head.
pub struct Heads {
    /// From the number of a head of the result to that of the operand's own matrix.
    pub numbers: Nest,
    /// From that number to the matrix's first element.
    pub offsets: Nest,
    /// The distance between two rows and between two columns. It is 0 where there is only one.
    pub strides: [usize; 2],
}

impl Heads {
    /// `data` has these strides, and is read as `seen`, which has the same matrices.
    pub fn new(batch: &[usize], seen: &[usize], data: &[usize], strides: &[usize]) -> Self {
        let (own, outer) = (&seen[..seen.len().saturating_sub(2)], data.len().saturating_sub(2));
        let numbers = broadcast_strides(own, &dense_strides(own), batch.len());
        let matrix = broadcast_strides(&data[outer..], &strides[outer..], 2);
        Self {
            numbers: Nest::new(batch, &in_order(batch.len()), &[numbers]),
            offsets: Nest::new(data, &in_order(outer), &[Dims::from(strides)]),
            strides: [matrix[0], matrix[1]],
        }
    }

    /// Input `index`, read as if it had the shape of the input after it.
    pub fn regrouped(resize: &mut Resize<'_>, batch: &[usize], index: usize) -> Self {
        let (data, seen) = (resize.input(index), resize.input(index + 1).shape);
        if data.shape.ends_with(&seen[seen.len() - 2..]) {
            return Self::new(batch, seen, data.shape, &resize.accept(index).strides());
        }
        Self::new(batch, seen, seen, &dense_strides(seen))
    }

    /// The elements of `data` from the first of `head` on.
    #[inline]
    pub fn matrix<'a, T>(&self, data: &'a [T], head: usize) -> &'a [T] {
        if data.is_empty() {
            data
        } else {
            &data[self.offsets.offset(0, self.numbers.offset(0, head))..]
        }
    }
}
