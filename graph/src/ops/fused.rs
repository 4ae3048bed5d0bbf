//! Operators that stand for several.
//!
//! Their shape rules are those of their parts, so fusing never narrows what a graph accepts.

use stepwell_components::op::{DTypes, Op, Operator, Reads, Shapes, TensorInfo, Work};
use stepwell_components::{DType, Result, ensure};

use super::elementwise::infer_broadcast;
use super::rules::{arity, broadcast, float_type, one};
use super::{Binary, Unary};

/// An operand of a [`Link`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Term {
    /// An input of the chain.
    Input(usize),
    /// The result of an earlier link.
    Result(usize),
}

/// One operation of a [`Chain`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    /// A function of one term.
    Unary(Unary, Term),
    /// A function of two.
    Binary(Binary, Term, Term),
}

impl Link {
    /// The operands. A unary link gives its one twice.
    pub fn terms(&self) -> [Term; 2] {
        match *self {
            Self::Unary(_, a) => [a, a],
            Self::Binary(_, a, b) => [a, b],
        }
    }

    /// The same operation on other operands.
    pub fn map(self, mut map: impl FnMut(Term) -> Term) -> Self {
        match self {
            Self::Unary(op, a) => Self::Unary(op, map(a)),
            Self::Binary(op, a, b) => Self::Binary(op, map(a), map(b)),
        }
    }
}

/// Elementwise operations on one type of float, done in one pass. The last link gives the result.
#[derive(Clone, Debug, PartialEq)]
pub struct Chain(pub Vec<Link>);

impl Chain {
    /// The most links in a chain.
    pub const MAX_LINKS: usize = 16;

    /// The most inputs that a chain can have.
    pub const MAX_INPUTS: usize = Self::MAX_LINKS + 1;

    /// The chain that `op` is or stands for, if it is on floats.
    pub fn of(op: &Op) -> Option<Self> {
        let (a, b) = (Term::Input(0), Term::Input(1));
        let unary = op.downcast().map(|&op| Link::Unary(op, a));
        let link = unary.or_else(|| op.downcast().map(|&op| Link::Binary(op, a, b)));
        link.map(|link| Self(vec![link])).or_else(|| op.downcast().cloned())
    }
}

impl Operator for Chain {
    fn name(&self) -> &str {
        "Chain"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 1..=Self::MAX_INPUTS)?;
        let defined = |(position, link): (usize, &Link)| {
            link.terms().iter().all(|term| match *term {
                Term::Input(input) => input < inputs.len(),
                Term::Result(earlier) => earlier < position,
            })
        };
        let sized = (1..=Self::MAX_LINKS).contains(&self.0.len());
        ensure!(sized && self.0.iter().enumerate().all(defined), Invalid, "malformed {self:?}");
        one(float_type(inputs)?)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        infer_broadcast(inputs, outputs)
    }

    fn stays_small(&self) -> bool {
        true
    }
}

/// An operator followed by a chain, which a kernel applies while each result is still in cache.
#[derive(Clone, Debug, PartialEq)]
pub struct Fused {
    /// The first operator. It has one output.
    pub head: Op,
    /// How many of the inputs are the head's. The others are the tail's, from its second on.
    pub head_inputs: usize,
    /// The chain. Its first input is the head's result.
    pub tail: Chain,
}

impl Operator for Fused {
    fn name(&self) -> &str {
        self.head.name()
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, self.head_inputs..=usize::MAX)?;
        let (head, tail) = inputs.split_at(self.head_inputs);
        self.tail.dtypes(&[&self.head.dtypes(head)?, tail].concat())
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let (head, tail) = inputs.split_at(self.head_inputs);
        self.head.infer(head, outputs)?;
        tail.iter().try_for_each(|input| broadcast(&mut outputs[0], input.shape))
    }

    fn reads(&self, input: usize) -> Reads {
        if input < self.head_inputs { self.head.reads(input) } else { Reads::Data }
    }

    fn work(&self, inputs: &[TensorInfo<'_>], outputs: &[TensorInfo<'_>]) -> Work {
        let flops = self.head.work(&inputs[..self.head_inputs], outputs).flops;
        Work { flops, ..Work::traffic(self, inputs, outputs) }
    }
}
