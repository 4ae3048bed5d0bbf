//! Activations and their gradients. `x` is the input, `y` the result, and `dy` its gradient.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use stepwell_components::{Result, ensure};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Lane, Softmax, SplitPart, Unary};

use super::{Node, Table, span};

const SELU_SCALE: f64 = 1.050_700_987_355_480_5;
const SELU_ALPHA: f64 = 1.673_263_242_354_377_2;
/// The factor inside the sigmoid that approximates GELU.
const FAST_GELU: f64 = 1.702;

pub(super) fn register(table: &mut Table<'_>) {
    for (names, op) in [
        ("ReLU", Unary::Relu),
        ("ReLU6", Unary::Clip(0.0, 6.0)),
        ("Sigmoid", Unary::Sigmoid),
        ("Tanh", Unary::Tanh),
        ("SiLU", Unary::Silu),
        ("GeLU", Unary::GeluTanh),
        ("Softplus", Unary::Softplus),
        ("HSwish", Unary::HardSwish),
        ("HSigmoid", Unary::HardSigmoid(1.0 / 6.0, 0.5)),
    ] {
        table.one(names, move |node| Ok(node.operand(0)?.apply(op)));
    }
    table.in_place("ReLU Sigmoid Tanh SiLU");
    piecewise(table);
    smooth(table);
    table
        .one("Softmax", |node| softmax(node, false))
        .one("LogSoftmax LogSoftmaxExt", |node| softmax(node, true))
        .one("SoftmaxBackward", |node| {
            let [dy, y] = node.operands()?;
            Ok((dy - (dy * y).sum(node.int(2)?)) * y)
        })
        .one("LogSoftmaxGrad", |node| {
            let [y, dy] = node.operands()?;
            Ok(dy - y.exp() * dy.sum(node.int((2, "axis"))?))
        })
        .one("GLU", |node| halves(node, 0).map(|[value, gate]| value * sigmoid(gate)))
        .one("GluGrad", |node| {
            let (dy, [value, gate]) = (node.operand(0)?, halves(node, 1)?);
            let gate = sigmoid(gate);
            let parts = [dy * gate, dy * value * gate * (1.0 - gate)];
            Ok(node.graph.concat(node.int((2, "axis"))?, &parts))
        });
}

fn piecewise(table: &mut Table<'_>) {
    table
        .binary("ReluGrad", |dy, y| dy * step(y))
        .binary("ReLU6Grad", |dy, x| dy * between(x, 0.0, 6.0))
        .binary("HSigmoidGrad", |dy, x| dy * between(x, -3.0, 3.0) / 6.0)
        .binary("HSwishGrad", |dy, x| {
            dy * (between(x, -3.0, 3.0) * (x / 3.0 + 0.5) + 1.0 - step(3.0 - x))
        })
        .one("HardtanhGrad", |node| {
            Ok(node.operand(0)? * between(node.operand(1)?, node.float(2)?, node.float(3)?))
        })
        .one("LeakyReLUExt", |node| {
            Ok(node.operand(0)?.apply(Unary::LeakyRelu(node.float(1)? as f32)))
        })
        .one("LeakyReLUGradExt", |node| node.operands().map(|[dy, x, slope]| dy * leak(x, slope)))
        .one("PReLU", |node| {
            let x = node.operand(0)?;
            Ok(x.max(0) + x.min(0) * slopes(node, 1, x)?)
        })
        .many("PReLUGrad", |node| {
            let [dy, x] = node.operands()?;
            let mut others = span(0, node.rank(1)?);
            if node.sizes(2)?.iter().any(|&size| size != 1) {
                others.retain(|&axis| axis != 1);
            }
            let by_slope = (dy * x.min(0)).sum(&others[..]).reshape(node.shape(2)?);
            Ok(vec![dy * leak(x, slopes(node, 2, x)?), by_slope])
        })
        .one("Threshold", |node| {
            node.operands().map(|[x, least, value]| x.when(x.greater(least), value))
        })
        .one("ThresholdGrad", |node| node.operands().map(|[dy, x, least]| dy * step(x - least)))
        .one("SoftShrink", |node| node.operands().map(|[x, gap]| x - x.max(-gap).min(gap)))
        .one("HShrink", |node| node.operands().map(|[x, gap]| x * step(x.abs() - gap)))
        .one("SoftShrinkGrad HShrinkGrad", |node| {
            node.operands().map(|[dy, x, gap]| dy * step(x.abs() - gap))
        });
}

