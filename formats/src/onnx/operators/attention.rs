//! Attention and the layers that stand in for it.

use stepwell_components::{DType, Result, bail, ensure};
use stepwell_graph::ValueId;
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Reduction, Unary};

use super::heads::{
    Rotation, Scoring, after, ages, as_heads, join_heads, repeat_heads, softmax, split_heads,
};
use super::{Composed, Node, Table};
use crate::onnx::bundle::Bundle;

pub(super) fn register(table: &mut Table<'_>) {
    table
        .compose_many("Attention", attention)
        .formula("RotaryEmbedding", rotary)
        .compose_many("LinearAttention", linear_attention)
        .compose_many("CausalConvWithState", causal_convolution);
    table.domain("ai.onnx.preview").one("FlexAttention", flexible_attention);
}

fn attention<'c>(node: Composed<'c>) -> Result<Vec<Expr<'c>>> {
    let [x, key, value] = node.inputs()?;
    let heads = |x, name| node.int(name).map(|count| count.map_or(x, |count| as_heads(x, count)));
    let (query, past) = (heads(x, "q_num_heads")?, node.optional(4));
    let key = after(past, heads(key, "kv_num_heads")?);
    let value = after(node.optional(5), heads(value, "kv_num_heads")?);
    let dtype = match node.dtype_or("softmax_precision", DType::F32)? {
        DType::F64 => DType::F64,
        _ => query.widen().dtype(),
    };
    let operands = [query, key, value].map(|operand| operand.cast(dtype));

    let mut scoring = Scoring {
        scale: node.float("scale")?,
        cap: node.float_or("softcap", 0.0)?,
        ..Scoring::default()
    };
    let may_be_empty = mask(node, &mut scoring, operands)?;
    // A query that may see no key gives zeros.
    let sees = scoring.bias.filter(|_| may_be_empty);
    let sees = sees.map(|bias| !bias.reduce(Reduction::Max, -1).equal(f64::NEG_INFINITY));
    let guarded = |x: Expr<'c>| sees.map_or(x, |sees| x.when(sees, 0));

    let mixed = guarded(scoring.attend(operands)).cast(x.dtype());
    let result = x.by_rank(3..=4, &|rank| if rank == 3 { join_heads(mixed) } else { mixed });
    let (mut results, shown) = (vec![result, key, value], node.int_or("qk_matmul_output_mode", 0)?);
    if node.wants(3) {
        let stages = scoring.stages(operands[0], operands[1]);
        let scores = match shown {
            0 => stages.scaled,
            1 => stages.capped,
            2 => stages.biased,
            3 => guarded(stages.weights),
            other => bail!(Format, "{other} is not a qk_matmul_output_mode"),
        };
        results.push(scores.cast(x.dtype()));
    }
    Ok(results)
}

/// Adds the masks of `Attention`. Returns whether they might hide every key from a query.
fn mask<'c>(
    node: Composed<'c>,
    scoring: &mut Scoring<'c>,
    [query, key, _]: [Expr<'c>; 3],
) -> Result<bool> {
    let (queries, keys, never) = (query.dim(2), key.dim(2), f32::NEG_INFINITY);
    if let Some(given) = node.optional(3) {
        let bias = match given.dtype() {
            DType::Bool => query.number(0).when(given, never),
            _ => given.cast(query.dtype()),
        };
        scoring.add(bias.pad(-1, (0, (keys - bias.dim(-1)).max(0)), never));
    }
    let lengths = node.optional(6).map(|lengths| lengths.reshape([-1, 1, 1, 1]));
    if let Some(lengths) = lengths {
        scoring.restrict(query, keys.iota().less(lengths), never);
    }
    let offset = match (node.optional(4), lengths) {
        (Some(past), _) => past.dim(2),
        (None, Some(lengths)) => lengths - queries,
        (None, None) => node.graph.list(0),
    };
    let window = |name| node.int_or(name, -1).map(|size| size.min(i32::MAX.into()));
    let (left, right) = (window("left_window_size")?, window("right_window_size")?);
    let right = if node.flag("is_causal", false)? { 0 } else { right };
    if left >= 0 {
        scoring.restrict(query, ages(queries, keys, offset).at_most(left), never);
    }
    if right >= 0 {
        scoring.restrict(query, ages(queries, keys, offset).at_least(-right), never);
    }
    Ok(node.optional(3).is_some() || lengths.is_some() || left >= 0)
}

fn rotary(node: Composed<'_>) -> Result<Expr<'_>> {
    let ([x, cosines, sines], interleaved) = (node.inputs()?, node.flag("interleaved", false)?);
    let rotation = match node.optional(3) {
        Some(positions) => Rotation::at(positions, [cosines, sines], interleaved),
        None => Rotation { cosines, sines, interleaved },
    };
    let rotation = rotation.spanning(node.int_or("rotary_embedding_dim", 0)?);
    Ok(rotation.apply_to_either(x, node.graph.list(node.int_or("num_heads", 0)?)))
}

/// Attention whose scores and weights pass through subgraphs.
fn flexible_attention(node: Node<'_, '_, '_>) -> Result<ValueId> {
    let (operands, scale) =
        ([node.input(0)?, node.input(1)?, node.input(2)?], node.float("scale")?);
    let dtype = node.dtype(operands[0]);
    let working =
        node.dtype_or("softmax_precision", if dtype == DType::F64 { dtype } else { DType::F32 })?;
    let modify = |node: Node<'_, '_, '_>, name, value| match node.subgraph(name)? {
        Some(body) => node.reader.call(node.builder, body, &[Bundle::from(value)], 1)?[0].tensor(),
        None => Ok(value),
    };
    let scores = node.builder.compose(|graph| {
        let [query, key, _] = operands.map(|operand| graph.value(operand).widen());
        Ok(Scoring { scale, ..Scoring::default() }.stages(query, key).scaled.cast(working).id())
    })?;
    let scores = modify(node, "score_mod", scores)?;
    let weights = node.builder.compose(|graph| Ok(softmax(graph.value(scores)).id()))?;
    let weights = modify(node, "prob_mod", weights)?;
    node.builder.compose(|graph| {
        let (weights, value) = (graph.value(weights), graph.value(operands[2]).widen());
        let (_, value) = repeat_heads(value, weights.dim(1));
        Ok(weights.cast(value.dtype()).matmul(value).cast(dtype).id())
    })
}

