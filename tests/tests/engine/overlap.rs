//! The resize pipeline and streams.

use std::pin::pin;
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake};
use std::thread;

use stepwell::extend::Effect;
use stepwell::ops::{Binary, Unary};
use stepwell::world::{Op, StreamId};
use stepwell::{DType, Engine, ErrorKind, ResizeActor, SessionOptions, Strategy, Tensor, bail};
use stepwell_benches::graphs;
use stepwell_benches::weighted::{self, Weighted};
use stepwell_tests::{Moment, Probe, function, graph, noise, run, try_run, unfused};

fn options(threads: usize, strategy: Strategy) -> SessionOptions {
    SessionOptions { threads: Some(threads), strategy, ..unfused() }
}

#[test]
fn results_are_bit_identical_under_every_strategy_and_stream_count() {
    let engine = Engine::new().with_plugin(weighted::plugin);
    let heavy = weighted::branches(3, 4, Weighted { resize: 1_000, launch: 20_000 }).unwrap();
    for model in [heavy, graphs::mixed_dag(300).unwrap(), graphs::fan_out(99).unwrap()]
        .map(|graph| engine.model(graph))
    {
        let results = |threads, strategy| {
            let mut session = model.session_with(options(threads, strategy)).unwrap();
            [7, 3000, 7, 64, 3000, 7].map(|length| run(&mut session, &[&noise(&[length], 0)]))
        };
        let expected = results(1, Strategy::Step);
        [Strategy::Step, Strategy::Pipeline, Strategy::Auto]
            .into_iter()
            .for_each(|strategy| assert_eq!(results(2, strategy), expected));
    }
}

#[test]
fn auto_pipelines_slow_kernels_only_where_memory_allows() {
    let slow = Probe::new(|moment| {
        if moment != Moment::Infer {
            thread::sleep(std::time::Duration::from_millis(2));
        }
        Ok(())
    });
    let pipelines = |joins: usize, memory_limit, reserve: Option<usize>| {
        let graph = function(|builder, x| {
            let x = (0..4).try_fold(x, |x, _| builder.apply(slow.clone(), &[x]))?;
            // No two of these have one size, so only packing reuses their memory.
            (0..joins).try_fold(x, |value, _| builder.apply(stepwell::ops::Concat(0), &[value, x]))
        });
        let options = SessionOptions { memory_limit, ..options(2, Strategy::Auto) };
        let mut session = Probe::engine().model(graph).session_with(options).unwrap();
        reserve.into_iter().for_each(|bytes| session.reserve(bytes).unwrap());
        for length in [100, 101] {
            run(&mut session, &[&noise(&[length], 0)]);
        }
        session.statistics().pipelined > 0
    };
    assert!(pipelines(0, None, None));
    assert!(!pipelines(20, None, None));
    assert!(!pipelines(0, Some(10_000), None));
    assert!(!pipelines(0, None, Some(10_000)));
}

#[test]
fn the_pipeline_resizes_on_its_own_thread_while_earlier_kernels_launch() {
    // The last kernel cannot be resized until the first has launched, so nothing else can pass.
    let (sender, receiver) = channel();
    let receiver = Mutex::new(receiver);
    let first = Probe::new(move |moment| {
        if moment == Moment::Launch {
            sender.send(thread::current().id()).unwrap();
        }
        Ok(())
    });
    let last = Probe::new(move |moment| {
        if moment == Moment::Resize {
            assert_ne!(
                receiver.lock().unwrap().recv_timeout(std::time::Duration::from_secs(60)).unwrap(),
                thread::current().id()
            );
        }
        Ok(())
    });
    let chain = function(|builder, x| {
        [first, last].into_iter().try_fold(x, |x, probe| builder.apply(probe, &[x]))
    });
    let (mut session, x) = (
        Probe::engine().model(chain).session_with(options(2, Strategy::Pipeline)).unwrap(),
        noise(&[3], 0),
    );
    assert_eq!(run(&mut session, &[&x]), [x]);
    assert_eq!(session.statistics().pipelined, 1);
}

#[test]
fn the_pipeline_mixes_with_cached_plans_across_segments() {
    // The first segment's plan follows both inputs, and the second's also the data of one.
    let picked = graph([("x", DType::F32), ("mask", DType::F32)], |builder, [x, mask]| {
        let (negated, count) = (
            builder.apply(Unary::Neg, &[x])?,
            builder.apply(stepwell::ops::CountNonZero, &[mask])?,
        );
        let indices = builder.apply(stepwell::ops::NonZero, &[mask, count])?;
        Ok(vec![builder.apply(stepwell::ops::Gather(0), &[negated, indices])?])
    });
    let (model, mut random) = (Engine::new().model(picked), fastrand::Rng::with_seed(0));
    let [mut step, mut pipeline] = [Strategy::Step, Strategy::Pipeline]
        .map(|strategy| model.session_with(options(2, strategy)).unwrap());
    for _ in 0..300 {
        let mask: Vec<f32> = (0..random.usize(1..7)).map(|_| f32::from(random.bool())).collect();
        let inputs = [&noise(&[6, random.usize(1..7)], 0), &Tensor::vector(&mask)];
        assert_eq!(run(&mut pipeline, &inputs), run(&mut step, &inputs));
    }
}

