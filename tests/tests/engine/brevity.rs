//! Steps that run only if they are brief.

use stepwell::ops::{self, Binary, Reduction};
use stepwell::{DType, Engine, ErrorKind, GraphBuilder, Session, Stage, Tensor};
use stepwell_benches::graphs;
use stepwell_tests::{Probe, floats, function, noise, run, session};

/// The first output of a step on `input`, if that is brief.
fn if_brief(session: &mut Session, input: &Tensor) -> Option<Tensor> {
    let name = session.model().inputs()[0].name.clone();
    let outputs = session.run_if_brief(&[(&name, input.view())]).unwrap()?;
    Some(outputs.iter().next().unwrap().1.to_tensor().unwrap())
}

/// Whether a step is brief once its plans have settled.
fn is_brief(mut session: Session, input: &Tensor) -> bool {
    let [_, expected] = [(); 2].map(|()| run(&mut session, &[input]));
    if_brief(&mut session, input).inspect(|output| assert_eq!(*output, expected[0])).is_some()
}

#[test]
fn only_light_kernels_on_the_current_plan_are_brief() {
    let (small, large) = (noise(&[4], 0), noise(&[1 << 22], 0));
    let chain = || graphs::chain(3).unwrap();
    assert!(is_brief(session(chain()), &small));
    assert!(!is_brief(session(chain()), &large));
    assert!(!is_brief(session(graphs::counted_loop(2).unwrap()), &small));
    assert_eq!(if_brief(&mut session(chain()), &small), None);

    let mut watched = Engine::new();
    watched.add_system(Stage::Count, || ());
    assert!(!is_brief(watched.model(chain()).session().unwrap(), &small));

    for (nanos, expected) in [(0, false), (10, true), (1_000_000, false)] {
        let mut probe = Probe::new(|_| Ok(()));
        probe.nanos = nanos;
        let model = Probe::engine().model(function(|builder, x| builder.apply(probe, &[x])));
        assert_eq!(is_brief(model.session().unwrap(), &small), expected, "{nanos} ns");
    }
}

/// Counts its steps in a weight, and gives the count as many times as the sum of `x`.
fn counter() -> Session {
    let mut builder = GraphBuilder::new();
    let rate = builder.weight("rate", Tensor::scalar(1f32));
    let total = builder.weight("total", Tensor::scalar(0f32));
    let x = builder.input("x", DType::F32, ["n"]);
    let next = builder.apply(Binary::Add, &[total, rate]).unwrap();
    builder.update(total, next).unwrap();
    let axes = ops::ReduceAxes::ListedOrAll;
    let sum = ops::Reduce { reduction: Reduction::Sum, axes, keep_dims: false };
    let (zero, one) = (builder.scalar(0f32), builder.scalar(1f32));
    let end = builder.apply(sum, &[x]).unwrap();
    let range = builder.apply(ops::Range, &[zero, end, one]).unwrap();
    let zeros = builder.apply(Binary::Mul, &[range, zero]).unwrap();
    let y = builder.apply(Binary::Add, &[zeros, next]).unwrap();
    builder.output("y", y).unwrap();
    session(builder.finish())
}

#[test]
fn a_step_that_turns_out_not_to_be_brief_leaves_no_trace() {
    let (mut session, once, twice) = (counter(), floats(&[1], &[1.0]), floats(&[1], &[2.0]));
    run(&mut session, &[&once]);
    run(&mut session, &[&once]);
    assert_eq!(if_brief(&mut session, &once), Some(floats(&[1], &[3.0])));

    assert_eq!(if_brief(&mut session, &twice), None);
    assert_eq!(session.total_steps(), 3);
    assert_eq!(run(&mut session, &[&twice]), [floats(&[2], &[4.0, 4.0])]);
}

#[test]
fn compiling_is_not_brief_and_a_failure_is_still_an_error() {
    let (mut session, x, rate) = (counter(), floats(&[1], &[1.0]), Tensor::scalar(2f32));
    run(&mut session, &[&x]);
    run(&mut session, &[&x]);
    let error = session.run_if_brief(&[("x", rate.view())]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert!(session.run_if_brief(&[("x", x.view()), ("rate", rate.view())]).unwrap().is_none());
}
