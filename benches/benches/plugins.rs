//! What plugins cost, and each stage's share of a step.

use std::path::Path;
use std::time::Duration;

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion};
use stepwell::bevy_ecs::{self, prelude::*};
use stepwell::observe::{Profiler, Recorder};
use stepwell::{Engine, Graph, Inputs, SessionOptions, Stage, Tensor, benchmark, files};
use stepwell_benches::{graphs, harness, plain_options};

fn input(length: usize) -> Inputs {
    [("x", Tensor::vector(&vec![0.5f32; length]))].into()
}

fn time_step(
    group: &mut BenchmarkGroup<'_, WallTime>,
    (name, engine): (&str, Engine),
    (graph, options): (&Graph, SessionOptions),
    inputs: &Inputs,
) {
    group.bench_function(name, |bencher| {
        let mut session = engine.model(graph.clone()).session_with(options.clone()).unwrap();
        session.run(inputs.iter()).unwrap();
        bencher.iter(|| session.run(inputs.iter()).map(drop).unwrap());
    });
}

fn idle_systems(criterion: &mut Criterion) {
    let (mut group, graph) = (criterion.benchmark_group("idle_systems"), graphs::chain(1).unwrap());
    for count in [0, 1, 10] {
        let mut engine = Engine::new();
        (0..count).for_each(|_| _ = engine.add_system(Stage::Collect, || {}));
        time_step(&mut group, (&count.to_string(), engine), (&graph, plain_options()), &input(16));
    }
}

/// A chain of 1,000 tiny kernels, where any cost shows.
fn observers(criterion: &mut Criterion) {
    #[derive(Component)]
    struct Unused;

    let watching_nothing = |engine: &mut Engine| {
        engine.watch::<Unused>().before_launch(|_: In<Entity>| {});
    };
    let engines = [
        ("absent", Engine::new()),
        ("watching_nothing", Engine::new().with_plugin(watching_nothing)),
        ("recorder", Engine::new().with_plugin(Recorder::default())),
        ("profiler", Engine::new().with_plugin(Profiler::default())),
    ];
    let (mut group, graph) = (criterion.benchmark_group("observers"), graphs::chain(1000).unwrap());
    for engine in engines {
        time_step(&mut group, engine, (&graph, plain_options()), &input(16));
    }
}

/// At 32 tokens, if `STEPWELL_MODELS` is the folder that `make_models.py` wrote.
fn profiled_minilm(criterion: &mut Criterion) {
    let Some(models) = std::env::var_os("STEPWELL_MODELS") else { return };
    let folder = Path::new(&models).join("minilm");
    let model = Engine::new().load(folder.join("model.onnx")).unwrap();
    let inputs = model.inputs().iter().enumerate().map(|(index, port)| {
        let file = folder.join(format!("test_data_set_1/input_{index}.pb"));
        (&*port.name, files::read_tensors(file).unwrap().remove(0).1)
    });
    let (mut group, inputs) = (criterion.benchmark_group("minilm"), inputs.collect());
    let profiled = Engine::new().with_plugin(Profiler::default());
    for engine in [("absent", Engine::new()), ("profiler", profiled)] {
        let options = SessionOptions { threads: Some(1), ..SessionOptions::default() };
        time_step(&mut group, engine, (model.graph(), options), &inputs);
    }
}

fn stages(criterion: &mut Criterion) {
    let subject = (&Engine::new(), &graphs::chain(100).unwrap());
    let options = SessionOptions { plan_cache_bytes: 0, ..plain_options() };
    benchmark::stages(criterion, "stages_cached", subject, &options, &[input(16)]).unwrap();
    benchmark::stages(criterion, "stages_changing", subject, &options, &[15, 17].map(input))
        .unwrap();
}

fn main() {
    harness::run(Duration::from_secs(1), &[idle_systems, observers, profiled_minilm, stages]);
}
