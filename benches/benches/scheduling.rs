//! What scheduling costs, from 10 to 100,000 kernels. The throughput counts kernels.

use std::hint::black_box;
use std::time::Duration;

use criterion::{BatchSize, BenchmarkId, Criterion, SamplingMode, Throughput};
use stepwell::{Engine, Graph, SessionOptions, Tensor, TensorMut};
use stepwell_benches::{graphs, harness, plain_options, plain_session};

const SIZES: [usize; 5] = [10, 100, 1_000, 10_000, 100_000];

fn input(length: usize) -> Tensor {
    Tensor::vector(&vec![0.5f32; length])
}

/// Runs `measure` on every shape of graph at every size.
fn for_each_graph(
    criterion: &mut Criterion,
    name: &str,
    measure: impl Fn(&mut criterion::Bencher<'_>, &Graph),
) {
    let mut group = criterion.benchmark_group(name);
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    for (shape, build) in graphs::ALL {
        for size in SIZES {
            group.throughput(Throughput::Elements(size as u64));
            group.bench_function(BenchmarkId::new(shape, size), |bencher| {
                measure(bencher, &build(size).unwrap())
            });
        }
    }
}

fn cached_plan(criterion: &mut Criterion) {
    for_each_graph(criterion, "cached_plan", |bencher, graph| {
        let (mut session, x) = (plain_session(graph.clone()).unwrap(), input(16));
        session.run([("x", x.view())]).unwrap();
        bencher.iter(|| _ = black_box(session.run([("x", x.view())]).unwrap()));
    });
}

/// With no cache, each change of length is planned as one that was never seen.
fn changing_shape(criterion: &mut Criterion) {
    for_each_graph(criterion, "changing_shape", |bencher, graph| {
        let options = SessionOptions { plan_cache_bytes: 0, ..plain_options() };
        let mut session = Engine::new().model(graph.clone()).session_with(options).unwrap();
        let inputs: Vec<Tensor> = (9..24).map(input).collect();
        session.run([("x", input(24).view())]).unwrap();
        let mut inputs = inputs.iter().cycle();
        bencher
            .iter(|| _ = black_box(session.run([("x", inputs.next().unwrap().view())]).unwrap()));
    });
}

/// From a graph to the result of its first step.
fn load(criterion: &mut Criterion) {
    let (engine, x) = (Engine::new(), input(16));
    for_each_graph(criterion, "load", |bencher, graph| {
        let load = |graph| {
            let mut session = engine.model(graph).session_with(plain_options()).unwrap();
            session.run([("x", x.view())]).unwrap();
            session
        };
        bencher.iter_batched(|| graph.clone(), load, BatchSize::PerIteration);
    });
}

fn one_kernel_step(criterion: &mut Criterion) {
    let (mut session, x, mut y) =
        (plain_session(graphs::chain(1).unwrap()).unwrap(), input(16), [0f32; 16]);
    criterion.bench_function("one_kernel_step", |bencher| {
        bencher.iter(|| {
            _ = black_box(
                session.run_into([("x", x.view())], [("y", TensorMut::new(&mut y))]).unwrap(),
            )
        });
    });
}

fn loop_iteration(criterion: &mut Criterion) {
    const TRIPS: usize = 10_000;
    let (mut session, x) =
        (plain_session(graphs::counted_loop(TRIPS).unwrap()).unwrap(), input(16));
    criterion
        .benchmark_group("loop")
        .throughput(Throughput::Elements(TRIPS as u64))
        .bench_function("one_kernel", |bencher| {
            bencher.iter(|| _ = black_box(session.run([("x", x.view())]).unwrap()));
        });
}

fn main() {
    let groups = [one_kernel_step, cached_plan, changing_shape, load, loop_iteration];
    harness::run(Duration::from_secs(1), &groups);
}
