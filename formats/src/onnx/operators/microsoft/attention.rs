//! ONNX Runtime's forms of attention.

use stepwell_components::{DType, Result, bail, ensure};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Lane, Normalize};

use crate::onnx::operators::heads::{
    Rotation, Scoring, after, ages, as_heads, join_heads, split_heads,
};
use crate::onnx::operators::{Composed, Table};

pub(super) fn register(table: &mut Table<'_>) {
    table
        .compose_many("Attention", projected)
        .compose_many("MultiHeadAttention", multi_head)
        .compose_many("GroupQueryAttention", grouped)
        .formula("RotaryEmbedding", rotary);
}

/// Refuses the optional inputs that `features` lists.
fn refuse(node: Composed<'_>, features: &[(usize, &str)]) -> Result {
    match features.iter().find(|(index, _)| node.optional(*index).is_some()) {
        Some((_, feature)) => bail!(Unsupported, "{feature} is not supported"),
        None => Ok(()),
    }
}

/// A scale of 0 stands for the default.
fn scoring(node: Composed<'_>) -> Result<Scoring<'_>> {
    Ok(Scoring { scale: node.float("scale")?.filter(|&scale| scale != 0.0), ..Scoring::default() })
}

/// The scoring of `Attention` and `MultiHeadAttention`, whose padding mask and bias are the inputs
/// with these numbers.
fn masked<'c>(
    node: Composed<'c>,
    [query, key, _]: [Expr<'c>; 3],
    past: Option<Expr<'c>>,
    [mask, bias]: [usize; 2],
) -> Result<Scoring<'c>> {
    let (mut scoring, penalty) = (scoring(node)?, node.float_or("mask_filter_value", -10000.0)?);
    let (batch, keys) = (query.dim(0), key.dim(2));
    if let Some(mask) = node.optional(mask) {
        let allowed = mask.by_rank(1..=3, &|rank| match rank {
            // The end of each sequence, and perhaps then the start of each.
            1 => {
                let fits = mask.shape().equal(batch) | mask.shape().equal(batch * 2);
                let mask = mask.require(fits, "a mask of this length is not supported");
                let bounds = mask.cast(DType::I64).pad(0, (0, batch * 2 - mask.shape()), 0);
                let bounds = bounds.reshape((2, batch, [1, 1, 1]));
                keys.iota().within(bounds.at(0, 1), bounds.at(0, 0))
            }
            2 => mask.greater(0).unsqueeze([1, 2]),
            _ => mask.greater(0).unsqueeze(1),
        });
        scoring.restrict(query, allowed, penalty);
    }
    if node.flag("unidirectional", false)? {
        let offset = past.map_or_else(|| node.graph.list(0), |past| past.dim(2));
        scoring.restrict(query, ages(query.dim(2), keys, offset).at_least(0), f32::NEG_INFINITY);
    }
    node.optional(bias).into_iter().for_each(|bias| scoring.add(bias.widen()));
    Ok(scoring)
}

/// `Attention`: one product makes the queries, keys and values.
fn projected(node: Composed<'_>) -> Result<Vec<Expr<'_>>> {
    let is_shared = node.flag("past_present_share_buffer", false)?;
    ensure!(!is_shared, Unsupported, "a cache of fixed size is not supported");
    ensure!(!node.flag("do_rotary", false)?, Unsupported, "do_rotary is not supported");
    let ([x, weights], heads, graph) = (node.inputs()?, node.count("num_heads", None)?, node.graph);
    let product = x.widen().matmul(weights.widen());
    let all = node.optional(2).map_or(product, |bias| product + bias.widen());
    let ends = match node.ints("qkv_hidden_sizes")? {
        Some(sizes) => graph.list((0, sizes)).cumsum(0),
        None => graph.list([0, 1, 2, 3]) * (weights.dim(1) / 3),
    };
    let part = |at: i64| all.slice(2, ends.slice(0, at, at + 1), ends.slice(0, at + 1, at + 2));
    let [query, key, value] = [0, 1, 2].map(|at| split_heads(part(at), heads));
    let past = |at| node.optional(4).map(|past| past.at(0, at).widen());
    let operands = [query, after(past(0), key), after(past(1), value)];

    let result = join_heads(masked(node, operands, past(0), [3, 5])?.attend(operands));
    let present = graph.concat(0, &[operands[1].unsqueeze(0), operands[2].unsqueeze(0)]);
    Ok(vec![result.cast(x.dtype()), present.cast(x.dtype())])
}

fn multi_head<'c>(node: Composed<'c>) -> Result<Vec<Expr<'c>>> {
    refuse(node, &[(8, "a cache of fixed size"), (9, "cache_indirection")])?;
    ensure!(node.optional(2).is_some(), Unsupported, "packed keys and values are not supported");
    let ([x, key, value], heads) = (node.inputs()?, node.count("num_heads", None)?);
    // Keys and values that are heads already have had their bias.
    let biased = |x: Expr<'c>, start: Expr<'c>| match node.optional(3) {
        Some(bias) => x.by_rank(3..=4, &|rank| match rank {
            3 => split_heads(x + bias.slice(0, start, start + x.dim(2)), heads),
            _ => x,
        }),
        None => as_heads(x, heads),
    };
    let key = after(node.optional(6), biased(key, x.dim(2)));
    let value = after(node.optional(7), biased(value, x.dim(2) * 2));
    let operands = [biased(x, node.graph.list(0)), key, value].map(Expr::widen);
    let scoring = masked(node, operands, node.optional(6), [4, 5])?;
    Ok(vec![join_heads(scoring.attend(operands)).cast(x.dtype()), key, value])
}

