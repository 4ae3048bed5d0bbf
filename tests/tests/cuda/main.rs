//! The CUDA device. These need a GPU or its emulator, so they run only with `--ignored`. One
//! fills the device's memory, so they also need `--test-threads=1`.

mod kernels;
mod memory;
mod observers;
mod sink;

use stepwell::{DType, Engine, Graph, Session, SessionOptions, Tensor};
use stepwell_tests::run;

fn options() -> SessionOptions {
    SessionOptions { device: "cuda".parse().unwrap(), ..SessionOptions::default() }
}

fn session(graph: Graph) -> Session {
    Engine::new().model(graph).session_with(options()).unwrap()
}

/// A session with fusion off, so that each node is a kernel.
fn unfused(graph: Graph) -> Session {
    Engine::new()
        .model(graph)
        .session_with(SessionOptions { optimize: false, ..options() })
        .unwrap()
}

/// Checks that two tensors differ by at most a few roundings of their largest element.
#[track_caller]
fn assert_near(actual: &Tensor, expected: &Tensor) {
    assert_eq!((actual.dtype(), actual.shape()), (expected.dtype(), expected.shape()));
    let tolerance = match actual.dtype() {
        DType::F64 => 1e-12,
        DType::F32 => 1e-5,
        DType::F16 => 2e-3,
        DType::BF16 => 1.6e-2,
        _ => 0.0,
    };
    let [actual, expected] = [actual, expected].map(|tensor| tensor.view().to_f64().unwrap());
    let largest = expected.iter().filter(|x| x.is_finite()).fold(0f64, |most, x| most.max(x.abs()));
    for (at, (a, b)) in actual.into_iter().zip(expected).enumerate() {
        let agrees = a == b || a.is_nan() && b.is_nan() || (a - b).abs() <= tolerance * largest;
        assert!(agrees, "element {at} is {a}, and {b} on the CPU");
    }
}

/// Checks that the GPU gives the CPU's results, and the same bits when it replays its plan.
#[track_caller]
fn assert_agrees(graph: Graph, inputs: &[&Tensor]) {
    let expected = run(&mut stepwell_tests::session(graph.clone()), inputs);
    let mut session = session(graph);
    let first = run(&mut session, inputs);
    first.iter().zip(&expected).for_each(|(actual, expected)| assert_near(actual, expected));
    assert_eq!(run(&mut session, inputs), first);
}

#[test]
fn a_machine_without_the_driver_is_told_so() {
    let opened =
        Engine::new().model(stepwell_tests::function(|_, x| Ok(x))).session_with(options());
    match opened {
        Ok(_) => assert!(stepwell::cuda::is_installed()),
        Err(error) => {
            assert_eq!(error.kind(), stepwell::ErrorKind::Device);
            assert!(
                stepwell::cuda::is_installed() || error.to_string().contains("(lib"),
                "{error}"
            );
        }
    }
}
