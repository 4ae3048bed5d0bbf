//! Branches, loops and shapes that depend on data.

use stepwell::ops::{self, Binary, Compare, Reshape, Unary};
use stepwell::world::Segment;
use stepwell::{DType, GraphBuilder, LoopResults, Result, Session, Tensor, ValueId};
use stepwell_benches::graphs;
use stepwell_tests::{
    assert_gives, floats, function, graph, launched, noise, run, session, try_run,
};

fn segments(session: &mut Session) -> usize {
    let world = session.world().unwrap();
    world.query::<&Segment>().iter(world).count()
}

fn is_negative(builder: &mut GraphBuilder, x: ValueId) -> Result<ValueId> {
    let zero = builder.scalar(0f32);
    let sum = ops::Reduce {
        reduction: ops::Reduction::Sum,
        axes: ops::ReduceAxes::ListedOrAll,
        keep_dims: false,
    };
    let sum = builder.apply(sum, &[x])?;
    builder.apply(Compare::Less, &[sum, zero])
}

fn non_zero(builder: &mut GraphBuilder, x: ValueId) -> Result<ValueId> {
    let count = builder.apply(ops::CountNonZero, &[x])?;
    builder.apply(ops::NonZero, &[x, count])
}

#[test]
fn a_steering_input_picks_a_branch_without_a_cut() {
    let mut builder = GraphBuilder::new();
    let (x, rate) = (builder.input("x", DType::F32, ["n"]), builder.input("rate", DType::I64, [1]));
    let high = builder.scalar(16_000i64);
    let is_high = builder.apply(Compare::Equal, &[rate, high]).unwrap();
    let side = |builder: &mut GraphBuilder, when| {
        // This side fails at every length but 7, and must not matter while it is not taken.
        let seven = builder.integers(&[7]);
        Ok(vec![if when {
            builder.apply(Unary::Neg, &[x])?
        } else {
            builder.apply(Reshape::To, &[x, seven])?
        }])
    };
    let y = builder.branch(is_high, side).unwrap()[0];
    builder.output("y", y).unwrap();
    let (mut session, x) = (session(builder.finish()), floats(&[1], &[2.0]));
    assert!(try_run(&mut session, &[&x, &Tensor::vector(&[8_000i64])]).is_err());
    assert_eq!(run(&mut session, &[&x, &Tensor::vector(&[16_000i64])]), [floats(&[1], &[-2.0])]);
    assert_eq!((segments(&mut session), launched(&mut session)), (1, vec!["Neg".to_owned()]));
}

#[test]
fn nested_branches_on_data_may_differ_in_rank() {
    let mut session = session(function(|builder, x| {
        let outer = is_negative(builder, x)?;
        let results = builder.branch(outer, |builder, when| {
            if !when {
                return Ok(vec![x]);
            }
            let five = builder.scalar(5f32);
            let raised = builder.apply(Binary::Add, &[x, five])?;
            builder.name(raised, "raised");
            let inner = is_negative(builder, raised)?;
            builder.branch(inner, |builder, when| {
                Ok(vec![if when { builder.apply(Reshape::Flatten(0), &[raised])? } else { five }])
            })
        })?;
        Ok(results[0])
    }));
    session.pin("raised").unwrap();
    let cases = [
        (1.0, vec![floats(&[1], &[1.0])]),
        (-1.0, vec![floats(&[], &[5.0]), floats(&[1], &[4.0])]),
        (-7.0, vec![floats(&[1, 1], &[-2.0]), floats(&[1], &[-2.0])]),
    ];
    for (x, expected) in cases.iter().cycle().take(9) {
        assert_eq!(run(&mut session, &[&floats(&[1], &[*x])]), *expected);
    }
}

#[test]
fn independent_cuts_share_a_segment_and_live_tensors_survive_growth() {
    let mut session = session(graph([("x", DType::F32)], |builder, [x]| {
        let (negated, positive) =
            (builder.apply(Unary::Neg, &[x])?, builder.apply(Unary::Relu, &[x])?);
        let mut pick = |mask| {
            let indices = non_zero(builder, mask)?;
            builder.apply(ops::Gather(0), &[negated, indices])
        };
        Ok(vec![pick(x)?, pick(positive)?])
    }));
    let outputs = run(&mut session, &[&floats(&[4], &[0.0, 1.0, -2.0, 3.0])]);
    assert_eq!(outputs, [floats(&[1, 3], &[-1.0, 2.0, -3.0]), floats(&[1, 2], &[-1.0, -3.0])]);
    let ones = Tensor::vector(&[1f32; 5000]);
    assert_eq!(run(&mut session, &[&ones])[1], floats(&[1, 5000], &[-1.0; 5000]));
    assert_eq!(run(&mut session, &[&floats(&[1], &[0.0])])[0].shape(), [1, 0]);
    assert_eq!(segments(&mut session), 2);
}

#[test]
fn a_range_may_end_at_a_computed_value() {
    let range = function(|builder, x| {
        let (start, end, step) =
            (builder.scalar(0f32), builder.apply(Unary::Square, &[x])?, builder.scalar(1.5f32));
        builder.apply(ops::Range, &[start, end, step])
    });
    assert_gives(range, &[&Tensor::scalar(2f32)], &[Tensor::vector(&[0f32, 1.5, 3.0])]);
}

