//! What errors say, and that a session works after each.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use stepwell::ops::{self, Binary};
use stepwell::{CancelToken, DType, Dim, Engine, ErrorKind, Graph, GraphBuilder, Result, Session};
use stepwell::{SessionOptions, Stage, Strategy, Tensor, bail};
use stepwell_benches::graphs;
use stepwell_tests::{Moment, Probe, function, graph, noise, run, session, try_run, unfused};

const STAGES: [Stage; 9] = {
    use Stage::*;
    [Prepare, Infer, Resize, Allocate, Record, Launch, Route, Collect, Count]
};

#[test]
fn a_wrong_input_is_named_with_both_types_and_shapes() {
    let mut builder = GraphBuilder::new();
    let x = builder.input("x", DType::F32, [Dim::from("batch"), 3.into()]);
    builder.output("y", x).unwrap();
    let (mut session, good, wide, integers) =
        (session(builder.finish()), noise(&[2, 3], 0), noise(&[2, 4], 0), Tensor::vector(&[1i64]));
    let cases: [(&[(&str, &Tensor)], &str); 5] = [
        (&[("x", &wide)], "input 'x': expected f32 [batch, 3], got f32 [2, 4]"),
        (&[("x", &integers)], "input 'x': expected f32 [batch, 3], got i64 [1]"),
        (&[], "input 'x' (f32 [batch, 3]) is missing"),
        (&[("z", &good)], "the model has no input 'z'; it has: x"),
        (&[("x", &good), ("x", &good)], "input 'x' is given twice"),
    ];
    for (inputs, expected) in cases {
        assert_eq!(
            session
                .run(inputs.iter().map(|(name, tensor)| (name, tensor.view())))
                .unwrap_err()
                .to_string(),
            expected
        );
        assert_eq!(run(&mut session, &[&good]), std::slice::from_ref(&good));
    }
}

#[test]
fn a_wrong_shape_names_the_node_and_what_was_fused_with_it() {
    let mut session = session(function(|builder, x| {
        let weights = builder.constant(noise(&[3, 2], 0));
        let product = builder.apply(ops::MatMul, &[x, weights])?;
        builder.apply(ops::Unary::Relu, &[product])
    }));
    let error = try_run(&mut session, &[&noise(&[1, 4], 0)]).unwrap_err();
    let expected = "node 'MatMul_0' (MatMul, fused with Relu 'Relu_1'): \
        expected matching inner sizes, got shapes [1, 4] and [3, 2]";
    assert_eq!((error.node(), &error.to_string()[..]), (Some("MatMul_0"), expected));
    assert_eq!(run(&mut session, &[&noise(&[1, 3], 0)])[0].shape(), [1, 2]);
}

#[test]
fn a_wrong_type_is_refused_when_the_node_is_added() {
    let mut builder = GraphBuilder::new();
    let operands = [builder.scalar(1f32), builder.scalar(1i64)];
    let message = builder.apply(Binary::Add, &operands).unwrap_err().to_string();
    assert_eq!(message, "node 'Add_0' (Add): expected inputs of one type, got f32 and i64");
}

#[test]
fn a_size_that_no_machine_has_is_an_error() {
    let mut session = session(graph([("shape", DType::I64)], |builder, [shape]| {
        let one = builder.scalar(1f32);
        Ok(vec![builder.apply(ops::Expand, &[one, shape])?])
    }));
    for size in [1i64 << 24, 1 << 40] {
        assert_eq!(
            try_run(&mut session, &[&Tensor::vector(&[size, size])]).unwrap_err().kind(),
            ErrorKind::OutOfMemory
        );
    }
    assert_eq!(run(&mut session, &[&Tensor::vector(&[1i64])]), [Tensor::vector(&[1f32])]);
}

#[test]
fn pads_that_would_take_all_memory_to_plan_are_refused() {
    let mut session = session(function(|builder, x| {
        let (pads, zero) = (builder.integers(&[0, 1 << 31]), builder.scalar(0f32));
        builder.apply(ops::Pad(ops::PadMode::Reflect), &[x, pads, zero])
    }));
    assert_eq!(
        try_run(&mut session, &[&noise(&[2], 0)]).unwrap_err().kind(),
        ErrorKind::Unsupported
    );
}

/// A running sum through 40 probes, the middle one of which is `middle`.
fn probed_sum(middle: Probe, others: &Probe) -> Graph {
    graph([("x", DType::F32), ("sum", DType::F32)], |builder, [x, sum]| {
        let x = (0..40).try_fold(x, |x, index| {
            builder.apply(if index == 20 { middle.clone() } else { others.clone() }, &[x])
        })?;
        Ok(vec![builder.apply(Binary::Add, &[x, sum])?])
    })
}

/// Runs a good step, one of a new shape that `arm` spoils, and a good one of that shape.
fn assert_survives(session: &mut Session, arm: &AtomicBool, check: impl FnOnce(stepwell::Error)) {
    session.carry("y", "sum").unwrap();
    let (one, ones) = (Tensor::vector(&[1f32]), Tensor::vector(&[1f32; 2]));
    run(session, &[&one, &one]);
    arm.store(true, Relaxed);
    check(try_run(session, &[&ones]).unwrap_err());
    arm.store(false, Relaxed);
    session.cancel_token().reset();
    assert_eq!(
        (run(session, &[&ones]), session.total_steps()),
        (vec![Tensor::vector(&[3f32; 2])], 2)
    );
}