/// `GroupQueryAttention`. The present is the past with the new heads joined to it.
fn grouped<'c>(node: Composed<'c>) -> Result<Vec<Expr<'c>>> {
    refuse(node, &[(12, "a quantised cache"), (13, "a quantised cache"), (16, "query_seqlens")])?;
    let is_plain = |name| node.text(name).map(|kind| matches!(kind, None | Some("NONE")));
    let is_plain = is_plain("k_quant_type")? && is_plain("v_quant_type")?;
    ensure!(is_plain, Unsupported, "a quantised cache is not supported");
    ensure!(
        !node.flag("sliding_window_cache", false)?,
        Unsupported,
        "a cache of fixed size is not supported"
    );
    // They apply only to what is refused: a quantised cache, and an output of scores.
    node.ignore(&["kv_cache_bit_width", "qk_output"]);

    let (x, graph, past) = (node.input(0)?, node.graph, node.optional(3));
    let (heads, shared) = (node.count("num_heads", None)?, node.count("kv_num_heads", None)?);
    let [mut query, mut key, value] = match node.optional(1) {
        Some(key) => {
            [split_heads(x, heads), split_heads(key, shared), split_heads(node.input(2)?, shared)]
        }
        None => {
            let all = split_heads(x, heads + 2 * shared);
            [(0, heads), (heads, shared), (heads + shared, shared)]
                .map(|(start, count)| all.slice(1, start, start + count))
        }
    };
    let (steps, offset) = (x.dim(1), past.map_or_else(|| graph.list(0), |past| past.dim(2)));
    let (total, lengths) =
        (offset + steps, node.input(5)?.cast(DType::I64).reshape([-1, 1, 1, 1]) + 1);
    // Only a prompt may have padding. Any other would put the new heads inside the past.
    let appends =
        (offset.equal(0) | lengths.equal(total)) & node.input(6)?.cast(DType::I64).equal(total);
    let lengths = lengths.require(appends, "a past with padding or spare room is not supported");

    let epsilon = node.float_or("qk_norm_epsilon", 1e-6)?;
    for (heads, index, name) in
        [(&mut query, 14, "q_norm_epsilon"), (&mut key, 15, "k_norm_epsilon")]
    {
        let op = Normalize {
            lane: Lane::From(-1),
            center: false,
            epsilon: node.float_or(name, epsilon)?,
        };
        *heads = node
            .optional(index)
            .map_or(heads.widen(), |scale| heads.widen().apply(op) * scale.widen());
    }
    let interleaved = node.flag("rotary_interleaved", false)?;
    if node.flag("do_rotary", false)? {
        let counted = |first: Expr<'c>| (first + steps.iota()).unsqueeze(0);
        let positions = match node.optional(9) {
            Some(given) => graph.branch(offset.equal(0), |is_prompt| match is_prompt {
                true => counted(given.flatten().at(0, 0)),
                false => given,
            }),
            None => counted(offset),
        };
        let rotation = Rotation::at(positions, [node.input(7)?, node.input(8)?], interleaved);
        [query, key] = [query, key].map(|heads| rotation.apply(heads));
    }
    let (key, value) = (after(past, key.cast(x.dtype())), after(node.optional(4), value));

    let (ages, mut allowed) = (ages(steps, total, offset), total.iota().less(lengths));
    if node.flag("causal", true)? {
        allowed = allowed & ages.at_least(0);
    }
    if let window @ 0.. = node.int_or("local_window_size", -1)? {
        // A query in the padding keeps the last window of its sequence, so that it has some key.
        let recent = total.iota().at_least(lengths - window);
        allowed = allowed & (ages.less(window.min(i32::MAX.into())) | recent);
    }
    let is_smooth = node.int_or("smooth_softmax", 0)? == 1;
    let sink = node.optional(11).map(Expr::widen).or(is_smooth.then(|| query.number(0)));
    let mut scoring = Scoring { cap: node.float_or("softcap", 0.0)?, sink, ..scoring(node)? };
    scoring.restrict(query, allowed, f32::NEG_INFINITY);
    node.optional(10).into_iter().for_each(|bias| scoring.add(bias.widen()));
    let result = join_heads(scoring.attend([query, key.widen(), value.widen()]));
    Ok(vec![result.cast(x.dtype()), key, value])
}

fn rotary(node: Composed<'_>) -> Result<Expr<'_>> {
    ensure!(
        !node.flag("is_packed_batching", false)?,
        Unsupported,
        "packed batches are not supported"
    );
    ensure!(node.float_or("scale", 1.0)? == 1.0, Unsupported, "a scale is not supported");
    let [x, given, cosines, sines] = node.inputs()?;
    // One number is the first position.
    let positions = given.by_rank(0..=2, &|rank| match rank {
        2 => given,
        _ => (given + x.dim(-2).iota()).unsqueeze(0),
    });
    let heads = match node.int_or("num_heads", 0)? {
        0 => x.dim(-1) / (cosines.dim(1) * 2),
        heads => node.graph.list(heads),
    };
    let rotation = Rotation::at(positions, [cosines, sines], node.flag("interleaved", false)?);
    Ok(rotation.spanning(node.int_or("rotary_embedding_dim", 0)?).apply_to_either(x, heads))
}
