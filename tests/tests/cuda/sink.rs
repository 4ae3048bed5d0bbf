//! Plans that become CUDA graphs.

use stepwell::ops::{Attention, Binary, Concat, MatMul, Unary};
use stepwell::{DType, Dim, Engine, GraphBuilder, Session, Tensor};
use stepwell_benches::graphs;
use stepwell_tests::{function, noise, run};

use crate::{assert_near, options, session, unfused};

#[test]
#[ignore = "needs a GPU"]
fn capture_runs_nothing_twice() {
    let mut builder = GraphBuilder::new();
    let (x, sum) = (builder.input("x", DType::F32, [1]), builder.input("sum", DType::F32, [1]));
    let size = builder.apply(Unary::Abs, &[x]).unwrap();
    let total = builder.apply(Binary::Add, &[sum, size]).unwrap();
    builder.output("total", total).unwrap();
    let mut session = unfused(builder.finish());
    session.carry("total", "sum").unwrap();
    for step in 1..=10u8 {
        assert_eq!(
            run(&mut session, &[&Tensor::vector(&[-1f32])]),
            [Tensor::vector(&[f32::from(step)])]
        );
    }
    assert_eq!(session.statistics().replays, 9);
}

#[test]
#[ignore = "needs a GPU"]
fn a_replay_survives_other_shapes_and_new_memory() {
    let graph = graphs::mixed_dag(50).unwrap();
    let (mut on_cpu, mut session) = (stepwell_tests::session(graph.clone()), unfused(graph));
    for (seed, length) in (0..).zip([5, 5, 5, 70_000, 5, 9, 5, 70_000, 0, 5, 9, 5]) {
        let x = noise(&[length], seed);
        assert_eq!(run(&mut session, &[&x]), run(&mut on_cpu, &[&x]));
        if seed == 8 {
            session.trim();
        }
    }
    assert!(session.statistics().replays >= 9);
}

#[test]
#[ignore = "needs a GPU"]
fn a_chain_of_small_kernels_keeps_its_order() {
    let mut session = unfused(graphs::chain(1000).unwrap());
    for start in [0f32, 1.0, 2.0] {
        assert_eq!(
            run(&mut session, &[&Tensor::vector(&[start; 300])]),
            [Tensor::vector(&[start + 1000.0; 300])]
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn branches_run_on_streams_of_their_own() {
    let graph = function(|builder, x| {
        let branch = |seed| {
            let weights = builder.constant(noise(&[512, 512], seed));
            builder.apply(MatMul, &[x, weights])
        };
        let parts = (1..=3).map(branch).collect::<Result<Vec<_>, _>>()?;
        builder.apply(Concat(0), &parts)
    });
    let (mut on_cpu, mut session) = (stepwell_tests::session(graph.clone()), session(graph));
    for (seed, rows) in (0..).zip([4, 4, 4, 260, 260]) {
        let x = noise(&[rows, 512], seed);
        assert_near(&run(&mut session, &[&x])[0], &run(&mut on_cpu, &[&x])[0]);
    }
    assert_eq!(session.statistics().forks, 5);
}

#[test]
#[ignore = "needs a GPU"]
fn a_loop_replays_its_body() {
    let mut session = session(graphs::counted_loop(50).unwrap());
    assert_eq!(run(&mut session, &[&Tensor::vector(&[1f32])]), [Tensor::vector(&[51f32])]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_decoder_replays_though_its_cache_grows() {
    let mut builder = GraphBuilder::new();
    let x = builder.input("x", DType::F32, [2, 1, 8]);
    let past = builder.input("past", DType::F32, [Dim::from(2), "time".into(), 8.into()]);
    let cache = builder.apply(Concat(1), &[past, x]).unwrap();
    let attention = Attention { scale: 1.0, transpose_key: true, zero_nan: false };
    let attended = builder.apply(attention, &[x, cache, cache, cache, cache]).unwrap();
    builder.output("y", attended).unwrap();
    builder.output("present", cache).unwrap();
    let model = Engine::new().model(builder.finish());
    let mut sessions: [Session; 2] =
        [model.session().unwrap(), model.session_with(options()).unwrap()];
    sessions.iter_mut().for_each(|session| session.carry("present", "past").unwrap());
    for seed in 0..40 {
        let x = noise(&[2, 1, 8], seed);
        let [expected, actual] = sessions.each_mut().map(|session| run(session, &[&x]));
        assert_near(&actual[0], &expected[0]);
        assert_eq!(actual[1], expected[1]);
    }
    let statistics = sessions[1].statistics();
    assert_eq!((statistics.plan_misses, statistics.replays), (40, 39));
}
