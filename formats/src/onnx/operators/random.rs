//! Operators that draw random numbers.

use stepwell_components::{DType, Result};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Distribution, Lane, Random, Softmax};

use super::{Composed, Table};
use crate::onnx::node::required;

const UNIT: Distribution = Distribution::Uniform(0.0, 1.0);

pub(super) fn register(table: &mut Table<'_>) {
    for (name, is_normal) in [("RandomNormal", true), ("RandomUniform", false)] {
        table
            .compose(name, move |node| {
                let shape = node.graph.list(required("shape", node.ints("shape")?)?);
                let dtype = node.dtype_or("dtype", DType::F32)?;
                Ok(draw(shape, distribution(node, is_normal)?, dtype, seed(node)?))
            })
            .compose(&format!("{name}Like"), move |node| {
                let like = node.input(0)?;
                let dtype = node.dtype_or("dtype", like.dtype())?;
                Ok(draw(like.shape(), distribution(node, is_normal)?, dtype, seed(node)?))
            });
    }
    table
        .compose("Bernoulli", |node| {
            let (chances, wide) = node.input(0).map(|chances| (chances, chances.widen()))?;
            let hits = draw(wide.shape(), UNIT, wide.dtype(), seed(node)?).less(wide);
            Ok(hits.cast(node.dtype_or("dtype", chances.dtype())?))
        })
        .compose("Multinomial", multinomial)
        .compose_many("Dropout", dropout);
}

fn distribution(node: Composed<'_>, is_normal: bool) -> Result<Distribution> {
    Ok(match is_normal {
        true => Distribution::Normal(node.float_or("mean", 0.0)?, node.float_or("scale", 1.0)?),
        false => Distribution::Uniform(node.float_or("low", 0.0)?, node.float_or("high", 1.0)?),
    })
}

fn seed(node: Composed<'_>) -> Result<Option<u64>> {
    Ok(node.float("seed")?.map(|seed| seed.to_bits().into()))
}

fn draw(shape: Expr<'_>, distribution: Distribution, dtype: DType, seed: Option<u64>) -> Expr<'_> {
    let sequence = shape.graph().with_builder(|builder| builder.graph().nodes().len() as u64);
    shape.apply(Random { distribution, dtype, seed, sequence })
}

/// Each sample is the number of classes whose running share a uniform draw reaches.
fn multinomial(node: Composed<'_>) -> Result<Expr<'_>> {
    let (logits, samples) = (node.input(0)?.cast(DType::F64), node.count("sample_size", Some(1))?);
    let shares = logits.apply(Softmax { lane: Lane::Along(1), log: false }).cumsum(1).unsqueeze(1);
    let draws = draw(node.graph.list((logits.dim(0), samples, 1)), UNIT, DType::F64, seed(node)?);
    let is_passed = shares.slice(2, 0, -1).at_most(draws * shares.slice(2, -1, i64::MAX));
    Ok(is_passed.cast(node.dtype_or("dtype", DType::I32)?).sum(2).squeeze(2))
}

fn dropout(node: Composed<'_>) -> Result<Vec<Expr<'_>>> {
    node.ignore(&["ratio"]);
    let (x, graph, seed) = (node.input(0)?, node.graph, node.int("seed")?.map(|seed| seed as u64));
    let everything = graph.scalar(true).expand(x.shape());
    let Some(is_training) = node.optional(2) else {
        return Ok(vec![
            x,
            if node.opset() < 10 { everything.cast(x.dtype()) } else { everything },
        ]);
    };
    let ratio = node.optional(1).unwrap_or_else(|| graph.scalar(0.5f32)).reshape([0; 0]);
    let is_kept = graph.branch(is_training, |when| match when {
        true => draw(x.shape(), UNIT, DType::F32, seed).at_least(ratio.cast(DType::F32)),
        false => everything,
    });
    let result = graph.branch(is_training, |when| {
        let wide = || x.cast(if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 });
        let scaled = when.then(wide).map(|wide| wide / (1.0 - ratio.cast(wide.dtype())));
        scaled.map_or(x, |scaled| scaled.when(is_kept, 0).cast(x.dtype()))
    });
    Ok(vec![result, is_kept])
}
