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
        "g_matmul_ext_bprop_bc_shapecalc" => broadcast_axes(node, 2)?,
        // MindSpore may fold a batch into the rows first. The products broadcast as they are.
        "g_matmul_ext_bprop_shapecalc" if node.rank(0)? >= 2 && node.rank(1)? >= 2 => {
            let (right, result) = (node.shape(1)?, node.shape(2)?);
            let swapped = graph.list((
                right.slice(0, 0, -2),
                right.slice(0, -1, i64::MAX),
                right.slice(0, -2, -1),
            ));
            vec![
                right,
                shape,
                swapped,
                result,
                result,
                graph.list(&span(0, node.rank(0)?.max(node.rank(1)?))[..]),
            ]
        }
        "g_matmul_ext_transpose_perm_shapecalc" => vec![graph.list([-1, -2])],
        other => bail!(
            Unsupported,
            "the gradient needs '{other}' for its open sizes, which is not supported"
        ),
    })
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
