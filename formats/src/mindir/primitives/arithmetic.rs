//! Elementwise arithmetic and logic, on tensors and on plain numbers.

use std::f64::consts::{LN_2, LN_10};

use stepwell_components::{DType, Result, ensure};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Binary, Compare, Unary};

use super::{Node, Table};

pub(super) fn register(table: &mut Table<'_>) {
    functions(table);
    operators(table);
    logic(table);
    table
        .in_place("AddExt SubExt SubScalar Mul Muls Div Divs Exp Log Floor ClampScalar ClampTensor")
        .in_place("MaskedFillScalar")
        .in_place_as("InplaceAddsExt", "AddScalar")
        .in_place_as("InplaceMaskedFillTensor", "MaskedFill")
        .in_place_as("AssignAdd", "Add")
        .in_place_as("AssignSub", "Sub")
        .one("Assign InplaceCopy InplaceFillScalar InplaceFillTensor", |node| {
            let (value, is_whole) = (node.operand(1)?, node.sizes(0).ok() == node.sizes(1).ok());
            let spread = || {
                Ok::<_, stepwell_components::Error>(
                    value.expand(node.shape(0)?).reshape(node.shape(0)?),
                )
            };
            node.write(0, if is_whole { value } else { spread()? })
        })
        .one("InplaceZero", |node| node.write(0, node.operand(0)?.zeros(node.shape(0)?)));
}

fn functions(table: &mut Table<'_>) {
    for (names, op) in [
        ("Abs", Unary::Abs),
        ("Neg ScalarUsub", Unary::Neg),
        ("Sign", Unary::Sign),
        ("Square", Unary::Square),
        ("Sqrt", Unary::Sqrt),
        ("Reciprocal Inv", Unary::Reciprocal),
        ("Exp", Unary::Exp),
        ("Log", Unary::Log),
        ("Erf", Unary::Erf),
        ("Sin", Unary::Sin),
        ("Cos", Unary::Cos),
        ("Tan", Unary::Tan),
        ("Asin AsinExt", Unary::Asin),
        ("ACos AcosExt", Unary::Acos),
        ("Atan AtanExt", Unary::Atan),
        ("Sinh", Unary::Sinh),
        ("Cosh", Unary::Cosh),
        ("Floor", Unary::Floor),
        ("Ceil", Unary::Ceil),
    ] {
        table.one(names, move |node| Ok(node.operand(0)?.apply(op)));
    }
    table
        .unary(
            "Cast ScalarCast ScalarToTensor Identity StopGradient TensorMove Clone Contiguous",
            |x| x,
        )
        .one("TensorToScalar ScalarBool", |node| node.scalar(0))
        .unary("Rsqrt", |x| 1.0 / x.sqrt())
        .unary("Log2", |x| x.log() / LN_2)
        .unary("Log10", |x| x.log() / LN_10)
        // In `f64`, so that they stay precise where the result is tiny.
        .unary("Log1p", |x| (x.cast(DType::F64) + 1.0).log())
        .unary("Expm1", |x| x.cast(DType::F64).exp() - 1.0)
        .unary("Erfc", |x| 1.0 - x.cast(DType::F64).apply(Unary::Erf))
        .unary("Trunc", truncate)
        .one("Round", |node| {
            ensure!(!node.flag(1)?, Unsupported, "rounding to decimals is not supported");
            Ok(node.operand(0)?.round())
        })
        .binary("AbsGrad", |x, dy| dy * x.apply(Unary::Sign))
        .binary("SqrtGrad", |y, dy| dy * 0.5 / y)
        .binary("RsqrtGrad", |y, dy| dy * y.square() * y * -0.5)
        .binary("ReciprocalGrad InvGrad", |y, dy| -dy * y.square())
        .binary("AsinGrad", |x, dy| dy / (1.0 - x.square()).sqrt())
        .binary("ACosGrad", |x, dy| -dy / (1.0 - x.square()).sqrt())
        .binary("AtanGrad", |x, dy| dy / (1.0 + x.square()));
}

