//! What a second core gains where no kernel can use it: resize beside launch, and two streams.

use std::hint::black_box;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion};
use stepwell::{Engine, Graph, Session, SessionOptions, Strategy, Tensor};
use stepwell_benches::harness;
use stepwell_benches::weighted::{self, Weighted};
use stepwell_benches::{graphs, plain_options};

fn session(graph: &Graph, threads: usize, strategy: Strategy) -> Session {
    let options =
        SessionOptions { threads: Some(threads), strategy, plan_cache_bytes: 0, ..plain_options() };
    Engine::new().with_plugin(weighted::plugin).model(graph.clone()).session_with(options).unwrap()
}

/// Every step has a new shape. `Auto` should match the better of the other two on each graph.
fn strategies(criterion: &mut Criterion) {
    let chain = |length, resize, launch| {
        weighted::branches(1, length, Weighted { resize, launch }).unwrap()
    };
    let graphs = [
        ("equal_weight", chain(96, 30_000, 30_000)),
        ("equal_weight_short", chain(24, 8_000, 8_000)),
        ("launch_bound", chain(96, 3_000, 30_000)),
        ("tiny_kernels", graphs::chain(1_000).unwrap()),
    ];
    let inputs = [15, 16].map(|length| Tensor::vector(&vec![0.5f32; length]));
    let mut group = criterion.benchmark_group("strategy");
    for (name, graph) in &graphs {
        for strategy in [Strategy::Step, Strategy::Pipeline, Strategy::Auto] {
            let (mut session, mut inputs) = (session(graph, 2, strategy), inputs.iter().cycle());
            group.bench_function(BenchmarkId::new(*name, format!("{strategy:?}")), |bencher| {
                bencher.iter(|| {
                    _ = black_box(session.run([("x", inputs.next().unwrap().view())]).unwrap())
                });
            });
        }
    }
}

fn streams(criterion: &mut Criterion) {
    let graph = weighted::branches(2, 10, Weighted { resize: 0, launch: 50_000 }).unwrap();
    let (mut group, x) = (criterion.benchmark_group("two_branches"), Tensor::vector(&[0.5f32; 16]));
    for threads in [1, 2] {
        let mut session = session(&graph, threads, Strategy::Auto);
        group.bench_function(BenchmarkId::new("streams", threads), |bencher| {
            bencher.iter(|| _ = black_box(session.run([("x", x.view())]).unwrap()));
        });
    }
}

fn main() {
    harness::run(Duration::from_secs(2), &[strategies, streams]);
}