/// A loop over time, whose state is a matrix for each head.
fn linear_attention<'c>(node: Composed<'c>) -> Result<Vec<Expr<'c>>> {
    node.ignore(&["chunk_size"]);
    let rules = [
        ("gated_delta", (true, true)),
        ("linear", (false, false)),
        ("gated", (true, false)),
        ("delta", (false, true)),
    ];
    let ([x, key, value], [past, decay, rate]) =
        (node.inputs()?, [3, 4, 5].map(|at| node.optional(at)));
    let fits = node.choice("update_rule", &rules)? == (decay.is_some(), rate.is_some());
    ensure!(fits, Format, "its inputs do not fit its update_rule");
    let (query_heads, key_heads) =
        (node.count("q_num_heads", None)?, node.count("kv_num_heads", None)?);
    let heads = match node.int_or("v_num_heads", 0)? {
        0 => key_heads,
        _ => node.count("v_num_heads", None)?,
    };
    let (graph, output_heads) = (node.graph, query_heads.max(heads));
    let repeated =
        |x: Expr<'c>, own, count| repeat_heads(split_heads(x.widen(), own), graph.list(count)).1;
    let (query, key) = (repeated(x, query_heads, output_heads), repeated(key, key_heads, heads));
    let value = split_heads(value.widen(), heads);
    let decay = decay.map(|decay| split_heads(decay.widen(), heads).exp());
    let rate = rate.map(|rate| split_heads(rate.widen(), rate.dim(2)));
    let (batch, steps, depth, width) = (x.dim(0), x.dim(1), key.dim(3), value.dim(3));
    let query = match node.float_or("scale", 0.0)? {
        0.0 => query / depth.cast(query.dtype()).sqrt(),
        scale => query * scale,
    };

    let shape = graph.list((batch, heads, depth, width));
    let initial = past.map_or_else(|| query.zeros(shape), |past| past.widen().reshape(shape));
    let step = |time: Expr<'c>, state: Expr<'c>| {
        let [row, column] = [2, 3].map(|axis| move |x: Expr<'c>| x.gather(2, time).unsqueeze(axis));
        let state = decay.map_or(state, |decay| state * column(decay));
        let update =
            rate.map_or(row(value), |rate| (row(value) - row(key).matmul(state)) * row(rate));
        let state = state + column(key) * update;
        (
            state,
            query
                .gather(2, time)
                .reshape((batch, heads, output_heads / heads, depth))
                .matmul(state),
        )
    };
    let (trips, state_type) = (steps.squeeze(0), past.unwrap_or(x).dtype());
    let (state, outputs, states) = if node.wants(2) {
        let ([state], [outputs, states]) = graph.repeat(trips, [initial], |time, [state]| {
            let (state, output) = step(time, state);
            ([state], [output, state])
        });
        (state, outputs, Some(states.reshape((steps, shape)).transpose([1, 0, 2, 3, 4])))
    } else {
        let ([state], [outputs]) = graph.repeat(trips, [initial], |time, [state]| {
            let (state, output) = step(time, state);
            ([state], [output])
        });
        (state, outputs, None)
    };
    let output = outputs.reshape((steps, batch, width * output_heads)).transpose([1, 0, 2]);
    let states = [state].into_iter().chain(states).map(|state| state.cast(state_type));
    Ok([output.cast(x.dtype())].into_iter().chain(states).collect())
}

fn causal_convolution(node: Composed<'_>) -> Result<Vec<Expr<'_>>> {
    let ([x, weights], dilation) = (node.inputs()?, node.int_or("dilation", 1)?);
    ensure!(dilation > 0, Format, "its dilation is {dilation}");
    let (length, taps) = (x.dim(2), weights.dim(2));
    let fits = taps.within(1, (i64::MAX / dilation).saturating_add(1));
    let history = (taps.require(fits, "the kernel's size is out of range") - 1) * dilation;
    let shape = (x.dims_before(2), history);
    let past = node.optional(3).map_or_else(|| x.zeros(shape), |past| past.reshape(shape));
    let samples = node.graph.concat(2, &[past, x]);

    // Channels go last, so that each tap of each step is one row.
    let rows = length.iota().unsqueeze(1) + taps.iota() * dilation;
    let windows = samples.widen().transpose([0, 2, 1]).gather(1, rows);
    let sums = (windows * weights.widen().squeeze(1).transpose([1, 0])).sum(2).squeeze(2);
    let mut result = node.optional(2).map_or(sums, |bias| sums + bias.widen());
    if node.choice("activation", &[("none", false), ("silu", true), ("swish", true)])? {
        result = result.apply(Unary::Silu);
    }
    Ok(vec![result.transpose([0, 2, 1]).cast(x.dtype()), samples.slice(2, length, i64::MAX)])
}