/// Joins `x` to a carried value on each trip, and stacks the iteration numbers.
fn growing_loop() -> stepwell::Graph {
    graph([("x", DType::F32), ("trips", DType::I64)], |builder, [x, trips]| {
        builder.repeat(trips, None, &[x], |builder, body| {
            let longer = builder.apply(ops::Concat(0), &[body.carried[0], x])?;
            Ok(LoopResults {
                again: None,
                carried: vec![longer],
                scanned: vec![(body.iteration, vec![])],
            })
        })
    })
}

#[test]
fn shapes_may_change_between_iterations_and_each_iteration_is_kept() {
    let x = floats(&[1], &[7.0]);
    assert_gives(
        growing_loop(),
        &[&x, &Tensor::scalar(3i64)],
        &[floats(&[4], &[7.0; 4]), Tensor::vector(&[0i64, 1, 2])],
    );
}

#[test]
fn a_loop_that_never_turns_gives_its_initial_values_and_empty_stacks() {
    let (mut session, x) = (session(growing_loop()), floats(&[1], &[7.0]));
    run(&mut session, &[&x, &Tensor::scalar(2i64)]);
    for trips in [0i64, -4] {
        assert_eq!(
            run(&mut session, &[&x, &Tensor::scalar(trips)]),
            [x.clone(), Tensor::vector::<i64>(&[])]
        );
    }
}

#[test]
fn loops_nest_with_branches_and_swap_their_values() {
    // While a is negative: add 1 to it twice, unless b is negative too, and exchange the two.
    let nested = graph([("a", DType::F32), ("b", DType::F32)], |builder, [a, b]| {
        let (most, two, one) = (builder.scalar(100i64), builder.scalar(2i64), builder.scalar(1f32));
        let enter = is_negative(builder, a)?;
        builder.repeat(most, Some(enter), &[a, b], |builder, body| {
            let (a, b) = (body.carried[0], body.carried[1]);
            let both = is_negative(builder, b)?;
            let raised = builder.branch(both, |builder, when| {
                let increment = |builder: &mut GraphBuilder, body: stepwell::LoopBody| {
                    Ok(LoopResults {
                        carried: vec![builder.apply(Binary::Add, &[body.carried[0], one])?],
                        ..Default::default()
                    })
                };
                if when {
                    builder.repeat(two, None, &[a], increment)
                } else {
                    Ok(vec![builder.apply(Unary::Abs, &[a])?])
                }
            })?[0];
            Ok(LoopResults {
                again: Some(both),
                carried: vec![b, raised],
                scanned: vec![(raised, vec![])],
            })
        })
    });
    let expected = [Tensor::scalar(1f32), Tensor::scalar(1f32), Tensor::vector(&[-1f32, 1.0, 1.0])];
    assert_gives(nested, &[&Tensor::scalar(-3f32), &Tensor::scalar(-1f32)], &expected);
}

#[test]
fn the_iteration_number_may_steer_a_shape() {
    let triangle = graph([("trips", DType::I64)], |builder, [trips]| {
        let (zero, one, empty) =
            (builder.scalar(0i64), builder.scalar(1i64), builder.integers(&[]));
        builder.repeat(trips, None, &[empty], |builder, body| {
            let range = builder.apply(ops::Range, &[zero, body.iteration, one])?;
            Ok(LoopResults {
                carried: vec![builder.apply(ops::Concat(0), &[body.carried[0], range])?],
                ..Default::default()
            })
        })
    });
    assert_gives(triangle, &[&Tensor::scalar(4i64)], &[Tensor::vector(&[0i64, 0, 1, 0, 1, 2])]);
}

#[test]
fn stacked_values_must_keep_their_shape() {
    let mut session = session(function(|builder, x| {
        let trips = builder.scalar(2i64);
        let results = builder.repeat(trips, None, &[x], |builder, body| {
            let longer = builder.apply(ops::Concat(0), &[body.carried[0], x])?;
            Ok(LoopResults { again: None, carried: vec![longer], scanned: vec![(longer, vec![])] })
        });
        Ok(results?[1])
    }));
    let message = try_run(&mut session, &[&noise(&[1], 0)]).unwrap_err().to_string();
    assert_eq!(message, "node 'Loop_0' (Loop): expected to stack shape [2], got [3]");
}

#[test]
fn a_million_iterations_need_the_memory_of_ten() {
    let x = Tensor::vector(&[0f32; 16]);
    let [few, many] = [10, 1_000_000].map(|trips| {
        let mut session = session(graphs::counted_loop(trips).unwrap());
        assert_eq!(run(&mut session, &[&x]), [Tensor::vector(&[trips as f32; 16])]);
        session.memory()
    });
    assert_eq!(few, many);
}

#[test]
fn a_value_cannot_leave_its_branch() {
    let mut builder = GraphBuilder::new();
    let (flag, mut inner) = (builder.input("flag", DType::Bool, [1]), None);
    builder
        .branch(flag, |builder, _| Ok(vec![*inner.insert(builder.apply(ops::Identity, &[flag])?)]))
        .unwrap();
    assert!(
        builder.output("y", inner.unwrap()).unwrap_err().to_string().contains("outside its branch")
    );
}
