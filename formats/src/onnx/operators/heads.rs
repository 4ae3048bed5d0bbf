//! What the attention operators share. Heads are `[batch, heads, time, width]`.

use stepwell_components::DType;
use stepwell_graph::compose::{Expr, List};
use stepwell_graph::ops::{Attention, Lane, Softmax, Transpose};

/// Cuts the last axis of `[batch, time, features]` into `count` heads.
pub(super) fn split_heads<'c>(x: Expr<'c>, count: impl List<'c>) -> Expr<'c> {
    let count = x.graph().list(count);
    let heads = x.reshape((x.dims_before(2), count, x.dim(2) / count));
    heads.transpose([0, 2, 1, 3])
}

/// As [`split_heads`], unless `x` is heads already.
pub(super) fn as_heads(x: Expr<'_>, count: i64) -> Expr<'_> {
    x.by_rank(3..=4, &|rank| if rank == 3 { split_heads(x, count) } else { x })
}

/// Undoes [`split_heads`].
pub(super) fn join_heads(x: Expr<'_>) -> Expr<'_> {
    x.transpose([0, 2, 1, 3]).reshape((x.dim(0), x.dim(2), x.dim(1) * x.dim(3)))
}

/// Heads after those of earlier steps. A session that carries the result grows it in place.
pub(super) fn after<'c>(past: Option<Expr<'c>>, heads: Expr<'c>) -> Expr<'c> {
    past.map_or(heads, |past| heads.graph().concat(2, &[past, heads]))
}

/// Repeats each head until there are `count`. Returns a view of them, and that as heads.
pub(super) fn repeat_heads<'c>(x: Expr<'c>, count: Expr<'c>) -> (Expr<'c>, Expr<'c>) {
    let view = x.unsqueeze(2).expand((count / x.dim(1), 1, 1));
    (view, view.reshape((x.dim(0), count, x.dims_after(1))))
}

/// For each query and key, how many steps the key lies in the query's past. The first query is at
/// time `offset`, which broadcasts against the scores.
pub(super) fn ages<'c>(queries: Expr<'c>, keys: Expr<'c>, offset: Expr<'c>) -> Expr<'c> {
    let times = |count: Expr<'c>| count.cast(DType::I32).iota();
    times(queries).unsqueeze(1) + offset.cast(DType::I32) - times(keys)
}

/// How scores become weights.
#[derive(Clone, Copy, Default)]
pub(super) struct Scoring<'c> {
    /// The factor on the products. The default is one over the root of a head's width.
    pub scale: Option<f32>,
    /// If positive, the bound that scores approach.
    pub cap: f32,
    /// What is added to the scores.
    pub bias: Option<Expr<'c>>,
    /// For each head, the score of one more key, whose value is zero.
    pub sink: Option<Expr<'c>>,
}

/// The scores after each stage.
pub(super) struct Stages<'c> {
    pub scaled: Expr<'c>,
    pub capped: Expr<'c>,
    pub biased: Expr<'c>,
    pub weights: Expr<'c>,
}

impl<'c> Scoring<'c> {
    pub fn add(&mut self, bias: Expr<'c>) {
        self.bias = Some(self.bias.map_or(bias, |earlier| earlier + bias));
    }

    /// Adds `penalty`, of the type of `query`, to the scores that are not `allowed`.
    pub fn restrict(&mut self, query: Expr<'c>, allowed: Expr<'c>, penalty: f32) {
        self.add(query.number(0).when(allowed, penalty));
    }

    /// The query, and the factor that its products still need.
    fn scaled(self, query: Expr<'c>) -> (Expr<'c>, f32) {
        match self.scale {
            Some(scale) => (query, scale),
            None => (query * (1 / query.dim(3).cast(query.dtype()).sqrt()), 1.0),
        }
    }

