//! That patterns are fused, and keep their results.

use stepwell::ops::{self, Binary, Compare, Lane, Reshape, Transpose, Unary};
use stepwell::world::{Op, Rate};
use stepwell::{DType, Engine, Graph, GraphBuilder, Result, Tensor, ValueId};
use stepwell_tests::{
    assert_close, floats, function, launched, noise, run, session, try_run, unfused,
};

#[track_caller]
fn assert_fuses(graph: Graph, inputs: &[&Tensor], kernels: &[&str]) {
    let model = Engine::new().model(graph);
    let mut session = model.session().unwrap();
    assert_close(
        &run(&mut session, inputs)[0],
        &run(&mut model.session_with(unfused()).unwrap(), inputs)[0],
    );
    assert_eq!(launched(&mut session), kernels);
}

fn with(builder: &mut GraphBuilder, op: Binary, x: ValueId, number: f32) -> Result<ValueId> {
    let number = builder.scalar(number);
    builder.apply(op, &[x, number])
}

pub(crate) fn spelled_norm(
    builder: &mut GraphBuilder,
    x: ValueId,
    keep_dims: bool,
) -> Result<ValueId> {
    let (axes, mean) = (
        builder.integers(&[-1]),
        ops::Reduce { reduction: ops::Reduction::Mean, axes: ops::ReduceAxes::Listed, keep_dims },
    );
    let average = builder.apply(mean, &[x, axes])?;
    let centered = builder.apply(Binary::Sub, &[x, average])?;
    let squares = with(builder, Binary::Pow, centered, 2.0)?;
    let variance = builder.apply(mean, &[squares, axes])?;
    let shifted = with(builder, Binary::Add, variance, 1e-5)?;
    let deviation = builder.apply(Unary::Sqrt, &[shifted])?;
    builder.apply(Binary::Div, &[centered, deviation])
}

#[test]
fn a_dense_layer_with_gelu_and_a_norm_is_two_kernels() {
    let layer = function(|builder, x| {
        let [weights, bias] = [&[20, 20][..], &[20]].map(|shape| builder.constant(noise(shape, 1)));
        let product = builder.apply(ops::MatMul, &[x, weights])?;
        let biased = builder.apply(Binary::Add, &[bias, product])?;
        let scaled = with(builder, Binary::Div, biased, 2f32.sqrt())?;
        let curve = builder.apply(Unary::Erf, &[scaled])?;
        let gate = with(builder, Binary::Add, curve, 1.0)?;
        let gated = builder.apply(Binary::Mul, &[biased, gate])?;
        let gelu = with(builder, Binary::Mul, gated, 0.5)?;
        let residual = builder.apply(Binary::Add, &[gelu, x])?;
        let normalized = spelled_norm(builder, residual, true)?;
        builder.apply(Binary::Mul, &[normalized, bias])
    });
    assert_fuses(layer, &[&noise(&[2, 7, 20], 2)], &["MatMul", "LayerNorm"]);
}

#[test]
fn batch_norm_goes_into_the_weights_of_a_convolution() {
    let block = function(|builder, x| {
        let weights = builder.constant(noise(&[5, 3, 3], 1));
        let conv = builder
            .apply(ops::Conv { window: ops::Window::default(), groups: 1 }, &[x, weights])?;
        [Binary::Mul, Binary::Add].into_iter().try_fold(conv, |value, op| {
            let vector = builder.constant(noise(&[5], 2));
            let aligned = builder.apply(Reshape::PerChannel, &[vector, conv])?;
            builder.apply(op, &[value, aligned])
        })
    });
    let mut session = Engine::new().model(block.clone()).session().unwrap();
    let world = session.world().unwrap();
    assert!(world.query::<&stepwell::world::Op>().iter(world).all(|op| !op.is::<ops::Fused>()));
    // The export turns channels-last into the caller's order.
    assert_fuses(block, &[&noise(&[2, 3, 9], 3)], &["Conv", "Export"]);
}

#[test]
fn a_padding_and_a_transposed_convolution_become_plain_convolutions() {
    let block = function(|builder, x| {
        let [down, up] = [[5, 3, 3], [5, 2, 4]].map(|shape| builder.constant(noise(&shape, 1)));
        let (pads, zero) = (builder.integers(&[0, 0, 1, 0, 0, 2]), builder.scalar(0f32));
        let padded = builder.apply(ops::Pad(ops::PadMode::Constant), &[x, pads, zero])?;
        let window = ops::Window { strides: vec![2], ..Default::default() };
        let short =
            builder.apply(ops::Conv { window: window.clone(), groups: 1 }, &[padded, down])?;
        let (output_padding, output_shape) = (vec![], vec![]);
        builder.apply(
            ops::ConvTranspose { window, groups: 1, output_padding, output_shape },
            &[short, up],
        )
    });
    assert_fuses(block, &[&noise(&[2, 3, 9], 3)], &["Conv", "Conv", "Export"]);
}

