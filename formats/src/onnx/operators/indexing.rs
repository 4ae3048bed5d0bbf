//! Operators that read or write elements by index.

use stepwell_components::{DType, Result, Tensor, bail, ensure, error};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{
    ArgExtreme, Binary, Gather, GatherElements, GatherNd, Reshape, ScatterElements, ScatterNd,
};

use super::{Composed, Table};
use crate::onnx::node::required;

/// `TfIdfVectorizer` becomes nodes for each length and skip, so their product is at most this.
const MOST_GRAM_FORMS: i64 = 1024;

pub(super) fn register(table: &mut Table<'_>) {
    for name in ["Scatter", "ScatterElements"] {
        table.compose(name, |node| scatter(node, Some(node.int_or("axis", 0)?)));
    }
    table
        .one("Gather", |node| node.forward(Gather(node.int_or("axis", 0)?)))
        .one("GatherElements", |node| node.forward(GatherElements(node.int_or("axis", 0)?)))
        .one("GatherND", |node| {
            let batch_axes = usize::try_from(node.int_or("batch_dims", 0)?);
            let batch_axes = batch_axes.map_err(|_| error!(Format, "batch_dims is negative"))?;
            node.forward(GatherNd { batch_axes })
        })
        .compose("ScatterND", |node| scatter(node, None))
        .compose("TensorScatter", write_cache)
        .compose("OneHot", one_hot)
        .compose("Hardmax", hardmax)
        .compose("ReverseSequence", reverse_sequences)
        .compose("TfIdfVectorizer", count_grams);
}

/// Scatters elements along `axis`, or without one, slices.
fn scatter<'c>(node: Composed<'c>, axis: Option<i64>) -> Result<Expr<'c>> {
    let ([data, indices, updates], graph) = (node.inputs()?, node.graph);
    let write = |combine, data, updates| match axis {
        Some(axis) => graph.apply(ScatterElements { axis, combine }, &[data, indices, updates]),
        None => graph.apply(ScatterNd { combine }, &[data, indices, updates]),
    };
    let combine = match (node.text("reduction")?.unwrap_or("none"), data.dtype()) {
        ("none", _) => None,
        ("max", _) | ("add", DType::Bool) => Some(Binary::Max),
        ("min", _) | ("mul", DType::Bool) => Some(Binary::Min),
        ("add", _) => Some(Binary::Add),
        ("mul", _) => Some(Binary::Mul),
        ("mean", _) => {
            let read = |data| match axis {
                Some(axis) => graph.apply(GatherElements(axis), &[data, indices]),
                None => graph.apply(GatherNd { batch_axes: 0 }, &[data, indices]),
            };
            return Ok(means([data, updates], |[a, b]| write(Some(Binary::Add), a, b), read));
        }
        (other, _) => bail!(Format, "'{other}' is not a reduction"),
    };
    Ok(write(combine, data, updates))
}

