//! The shapes of expressions, and what rearranges them.

use stepwell_components::Tensor;

use super::{Composer, Expr, Operand};
use crate::ops::{Binary, Concat, Expand, Gather, Pad, PadMode, Range, Reshape, ScatterElements};
use crate::ops::{ShapeOf, Slice, Transpose};

/// A list of `i64`: a number, a slice, an expression of rank 1, or a tuple of lists to join.
pub trait List<'c> {
    /// The list as a tensor of `graph`.
    fn list(self, graph: &'c Composer) -> Expr<'c>;
}

impl<'c> List<'c> for Expr<'c> {
    fn list(self, _: &'c Composer) -> Self {
        self
    }
}

impl<'c> List<'c> for &[i64] {
    fn list(self, graph: &'c Composer) -> Expr<'c> {
        graph.constant(Tensor::vector(self))
    }
}

impl<'c, const N: usize> List<'c> for [i64; N] {
    fn list(self, graph: &'c Composer) -> Expr<'c> {
        self[..].list(graph)
    }
}

impl<'c> List<'c> for i64 {
    fn list(self, graph: &'c Composer) -> Expr<'c> {
        [self].list(graph)
    }
}

macro_rules! tuples {
    ($(($($part:ident $index:tt),+))+) => {$(
        impl<'c, $($part: List<'c>),+> List<'c> for ($($part,)+) {
            fn list(self, graph: &'c Composer) -> Expr<'c> {
                graph.concat(0, &[$(self.$index.list(graph)),+])
            }
        }
    )+};
}

tuples! {
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}

impl Composer {
    /// A list of `i64`.
    pub fn list<'c>(&'c self, list: impl List<'c>) -> Expr<'c> {
        list.list(self)
    }

    /// `parts`, joined along `axis`.
    pub fn concat(&self, axis: i64, parts: &[Expr<'_>]) -> Expr<'_> {
        self.apply(Concat(axis), parts)
    }
}

impl<'c> Expr<'c> {
    /// The size of each axis.
    pub fn shape(self) -> Self {
        self.apply(ShapeOf::ALL)
    }

    /// The size of `axis`, as a list of one.
    pub fn dim(self, axis: i64) -> Self {
        self.apply(ShapeOf { start: axis, end: after(axis) })
    }

    /// The sizes of the axes before `axis`.
    pub fn dims_before(self, axis: i64) -> Self {
        self.apply(ShapeOf { start: 0, end: axis })
    }

    /// The sizes of the axes after `axis`.
    pub fn dims_after(self, axis: i64) -> Self {
        self.apply(ShapeOf { start: after(axis), end: i64::MAX })
    }

    /// The number of axes, as a list of one.
    pub fn rank(self) -> Self {
        self.shape().shape()
    }

    /// The same elements in `shape`, in which one size may be -1.
    pub fn reshape(self, shape: impl List<'c>) -> Self {
        self.graph.apply(Reshape::ToLiteral, &[self, shape.list(self.graph)])
    }

    /// The elements as a vector.
    pub fn flatten(self) -> Self {
        self.reshape(-1)
    }

    /// The elements with three axes: all before `axis`, that one, and all after it.
    pub fn around(self, axis: i64) -> Self {
        self.reshape((
            self.dims_before(axis).product(),
            self.dim(axis),
            self.dims_after(axis).product(),
        ))
    }

    /// Inserts axes of size 1 at these positions of the result.
    pub fn unsqueeze(self, axes: impl List<'c>) -> Self {
        self.graph.apply(Reshape::Unsqueeze, &[self, axes.list(self.graph)])
    }

    /// Removes axes of size 1.
    pub fn squeeze(self, axes: impl List<'c>) -> Self {
        self.graph.apply(Reshape::Squeeze, &[self, axes.list(self.graph)])
    }

    /// Permutes the axes: each of the result is that one of this value.
    pub fn transpose(self, axes: impl Into<Vec<i64>>) -> Self {
        self.apply(Transpose::To(axes.into()))
    }

    /// Broadcasts against `shape`.
    pub fn expand(self, shape: impl List<'c>) -> Self {
        self.graph.apply(Expand, &[self, shape.list(self.graph)])
    }

    /// Zeros of this value's type.
    pub fn zeros(self, shape: impl List<'c>) -> Self {
        self.number(0).expand(shape)
    }

    /// The part from `starts` up to `ends` along `axes`.
    pub fn slice(self, axes: impl List<'c>, starts: impl List<'c>, ends: impl List<'c>) -> Self {
        self.slice_by(axes, starts, ends, [0; 0])
    }

    /// A [slice](Self::slice) that takes `steps`.
    pub fn slice_by(
        self,
        axes: impl List<'c>,
        starts: impl List<'c>,
        ends: impl List<'c>,
        steps: impl List<'c>,
    ) -> Self {
        let graph = self.graph;
        let lists = [starts.list(graph), ends.list(graph), axes.list(graph), steps.list(graph)];
        graph.apply(Slice, &[&[self][..], &lists].concat())
    }

    /// Adds `value` at the ends of `axes`, or removes elements. `pads` lists all starts, then all
    /// ends.
    pub fn pad(self, axes: impl List<'c>, pads: impl List<'c>, value: impl Operand<'c>) -> Self {
        let graph = self.graph;
        let inputs = [self, pads.list(graph), value.beside(self), axes.list(graph)];
        graph.apply(Pad(PadMode::Constant), &inputs)
    }

    /// The slices at `indices` along `axis`.
    pub fn gather(self, axis: i64, indices: Self) -> Self {
        self.graph.apply(Gather(axis), &[self, indices])
    }

    /// The slice at one index along `axis`, without that axis.
    pub fn at(self, axis: i64, index: i64) -> Self {
        self.gather(axis, self.graph.scalar(index))
    }

    /// [`ScatterElements`] into this value.
    pub fn scatter(self, axis: i64, indices: Self, updates: Self, combine: Option<Binary>) -> Self {
        self.graph.apply(ScatterElements { axis, combine }, &[self, indices, updates])
    }

    /// 0, 1, 2 and so on, up to this one number.
    pub fn iota(self) -> Self {
        self.graph.apply(Range, &[self.number(0), self, self.number(1)])
    }

    /// This vector, lined up with `axis` of `tensor` for broadcasting.
    pub fn along(self, axis: i64, tensor: Self) -> Self {
        self.reshape((self.shape(), tensor.dims_after(axis).min(1).max(1)))
    }

    /// The coordinate of each element on `axis`, ready to broadcast against this value.
    pub fn positions(self, axis: i64) -> Self {
        self.dim(axis).iota().along(axis, self)
    }
}

/// The axis after `axis`, as the end of a range.
fn after(axis: i64) -> i64 {
    if axis == -1 { i64::MAX } else { axis.saturating_add(1) }
}