#[test]
fn a_kernel_may_fail_panic_or_cancel_at_any_moment_under_any_strategy() {
    for strategy in [Strategy::Step, Strategy::Pipeline] {
        for moment in [Moment::Infer, Moment::Resize, Moment::Launch] {
            for kind in [ErrorKind::Device, ErrorKind::Panic, ErrorKind::Cancelled] {
                let (arm, token, launches) = (
                    Arc::new(AtomicBool::new(false)),
                    Arc::new(OnceLock::<CancelToken>::new()),
                    Arc::new(AtomicUsize::new(0)),
                );
                let (armed, own_token) = (Arc::clone(&arm), Arc::clone(&token));
                let middle = Probe::new(move |now| {
                    match kind {
                        _ if now != moment || !armed.load(Relaxed) => {}
                        ErrorKind::Panic => panic!("on purpose"),
                        ErrorKind::Cancelled => own_token.get().unwrap().cancel(),
                        _ => bail!(Device, "on purpose"),
                    }
                    Ok(())
                });
                let counted = Arc::clone(&launches);
                let others = Probe::new(move |now| {
                    Ok(_ = counted.fetch_add(usize::from(now == Moment::Launch), Relaxed))
                });
                let mut session = Probe::engine()
                    .model(probed_sum(middle, &others))
                    .session_with(SessionOptions { strategy, ..unfused() })
                    .unwrap();
                token.set(session.cancel_token()).unwrap();
                assert_survives(&mut session, &arm, |error| {
                    assert_eq!(error.kind(), kind, "{strategy:?} {moment:?}");
                    assert!(
                        kind == ErrorKind::Cancelled || error.node() == Some("Probe_20"),
                        "{error}"
                    );
                    assert!(launches.load(Relaxed) <= 39 + 20, "later kernels ran");
                });
            }
        }
    }
}

#[test]
fn a_system_may_fail_or_panic_around_any_stage() {
    let positions =
        STAGES.into_iter().flat_map(|stage| [stage.before(), stage.into(), stage.after()]);
    for (position, strategy, panics) in
        positions.flat_map(|at| [(at, Strategy::Step, false), (at, Strategy::Pipeline, true)])
    {
        let (arm, mut engine) = (Arc::new(AtomicBool::new(false)), Probe::engine());
        let armed = Arc::clone(&arm);
        engine.add_system(position, move || -> Result<(), &'static str> {
            assert!(!(panics && armed.load(Relaxed)), "on purpose");
            if armed.load(Relaxed) { Err("on purpose") } else { Ok(()) }
        });
        let idle = Probe::new(|_| Ok(()));
        let mut session = engine
            .model(probed_sum(idle.clone(), &idle))
            .session_with(SessionOptions { strategy, ..unfused() })
            .unwrap();
        assert_survives(&mut session, &arm, |error| {
            let message = error.to_string();
            assert!(
                message.starts_with("system 'engine::failures::a_system_may")
                    && message.ends_with("on purpose"),
                "{message}"
            );
        });
    }
}

#[test]
fn a_cancellation_in_any_stage_stops_this_step_or_the_next() {
    for stage in STAGES {
        let (token, mut engine) = (Arc::new(OnceLock::<CancelToken>::new()), Engine::new());
        let own = Arc::clone(&token);
        engine.add_system(stage.before(), move || own.get().unwrap().cancel());
        let mut session = engine.model(graphs::chain(3).unwrap()).session().unwrap();
        token.set(session.cancel_token()).unwrap();
        let error = session
            .run_steps(5, std::iter::repeat([("x", noise(&[1], 0))]), |_| Ok(()))
            .unwrap_err();
        assert_eq!(
            (error.kind(), session.total_steps()),
            (ErrorKind::Cancelled, u64::from(stage > Stage::Launch))
        );
    }
}

#[test]
fn an_endless_loop_stops_at_a_deadline_or_from_another_thread() {
    let (mut session, x) = (
        Engine::new().model(graphs::counted_loop(usize::MAX / 2).unwrap()).session().unwrap(),
        noise(&[4], 0),
    );
    session.set_deadline(Some(Instant::now() + Duration::from_millis(20)));
    assert_eq!(try_run(&mut session, &[&x]).unwrap_err().kind(), ErrorKind::TimedOut);
    session.set_deadline(None);
    let token = session.cancel_token();
    let canceller = std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(20));
        token.cancel();
    });
    assert_eq!(try_run(&mut session, &[&x]).unwrap_err().kind(), ErrorKind::Cancelled);
    canceller.join().unwrap();
}

#[test]
fn a_check_runs_between_kernels_unless_they_are_brief() {
    let mut session =
        Engine::new().model(graphs::chain(50).unwrap()).session_with(unfused()).unwrap();
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&calls);
    session.set_check(move || Ok(_ = counter.fetch_add(1, Relaxed)));
    let mut calls_for = |length| {
        run(&mut session, &[&noise(&[length], 0)]);
        calls.swap(0, Relaxed)
    };
    assert!((1..5).contains(&calls_for(4)));
    assert!(calls_for(1 << 18) >= 50);
}
