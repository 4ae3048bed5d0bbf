//! Elementwise operators.

use stepwell_components::{DType, Minifloat, Result, Rounding};
use stepwell_graph::ValueId;
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Binary, Cast, Compare, Narrow, Unary, Where};

use super::activations::real;
use super::{Node, Table};
use crate::onnx::node::required;
use crate::onnx::tensor::dtype;

pub(super) fn register(table: &mut Table<'_>) {
    use Unary::{Abs, Acos, Acosh, Asin, Asinh, Atan, Atanh, Ceil, Cos, Cosh, Exp, Expm1, Floor};
    use Unary::{Log, Log1p, Neg, Reciprocal, Relu, Round, Sigmoid, Sign, Sin, Sinh, Softplus};
    use Unary::{Sqrt, Tan, Tanh};
    for op in [
        Abs, Acos, Acosh, Asin, Asinh, Atan, Atanh, Ceil, Cos, Cosh, Exp, Expm1, Floor, Log, Log1p,
        Neg, Reciprocal, Relu, Round, Sigmoid, Sign, Sin, Sinh, Softplus, Sqrt, Tan, Tanh,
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
        .compose("Erf", |node| node.input(0).map(|x| real(x).apply(Unary::Erf).cast(x.dtype())))
        .formula("Mean", |node| {
            let terms = node.given();
            Ok(terms.iter().skip(1).fold(node.input(0)?, |sum, &term| sum + term)
                / terms.len() as i64)
        })
        .compose("Not", |node| Ok(!node.input(0)?))
        .compose("IsNaN", |node| {
            let x = comparable(node.input(0)?);
            Ok(node.graph.apply(Compare::NotEqual, &[x, x]))
        })
        .compose("IsInf", |node| {
            let x = comparable(node.input(0)?);
            // Nothing equals NaN.
            let is = |name, end| {
                node.flag(name, true).map(|on| x.equal(if on { end } else { f64::NAN }))
            };
            Ok(is("detect_negative", f64::NEG_INFINITY)? | is("detect_positive", f64::INFINITY)?)
        })
        .one("Where", |node| node.forward(Where))
        .one("Clip", clip)
        .one("Cast", |node| convert(node, dtype(required("to", node.int("to")?)?)?))
        .one("CastLike", |node| convert(node, node.dtype(node.input(1)?)));
}

fn comparable(x: Expr<'_>) -> Expr<'_> {
    if x.dtype().is_narrow() { x.cast(DType::F32) } else { x }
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
    let working = match (result, node.dtype(exponent)) {
        (base, exponent) if base == exponent => base,
        (base, _) if base.is_half() => DType::F32,
        (base, exponent) if base.is_integer() && exponent.is_float() => DType::F64,
        (base, _) => base,
    };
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
    let ways = [("up", Rounding::Up), ("down", Rounding::Down), ("nearest", Rounding::Nearest)];
    let rounding = node.choice("round_mode", &ways)?;
    match Minifloat::of(to) {
        Some(_) => node.apply(Narrow { to, saturate, rounding }, &[input]),
        None => node.apply(Cast(to), &[input]),
    }
}
