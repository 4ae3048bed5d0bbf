//! What kernels share that work on the lanes of a tensor: the elements along some adjacent axes.

/// The most lanes that go through each pass together. A short lane's pass ends in a sum that the
/// next needs, so one lane at a time would mostly wait.
pub(super) const MOST_TOGETHER: usize = 16;

/// How many lanes of `length` to take together, so that they stay in the first-level cache.
pub(super) fn together(length: usize) -> usize {
    (2048 / length.max(1)).clamp(1, MOST_TOGETHER)
}