#[test]
fn grouped_query_attention_is_one_kernel_and_zeroes_a_fully_masked_row() {
    let mut builder = GraphBuilder::new();
    let query = builder.input("query", DType::F32, ["b", "h", "q", "d"]);
    let cache = builder.input("cache", DType::F32, ["b", "g", "k", "d"]);
    let mut attend = || {
        let [axis, repeats, merged] =
            [&[2][..], &[1, 1, 3, 1, 1], &[1, 6, -1, 8]].map(|list| builder.integers(list));
        let grouped = builder.apply(Reshape::Unsqueeze, &[cache, axis])?;
        let expanded = builder.apply(ops::Expand, &[grouped, repeats])?;
        let heads = builder.apply(Reshape::To, &[expanded, merged])?;
        let key = builder.apply(Transpose::To(vec![0, 1, 3, 2]), &[heads])?;
        let operands = [
            with(&mut builder, Binary::Mul, query, 0.6)?,
            with(&mut builder, Binary::Mul, key, 0.6)?,
        ];
        let (scores, mask) = (
            builder.apply(ops::MatMul, &operands)?,
            builder.constant(floats(&[2, 1], &[0.0, f32::NEG_INFINITY])),
        );
        let masked = builder.apply(Binary::Add, &[scores, mask])?;
        let (weights, zero) = (
            builder.apply(ops::Softmax { lane: Lane::Along(-1), log: false }, &[masked])?,
            builder.scalar(0f32),
        );
        let is_nan = builder.apply(Compare::NotEqual, &[weights, weights])?;
        let guarded = builder.apply(ops::Where, &[is_nan, zero, weights])?;
        let mixed = builder.apply(ops::MatMul, &[guarded, heads])?;
        let y = builder.apply(Transpose::To(vec![0, 2, 1, 3]), &[mixed])?;
        builder.output("y", y)
    };
    attend().unwrap();
    assert_fuses(
        builder.finish(),
        &[&noise(&[1, 6, 2, 8], 0), &noise(&[1, 2, 11, 8], 1)],
        &["Attention"],
    );
}

/// Expands `x` to three copies of itself, as PyTorch spells `x.expand(3, x.size(axis))`.
fn spelled_expand(builder: &mut GraphBuilder, x: ValueId, axis: i64) -> Result<ValueId> {
    let [axis, one, open] = [axis, 1, -1].map(|number| builder.scalar(number));
    let [front, three, flat] = [0, 3, -1].map(|number| builder.integers(&[number]));
    let shape = builder.apply(ops::ShapeOf::ALL, &[x])?;
    let size = builder.apply(ops::Gather(0), &[shape, axis])?;
    let size = builder.apply(Reshape::Unsqueeze, &[size, front])?;
    let wanted = builder.apply(ops::Concat(0), &[three, size])?;
    let wanted = builder.apply(Reshape::To, &[wanted, flat])?;
    let rank = builder.apply(ops::ShapeOf::ALL, &[wanted])?;
    let ones = builder.apply(ops::Expand, &[one, rank])?;
    let markers = builder.apply(Binary::Mul, &[ones, open])?;
    let is_open = builder.apply(Compare::Equal, &[wanted, markers])?;
    let wanted = builder.apply(ops::Where, &[is_open, ones, wanted])?;
    builder.apply(ops::Expand, &[x, wanted])
}

#[test]
fn shape_arithmetic_is_one_kernel() {
    let mut session = session(function(|builder, x| spelled_expand(builder, x, -1)));
    for length in [2, 0, 5] {
        let expected = floats(&[3, length], &vec![0.5; 3 * length]);
        assert_eq!(run(&mut session, &[&floats(&[length], &vec![0.5; length])]), [expected]);
    }
    let world = session.world().unwrap();
    let mut kernels = world.query::<(&Op, &Rate)>();
    let per_shape = kernels.iter(world).filter(|(_, rate)| **rate == Rate::PerShape);
    assert_eq!(per_shape.map(|(op, _)| op.name()).collect::<Vec<_>>(), ["Sizes"]);
}

#[test]
fn joined_shape_arithmetic_still_refuses_a_missing_axis() {
    let mut session = session(function(|builder, x| spelled_expand(builder, x, 2)));
    let message = try_run(&mut session, &[&noise(&[4], 1)]).unwrap_err().to_string();
    assert!(message.contains("Gather") && message.contains("axis 2 is out of range"), "{message}");
}
