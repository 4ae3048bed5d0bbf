//! Systems around launches, after nodes, and on failure.

use stepwell::bevy_ecs::{self, prelude::*};
use stepwell::ops::{Binary, Unary};
use stepwell::world::{Input, Launch, Name, Op, Outputs, Tensors, TensorsMut, WatchedNode};
use stepwell::{Engine, Error, ErrorKind, Graph, Result, SessionOptions, Stage, Strategy, Tensor};
use stepwell_benches::{graphs, weighted};
use stepwell_tests::{Log, function, launched, log, logging, noise, run, try_run, unfused};

/// `Neg_0`, `Abs_1`, `Add_2` and `Square_3`, which fuse into one kernel.
fn fusable() -> Graph {
    function(|builder, x| {
        let negated = builder.apply(Unary::Neg, &[x])?;
        let size = builder.apply(Unary::Abs, &[negated])?;
        let sum = builder.apply(Binary::Add, &[size, x])?;
        builder.apply(Unary::Square, &[sum])
    })
}

fn log_node(node: In<WatchedNode>, tensors: Tensors, mut log: ResMut<Log>) -> Result {
    for operand in node.operands() {
        let (name, view) = (&node.source().name, tensors.view(operand.tensor)?);
        log.0.push(format!("{name} {} {}: {view:?}", operand.side, operand.slot));
    }
    Ok(())
}

#[test]
fn only_marked_kernels_are_watched_under_each_strategy() {
    #[derive(Component)]
    struct Mark;

    fn before(In(kernel): In<Entity>, names: Query<&Name>, mut log: ResMut<Log>) {
        log.0.push(format!("before {}", names.get(kernel).unwrap()));
    }
    fn after(launch: In<Launch>, all: Query<&Outputs>, tensors: Tensors, mut log: ResMut<Log>) {
        let output = all.get(launch.kernel).unwrap().0[0].tensor;
        log.0.push(format!("{:?}", tensors.view(output).unwrap()));
    }
    let engine =
        logging(|engine| _ = engine.watch::<Mark>().before_launch(before).after_launch(after));
    for strategy in [Strategy::Step, Strategy::Pipeline] {
        let options = SessionOptions { strategy, ..unfused() };
        let mut session = engine.model(fusable()).session_with(options).unwrap();
        let world = session.world().unwrap();
        let mut kernels = world.query_filtered::<(Entity, &Name), With<Op>>();
        let (kernel, _) = kernels.iter(world).find(|(_, name)| &***name == "Add_2").unwrap();
        world.entity_mut(kernel).insert(Mark);
        assert_eq!(run(&mut session, &[&Tensor::vector(&[3f32])]), [Tensor::vector(&[36f32])]);
        assert_eq!(log(&mut session), ["before Add_2", "f32 [1] [6.0]"]);
    }
}

#[test]
fn a_watched_node_shows_its_own_operands_and_the_rest_stays_fused() {
    let engine = logging(|engine| _ = engine.after_node(|node| &*node.operator == "Neg", log_node));
    let mut session = engine.model(fusable()).session().unwrap();
    assert_eq!(run(&mut session, &[&Tensor::vector(&[3f32])]), [Tensor::vector(&[36f32])]);
    assert_eq!(
        log(&mut session),
        ["Neg_0 input 0: f32 [1] [3.0]", "Neg_0 output 0: f32 [1] [-3.0]"]
    );
    assert_eq!(launched(&mut session), ["Neg", "Tap", "Chain"]);
}

