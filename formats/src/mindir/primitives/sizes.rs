//! Arithmetic on shapes, which models with open sizes do as they run. Here it runs with the plan.

use stepwell_components::{Result, bail};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{CountNonZero, NonZero, Reduction};

use super::{Node, Table, span};

pub(super) fn register(table: &mut Table<'_>) {
    table
        .one("Shape TensorShape", |node| node.shape(0))
        .one("Rank", |node| Ok(node.tensor(0)?.rank().at(0, 0)))
        .one("Size", |node| Ok(node.shape(0)?.reduce_all(Reduction::Prod)))
        .one("TensorToTuple TensorToList", |node| Ok(node.tensor(0)?.flatten()))
        .one("TupleToTensor ListToTensor", |node| node.stacked(0))
        .one("sequence_len", |node| Ok(node.list(0)?.shape().at(0, 0)))
        .one("SequenceAdd", |node| Ok(node.graph.list((node.list(0)?, node.list(1)?))))
        .one("tuple_equal list_equal", |node| {
            if node.length(0)? != node.length(1)? {
                return Ok(node.graph.scalar(false));
            }
            Ok(node.list(0)?.equal(node.list(1)?).reduce_all(Reduction::Min))
        })
        .many("ShapeCalc", calculate);
}

/// One of the functions on shapes that MindSpore's gradients use.
fn calculate<'c>(node: &Node<'c>) -> Result<Vec<Expr<'c>>> {
    let (name, settings) = node.functor()?;
    let (graph, shape) = (node.graph, node.shape(0)?);
    Ok(match name.trim_start_matches("ShapeCalc_") {
        "g_dyn_size" => vec![shape.product()],
        // The shape of a reduction that keeps its axes, and how often each is then repeated.
        "ReduceShape" => {
            let (positions, axes) = (shape.shape().iota(), node.list(1)?);
            let is_listed =
                positions.unsqueeze(1).equal(axes % shape.shape().max(1)).cast(shape.dtype());
            let is_all = (!axes.shape()).cast(shape.dtype()) * i64::from(settings != [1]);
            let is_reduced = (is_listed.sum(1).flatten() + is_all).greater(0);
            vec![shape.when(!is_reduced, 1), shape.when(is_reduced, 1)]
        }
        "BroadcastGradientArgs" => broadcast_axes(node, settings.first().copied().unwrap_or(0))?,
        "g_matmul_ext_bprop_bc_shapecalc" if node.rank(1)? == 2 => vec![graph.list([0; 0]); 2],
        "g_matmul_ext_bprop_bc_shapecalc" => broadcast_axes(node, 2)?,
        "g_matmul_ext_bprop_shapecalc" => product_shapes(node)?,
        "g_matmul_ext_transpose_perm_shapecalc" => vec![graph.list([-1, -2])],
        other => bail!(
            Unsupported,
            "the gradient needs '{other}' for its open sizes, which is not supported"
        ),
    })
}

/// How the gradients of a product see its operands and its result: the right operand, the left
/// one, the right one transposed, the result twice, and the order of the result's axes. With a
/// matrix on the right, the batch on the left is folded into the rows.
fn product_shapes<'c>(node: &Node<'c>) -> Result<Vec<Expr<'c>>> {
    let (graph, ranks) = (node.graph, (node.rank(0)?, node.rank(1)?));
    let fold = |shape: Expr<'c>| match ranks {
        (2.., 2) => Ok(graph.list((shape.slice(0, 0, -1).product(), shape.slice(0, -1, i64::MAX)))),
        (3.., 3..) => Ok(shape),
        _ => bail!(Unsupported, "the gradient of a product of ranks {ranks:?} needs fixed sizes"),
    };
    let (left, right, result) = (fold(node.shape(0)?)?, node.shape(1)?, fold(node.shape(2)?)?);
    let swapped = graph.list((right.slice(0, 0, -2), right.slice_by(0, -1, -3, -1)));
    Ok(vec![right, left, swapped, result, result, graph.list(&span(0, ranks.0.max(ranks.1))[..])])
}

/// For each of the first two inputs, the axes of their broadcast along which it is repeated. The
/// last `kept` axes are not broadcast.
fn broadcast_axes<'c>(node: &Node<'c>, kept: i64) -> Result<Vec<Expr<'c>>> {
    let rank = node.rank(0)?.max(node.rank(1)?);
    // An axis that an input lacks is 0, one of size 1 is 1, and any other is 2.
    let grades = |position: usize| -> Result<_> {
        let (missing, shape) =
            (vec![0; (rank - node.rank(position)?) as usize], node.shape(position)?);
        let grades = node.graph.list((&missing[..], shape.when(shape.equal(1), 2)));
        Ok(grades.slice(0, 0, rank - kept.clamp(0, rank)))
    };
    let (a, b) = (grades(0)?, grades(1)?);
    let axes = |(own, other): (Expr<'c>, Expr<'c>)| {
        let is_repeated = own.less(other);
        node.graph.apply(NonZero, &[is_repeated, is_repeated.apply(CountNonZero)]).flatten()
    };
    Ok([(a, b), (b, a)].map(axes).into())
}