fn operators(table: &mut Table<'_>) {
    for (names, op) in [
        ("Div Divs RealDiv ScalarDiv", Binary::Div),
        ("Sub ScalarSub", Binary::Sub),
        ("Pow PowTensorScalar PowScalarTensor ScalarPow", Binary::Pow),
        ("FloorMod RemainderTensorScalar RemainderTensorTensor ScalarMod", Binary::Mod),
        ("Mod FmodScalar FmodTensor", Binary::Fmod),
        ("BitwiseAnd BitwiseAndTensor BitwiseAndScalar", Binary::BitAnd),
        ("BitwiseOr BitwiseOrTensor BitwiseOrScalar", Binary::BitOr),
        ("Maximum LogicalOr ScalarMax", Binary::Max),
        ("Minimum LogicalAnd ScalarMin", Binary::Min),
    ] {
        table.one(names, move |node| node.operands().map(|[a, b]| a.binary(op, b)));
    }
    table
        .binary("Add ScalarAdd", |a, b| if a.dtype() == DType::Bool { a.max(b) } else { a + b })
        .binary(
            "Mul Muls ScalarMul",
            |a, b| if a.dtype() == DType::Bool { a.min(b) } else { a * b },
        )
        .one("AddExt AddScalar", |node| Ok(node.operand(0)? + scaled(node, node.operand(1)?, 2)?))
        .one("SubExt SubScalar", |node| Ok(node.operand(0)? - scaled(node, node.operand(1)?, 2)?))
        .binary("FloorDiv FloorDivScalar ScalarFloorDiv", floor_divide)
        .one("DivMod DivMods", |node| {
            let [a, b] = node.operands()?;
            Ok(match node.option(2, &["none", "trunc", "floor"])? {
                "floor" => floor_divide(a, b),
                "trunc" => truncate(a / b),
                _ => a / b,
            })
        })
        .binary("DivNoNan", |a, b| a.number(0).when(!b, a / b))
        .binary("Xlogy", |a, b| a.number(0).when(!a, a * b.log()))
        .binary("SquaredDifference", |a, b| (a - b).square())
        .one("Lerp LerpScalar", |node| node.operands().map(|[a, b, weight]| a + weight * (b - a)))
        .one("Addcmul AddcmulExt", |node| node.operands().map(|[x, a, b, scale]| x + scale * a * b))
        .one("Addcdiv AddcdivExt", |node| node.operands().map(|[x, a, b, scale]| x + scale * a / b))
        .one("AddN", |node| {
            let terms = node.tensors(0)?;
            Ok(terms[1..].iter().fold(terms[0], |sum, &term| sum + term))
        })
        .one("ClampScalar ClampTensor ClipByValue Hardtanh", |node| {
            let x = node.operand(0)?;
            let x = node.optional(1)?.map_or(x, |least| x.max(least));
            Ok(node.optional(2)?.map_or(x, |most| x.min(most)))
        });
}

fn logic(table: &mut Table<'_>) {
    for (names, op, is_reversed) in [
        ("Equal EqScalar ScalarEq", Compare::Equal, false),
        ("NotEqual NeScalar ScalarNe LogicalXor", Compare::NotEqual, false),
        ("Less LessScalar ScalarLt", Compare::Less, false),
        ("LessEqual ScalarLe", Compare::LessOrEqual, false),
        ("Greater ScalarGt", Compare::Less, true),
        ("GreaterEqual GreaterEqualScalar ScalarGe", Compare::LessOrEqual, true),
    ] {
        table.one(names, move |node| {
            let [a, b] = if is_reversed { [1, 0] } else { [0, 1] };
            let dtype = common_type(node)?;
            Ok(node.graph.apply(op, &[node.tensor_as(a, dtype)?, node.tensor_as(b, dtype)?]))
        });
    }
    table
        .unary("LogicalNot BoolNot", |x| !x)
        .one("IsNan", |node| node.tensor(0).map(|x| !x.equal(x)))
        .one("IsInf", |node| Ok(magnitude(node)?.equal(f64::INFINITY)))
        .one("IsFinite", |node| Ok(magnitude(node)?.less(f64::INFINITY)))
        .one("Select", |node| {
            Ok(node.operand(1)?.when(node.tensor_as(0, DType::Bool)?, node.operand(2)?))
        })
        .one("MaskedFill MaskedFillScalar", |node| {
            Ok(node.operand(2)?.when(node.tensor_as(1, DType::Bool)?, node.operand(0)?))
        });
}

/// `x`, times the input at `position`, which is nearly always 1.
pub(super) fn scaled<'c>(node: &Node<'c>, x: Expr<'c>, position: usize) -> Result<Expr<'c>> {
    let is_one = node.float_or(position, 1.0).is_ok_and(|factor| factor == 1.0);
    Ok(if is_one { x } else { x * node.operand(position)? })
}

fn truncate(x: Expr<'_>) -> Expr<'_> {
    if x.dtype().is_float() { x.abs().floor() * x.apply(Unary::Sign) } else { x }
}

fn floor_divide<'c>(a: Expr<'c>, b: Expr<'c>) -> Expr<'c> {
    if a.dtype().is_float() { (a / b).floor() } else { (a - a % b) / b }
}

fn magnitude<'c>(node: &Node<'c>) -> Result<Expr<'c>> {
    let x = node.tensor(0)?;
    Ok(if x.dtype().is_float() { x } else { x.cast(DType::F32) }.abs())
}

/// The type in which two operands are compared. A plain number takes that of a tensor, unless only
/// the number is a float.
fn common_type(node: &Node<'_>) -> Result<DType> {
    let order = |position: usize| {
        let dtype = node.tensor(position)?.dtype();
        let is_tensor = !node.is_number(position);
        Ok::<_, stepwell_components::Error>((
            (dtype.is_float(), dtype != DType::Bool, is_tensor, dtype.size()),
            dtype,
        ))
    };
    Ok(std::cmp::max_by_key(order(0)?, order(1)?, |&(order, _)| order).1)
}
