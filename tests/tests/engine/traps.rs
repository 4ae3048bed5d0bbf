//! Small graphs that runtimes have got wrong.

use stepwell::ops::{self, Binary, Cast, Unary};
use stepwell::{DType, Engine, Tensor};
use stepwell_tests::{
    assert_gives, floats, function, graph, noise, run, session, try_run, unfused,
};

use crate::fusion::spelled_norm;

#[test]
fn casts_keep_their_rounding() {
    let casts = function(|builder, x| {
        [DType::I32, DType::Bool].into_iter().try_fold(x, |x, to| builder.apply(Cast(to), &[x]))
    });
    assert_gives(casts, &[&floats(&[3], &[-0.2, 0.0, 0.2])], &[Tensor::vector(&[false; 3])]);
}

#[test]
fn a_transpose_may_be_the_identity() {
    let product = function(|builder, x| {
        let (same, column) = (
            builder.apply(ops::Transpose::To(vec![0, 1]), &[x])?,
            builder.constant(floats(&[2, 1], &[1.0, 0.0])),
        );
        let product = builder.apply(ops::MatMul, &[same, column])?;
        builder.apply(Binary::Add, &[product, column])
    });
    assert_gives(
        product,
        &[&floats(&[2, 2], &[1.0, 2.0, 3.0, 4.0])],
        &[floats(&[2, 1], &[2.0, 3.0])],
    );
}

#[test]
fn explicit_padding_counts_in_a_pool() {
    let pooled = function(|builder, x| {
        let (pads, zero) = (builder.integers(&[0, 0, 1, 0, 0, 1]), builder.scalar(0f32));
        let padded = builder.apply(ops::Pad(ops::PadMode::Constant), &[x, pads, zero])?;
        builder.apply(
            ops::Pool {
                pooling: ops::Pooling::Max,
                taps: vec![2],
                window: Default::default(),
                round_up: false,
            },
            &[padded],
        )
    });
    assert_gives(
        pooled,
        &[&floats(&[1, 1, 2], &[-1.0, -2.0])],
        &[floats(&[1, 1, 3], &[0.0, -1.0, 0.0])],
    );
}

#[test]
fn a_norm_whose_means_drop_their_axis_is_not_a_layer_norm() {
    let (model, x) = (
        Engine::new().model(function(|builder, x| spelled_norm(builder, x, false))),
        noise(&[3, 3], 0),
    );
    let [fused, plain] = [Default::default(), unfused()]
        .map(|options| run(&mut model.session_with(options).unwrap(), &[&x]));
    stepwell_tests::assert_close(&fused[0], &plain[0]);
}

#[test]
fn a_fused_scale_may_still_broadcast() {
    let scaled = function(|builder, x| {
        let (normalized, scale) =
            (spelled_norm(builder, x, true)?, builder.constant(floats(&[2], &[1.0, 2.0])));
        builder.apply(Binary::Mul, &[normalized, scale])
    });
    assert_gives(scaled, &[&floats(&[1, 1], &[5.0])], &[floats(&[1, 2], &[0.0, 0.0])]);
}

#[test]
fn the_middle_of_a_pattern_may_be_an_output() {
    let silu = graph([("x", DType::F32)], |builder, [x]| {
        let gate = builder.apply(Unary::Sigmoid, &[x])?;
        Ok(vec![builder.apply(Binary::Mul, &[x, gate])?, gate])
    });
    assert_gives(silu, &[&Tensor::scalar(0f32)], &[Tensor::scalar(0f32), Tensor::scalar(0.5f32)]);
}

#[test]
fn empty_sums_are_zero_on_dirty_memory() {
    let mut session =
        session(graph([("a", DType::F32), ("b", DType::F32)], |builder, operands| {
            let sum = ops::Reduce {
                reduction: ops::Reduction::Sum,
                axes: ops::ReduceAxes::ListedOrAll,
                keep_dims: true,
            };
            Ok(vec![builder.apply(ops::MatMul, &operands)?, builder.apply(sum, &operands[..1])?])
        }));
    run(&mut session, &[&noise(&[16, 3], 0), &noise(&[3, 16], 1)]);
    let outputs = run(&mut session, &[&noise(&[16, 0], 0), &noise(&[0, 16], 1)]);
    assert_eq!(outputs, [floats(&[16, 16], &[0.0; 256]), floats(&[1, 1], &[0.0])]);
    let nothing = floats(&[0], &[]);
    assert_eq!(
        run(&mut session, &[&nothing, &nothing]),
        [Tensor::scalar(0f32), floats(&[1], &[0.0])]
    );
}

#[test]
fn a_slice_may_step_backwards() {
    let sliced = graph([("x", DType::I64)], |builder, [x]| {
        let [start, end, axis, step] = [9, 0, 0, -3].map(|value| builder.integers(&[value]));
        Ok(vec![builder.apply(ops::Slice, &[x, start, end, axis, step])?])
    });
    assert_gives(
        sliced,
        &[&Tensor::vector(&(0..10).collect::<Vec<i64>>())],
        &[Tensor::vector(&[9i64, 6, 3])],
    );
}

#[test]
fn integer_division_never_traps() {
    let mut session = session(graph([("a", DType::I8), ("b", DType::I8)], |builder, operands| {
        Ok(vec![builder.apply(Binary::Div, &operands)?])
    }));
    let [least, zero, minus_one] = [i8::MIN, 0, -1].map(Tensor::scalar);
    assert_eq!(
        try_run(&mut session, &[&least, &zero]).unwrap_err().to_string(),
        "node 'Div_0' (Div): an integer is divided by zero"
    );
    assert_eq!(run(&mut session, &[&least, &minus_one]), [least]);
}
