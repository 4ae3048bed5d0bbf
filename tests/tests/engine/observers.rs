//! First NaN, the recorder and the profiler.

use stepwell::observe::{CheckFinite, LaunchRing, Profile, Profiler, Recorder, Subject};
use stepwell::ops::{Binary, Compare, Gather, Lane, MatMul, Softmax, Unary, Where};
use stepwell::{
    DType, Engine, Error, ErrorKind, Graph, GraphBuilder, Result, Stage, Tensor, ValueId,
};
use stepwell_tests::{function, graph, noise, run, try_run, unfused};

fn finding(graph: Graph, x: &[f32]) -> Option<Error> {
    let mut session = Engine::new().with_plugin(CheckFinite).model(graph).session().unwrap();
    try_run(&mut session, &[&Tensor::vector(x)]).err()
}

fn chain(ops: &[Unary]) -> Graph {
    function(|builder, x| ops.iter().try_fold(x, |value, &op| builder.apply(op, &[value])))
}

#[test]
fn the_first_nan_is_named_in_the_middle_of_what_would_be_fused() {
    let error = finding(chain(&[Unary::Neg, Unary::Sqrt, Unary::Exp]), &[-4.0, 1.0]).unwrap();
    assert_eq!((error.kind(), error.node()), (ErrorKind::NotFinite, Some("Sqrt_1")));
    let expected = "node 'Sqrt_1' (Sqrt): made a NaN\n  \
        input 0 'Neg_0': f32 [2], min -1.0, max 4.0, mean 1.5\n  \
        output 0 'Sqrt_1': f32 [2], min 2.0, max 2.0, mean 2.0, 1 NaN";
    assert!(error.to_string().ends_with(expected), "{error}");
}

#[test]
fn an_infinity_is_found_though_a_later_node_hides_it() {
    let error = finding(chain(&[Unary::Exp, Unary::Tanh]), &[100.0]).unwrap();
    assert!(error.to_string().contains("'Exp_0' (Exp): made an infinity"), "{error}");
    assert_eq!(finding(chain(&[Unary::Log]), &[0.0]).unwrap().node(), Some("Log_0"));
}

#[test]
fn what_was_not_finite_on_entry_is_no_nodes_doing() {
    assert!(finding(chain(&[Unary::Neg, Unary::Exp]), &[f32::NAN, f32::NEG_INFINITY]).is_none());
}

#[test]
fn an_attention_mask_is_no_finding_until_it_makes_a_nan() {
    type Mask = fn(&mut GraphBuilder, ValueId) -> Result<ValueId>;
    let masks: [Mask; 3] = [
        |builder, x| {
            let [zero, blocked] = [0.0, f32::NEG_INFINITY].map(|value| builder.scalar(value));
            let is_blocked = builder.apply(Compare::Equal, &[x, zero])?;
            builder.apply(Where, &[is_blocked, blocked, zero])
        },
        |builder, x| builder.apply(Unary::Log, &[x]),
        |builder, x| {
            let [one, least] = [1.0, f32::MIN].map(|value| builder.scalar(value));
            let blocked = builder.apply(Binary::Sub, &[one, x])?;
            let padding = builder.apply(Binary::Mul, &[blocked, least])?;
            builder.apply(Binary::Add, &[padding, padding])
        },
    ];
    for mask in masks {
        let graph = function(|builder, x| {
            let mask = mask(builder, x)?;
            let scores = builder.apply(Binary::Add, &[x, mask])?;
            builder.apply(Softmax { lane: Lane::Along(-1), log: false }, &[scores])
        });
        assert!(finding(graph.clone(), &[1.0, 0.0]).is_none());
        assert!(finding(graph, &[0.0, 0.0]).unwrap().node().unwrap().starts_with("Softmax"));
    }
}

