//! Elementwise operators and reductions.

use stepwell_components::{DType, Minifloat, Result, Rounding, bail};
use stepwell_graph::ValueId;
use stepwell_graph::ops::{
    ArgExtreme, Binary, Cast, Compare, CumSum, Narrow, Reduce, ReduceAxes, Reduction, Unary, Where,
};

use super::{Node, Table};
use crate::onnx::node::required;
use crate::onnx::tensor::dtype;

pub(super) fn register(table: &mut Table<'_>) {
    use Unary::{Abs, Ceil, Cos, Erf, Exp, Floor, Log, Neg, Reciprocal, Relu, Round};
    use Unary::{Sigmoid, Sign, Sin, Softplus, Sqrt, Tanh};
    for op in [
        Abs, Ceil, Cos, Erf, Exp, Floor, Log, Neg, Reciprocal, Relu, Round, Sigmoid, Sign, Sin,
        Softplus, Sqrt, Tanh,
    ] {
        table.one(&format!("{op:?}"), move |node| node.forward(op));
    }
    for op in [Binary::Add, Binary::Sub, Binary::Mul, Binary::Div] {
        table.one(&format!("{op:?}"), move |node| node.forward(op));
    }
    for (name, op) in [
        ("Sum", Binary::Add),
        ("Max", Binary::Max),
        ("Min", Binary::Min),
        ("Or", Binary::Max),
        ("And", Binary::Min),
    ] {
        table.one(name, move |node| fold(node, op));
    }
    for (name, op) in [
        ("Equal", Compare::Equal),
        ("Xor", Compare::NotEqual),
        ("Less", Compare::Less),
        ("LessOrEqual", Compare::LessOrEqual),
    ] {
        table.one(name, move |node| node.forward(op));
    }
    for (name, op) in [("Greater", Compare::Less), ("GreaterOrEqual", Compare::LessOrEqual)] {
        table.one(name, move |node| node.apply(op, &[node.input(1)?, node.input(0)?]));
    }
    table
        .one("Mod", |node| {
            node.forward(if node.flag("fmod", false)? { Binary::Fmod } else { Binary::Mod })
        })
        .one("Pow", pow)
        .one("Not", |node| {
            let no = node.builder.scalar(false);
            node.apply(Compare::Equal, &[node.input(0)?, no])
        })
        .one("IsNaN", |node| node.apply(Compare::NotEqual, &[node.input(0)?; 2]))
        .one("Where", |node| node.forward(Where))
        .one("Clip", clip)
        .one("Cast", |node| convert(node, dtype(required("to", node.int("to")?)?)?))
        .one("CastLike", |node| convert(node, node.dtype(node.input(1)?)));
    register_activations(table);
    register_reductions(table);
}

fn register_activations(table: &mut Table<'_>) {
    table
        .one("LeakyRelu", |node| {
            node.forward(Unary::LeakyRelu(node.float("alpha")?.unwrap_or(0.01)))
        })
        .one("HardSigmoid", |node| {
            node.forward(Unary::HardSigmoid(
                node.float("alpha")?.unwrap_or(0.2),
                node.float("beta")?.unwrap_or(0.5),
            ))
        })
        .one("HardSwish", |node| node.forward(Unary::HardSwish))
        .one("Gelu", |node| match node.text("approximate")?.unwrap_or("none") {
            "none" => node.forward(Unary::Gelu),
            "tanh" => node.forward(Unary::GeluTanh),
            other => bail!(Format, "'{other}' is not an approximation"),
        })
        .one("PRelu", |node| {
            let x = node.input(0)?;
            let (zero, positive) = (node.number(0.0, x)?, node.apply(Unary::Relu, &[x])?);
            let negative = node.apply(Binary::Min, &[x, zero])?;
            let sloped = node.apply(Binary::Mul, &[negative, node.input(1)?])?;
            node.apply(Binary::Add, &[positive, sloped])
        });
}

fn register_reductions(table: &mut Table<'_>) {
    for reduction in
        [Reduction::Sum, Reduction::Mean, Reduction::Prod, Reduction::Max, Reduction::Min]
    {
        let axes_since = if reduction == Reduction::Sum { 13 } else { 18 };
        table.one(&format!("Reduce{reduction:?}"), move |node| {
            reduce(node, node.input(0)?, reduction, axes_since)
        });
    }
    for (name, largest) in [("ArgMax", true), ("ArgMin", false)] {
        table.one(name, move |node| {
            let (axis, keep_dims) = (node.int("axis")?.unwrap_or(0), node.flag("keepdims", true)?);
            node.forward(ArgExtreme {
                largest,
                axis,
                keep_dims,
                last: node.flag("select_last_index", false)?,
            })
        });
    }
    table
        .one("ReduceL2", |node| {
            let squares = node.apply(Unary::Square, &[node.input(0)?])?;
            let sum = reduce(node, squares, Reduction::Sum, 18)?;
            node.apply(Unary::Sqrt, &[sum])
        })
        .one("CumSum", |node| {
            node.forward(CumSum {
                exclusive: node.flag("exclusive", false)?,
                reverse: node.flag("reverse", false)?,
            })
        });
}

fn fold(node: Node<'_, '_, '_>, op: Binary) -> Result<ValueId> {
    node.inputs_from(1)?
        .into_iter()
        .try_fold(node.input(0)?, |result, next| node.apply(op, &[result, next]))
}

/// The exponent may have another type than the base.
fn pow(node: Node<'_, '_, '_>) -> Result<ValueId> {
    let (base, exponent) = (node.input(0)?, node.input(1)?);
    let result = node.dtype(base);
    let working =
        if !result.is_float() && node.dtype(exponent).is_float() { DType::F64 } else { result };
    let operands = [node.cast(base, working)?, node.cast(exponent, working)?];
    let power = node.apply(Binary::Pow, &operands)?;
    node.cast(power, result)
}

fn clip(node: Node<'_, '_, '_>) -> Result<ValueId> {
    let mut value = node.input(0)?;
    for (index, name, op) in [(1, "min", Binary::Max), (2, "max", Binary::Min)] {
        let bound = match node.opset() {
            ..11 => node.float(name)?.map(|bound| node.number(bound, value)).transpose()?,
            _ => node.optional(index),
        };
        if let Some(bound) = bound {
            value = node.apply(op, &[value, bound])?;
        }
    }
    Ok(value)
}

fn convert(node: Node<'_, '_, '_>, to: DType) -> Result<ValueId> {
    let (input, saturate) = (node.input(0)?, node.flag("saturate", true)?);
    let rounding = match node.text("round_mode")?.unwrap_or("up") {
        "up" => Rounding::Up,
        "down" => Rounding::Down,
        "nearest" => Rounding::Nearest,
        other => bail!(Format, "'{other}' is not a way to round"),
    };
    match Minifloat::of(to) {
        Some(_) => node.apply(Narrow { to, saturate, rounding }, &[input]),
        None => node.apply(Cast(to), &[input]),
    }
}

fn reduce(
    node: Node<'_, '_, '_>,
    data: ValueId,
    reduction: Reduction,
    axes_since: i64,
) -> Result<ValueId> {
    let axes = if node.flag("noop_with_empty_axes", false)? {
        ReduceAxes::Listed
    } else {
        ReduceAxes::ListedOrAll
    };
    let op = Reduce { reduction, axes, keep_dims: node.flag("keepdims", true)? };
    let inputs: Vec<ValueId> =
        [data].into_iter().chain(node.list("axes", axes_since, 1)?).collect();
    node.apply(op, &inputs)
}
