//! Inputs and outputs in the caller's memory.

use stepwell::ops::{Reshape, Unary};
use stepwell::{DType, Tensor, TensorMut, TensorView};
use stepwell_tests::{floats, function, graph, launched, run, session};

#[test]
fn a_kernel_writes_straight_to_the_callers_buffer_through_a_view() {
    let mut session = session(function(|builder, x| {
        let y = builder.apply(Unary::Neg, &[x])?;
        builder.apply(Reshape::Flatten(0), &[y])
    }));
    let (x, mut buffer) = (floats(&[2], &[1.0, 2.0]), [9f32; 3]);
    let address = buffer.as_ptr();
    let outputs =
        session.run_into([("x", x.view())], [("y", TensorMut::new(&mut buffer))]).unwrap();
    assert_eq!(outputs.get("y").unwrap().as_slice::<f32>().unwrap().as_ptr(), address);
    assert_eq!(buffer, [-1.0, -2.0, 9.0]);
    assert_eq!(launched(&mut session), ["Neg"]);
    assert_eq!(session.memory().arena + session.memory().slots, 0);

    // The same plan serves a step with no buffer, and leaves the earlier one alone.
    assert_eq!(run(&mut session, &[&floats(&[2], &[3.0, 4.0])]), [floats(&[1, 2], &[-3.0, -4.0])]);
    assert_eq!((buffer[0], session.statistics().plan_misses), (-1.0, 1));
}

#[test]
fn outputs_may_be_repeated_constant_or_inputs() {
    let mut session = session(graph([("x", DType::F32)], |builder, [x]| {
        let y = builder.apply(Unary::Neg, &[x])?;
        Ok(vec![y, y, builder.constant(floats(&[2], &[7.0, 8.0])), x])
    }));
    let (x, expected) =
        (floats(&[2], &[1.0, 2.0]), [[-1.0, -2.0], [-1.0, -2.0], [7.0, 8.0], [1.0, 2.0]]);
    let outputs = session.run([("x", x.view())]).unwrap();
    let address = |name| outputs.get(name).unwrap().bytes().as_ptr();
    assert_eq!((address("y1"), address("y3")), (address("y"), x.bytes().as_ptr()));
    assert_eq!(outputs.at(2).unwrap().as_slice::<f32>().unwrap(), expected[2]);
    assert_eq!(outputs.at(4).unwrap_err().to_string(), "the model has no output number 4");

    for bound in 0..16 {
        let mut buffers = [[0f32; 2]; 4];
        let lent = ["y", "y1", "y2", "y3"]
            .into_iter()
            .zip(&mut buffers)
            .enumerate()
            .filter(|(index, _)| bound >> index & 1 == 1);
        let outputs = session
            .run_into(
                [("x", x.view())],
                lent.map(|(_, (name, buffer))| (name, TensorMut::new(buffer))),
            )
            .unwrap();
        assert!(
            outputs
                .iter()
                .map(|(_, view)| view.as_slice::<f32>().unwrap())
                .eq(expected.iter().map(|values| &values[..]))
        );
        (0..4).for_each(|index| {
            assert_eq!(
                buffers[index],
                if bound >> index & 1 == 1 { expected[index] } else { [0.0; 2] }
            )
        });
    }
}

#[test]
fn an_input_is_never_overwritten_and_may_be_strided() {
    let mut session = session(function(|builder, x| builder.apply(Unary::Neg, &[x])));
    let x = Tensor::vector(&[1f32, 2.0, 3.0, 4.0, 5.0, 6.0]);
    let transposed = TensorView::strided(DType::F32, &[2, 2], &[1, 3], x.bytes()).unwrap();
    let y = session
        .run([("x", transposed)])
        .unwrap()
        .get("y")
        .unwrap()
        .as_slice::<f32>()
        .unwrap()
        .to_vec();
    assert_eq!(y, [-1.0, -4.0, -2.0, -5.0]);
    assert_eq!(x.as_slice::<f32>().unwrap()[0], 1.0);
}

#[test]
fn a_buffer_that_does_not_fit_is_named() {
    let mut session = session(function(|builder, x| builder.apply(Unary::Neg, &[x])));
    let x = floats(&[2], &[1.0, 2.0]);
    let mut message =
        |buffer| session.run_into([("x", x.view())], [("y", buffer)]).unwrap_err().to_string();
    let (short, integers) = (&mut [0f32], &mut [0i32; 2]);
    assert_eq!(message(TensorMut::new(short)), "output 'y' needs 8 bytes, but its buffer has 4");
    assert_eq!(message(TensorMut::new(integers)), "output 'y': expected a buffer of f32, got i32");
    assert_eq!(run(&mut session, &[&x]), [floats(&[2], &[-1.0, -2.0])]);
}