#[test]
fn the_recorder_lists_the_launches_up_to_the_one_that_failed() {
    let graph = graph([("x", DType::F32), ("at", DType::I64)], |builder, [x, at]| {
        let negated = builder.apply(Unary::Neg, &[x])?;
        Ok(vec![builder.apply(Gather(0), &[negated, at])?])
    });
    let engine = Engine::new().with_plugin(Recorder { capacity: 3 });
    let (mut session, x) = (engine.model(graph).session_with(unfused()).unwrap(), noise(&[4], 0));
    run(&mut session, &[&x, &Tensor::vector(&[1i64])]);
    let error = try_run(&mut session, &[&x, &Tensor::vector(&[9i64])]).unwrap_err().to_string();
    let lines: Vec<&str> = error.lines().collect();
    assert_eq!(lines[1], "the last launches, oldest first:");
    assert!(lines[2].starts_with("  step 0, 'Gather_1' (Gather)"), "{error}");
    assert_eq!(
        lines[3],
        "  step 1, 'Neg_0' (Neg): f32 [4] at slot2[0..16] -> f32 [4] at arena[0..16]"
    );
    assert!(
        lines[4].starts_with("  step 1, 'Gather_1' (Gather): f32 [4] at arena[0..16], i64 [1]")
    );
    assert_eq!(session.world().unwrap().resource::<LaunchRing>().iter().len(), 3);
}

fn two_products() -> Graph {
    function(|builder, x| {
        let [first, second] = [[8, 32], [32, 4]].map(|shape| builder.constant(noise(&shape, 0)));
        builder.set_origin(Some(stepwell::world::Origin::new("</script><b>", "MatMul")));
        let hidden = builder.apply(MatMul, &[x, first])?;
        builder.set_origin(None);
        builder.apply(MatMul, &[hidden, second])
    })
}

#[test]
fn a_profile_counts_the_work_and_the_plans_since_the_last() {
    let engine = Engine::new().with_plugin(Profiler::default());
    let mut session = engine.model(two_products()).session().unwrap();
    [2, 2, 5].iter().for_each(|&rows| drop(run(&mut session, &[&noise(&[rows, 8], 0)])));
    let profile = Profile::take(&mut session).unwrap();
    assert_eq!((profile.steps, profile.plan_hits, profile.plan_misses), (3, 1, 2));
    assert_eq!([Stage::Resize, Stage::Launch].map(|stage| profile.stages.firings(stage)), [2, 3]);
    let [products] = &profile.operators()[..] else { panic!("{profile}") };
    assert_eq!((products.kernels, products.work.flops), (2, 2 * 9 * (8 * 32 + 32 * 4)));
    assert_eq!(profile.compute() + profile.observing() + profile.scheduling(), profile.total());
    let hidden = profile.arena.iter().find(|block| !block.is_workspace).unwrap();
    assert_eq!((hidden.bytes, hidden.first, hidden.last), (5 * 32 * 4, 0, 1));

    run(&mut session, &[&noise(&[5, 8], 0)]);
    let profile = Profile::take(&mut session).unwrap();
    assert_eq!((profile.steps, profile.plan_hits, profile.plan_misses), (1, 1, 0));
    let launches =
        profile.timeline.iter().filter(|span| matches!(span.subject, Subject::Kernel(_)));
    assert_eq!(launches.count(), 2);
}

#[test]
fn a_nodes_name_stays_text_in_the_page_and_the_trace() {
    let engine = Engine::new().with_plugin(Profiler { spans: 7 });
    let mut session = engine.model(two_products()).session().unwrap();
    (0..3).for_each(|_| drop(run(&mut session, &[&noise(&[2, 8], 0)])));
    let (profile, mut page, mut trace) = (Profile::take(&mut session).unwrap(), vec![], vec![]);
    profile.write_html("<i>", &mut page).and(profile.write_trace(&mut trace)).unwrap();
    let page = String::from_utf8(page).unwrap();
    assert!(page.contains("\\u003c/script>") && !page.contains("<b>") && !page.contains("<i>"));

    let trace: serde_json::Value = serde_json::from_slice(&trace).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().iter();
    let names: Vec<_> = events.map(|event| event["name"].as_str().unwrap()).collect();
    assert_eq!(
        names,
        ["Prepare", "Launch", "</script><b>", "MatMul_1", "Route", "Collect", "Count"]
    );
}