    /// Spells the stages out, for what the fused operator cannot do or show.
    pub fn stages(self, query: Expr<'c>, key: Expr<'c>) -> Stages<'c> {
        let ((query, scale), (_, key)) = (self.scaled(query), repeat_heads(key, query.dim(1)));
        let scaled = query.matmul(key.apply(Transpose::Matrices)) * scale;
        let capped = if self.cap > 0.0 { (scaled / self.cap).tanh() * self.cap } else { scaled };
        let biased = self.bias.map_or(capped, |bias| capped + bias);
        let weights = match self.sink {
            Some(sink) => {
                let column = sink.reshape([-1, 1, 1]).expand((biased.dims_before(3), 1));
                softmax(query.graph().concat(3, &[biased, column])).slice(3, 0, -1)
            }
            None => softmax(biased),
        };
        Stages { scaled, capped, biased, weights }
    }

    /// The mix of values for each query. Keys and values may have fewer heads than queries.
    pub fn attend(self, [query, key, value]: [Expr<'c>; 3]) -> Expr<'c> {
        let (values, value_heads) = repeat_heads(value, query.dim(1));
        if self.cap > 0.0 || self.sink.is_some() || query.dtype() != DType::F32 {
            return self.stages(query, key).weights.matmul(value_heads);
        }
        let ((query, scale), (keys, key_heads)) =
            (self.scaled(query), repeat_heads(key, query.dim(1)));
        let inputs: Vec<_> =
            [query, keys, key_heads, values, value_heads].into_iter().chain(self.bias).collect();
        query.graph().apply(Attention { scale, transpose_key: true, zero_nan: false }, &inputs)
    }
}

pub(super) fn softmax(scores: Expr<'_>) -> Expr<'_> {
    scores.apply(Softmax { lane: Lane::Along(-1), log: false })
}

/// Rotary position embedding: turns pairs of the first features of each head.
#[derive(Clone, Copy)]
pub(super) struct Rotation<'c> {
    /// `[batch, time, pairs]`, where the batch may broadcast.
    pub cosines: Expr<'c>,
    pub sines: Expr<'c>,
    /// Whether a pair is two neighbours, as opposed to one from each half.
    pub interleaved: bool,
}

impl<'c> Rotation<'c> {
    /// Looks the angles up in two tables by `positions`, which are `[batch, time]`.
    pub fn at(positions: Expr<'c>, tables: [Expr<'c>; 2], interleaved: bool) -> Self {
        let [cosines, sines] = tables.map(|table| table.gather(0, positions).widen());
        Self { cosines, sines, interleaved }
    }

    pub fn apply(self, heads: Expr<'c>) -> Expr<'c> {
        let (graph, width) = (heads.graph(), self.cosines.dim(2) * 2);
        let [cosines, sines] = [self.cosines, self.sines].map(|angles| angles.unsqueeze(1));
        let [x, y] = match self.interleaved {
            true => [0, 1].map(|first| heads.slice_by(3, first, width, 2)),
            false => [heads.slice(3, 0, width / 2), heads.slice(3, width / 2, width)],
        };
        let mut parts = vec![cosines * x - sines * y, sines * x + cosines * y];
        if self.interleaved {
            let pairs = graph.concat(4, &[parts[0].unsqueeze(4), parts[1].unsqueeze(4)]);
            parts = vec![pairs.reshape((heads.dims_before(3), width))];
        }
        parts.push(heads.slice(3, width, i64::MAX));
        graph.concat(3, &parts)
    }

    /// Fails the step unless the angles turn `features` of each head. 0 stands for any number.
    pub fn spanning(self, features: i64) -> Self {
        let shape = || (self.cosines.dims_before(2), features / 2);
        if features == 0 { self } else { Self { cosines: self.cosines.reshape(shape()), ..self } }
    }

    /// Applies to heads, or to `[batch, time, features]` that hold `count` heads.
    pub fn apply_to_either(self, x: Expr<'c>, count: Expr<'c>) -> Expr<'c> {
        x.by_rank(3..=4, &|rank| match rank {
            3 => join_heads(self.apply(split_heads(x, count))),
            _ => self.apply(x),
        })
    }
}
