//! Added systems, and what they can and cannot do to the world.

use stepwell::bevy_ecs::{self, prelude::*};
use stepwell::world::{Address, Input, Layout, Output, Resized, Shape, Tasks, Tensors};
use stepwell::{Engine, SessionOptions, Stage, Tensor};
use stepwell_benches::graphs;
use stepwell_tests::{Log, logging, noise, run, try_run, unfused};

#[test]
fn stages_fire_in_order_and_planning_only_when_something_changed() {
    use Stage::*;
    let engine = logging(|engine| {
        for stage in [Count, Collect, Route, Launch, Record, Allocate, Resize, Infer, Prepare] {
            engine.add_system(stage, move |mut log: ResMut<Log>| log.0.push(format!("{stage:?}")));
        }
    });
    let mut session = engine.model(graphs::chain(2).unwrap()).session().unwrap();
    (0..2).for_each(|_| drop(run(&mut session, &[&noise(&[2], 0)])));
    let expected = "Prepare Infer Resize Allocate Record Launch Route Collect Count \
        Prepare Launch Route Collect Count";
    assert_eq!(session.world().unwrap().resource::<Log>().0.join(" "), expected);
}

#[test]
fn a_system_at_launch_sees_every_iteration() {
    let engine = logging(|engine| {
        _ = engine.add_system(Stage::Launch, |mut log: ResMut<Log>| log.0.push(String::new()))
    });
    let mut session = engine.model(graphs::counted_loop(5).unwrap()).session().unwrap();
    assert_eq!(run(&mut session, &[&Tensor::vector(&[0f32])]), [Tensor::vector(&[5f32])]);
    assert_eq!(session.world().unwrap().resource::<Log>().0.len(), 5);
}

#[test]
fn a_system_reads_tensors_and_sees_the_shapes_of_a_restored_plan() {
    fn read(
        tensors: Tensors,
        input: Single<Entity, With<Input>>,
        output: Single<(Entity, Ref<Shape>), With<Output>>,
        mut log: ResMut<Log>,
    ) {
        let [x, y] = [*input, output.0].map(|tensor| tensors.view(tensor).unwrap());
        log.0.push(format!("{x:?} to {y:?}, {}", output.1.is_changed()));
    }
    let engine = logging(|engine| _ = engine.add_system(Stage::Collect, read));
    let mut session = engine.model(graphs::chain(2).unwrap()).session().unwrap();
    for length in [1, 1, 2, 2, 1] {
        run(&mut session, &[&Tensor::vector(&vec![1f32; length])]);
    }
    assert_eq!(session.statistics().plan_misses, 2);
    let log = &session.world().unwrap().resource::<Log>().0;
    assert_eq!(
        log[3..],
        ["f32 [2] [1.0, 1.0] to f32 [2] [3.0, 3.0], false", "f32 [1] [1.0] to f32 [1] [3.0], true"]
    );
}

#[test]
fn users_components_may_reorder_the_tables() {
    #[derive(Component)]
    struct Mark;

    let model = Engine::new().model(graphs::mixed_dag(50).unwrap());
    let [mut marked, mut plain] = [(); 2].map(|()| model.session_with(unfused()).unwrap());
    let world = marked.world().unwrap();
    let entities: Vec<Entity> =
        world.query_filtered::<Entity, Or<(With<Tasks>, With<Shape>)>>().iter(world).collect();
    entities.into_iter().step_by(3).for_each(|entity| _ = world.entity_mut(entity).insert(Mark));
    for x in [noise(&[4], 0), noise(&[9], 1)] {
        assert_eq!(run(&mut marked, &[&x]), run(&mut plain, &[&x]));
    }
}

/// Gives each entity's `C` to the next.
fn rotate<C: Component<Mutability = stepwell::bevy_ecs::component::Mutable>>(
    mut components: Query<&mut C>,
) {
    let mut all: Vec<_> = components.iter_mut().collect();
    for index in 1..all.len() {
        let [a, b] = all.get_disjoint_mut([0, index]).unwrap();
        std::mem::swap(&mut **a, &mut **b);
    }
}

#[test]
fn moving_the_engines_components_never_writes_outside_its_memory() {
    for stage in [Stage::Prepare, Stage::Infer, Stage::Resize, Stage::Allocate, Stage::Record] {
        for victim in 0..5 {
            let mut engine = Engine::new();
            match victim {
                0 => engine.add_system(stage, rotate::<Shape>),
                1 => engine.add_system(stage, rotate::<Address>),
                2 => engine.add_system(stage, rotate::<Tasks>),
                3 => engine.add_system(stage, rotate::<Resized>),
                _ => engine.add_system(stage, rotate::<Layout>),
            };
            let mut session = engine
                .model(graphs::fan_out(9).unwrap())
                .session_with(SessionOptions { threads: Some(1), ..unfused() })
                .unwrap();
            for length in [3, 5000, 3, 3] {
                // The answer is arbitrary, but the input and what follows the output are not.
                let (x, mut buffer) = (noise(&[length], 0), vec![7f32; length + 64]);
                _ = session.run_into(
                    [("x", x.view())],
                    [("y", stepwell::TensorMut::new(&mut buffer[..length]))],
                );
                assert_eq!((x, &buffer[length..]), (noise(&[length], 0), &[7.0; 64][..]));
            }
        }
    }
}

#[test]
fn a_despawned_kernel_is_an_error() {
    let mut session = Engine::new().model(graphs::chain(1).unwrap()).session().unwrap();
    let world = session.world().unwrap();
    let kernel = world.query_filtered::<Entity, With<Tasks>>().iter(world).next().unwrap();
    world.despawn(kernel);
    assert_eq!(
        try_run(&mut session, &[&noise(&[1], 0)]).unwrap_err().kind(),
        stepwell::ErrorKind::System
    );
}