fn smooth(table: &mut Table<'_>) {
    table
        .binary("SigmoidGrad", |y, dy| dy * y * (1.0 - y))
        .binary("TanhGrad", |y, dy| dy * (1.0 - y.square()))
        .binary("SiLUGrad", |dy, x| dy * silu_slope(x))
        .unary("FastGeLU", |x| x * sigmoid(x * FAST_GELU))
        .binary("FastGeLUGrad", |dy, x| dy * silu_slope(x * FAST_GELU))
        .binary("GeLUGrad", |dy, x| dy * gelu_slope(x, true))
        .one("GeluExt", |node| {
            Ok(node.operand(0)?.apply(if is_approximate(node, 1)? {
                Unary::GeluTanh
            } else {
                Unary::Gelu
            }))
        })
        .one("GeluGradExt", |node| {
            Ok(node.operand(0)? * gelu_slope(node.operand(1)?, is_approximate(node, 2)?))
        })
        .binary("SoftplusGrad", |dy, x| dy * sigmoid(x))
        .one("SoftplusExt", |node| {
            node.operands().map(|[x, beta, limit]| {
                x.when((x * beta).greater(limit), softplus(x * beta) / beta)
            })
        })
        .one("SoftplusGradExt", |node| {
            node.operands()
                .map(|[dy, x, beta, limit]| dy * sigmoid(x * beta).max(step(x * beta - limit)))
        })
        .many("LogSigmoid", |node| node.operand(0).map(|x| vec![-softplus(-x), x]))
        .binary("LogSigmoidGrad", |dy, x| dy * sigmoid(-x))
        .unary("Softsign", |x| x / (x.abs() + 1.0))
        .unary("Mish MishExt", |x| x * softplus(x).tanh())
        .binary("MishGradExt", |dy, x| {
            let gate = softplus(x).tanh();
            dy * (gate + x * sigmoid(x) * (1.0 - gate.square()))
        })
        .one("Elu EluExt", |node| Ok(elu(node.operand(0)?, node.float_or((1, "alpha"), 1.0)?)))
        .binary("EluGrad", |dy, y| dy * (y.min(0) + 1.0))
        .one("EluGradExt", |node| {
            let [dy, x, alpha] = node.operands()?;
            let is_result = node.flag(3)?;
            Ok(dy * leak(x, if is_result { x + alpha } else { x.min(0).exp() * alpha }))
        })
        .one("CeLU", |node| {
            let alpha = node.float_or((1, "alpha"), 1.0)?;
            node.operand(0).map(|x| x.max(0) + ((x.min(0) / alpha).exp() - 1.0) * alpha)
        })
        .unary("SeLU SeLUExt", |x| elu(x, SELU_ALPHA) * SELU_SCALE)
        .binary("SeluGrad", |dy, y| dy * leak(y, y / SELU_SCALE + SELU_ALPHA) * SELU_SCALE);
}

/// 1 where `x` is over 0, and else 0. Unlike a comparison, it joins a chain of arithmetic.
pub(super) fn step(x: Expr<'_>) -> Expr<'_> {
    x.apply(Unary::Relu).apply(Unary::Sign)
}

fn between(x: Expr<'_>, low: f64, high: f64) -> Expr<'_> {
    step((x - low).min(high - x))
}

/// 1 where `x` is over 0, and else `slope`.
fn leak<'c>(x: Expr<'c>, slope: Expr<'c>) -> Expr<'c> {
    step(x) + (1.0 - step(x)) * slope
}

pub(super) fn sigmoid(x: Expr<'_>) -> Expr<'_> {
    x.apply(Unary::Sigmoid)
}

pub(super) fn softplus(x: Expr<'_>) -> Expr<'_> {
    x.apply(Unary::Softplus)
}

fn elu(x: Expr<'_>, alpha: f64) -> Expr<'_> {
    x.max(0) + (x.min(0).exp() - 1.0) * alpha
}

fn silu_slope(x: Expr<'_>) -> Expr<'_> {
    let gate = sigmoid(x);
    gate * (1.0 + x * (1.0 - gate))
}

fn is_approximate(node: &Node<'_>, position: usize) -> Result<bool> {
    Ok(node.option(position, &["none", "tanh"])? == "tanh")
}

fn gelu_slope(x: Expr<'_>, is_approximate: bool) -> Expr<'_> {
    const SQRT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    const CUBIC: f64 = 0.044_715;
    let square = x.square();
    let (curve, slope) = if is_approximate {
        let curve = (x * (square * CUBIC + 1.0) * SQRT_2_OVER_PI).tanh();
        (curve, (1.0 - curve.square()) * (square * (3.0 * CUBIC) + 1.0))
    } else {
        ((x * FRAC_1_SQRT_2).apply(Unary::Erf), (square * -0.5).exp())
    };
    (curve + 1.0 + x * slope * SQRT_2_OVER_PI) * 0.5
}

/// One slope, or one for each channel of `x`.
fn slopes<'c>(node: &Node<'c>, position: usize, x: Expr<'c>) -> Result<Expr<'c>> {
    let slopes = node.operand(position)?.flatten();
    Ok(if node.rank(0)? > 2 { slopes.along(1, x) } else { slopes })
}

fn softmax<'c>(node: &Node<'c>, log: bool) -> Result<Expr<'c>> {
    ensure!(node.has((1, "axis")), Unsupported, "a softmax with no axis is not supported");
    Ok(node.operand(0)?.apply(Softmax { lane: Lane::Along(node.int((1, "axis"))?), log }))
}

/// The halves of the input at `position`, along the axis that follows it.
fn halves<'c>(node: &Node<'c>, position: usize) -> Result<[Expr<'c>; 2]> {
    let (x, axis) = (node.operand(position)?, node.int((position + 1, "axis"))?);
    Ok([0, 1].map(|index| x.apply(SplitPart { axis, index, parts: 2 })))
}
