//! Vector functions against `f64`, and results that must not depend on threads.

use stepwell::cpu::InstructionSet;
use stepwell::ops::{self, Cast, Lane, Unary};
use stepwell::{DType, Engine, SessionOptions, Tensor};
use stepwell_tests::{function, graph, noise, run};

#[test]
fn elementary_functions_are_accurate_on_every_instruction_set() {
    let special = [0.0, 1e-30, -1e-8, 88.7, -86.0, 100.0, -100.0, 1e30, f32::INFINITY, f32::NAN];
    let x = Tensor::vector(
        &(-6000..6000).map(|step| step as f32 / 499.0).chain(special).collect::<Vec<_>>(),
    );
    // Both forms of GELU are bounded in absolute terms where they vanish.
    let functions = [Unary::Exp, Unary::Tanh, Unary::Erf, Unary::Sigmoid, Unary::Silu, Unary::Relu]
        .map(|op| (op, 1e-37));
    for (op, absolute) in
        functions.into_iter().chain([(Unary::Gelu, 2e-7), (Unary::GeluTanh, 2e-7)])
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
        let [filter, depthwise, dense] = [&[70, 9, 3, 3][..], &[70, 1, 3, 3], &[70, 133]]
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
    let (model, x) = (Engine::new().model(network), noise(&[2, 9, 31, 29], 2));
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
