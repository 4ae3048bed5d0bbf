//! Fast paths against plain ones, and results that must not depend on threads.

use stepwell::cpu::InstructionSet;
use stepwell::extend::Op;
use stepwell::ops::{self, Cast, Lane, Unary};
use stepwell::{DType, Engine, SessionOptions, Tensor, bf16};
use stepwell_tests::{assert_close, function, graph, noise, run};

#[test]
fn elementary_functions_are_accurate_on_every_instruction_set() {
    let special = [
        0.0,
        1e-30,
        1e-42,
        -1e-8,
        8191.5,
        -70000.0,
        88.7,
        -86.0,
        -47.3,
        100.0,
        -100.0,
        1e30,
        f32::INFINITY,
        f32::NAN,
    ];
    let x = Tensor::vector(
        &(-6000..6000).map(|step| step as f32 / 499.0).chain(special).collect::<Vec<_>>(),
    );
    // The last four are bounded in absolute terms where they vanish.
    let functions = [
        Unary::Exp,
        Unary::Tanh,
        Unary::Erf,
        Unary::Sigmoid,
        Unary::Silu,
        Unary::Relu,
        Unary::Log,
        Unary::Softplus,
        Unary::Sign,
    ]
    .map(|op| (op, 1e-37));
    for (op, absolute) in functions
        .into_iter()
        .chain([Unary::Gelu, Unary::GeluTanh, Unary::Sin, Unary::Cos].map(|op| (op, 2e-7)))
    {
        let both = graph([("x", DType::F32)], |builder, [x]| {
            let wide = builder.apply(Cast(DType::F64), &[x])?;
            Ok(vec![builder.apply(op, &[x])?, builder.apply(op, &[wide])?])
        });
        for isa in InstructionSet::available() {
            let results = run(
                &mut Engine::new().with_instruction_set(isa).model(both.clone()).session().unwrap(),
                &[&x],
            );
            for (&got, &exact) in results[0]
                .as_slice::<f32>()
                .unwrap()
                .iter()
                .zip(results[1].as_slice::<f64>().unwrap())
            {
                let is_close = (f64::from(got) - exact).abs() <= absolute + 4e-7 * exact.abs();
                assert!(
                    is_close || got == exact as f32 || got.is_nan() && exact.is_nan(),
                    "{op:?} on {isa}: {got} for {exact}"
                );
            }
        }
    }
}

#[test]
fn results_are_bit_identical_on_any_number_of_threads() {
    let network = function(|builder, x| {
        let [filter, depthwise, dense] = [&[70, 33, 3, 3][..], &[70, 1, 3, 3], &[70, 133]]
            .map(|shape| builder.constant(noise(shape, 1)));
        let window = ops::Window { padding: ops::Padding::SameUpper, ..ops::Window::default() };
        let x = builder.apply(ops::Conv { window: window.clone(), groups: 1 }, &[x, filter])?;
        let x = builder.apply(Unary::Gelu, &[x])?;
        let x = builder.apply(ops::Conv { window, groups: 70 }, &[x, depthwise])?;
        let x = builder.apply(ops::Transpose::To(vec![0, 2, 3, 1]), &[x])?;
        let x = builder.apply(ops::MatMul, &[x, dense])?;
        let x = builder
            .apply(ops::Normalize { lane: Lane::Along(-1), center: true, epsilon: 1e-5 }, &[x])?;
        builder.apply(ops::Softmax { lane: Lane::Along(2), log: false }, &[x])
    });
    let (model, x) = (Engine::new().model(network), noise(&[2, 33, 31, 29], 2));
    let on = |threads| {
        run(
            &mut model
                .session_with(SessionOptions { threads: Some(threads), ..Default::default() })
                .unwrap(),
            &[&x],
        )
    };
    let expected = on(1);
    // The sessions share the workers, too.
    std::thread::scope(|scope| {
        [2, 3, 7].into_iter().for_each(|threads| {
            _ = scope.spawn({
                let (on, expected) = (&on, &expected);
                move || assert_eq!(on(threads), *expected)
            })
        })
    });
}

/// Applies `op` to `x` and `weights`, first as a constant and then as an input.
pub(crate) fn with_constant_and_input(
    engine: &Engine,
    op: impl Into<Op>,
    x: &Tensor,
    weights: &Tensor,
) -> [Tensor; 2] {
    let op = op.into();
    let both = graph([("x", DType::F32), ("weights", DType::F32)], |builder, [x, input]| {
        let constant = builder.constant(weights.clone());
        [constant, input]
            .into_iter()
            .map(|weights| builder.apply(op.clone(), &[x, weights]))
            .collect()
    });
    run(&mut engine.model(both).session().unwrap(), &[x, weights]).try_into().unwrap()
}

#[test]
fn winograd_agrees_with_direct_convolution() {
    let (mut random, mut differing) = (fastrand::Rng::with_seed(0), 0);
    for isa in InstructionSet::available().cycle().take(90) {
        let (taps, lines) = ([3, 4, 5, 7, 8, 11][random.usize(..6)], [1, 1, 3][random.usize(..3)]);
        let (channels, filters, width) = (
            random.usize(32..50),
            random.usize(32..80),
            random.usize(60..if lines == 1 { 900 } else { 150 }),
        );
        let window = ops::Window {
            strides: vec![random.usize(1..3), 1],
            dilations: vec![random.usize(1..3), random.usize(1..6)],
            padding: ops::Padding::Explicit(vec![
                random.usize(..3),
                random.usize(..9),
                random.usize(..3),
                random.usize(..9),
            ]),
        };
        let x = noise(
            &[
                random.usize(1..3),
                channels,
                if lines == 1 { random.usize(1..3) } else { random.usize(5..14) },
                width,
            ],
            0,
        );
        let mut weights = noise(&[filters, channels, lines, taps], 1);
        weights
            .as_mut_slice::<f32>()
            .unwrap()
            .iter_mut()
            .for_each(|weight| *weight /= ((channels * lines * taps) as f32).sqrt());
        let [mapped, direct] = with_constant_and_input(
            &Engine::new().with_instruction_set(isa),
            ops::Conv { window, groups: 1 },
            &x,
            &weights,
        );
        assert_close(&mapped, &direct);
        differing += usize::from(mapped != direct);
    }
    assert!(differing > 45, "only {differing} cases used the method");
}

#[test]
fn weights_that_are_exactly_bf16_lose_nothing_at_half_width() {
    for (rows, depth, columns) in [(4, 64, 70), (9, 6002, 17), (5, 7, 3)] {
        let mut weights = noise(&[depth, columns], 1);
        weights
            .as_mut_slice::<f32>()
            .unwrap()
            .iter_mut()
            .for_each(|weight| *weight = bf16::from_f32(*weight).into());
        // The last column makes these need their full width, and is left out of the comparison.
        let mut wide = weights.clone();
        wide.as_mut_slice::<f32>().unwrap()[columns - 1] += 1e-4;
        for isa in InstructionSet::available() {
            let (engine, x) = (Engine::new().with_instruction_set(isa), noise(&[rows, depth], 0));
            let [narrow, wide] = [&weights, &wide].map(|weights| {
                let [product, _] = with_constant_and_input(&engine, ops::MatMul, &x, weights);
                let rows = product.as_slice::<f32>().unwrap().chunks(columns);
                rows.flat_map(|row| &row[..columns - 1]).copied().collect::<Vec<_>>()
            });
            assert_eq!(narrow, wide);
        }
    }
}
