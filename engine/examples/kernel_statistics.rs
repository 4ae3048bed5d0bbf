//! Keeps each kernel's launches and largest result in a component of our own.

use stepwell::bevy_ecs::{self, prelude::*};
use stepwell::observe::TensorStatistics;
use stepwell::world::{Launch, Name, Op, Outputs, Tensors};
use stepwell::{DType, Engine, Result, Tensor};

#[derive(Component, Debug, Default)]
struct Seen {
    launches: u32,
    largest: f64,
}

fn attach(world: &mut World) {
    let kernels: Vec<_> = world.query_filtered::<Entity, With<Op>>().iter(world).collect();
    world.insert_batch(kernels.into_iter().map(|kernel| (kernel, Seen::default())));
}

fn update(launch: In<Launch>, mut all: Query<(&Outputs, &mut Seen)>, tensors: Tensors) -> Result {
    let (outputs, mut seen) = all.get_mut(launch.kernel).expect("it is watched for its `Seen`");
    let statistics = TensorStatistics::of(tensors.view(outputs.0[0].tensor)?)?;
    seen.launches += 1;
    seen.largest = seen.largest.max(statistics.max.unwrap_or(0.0));
    Ok(())
}

fn main() -> Result {
    let mut engine = Engine::new();
    engine.add_setup(attach).watch::<Seen>().after_launch(update);
    let mut session = engine.load_bytes(include_bytes!("tiny.onnx"))?.session()?;
    session.carry("next_state", "state")?;
    let features = Tensor::zeros(DType::F32, &[1, 4])?;
    session.run_steps(10, std::iter::repeat([("features", features)]), |_| Ok(()))?;

    let world = session.world()?;
    for (name, seen) in world.query::<(&Name, &Seen)>().iter(world) {
        println!("{name}: {seen:?}");
    }
    Ok(())
}
