//! Writes an operator as a formula over others.
//!
//! ```
//! use stepwell_components::DType;
//! use stepwell_graph::GraphBuilder;
//!
//! let mut builder = GraphBuilder::new();
//! let x = builder.input("x", DType::F32, ["rows", "columns"]);
//! let softsign = builder.compose(|graph| {
//!     let x = graph.value(x);
//!     Ok((x / (x.abs() + 1.0)).reshape((x.dim(0), 1, x.dim(1))).id())
//! })?;
//! # Ok::<(), stepwell_components::Error>(())
//! ```
//!
//! No shape is known while a graph is built. Sizes are tensors too, and arithmetic on them runs
//! when a plan is made.

mod arithmetic;
mod shapes;

use std::cell::RefCell;
use std::ops::RangeInclusive;

pub use arithmetic::Operand;
pub use shapes::List;
use stepwell_components::op::Op;
use stepwell_components::{DType, Element, Error, Result, Tensor};

use crate::ops::Require;
use crate::{GraphBuilder, LoopResults, ValueId};

/// A graph that [expressions](Expr) add to.
///
/// Expressions cannot fail, so that they nest. The first error is kept, and is the result of
/// [`GraphBuilder::compose`].
#[derive(Debug)]
pub struct Composer {
    builder: RefCell<GraphBuilder>,
    failure: RefCell<Option<Error>>,
}

/// A value of a [`Composer`]'s graph. Its operators and methods add nodes.
#[derive(Clone, Copy, Debug)]
pub struct Expr<'c> {
    graph: &'c Composer,
    id: ValueId,
}

impl GraphBuilder {
    /// Adds the nodes that `write` spells out.
    pub fn compose<T>(&mut self, write: impl FnOnce(&Composer) -> Result<T>) -> Result<T> {
        let builder = RefCell::new(std::mem::take(self));
        let composer = Composer { builder, failure: RefCell::default() };
        let result = write(&composer);
        *self = composer.builder.into_inner();
        composer.failure.into_inner().map_or(result, Err)
    }
}

/// The values that `exprs` stand for.
pub fn ids(exprs: &[Expr<'_>]) -> Vec<ValueId> {
    exprs.iter().map(|expr| expr.id).collect()
}

impl Composer {
    /// A value that the graph has already.
    pub fn value(&self, id: ValueId) -> Expr<'_> {
        Expr { graph: self, id }
    }

    /// Uses the builder directly. `build` must not use this composer.
    pub fn with_builder<T>(&self, build: impl FnOnce(&mut GraphBuilder) -> T) -> T {
        build(&mut self.builder.borrow_mut())
    }

    /// A constant.
    pub fn constant(&self, tensor: Tensor) -> Expr<'_> {
        self.value(self.with_builder(|builder| builder.constant(tensor)))
    }

    /// A constant of rank 0.
    pub fn scalar<T: Element>(&self, value: T) -> Expr<'_> {
        self.constant(Tensor::scalar(value))
    }

    /// The first output of `op`.
    pub fn apply(&self, op: impl Into<Op>, inputs: &[Expr<'_>]) -> Expr<'_> {
        self.add(op.into(), inputs)
    }

    fn add(&self, op: Op, inputs: &[Expr<'_>]) -> Expr<'_> {
        let result = self.with_builder(|builder| builder.apply(op, &ids(inputs)));
        self.settle(result.map(|id| vec![id]), 1)[0]
    }

    /// The `count` results, or stand-ins for them once the error is noted.
    fn settle(&self, result: Result<Vec<ValueId>>, count: usize) -> Vec<Expr<'_>> {
        match result {
            Ok(results) => results.into_iter().map(|id| self.value(id)).collect(),
            Err(error) => {
                self.failure.borrow_mut().get_or_insert(error);
                vec![self.scalar(0i64); count]
            }
        }
    }

    /// Runs `write` on `builder`, which is this composer's own, lent out to open a scope.
    fn resume<T>(&self, builder: &mut GraphBuilder, write: impl FnOnce() -> T) -> T {
        std::mem::swap(builder, &mut self.builder.borrow_mut());
        let result = write();
        std::mem::swap(builder, &mut self.builder.borrow_mut());
        result
    }

    /// The result of the side that `condition` picks. On a condition that comes from shapes, this
    /// costs a step nothing.
    pub fn branch<'c>(
        &'c self,
        condition: Expr<'c>,
        mut side: impl FnMut(bool) -> Expr<'c>,
    ) -> Expr<'c> {
        let mut builder = self.builder.take();
        let result = builder
            .branch(condition.id, |builder, when| Ok(vec![self.resume(builder, || side(when).id)]));
        self.builder.replace(builder);
        self.settle(result, 1)[0]
    }

    /// Runs `body` `trips` times. It takes the iteration number and the carried values, and gives
    /// their next values and those to stack. Returns the last of the first, and the stacks.
    pub fn repeat<'c, const CARRIED: usize, const STACKED: usize>(
        &'c self,
        trips: Expr<'c>,
        initial: [Expr<'c>; CARRIED],
        body: impl FnOnce(Expr<'c>, [Expr<'c>; CARRIED]) -> ([Expr<'c>; CARRIED], [Expr<'c>; STACKED]),
    ) -> ([Expr<'c>; CARRIED], [Expr<'c>; STACKED]) {
        let mut builder = self.builder.take();
        let result = builder.repeat(trips.id, None, &ids(&initial), |builder, given| {
            let carried = std::array::from_fn(|index| self.value(given.carried[index]));
            let (next, stacked) =
                self.resume(builder, || body(self.value(given.iteration), carried));
            let scanned = stacked.iter().map(|value| (value.id, Vec::new())).collect();
            Ok(LoopResults { again: None, carried: ids(&next), scanned })
        });
        self.builder.replace(builder);
        let results = self.settle(result, CARRIED + STACKED);
        (std::array::from_fn(|at| results[at]), std::array::from_fn(|at| results[CARRIED + at]))
    }
}

impl<'c> Expr<'c> {
    /// The value in the graph.
    pub fn id(self) -> ValueId {
        self.id
    }

    /// The graph that it is in.
    pub fn graph(self) -> &'c Composer {
        self.graph
    }

    /// The element type.
    pub fn dtype(self) -> DType {
        self.graph.builder.borrow().graph().value(self.id).dtype
    }

    /// The result of `op` on this value alone.
    pub fn apply(self, op: impl Into<Op>) -> Self {
        self.graph.apply(op, &[self])
    }

    /// A copy of this value, which fails the step unless all of `condition` holds.
    pub fn require(self, condition: Self, failure: &'static str) -> Self {
        self.graph.apply(Require(failure), &[self, condition])
    }

    /// What `write` gives for this value's rank, which must be one of `ranks`.
    pub fn by_rank(self, ranks: RangeInclusive<i64>, write: &dyn Fn(i64) -> Self) -> Self {
        let (least, most) = ranks.into_inner();
        let rank = self.rank();
        let known = rank.within(least, most + 1);
        rank.require(known, "the rank of an input is not supported").choose(least, most, write)
    }

    /// What `write` gives for this number, which is from `least` to `most`.
    fn choose(self, least: i64, most: i64, write: &dyn Fn(i64) -> Self) -> Self {
        if least >= most {
            return write(least);
        }
        self.graph.branch(self.equal(least), |when| {
            if when { write(least) } else { self.choose(least + 1, most, write) }
        })
    }
}
