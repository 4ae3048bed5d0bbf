//! A host that runs Bevy on many threads, and a Stepwell session inside one of its systems.

use std::thread::{ThreadId, current};

use bevy_ecs::prelude::*;
use bevy_ecs::schedule::MultiThreadedExecutor;
use stepwell::{Engine, Session, Stage, Tensor};

#[derive(Component)]
struct Brain(Session);

/// The thread that is calling the session, in the session's own world.
#[derive(Resource)]
struct Caller(ThreadId);

fn think(mut brains: Query<&mut Brain>) {
    brains.par_iter_mut().for_each(|mut brain| {
        brain.0.world().unwrap().insert_resource(Caller(current().id()));
        let features = Tensor::new(&[1, 4], &[1f32, -2.0, 0.5, 3.0]).unwrap();
        let outputs = brain.0.run([("features", features.view())]).unwrap();
        let probabilities: &[f32] = outputs.get("probabilities").unwrap().as_slice().unwrap();
        assert!((probabilities.iter().sum::<f32>() - 1.0).abs() < 1e-5);
    });
}

fn main() -> stepwell::Result {
    let mut engine = Engine::new();
    engine.add_system(Stage::Launch, |caller: Res<Caller>| assert_eq!(caller.0, current().id()));
    let model = engine.load(std::env::args_os().nth(1).expect("the path of tiny.onnx"))?;

    let (mut world, mut schedule) = (World::new(), Schedule::default());
    for _ in 0..16 {
        let mut session = model.session()?;
        session.carry("next_state", "state")?;
        world.spawn(Brain(session));
    }
    schedule.set_executor(MultiThreadedExecutor::new()).add_systems(think);
    (0..10).for_each(|_| schedule.run(&mut world));
    assert!(world.query::<&Brain>().iter(&world).all(|brain| brain.0.total_steps() == 10));
    Ok(())
}
