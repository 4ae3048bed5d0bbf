//! Elementwise expressions, as a kernel of their own or as the tail of another.

use std::fmt::Write;

use stepwell_components::op::Operator;
use stepwell_components::{DType, Dims, Result};
use stepwell_graph::ops::{Binary, Link, Term, Unary};

use super::THREADS;
use crate::recipe::{Args, Recipe, Region, Walk};
use crate::source::Source;

/// The body of `formula`: see `formula.cuh`. Operand 0 is the result, and the inputs follow.
#[derive(Clone)]
pub(super) struct Formula {
    result: DType,
    /// Input `n` is called `xn`. One without a type is not read for the formula.
    inputs: Vec<Option<DType>>,
    body: String,
    checks: bool,
}

fn literal(number: f32) -> String {
    format!("__uint_as_float({:#x})", number.to_bits())
}

impl Formula {
    pub(super) fn new(result: DType, inputs: &[Option<DType>], expression: &str) -> Self {
        Self::with_body(result, inputs, format!("return {expression};"))
    }

    pub(super) fn with_body(result: DType, inputs: &[Option<DType>], body: String) -> Self {
        Self { result, inputs: inputs.into(), body, checks: false }
    }

    /// The same, for one that may report a fault.
    pub(super) fn checking(self) -> Self {
        Self { checks: true, ..self }
    }

    /// A tail that changes nothing.
    pub(super) fn unchanged(dtype: DType) -> Self {
        Self::new(dtype, &[], "head")
    }

    /// `links` on so many `inputs`. If it `is_tail`, the first of those is no operand.
    pub(super) fn chain(dtype: DType, links: &[Link], inputs: usize, is_tail: bool) -> Self {
        let (mut body, mut checks) = (String::new(), false);
        let name = |term| match term {
            Term::Input(input) => {
                input.checked_sub(is_tail.into()).map_or("head".into(), |own| format!("x{own}"))
            }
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
        Self {
            result: dtype,
            inputs: vec![Some(dtype); inputs - usize::from(is_tail)],
            body,
            checks,
        }
    }

    /// The kernel that the parts of `text` make, with this formula.
    pub(super) fn within(&self, text: &[&str]) -> Source {
        let Self { result, inputs, body, .. } = self;
        let types =
            format!("constexpr int OPERANDS = {};\ntypedef {result} Result;\n", inputs.len() + 1);
        let read = (0..).zip(inputs).filter_map(|(number, dtype)| Some((number, (*dtype)?)));
        let parameters: String =
            read.clone().map(|(number, dtype)| format!(", Wide<{dtype}> x{number}")).collect();
        let inputs =
            Vec::from_iter(read.map(|(number, dtype)| format!("Input<{dtype}, {}>()", number + 1)))
                .join(", ");
        let formula = format!(
            "INLINE Wide<Result> formula(const Element& here, Wide<Result> head{parameters}) {{ {body} }}\n\
             template <class Use> INLINE void with_inputs(Use use) {{ use({inputs}); }}\n"
        );
        Source::new(
            &[&[&types, include_str!("formula.cuh"), &formula, include_str!("tail.cuh")], text]
                .concat(),
        )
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

    fn all(&self) -> impl Iterator<Item = &Region> {
        [self.result].into_iter().chain(self.inputs)
    }

    /// Numbers the elements in the order of the result.
    fn walk(&self) -> Walk {
        let shape = &self.result.shape;
        let strides: Vec<Dims> = self.all().map(|region| region.spread(shape.len())).collect();
        Walk::new(shape, &self.result.order(), &strides)
    }

    fn add_with(&self, args: Args, checks: bool, walk: Walk) -> Args {
        let args = self.scalars.into_iter().fold(args.fault(checks), Args::bits);
        args.pointers(self.all()).walk(walk)
    }

    /// Adds the `Operands` of a tail.
    pub(super) fn add_to(&self, args: Args) -> Args {
        self.add_with(args, false, self.walk())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Map {
    source: Source,
    checks: bool,
}

impl Map {
    pub(super) fn launch(&self, recipe: &mut Recipe<'_, '_>, operands: &Operands<'_>) -> Result {
        let walk = operands.walk();
        let length = walk.axes.first().map_or(1, |&(size, _)| size);
        let (rows, quads) = (walk.count() / length.max(1), length.div_ceil(4));
        let args = Args::default().numbers([rows, length]).divisor(quads);
        let grid = ([(rows * quads).div_ceil(THREADS), 1], THREADS);
        recipe.launch(self.source, grid, operands.add_with(args, self.checks, walk))
    }
}