/// The mean of each element and its updates, rounded down for integers. Each term is divided before
/// `add` scatters it, so that no sum overflows.
fn means<'c>(
    terms: [Expr<'c>; 2],
    add: impl Fn([Expr<'c>; 2]) -> Expr<'c>,
    read: impl Fn(Expr<'c>) -> Expr<'c>,
) -> Expr<'c> {
    let dtype = terms[0].dtype();
    let wide = match dtype {
        DType::U64 => dtype,
        _ if dtype.is_float() => DType::F64,
        _ => DType::I64,
    };
    let [data, updates] = terms.map(|term| term.cast(wide));
    let counts = add([data, updates].map(|term| term.number(1).expand(term.shape())));
    let total = |op| add([data.binary(op, counts), updates.binary(op, read(counts))]);
    if dtype.is_float() {
        return total(Binary::Div).cast(dtype);
    }
    let rest = total(Binary::Fmod);
    (total(Binary::Div) + (rest - rest % counts) / counts).cast(dtype)
}

fn write_cache(node: Composed<'_>) -> Result<Expr<'_>> {
    let ([cache, update], axis) = (node.inputs()?, node.int_or("axis", -2)?);
    let steps = update.positions(axis);
    let mut targets = node.optional(2).map_or(steps, |starts| starts.along(0, update) + steps);
    if node.choice("mode", &[("linear", false), ("circular", true)])? {
        targets = targets % cache.dim(axis);
    }
    Ok(cache.scatter(axis, targets.expand(update.shape()), update, None))
}

fn one_hot(node: Composed<'_>) -> Result<Expr<'_>> {
    let ([indices, depth, values], axis) = (node.inputs()?, node.int_or("axis", -1)?);
    let (indices, depth) = (indices.cast(DType::I64).unsqueeze(axis), depth.cast(DType::I64));
    let classes = depth.iota().along(axis, indices);
    let mut is_hot = indices.equal(classes);
    if node.opset() >= 11 {
        is_hot = is_hot | indices.equal(classes - depth);
    }
    Ok(values.at(0, 1).when(is_hot, values.at(0, 0)))
}

fn hardmax<'c>(node: Composed<'c>) -> Result<Expr<'c>> {
    let x = node.input(0)?;
    let mark = |lanes: Expr<'c>, axis| {
        let largest = lanes.apply(ArgExtreme { largest: true, axis, keep_dims: true, last: false });
        largest.equal(lanes.positions(axis)).cast(x.dtype())
    };
    if node.opset() >= 13 {
        return Ok(mark(x, node.int_or("axis", -1)?));
    }
    let matrix = x.apply(Reshape::Flatten(node.int_or("axis", 1)?));
    Ok(mark(matrix, 1).reshape(x.shape()))
}

fn reverse_sequences(node: Composed<'_>) -> Result<Expr<'_>> {
    let [x, lengths] = node.inputs()?;
    let (batch, time) = (node.int_or("batch_axis", 1)?, node.int_or("time_axis", 0)?);
    ensure!(matches!((batch, time), (0, 1) | (1, 0)), Format, "its axes are not 0 and 1");
    let lengths = lengths.require(lengths.within(0, x.dim(time) + 1), "a length is out of range");
    let lengths = lengths.reshape(x.dim(batch)).unsqueeze(time);
    let [steps, samples] = [time, batch].map(|axis| x.dim(axis).iota().unsqueeze(1 - axis));
    let steps = (lengths - 1 - steps).when(steps.less(lengths), steps);
    let (rows, columns) = if time == 0 { (steps, samples) } else { (samples, steps) };
    Ok(x.reshape((x.dim(0) * x.dim(1), x.dims_after(1))).gather(0, rows * x.dim(1) + columns))
}

/// Compares every window of the input with every gram of the pool.
fn count_grams(node: Composed<'_>) -> Result<Expr<'_>> {
    ensure!(node.texts("pool_strings")?.is_empty(), Unsupported, "strings are not supported");
    let (x, graph) = (node.input(0)?.cast(DType::I64), node.graph);
    let list = |name| required(name, node.ints(name)?);
    let (pool, starts, slots) =
        (list("pool_int64s")?, list("ngram_counts")?, list("ngram_indexes")?);
    let lengths = node.count("min_gram_length", None)?..=node.count("max_gram_length", None)?;
    let skips = required("max_skip_count", node.int("max_skip_count")?)?.max(0).saturating_add(1);
    let forms = skips.saturating_mul(starts.len() as i64);
    ensure!(
        forms <= MOST_GRAM_FORMS,
        Unsupported,
        "it has over {MOST_GRAM_FORMS} lengths and skips"
    );

    let width = slots.iter().max().map_or(0, |last| last.saturating_add(1));
    let (mut counts, mut first) = (graph.scalar(0f32).expand((x.dims_before(-1), width)), 0);
    let ends = starts.iter().skip(1).copied().chain([pool.len() as i64]);
    for (length, (&start, end)) in (1..).zip(starts.iter().zip(ends)) {
        let grams = pool.get(start as usize..end as usize);
        let grams = grams.ok_or_else(|| error!(Format, "ngram_counts does not fit the pool"))?;
        let count = grams.len() / length;
        let own = graph.list(slots).slice(0, first as i64, (first + count) as i64);
        let (grams, length) =
            (graph.constant(Tensor::new(&[count, length], grams)?), length as i64);
        first += count;
        for step in (1..=if length == 1 { 1 } else { skips }).filter(|_| lengths.contains(&length))
        {
            let firsts = (x.dim(-1) - (length - 1) * step).iota().unsqueeze([1, 2]);
            let windows = x.gather(-1, firsts + graph.scalar(length).iota() * step);
            let hits = windows.equal(grams).cast(DType::F32).sum(-1).equal(length);
            let found = hits.cast(DType::F32).sum(-3).squeeze([-3, -1]);
            counts = counts.scatter(-1, own.expand(found.shape()), found, Some(Binary::Add));
        }
    }
    if node.choice("mode", &[("TF", false), ("IDF", true), ("TFIDF", false)])? {
        counts = counts.min(1);
    }
    let weights =
        node.floats("weights")?.filter(|_| node.text("mode").is_ok_and(|mode| mode != Some("TF")));
    Ok(weights.map_or(counts, |weights| counts * graph.constant(Tensor::vector(weights))))
}