#[test]
fn the_resize_actor_runs_jobs_in_order_and_survives_them() {
    let (actor, log) = (ResizeActor::spawn().unwrap(), Arc::new(Mutex::new(Vec::new())));
    let note = |number| {
        let log = Arc::clone(&log);
        actor.submit(move || {
            log.lock().unwrap().push(number);
            Ok(())
        })
    };
    let (open, gate) = channel();
    let own = actor.clone();
    let blocked = actor.submit(move || gate.recv().map_or(Ok(()), |()| own.wait()));
    let (first, skipped, panicking, last) =
        (note(1), note(2), actor.submit::<()>(|| panic!("on purpose")), note(3));
    drop(skipped);
    open.send(()).unwrap();
    actor.wait().unwrap();
    assert_eq!(*log.lock().unwrap(), [1, 3]);
    [blocked, first, last].into_iter().for_each(|ticket| ticket.wait().unwrap());
    assert_eq!(panicking.wait().unwrap_err().kind(), ErrorKind::Panic);
}

#[test]
fn a_ticket_can_be_awaited() {
    struct Unpark(thread::Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let (actor, (open, gate)) = (ResizeActor::spawn().unwrap(), channel());
    let mut future = pin!(async { actor.submit(move || Ok(gate.recv().unwrap())).await });
    let waker = Arc::new(Unpark(thread::current())).into();
    let mut poll = || future.as_mut().poll(&mut Context::from_waker(&waker));
    assert!(poll().is_pending());
    open.send(42).unwrap();
    loop {
        match poll() {
            Poll::Ready(answer) => break assert_eq!(answer.unwrap(), 42),
            Poll::Pending => thread::park(),
        }
    }
}

/// A trunk, then two branches whose kernels alternate, then their sum.
fn two_branches(probe: &Probe) -> stepwell::Graph {
    function(|builder, x| {
        let trunk = builder.apply(Unary::Neg, &[x])?;
        let mut ends = [trunk; 2];
        for turn in 0..6 {
            let copy = builder.apply(probe.clone(), &[ends[turn % 2]])?;
            ends[turn % 2] = builder.apply([Unary::Abs, Unary::Neg][turn % 2], &[copy])?;
        }
        builder.apply(Binary::Sub, &ends)
    })
}

#[test]
fn branches_get_streams_and_run_side_by_side_only_if_heavy() {
    for (nanos, forks) in [(0, 0), (100_000, 1)] {
        let mut probe = Probe::new(|_| Ok(()));
        probe.nanos = nanos;
        let mut session = Probe::engine()
            .model(two_branches(&probe))
            .session_with(options(2, Strategy::Step))
            .unwrap();
        assert_eq!(
            run(&mut session, &[&Tensor::vector(&[2f32, -3.0])]),
            [Tensor::vector(&[0f32, 6.0])]
        );
        assert_eq!(session.statistics().forks, forks);
        let world = session.world().unwrap();
        let streams: Vec<u32> = world
            .query::<(&Op, &StreamId)>()
            .iter(world)
            .filter(|(op, _)| op.is::<Probe>())
            .map(|(_, stream)| stream.0)
            .collect();
        assert_eq!(streams, [0, 1, 0, 1, 0, 1]);
    }
}

#[test]
fn a_failure_on_a_stream_reaches_the_caller() {
    let mut probe =
        Probe::new(
            |moment| if moment == Moment::Launch { bail!(Device, "on purpose") } else { Ok(()) },
        );
    probe.nanos = 100_000;
    let mut session = Probe::engine()
        .model(two_branches(&probe))
        .session_with(options(2, Strategy::Step))
        .unwrap();
    assert!(
        try_run(&mut session, &[&noise(&[2], 0)])
            .unwrap_err()
            .to_string()
            .ends_with("(Probe): on purpose")
    );
}

#[test]
fn effects_run_unread_and_in_the_order_of_their_edges() {
    let log = Arc::new(Mutex::new(Vec::new()));
    let effect = |name| {
        let log = Arc::clone(&log);
        let mut probe = Probe::new(move |moment| {
            log.lock().unwrap().extend((moment == Moment::Launch).then_some(name));
            Ok(())
        });
        probe.effect = Effect::WritesState;
        probe
    };
    let ordered = graph([("x", DType::F32)], |builder, [x]| {
        // The first waits for a cut, and the second could otherwise run before that.
        let count = builder.apply(stepwell::ops::CountNonZero, &[x])?;
        let late = builder.apply(stepwell::ops::NonZero, &[x, count])?;
        let first = builder.apply(effect("first"), &[late])?;
        builder.after(first).apply(effect("second"), &[x])?;
        Ok(vec![x])
    });
    run(&mut Probe::engine().model(ordered).session().unwrap(), &[&Tensor::vector(&[1f32])]);
    assert_eq!(*log.lock().unwrap(), ["first", "second"]);
}
