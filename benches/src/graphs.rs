//! Graphs of tiny kernels, in which scheduling is nearly all of the cost.

use std::collections::VecDeque;

use stepwell::ops::Binary;
use stepwell::{DType, Graph, GraphBuilder, LoopResults, Result, ValueId};

/// Builds a graph of about this many kernels.
pub type Build = fn(usize) -> Result<Graph>;

/// The shapes of graph, by name.
pub const ALL: [(&str, Build); 4] =
    [("chain", chain), ("fan_out", fan_out), ("random_dag", random_dag), ("mixed_dag", mixed_dag)];

pub(crate) fn around(
    body: impl FnOnce(&mut GraphBuilder, ValueId) -> Result<ValueId>,
) -> Result<Graph> {
    let mut builder = GraphBuilder::new();
    let x = builder.input("x", DType::F32, ["length"]);
    let y = body(&mut builder, x)?;
    builder.output("y", y)?;
    Ok(builder.finish())
}

/// Each kernel reads the one before.
pub fn chain(kernels: usize) -> Result<Graph> {
    around(|builder, x| {
        let one = builder.scalar(1f32);
        (0..kernels).try_fold(x, |value, _| builder.apply(Binary::Add, &[value, one]))
    })
}

/// Half of the kernels read the input, and the others join their results in a tree.
pub fn fan_out(kernels: usize) -> Result<Graph> {
    around(|builder, x| {
        let one = builder.scalar(1f32);
        let leaves = (0..kernels.div_ceil(2)).map(|_| builder.apply(Binary::Add, &[x, one]));
        let mut open = leaves.collect::<Result<VecDeque<_>>>()?;
        while open.len() > 1 {
            let pair: Vec<ValueId> = open.drain(..2).collect();
            open.push_back(builder.apply(Binary::Max, &pair)?);
        }
        Ok(open[0])
    })
}

/// Each kernel reads the one before and any earlier one.
pub fn random_dag(kernels: usize) -> Result<Graph> {
    dag(kernels, &[Binary::Max])
}

/// The same with an operator picked at random, which no branch predictor can learn at length.
pub fn mixed_dag(kernels: usize) -> Result<Graph> {
    dag(kernels, &[Binary::Add, Binary::Sub, Binary::Max, Binary::Min])
}

fn dag(kernels: usize, operators: &[Binary]) -> Result<Graph> {
    around(|builder, x| {
        let (mut random, mut values) = (fastrand::Rng::with_seed(0), vec![x]);
        for last in 0..kernels {
            let op = operators[random.usize(..operators.len())];
            values.push(builder.apply(op, &[values[last], values[random.usize(..=last)]])?);
        }
        Ok(values[kernels])
    })
}

/// A loop of one kernel.
pub fn counted_loop(trips: usize) -> Result<Graph> {
    around(|builder, x| {
        let (trips, one) = (builder.scalar(trips as i64), builder.scalar(1f32));
        let results = builder.repeat(trips, None, &[x], |builder, body| {
            let next = builder.apply(Binary::Add, &[body.carried[0], one])?;
            Ok(LoopResults { carried: vec![next], ..LoopResults::default() })
        })?;
        Ok(results[0])
    })
}
