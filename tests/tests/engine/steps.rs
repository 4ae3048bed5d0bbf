//! Many steps in one call, and random numbers across steps.

use std::ops::ControlFlow;
use std::sync::mpsc::sync_channel;

use stepwell::bevy_ecs::{self, prelude::*};
use stepwell::ops::{self, Binary, Distribution, Random};
use stepwell::world::LoopCount;
use stepwell::{DType, Engine, Inputs, LoopResults, Session, SessionOptions, Stage, Tensor};
use stepwell_tests::{graph, run};

fn summing(engine: &Engine) -> Session {
    let sum = graph([("x", DType::I64), ("sum", DType::I64)], |builder, [x, sum]| {
        Ok(vec![builder.apply(Binary::Add, &[x, sum])?])
    });
    let mut session = engine.model(sum).session().unwrap();
    session.carry("y", "sum").unwrap();
    session
}

fn start(x: i64) -> Inputs {
    [("x", Tensor::scalar(x)), ("sum", Tensor::scalar(100i64))].into()
}

#[test]
fn a_bounded_queue_feeds_steps_and_loses_no_batch() {
    let (mut session, (sender, receiver)) = (summing(&Engine::new()), sync_channel(2));
    let producer = std::thread::spawn(move || {
        let batches =
            [start(1)].into_iter().chain((2..=6i64).map(|x| [("x", Tensor::scalar(x))].into()));
        batches.for_each(|batch| sender.send(batch).unwrap());
    });
    let mut sums = Vec::new();
    let mut take = |count| {
        session
            .run_steps(count, &receiver, |outputs| {
                outputs.get("y")?.integers().map(|sum| sums.extend(sum))
            })
            .unwrap()
    };
    assert_eq!([take(0), take(4), take(100)], [0, 4, 2]);
    assert_eq!(sums, [101, 103, 106, 110, 115, 121]);
    producer.join().unwrap();
}

#[test]
fn inputs_stay_until_a_callback_changes_them() {
    let mut session = summing(&Engine::new());
    let steps = session.run_steps_with(10, start(1), |outputs, next| {
        let sum = outputs.get("y")?.integers()?[0];
        if sum == 103 {
            next.set("x", Tensor::scalar(1000i64));
        }
        Ok(if sum > 2000 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    });
    assert_eq!((steps.unwrap(), session.state("sum").unwrap()), (5, Some(Tensor::scalar(2103i64))));
}

#[test]
fn a_system_sees_both_counts_and_can_stop_a_call() {
    #[derive(Resource, Default)]
    struct Seen(Vec<(u64, u64)>);

    let mut engine = Engine::new();
    engine.add_setup(|world| _ = world.init_resource::<Seen>());
    engine.add_system(Stage::Count, |mut count: Single<&mut LoopCount>, mut seen: ResMut<Seen>| {
        seen.0.push((count.current(), count.total()));
        if count.current() == 2 {
            count.stop();
        }
    });
    let mut session = summing(&engine);
    for _ in 0..2 {
        assert_eq!(
            session.run_steps_with(50, start(1), |_, _| Ok(ControlFlow::Continue(()))).unwrap(),
            2
        );
    }
    assert_eq!(session.world().unwrap().resource::<Seen>().0, [(1, 1), (2, 2), (1, 3), (2, 4)]);
}

#[test]
fn noise_is_new_on_each_step_and_iteration_and_repeats_under_a_seed() {
    let noise = graph([], |builder, []| {
        let (zero, shape, trips) =
            (builder.scalar(0f32), builder.integers(&[20_000]), builder.scalar(2i64));
        let fill = builder.apply(ops::Expand, &[zero, shape])?;
        let shape = builder.apply(ops::ShapeOf::ALL, &[fill])?;
        let random = Random {
            distribution: Distribution::Normal(3.0, 2.0),
            dtype: DType::F32,
            seed: None,
            sequence: 0,
        };
        builder.repeat(trips, None, &[], |builder, _| {
            Ok(LoopResults {
                scanned: vec![(builder.apply(random, &[shape])?, vec![])],
                ..Default::default()
            })
        })
    });
    let model = Engine::new().model(noise);
    let two_steps = |seed, threads| {
        let mut session = model
            .session_with(SessionOptions { seed, threads: Some(threads), ..Default::default() })
            .unwrap();
        [run(&mut session, &[]).remove(0), run(&mut session, &[]).remove(0)]
    };
    let steps = two_steps(Some(1), 1);
    assert_ne!(steps[0], steps[1]);
    assert_eq!(steps, two_steps(Some(1), 2));
    assert_ne!(steps, two_steps(Some(2), 1));
    assert_ne!(two_steps(None, 1), two_steps(None, 1));

    let values = steps[0].view().to_f64().unwrap();
    assert_ne!(values[..20_000], values[20_000..]);
    let mean = values.iter().sum::<f64>() / 40_000.0;
    let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / 40_000.0;
    assert!((mean - 3.0).abs() < 0.05 && (variance - 4.0).abs() < 0.15, "{mean} {variance}");
}
