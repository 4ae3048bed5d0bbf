//! Resizing, the plan cache, the arena and pinned tensors.

use stepwell::ops::{self, Binary, Reshape, Unary};
use stepwell::{DType, Engine, ErrorKind, SessionOptions, Tensor};
use stepwell_benches::graphs;
use stepwell_tests::{floats, function, graph, launched, noise, run, session, try_run, unfused};

#[test]
fn only_the_kernels_after_a_changed_input_are_resized() {
    let two_chains = graph([("a", DType::F32), ("b", DType::F32)], |builder, inputs| {
        let mut chain = |input, length| {
            (0..length).try_fold(input, |value, _| builder.apply(Unary::Neg, &[value]))
        };
        Ok(vec![chain(inputs[0], 10)?, chain(inputs[1], 3)?])
    });
    let mut session = Engine::new().model(two_chains).session_with(unfused()).unwrap();
    let a = noise(&[5], 0);
    run(&mut session, &[&a, &noise(&[2], 0)]);
    let before = session.statistics().resizes;
    let outputs = run(&mut session, &[&a, &floats(&[1], &[4.0])]);
    // Three kernels, and the export of their result.
    assert_eq!(session.statistics().resizes - before, 4);
    assert_eq!(outputs, [a, floats(&[1], &[-4.0])]);
}

#[test]
fn a_plan_is_kept_on_its_second_use_and_replays_on_a_grown_arena() {
    let mut session =
        Engine::new().model(graphs::mixed_dag(40).unwrap()).session_with(unfused()).unwrap();
    let inputs = [noise(&[3], 0), noise(&[5000], 1)];
    let expected = inputs.each_ref().map(|x| run(&mut session, &[x]));
    assert_eq!(session.memory().plan_cache, 0);
    for turn in 0..8 {
        assert_eq!(run(&mut session, &[&inputs[turn % 2]]), expected[turn % 2]);
    }
    assert_eq!((session.statistics().plan_misses, session.statistics().plan_hits), (4, 6));
}

#[test]
fn the_cache_stays_within_its_bound() {
    let options = SessionOptions { plan_cache_bytes: 100_000, ..unfused() };
    let mut session =
        Engine::new().model(graphs::chain(20).unwrap()).session_with(options).unwrap();
    for length in (1..100).flat_map(|length| [length, length]) {
        assert_eq!(
            run(&mut session, &[&Tensor::zeros(DType::F32, &[length]).unwrap()]),
            [Tensor::vector(&vec![20f32; length])]
        );
        assert!(session.memory().plan_cache <= 100_000);
    }
    assert!(session.memory().plan_cache > 50_000);
}

#[test]
fn shape_arithmetic_and_views_launch_nothing() {
    let mut session = session(function(|builder, x| {
        let (shape, first, rest) = (
            builder.apply(ops::ShapeOf::ALL, &[x])?,
            builder.integers(&[0]),
            builder.integers(&[-1]),
        );
        let rows = builder.apply(ops::Gather(0), &[shape, first])?;
        let wanted = builder.apply(ops::Concat(0), &[rest, rows])?;
        let x = builder.apply(Reshape::To, &[x, wanted])?;
        builder.apply(Unary::Neg, &[x])
    }));
    assert_eq!(run(&mut session, &[&noise(&[2, 3, 4], 0)])[0].shape(), [12, 2]);
    assert_eq!(run(&mut session, &[&noise(&[5, 1], 0)])[0].shape(), [1, 5]);
    assert_eq!(launched(&mut session), ["Neg"]);
}

#[test]
fn memory_is_reused_reserved_limited_and_given_back() {
    let chain = function(|builder, x| {
        let x = (0..20).try_fold(x, |value, _| builder.apply(Unary::Tanh, &[value]))?;
        builder.apply(ops::Cast(DType::F16), &[x])
    });
    let options = SessionOptions { memory_limit: Some(100_000), ..unfused() };
    let (mut session, x) =
        (Engine::new().model(chain).session_with(options).unwrap(), noise(&[1024], 0));
    let expected = run(&mut session, &[&x]);
    // The whole chain works in place.
    assert_eq!(
        (session.memory().arena, session.memory().peak_live, session.memory().slots),
        (4096, 4096, 2048)
    );

    assert_eq!(
        try_run(&mut session, &[&noise(&[30_000], 0)]).unwrap_err().kind(),
        ErrorKind::OutOfMemory
    );
    session.reserve(50_000).unwrap();
    run(&mut session, &[&noise(&[12_000], 0)]);
    assert_eq!(session.memory().arena, 50_000);
    session.trim();
    assert_eq!(session.memory().arena + session.memory().slots + session.memory().plan_cache, 0);
    assert_eq!(run(&mut session, &[&x]), expected);
}

#[test]
fn new_shapes_waste_a_bounded_part_of_the_arena() {
    // No two tensors have one size, so only the search finds memory to reuse.
    let growing = Engine::new().model(function(|builder, x| {
        (0..40).try_fold(x, |value, _| builder.apply(ops::Concat(0), &[value, x]))
    }));
    for (memory_limit, most_waste) in [(None, 1 << 20), (Some(1_200_000), 75_000)] {
        let mut session =
            growing.session_with(SessionOptions { memory_limit, ..unfused() }).unwrap();
        for length in (100..2_000).step_by(50) {
            assert_eq!(run(&mut session, &[&noise(&[length], 0)])[0].shape(), [41 * length]);
            let memory = session.memory();
            let waste = if length == 100 { 0 } else { most_waste };
            assert!(memory.arena <= (memory.peak_live + waste) * 11 / 10, "{memory:?}");
        }
    }

    let mut session = growing.session_with(unfused()).unwrap();
    session.reserve(50_000).unwrap();
    for length in [100, 120, 140] {
        run(&mut session, &[&noise(&[length], 0)]);
        assert_eq!(session.memory().arena, 50_000);
    }
}

#[test]
fn a_pinned_tensor_survives_fusion_and_reuse() {
    let mut session = session(function(|builder, x| {
        let doubled = builder.apply(Binary::Add, &[x, x])?;
        builder.name(doubled, "doubled");
        let negated = builder.apply(Unary::Neg, &[doubled])?;
        builder.apply(Unary::Relu, &[negated])
    }));
    let (x, y) = (floats(&[2], &[1.0, -2.0]), floats(&[2], &[0.0, 4.0]));
    session.pin("doubled").unwrap();
    assert_eq!(run(&mut session, &[&x]), [y.clone(), floats(&[2], &[2.0, -4.0])]);
    session.unpin("doubled");
    assert_eq!(run(&mut session, &[&x]), [y]);
    assert_eq!((launched(&mut session), session.total_steps()), (vec!["Chain".to_owned()], 2));
    assert_eq!(
        session.pin("tripled").unwrap_err().to_string(),
        "the model has no tensor 'tripled'"
    );
}
