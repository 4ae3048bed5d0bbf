//! Elementwise expressions, as a kernel of their own or as the tail of another.

use std::fmt::Write;

use stepwell_components::op::Operator;
use stepwell_components::{DType, Dims, Result};
use stepwell_graph::ops::{Binary, Link, Term, Unary};

use super::{THREADS, blocks_for};
use crate::recipe::{Args, Recipe, Region, Walk};
use crate::source::Source;

/// The body of `formula` in `formula.cuh`. Operand 0 is the result, and the inputs follow.
#[derive(Clone)]
pub(super) struct Formula {
    result: DType,
    inputs: usize,
    body: String,
    checks: bool,
}

/// Reads input number `input`.
pub(super) fn read(dtype: DType, input: usize) -> String {
    format!("here.read<{dtype}>({})", input + 1)
}

fn literal(number: f32) -> String {
    format!("__uint_as_float({:#x})", number.to_bits())
}

impl Formula {
    pub(super) fn new(result: DType, inputs: usize, expression: &str) -> Self {
        Self { result, inputs, body: format!("return {expression};"), checks: false }
    }

    /// The same, for one that may report a fault.
    pub(super) fn checking(self) -> Self {
        Self { checks: true, ..self }
    }

    /// A tail that changes nothing.
    pub(super) fn unchanged(dtype: DType) -> Self {
        Self::new(dtype, 0, "head")
    }

    /// `links` on so many `inputs`. If it `is_tail`, the first of those is no operand.
    pub(super) fn chain(dtype: DType, links: &[Link], inputs: usize, is_tail: bool) -> Self {
        let (mut body, mut checks) = (String::new(), false);
        for input in 0..inputs {
            let own = input.checked_sub(is_tail.into());
            let _ = write!(
                body,
                "auto x{input} = {}; ",
                own.map_or("head".into(), |own| read(dtype, own))
            );
        }
        let name = |term| match term {
            Term::Input(input) => format!("x{input}"),
            Term::Result(link) => format!("y{link}"),
        };
        for (number, &link) in links.iter().enumerate() {
            let call = match link {
                Link::Unary(op, x) => {
                    let attributes = match op {
                        Unary::LeakyRelu(slope) => vec![slope],
                        Unary::HardSigmoid(a, b) | Unary::Clip(a, b) => vec![a, b],
                        _ => Vec::new(),
                    };
                    let arguments =
                        [name(x)].into_iter().chain(attributes.into_iter().map(literal));
                    format!("{}({})", op.name(), Vec::from_iter(arguments).join(", "))
                }
                Link::Binary(op @ (Binary::Div | Binary::Mod | Binary::Fmod), a, b)
                    if dtype.is_integer() =>
                {
                    checks = true;
                    format!("{}({}, here.divisor({}))", op.name(), name(a), name(b))
                }
                Link::Binary(op, a, b) => format!("{}({}, {})", op.name(), name(a), name(b)),
            };
            let _ = write!(body, "auto y{number} = rounded<{dtype}>({call}); ");
        }
        let last = links.len().checked_sub(1).map_or(Term::Input(0), Term::Result);
        let _ = write!(body, "return {};", name(last));
        Self { result: dtype, inputs: inputs - usize::from(is_tail), body, checks }
    }

    /// The kernel that the parts of `text` make, with this formula.
    pub(super) fn within(&self, text: &[&str]) -> Source {
        let Self { result, inputs, body, .. } = self;
        let types = format!("constexpr int OPERANDS = {};\ntypedef {result} Result;\n", inputs + 1);
        let formula = format!(
            "INLINE Wide<Result> formula(const Element& here, Wide<Result> head) {{ {body} }}\n"
        );
        Source::new(&[&[&types, include_str!("formula.cuh"), &formula], text].concat())
    }

    /// The kernel that applies this formula and nothing else.
    pub(super) fn map(&self) -> Map {
        Map { source: self.within(&[include_str!("map.cu")]), checks: self.checks }
    }
}

/// A formula's result and inputs, with the two numbers that some formulas take.
pub(super) struct Operands<'a> {
    pub result: &'a Region,
    pub inputs: &'a [Region],
    pub scalars: [u64; 2],
}

impl<'a> Operands<'a> {
    pub(super) fn new(result: &'a Region, inputs: &'a [Region]) -> Self {
        Self { result, inputs, scalars: [0; 2] }
    }

    /// Adds the `Operands` of `formula.cuh`, whose elements are numbered in the result's order.
    pub(super) fn add_to(&self, args: Args, checks: bool) -> Args {
        let (shape, all) = (&self.result.shape, [self.result].into_iter().chain(self.inputs));
        let strides: Vec<Dims> = all.clone().map(|region| region.spread(shape.len())).collect();
        let args = self.scalars.into_iter().fold(args.fault(checks), Args::bits);
        all.fold(args, Args::pointer).walk(Walk::new(shape, &self.result.order(), &strides))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Map {
    source: Source,
    checks: bool,
}

impl Map {
    pub(super) fn launch(&self, recipe: &mut Recipe<'_, '_>, operands: &Operands<'_>) -> Result {
        let count = operands.result.shape.iter().product();
        let args = operands.add_to(Args::default().numbers([count]), self.checks);
        recipe.launch(self.source, ([blocks_for(count), 1], THREADS), args)
    }
}