#[test]
fn a_watched_node_is_seen_on_each_iteration_and_only_on_the_branch_taken() {
    let engine = logging(|engine| _ = engine.after_node(|_| true, log_node));
    let mut session = engine.model(graphs::counted_loop(3).unwrap()).session().unwrap();
    run(&mut session, &[&Tensor::vector(&[0f32])]);
    let results: Vec<_> =
        log(&mut session).into_iter().filter(|line| line.contains("output")).collect();
    assert_eq!(results, [1, 2, 3].map(|sum| format!("Add_1 output 0: f32 [1] [{sum}.0]")));

    let either = function(|builder, x| {
        let (zero, sides) = (builder.scalar(0f32), [Unary::Exp, Unary::Neg]);
        let is_negative = builder.apply(stepwell::ops::Compare::Less, &[x, zero])?;
        let side = |builder: &mut stepwell::GraphBuilder, when| {
            Ok(vec![builder.apply(sides[usize::from(when)], &[x])?])
        };
        Ok(builder.branch(is_negative, side)?[0])
    });
    let mut session = engine.model(either).session().unwrap();
    run(&mut session, &[&Tensor::vector(&[-2f32])]);
    let lines = log(&mut session).join("\n");
    assert!(lines.contains("Neg_2 output 0: f32 [1] [2.0]") && !lines.contains("Exp"), "{lines}");
}

#[test]
fn later_nodes_read_what_a_watcher_writes() {
    fn replace(node: In<WatchedNode>, mut tensors: TensorsMut) -> Result {
        let output = node.outputs().next().unwrap().tensor;
        tensors.write(output, Tensor::vector(&[10f32, 20.0]).view())?;
        tensors.elements::<f32>(output)?[1] += 1.0;
        Ok(())
    }
    let mut engine = Engine::new();
    engine.after_node(|node| &*node.operator == "Abs", replace);
    let mut session = engine.model(fusable()).session().unwrap();
    assert_eq!(
        run(&mut session, &[&Tensor::vector(&[1f32, 1.0])]),
        [Tensor::vector(&[121f32, 484.0])]
    );
    let error = try_run(&mut session, &[&Tensor::vector(&[1f32])]).unwrap_err();
    assert!(error.to_string().ends_with("replace': expected f32 [1], got f32 [2]"), "{error}");
}

#[test]
fn a_callers_input_cannot_be_written() {
    fn spoil(input: Single<Entity, With<Input>>, mut tensors: TensorsMut) -> Result {
        tensors.elements::<f32>(*input).map(|elements| elements.fill(0.0))
    }
    let mut engine = Engine::new();
    engine.add_system(Stage::Prepare, spoil);
    let error = try_run(&mut engine.model(fusable()).session().unwrap(), &[&noise(&[4], 0)]);
    assert!(error.unwrap_err().to_string().ends_with("the tensor is read-only"));
}

#[test]
fn a_watcher_that_panics_fails_that_step_alone_and_failure_systems_add_to_the_error() {
    fn once(_: In<Launch>, mut has_run: Local<bool>) {
        assert!(std::mem::replace(&mut *has_run, true), "the first time");
    }
    let mut engine = Engine::new();
    engine.watch::<Op>().after_launch(once);
    engine.on_failure(|InMut(error): InMut<Error>| error.add_note("a note"));
    let (mut session, x) = (engine.model(fusable()).session().unwrap(), Tensor::vector(&[1f32]));
    let error = try_run(&mut session, &[&x]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Panic);
    assert!(error.to_string().ends_with("once': panicked: the first time\na note"), "{error}");
    assert_eq!(run(&mut session, &[&x]), [Tensor::vector(&[4f32])]);
}

#[test]
fn forks_and_loops_without_a_watched_kernel_run_as_they_would() {
    #[derive(Component)]
    struct Unused;

    let mut engine = Engine::new().with_plugin(weighted::plugin);
    let graph = weighted::branches(2, 2, weighted::Weighted { resize: 0, launch: 50_000 }).unwrap();
    let options = SessionOptions { threads: Some(2), strategy: Strategy::Step, ..unfused() };
    let forks = |engine: &Engine| {
        let mut session = engine.model(graph.clone()).session_with(options.clone()).unwrap();
        (run(&mut session, &[&noise(&[4], 0)]), session.statistics().forks)
    };
    engine.watch::<Unused>().before_launch(|_: In<Entity>| {});
    let (expected, unwatched) = forks(&engine);
    engine.watch::<Op>().before_launch(|_: In<Entity>| {});
    assert_eq!((unwatched, forks(&engine)), (1, (expected, 0)));
}
