//! What crosses between the host and the device, and when the host waits.

use stepwell::cuda::CudaRuntime;
use stepwell::extend::DeviceRuntime;
use stepwell::ops::{Accumulate, Binary, Expand, Gather, Reduce, ReduceAxes, Reduction, Unary};
use stepwell::{
    DType, DeviceTensor, Engine, ErrorKind, Graph, GraphBuilder, Inputs, SessionOptions,
};
use stepwell::{Tensor, TensorView};
use stepwell_benches::graphs;
use stepwell_tests::{function, graph, launched, noise, run, try_run};

use crate::{assert_agrees, options, session};

/// Adds element `index` of `[1, 2]` to `sum`.
fn accumulator() -> Graph {
    let mut builder = GraphBuilder::new();
    let (index, sum) =
        (builder.input("index", DType::I64, [1]), builder.input("sum", DType::F32, [1]));
    let table = builder.constant(Tensor::vector(&[1f32, 2.0]));
    let picked = builder.apply(Gather(0), &[table, index]).unwrap();
    let total = builder.apply(Binary::Add, &[sum, picked]).unwrap();
    builder.output("total", total).unwrap();
    builder.finish()
}

fn batches(indices: &[i64]) -> impl Iterator<Item = Inputs> {
    let sum = |step| (step == 0).then(|| ("sum", Tensor::vector(&[0f32])));
    (0..).zip(indices).map(move |(step, &index)| {
        sum(step).into_iter().chain([("index", Tensor::vector(&[index]))]).collect()
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_bad_index_fails_its_step_and_leaves_the_state() {
    let mut session = session(accumulator());
    session.carry("total", "sum").unwrap();
    let error = session.run_steps(9, batches(&[0, 1, 1, 7, 1]), |_| Ok(())).unwrap_err();
    assert_eq!(
        error.to_string(),
        "node 'Gather_0' (Gather): index 7 is out of range for an axis of size 2"
    );
    let (bad, other) = (Tensor::vector(&[-3i64]), Tensor::vector(&[50f32]));
    assert!(try_run(&mut session, &[&bad, &other]).is_err());
    assert_eq!(session.state("sum").unwrap(), Some(Tensor::vector(&[5f32])));
    session.trim();
    assert_eq!(run(&mut session, &[&Tensor::vector(&[0i64])]), [Tensor::vector(&[6f32])]);
}

#[test]
#[ignore = "needs a GPU"]
fn steps_that_nothing_reads_are_not_waited_for() {
    let mut session = session(accumulator());
    let error = session.run_steps(9, batches(&[0, 7, 1]), |_| Ok(())).unwrap_err().to_string();
    assert!(error.ends_with("axis of size 2\nthe device had confirmed 0 of 3 steps"), "{error}");

    let mut read = Vec::new();
    let steps = session.run_steps(9, batches(&[0, 1, 7, 1]), |outputs| {
        read.push(outputs.get("total")?.as_slice::<f32>()?[0]);
        Ok(())
    });
    assert_eq!((steps.unwrap_err().node(), &read[..]), (Some("Gather_0"), &[1.0, 2.0][..]));
}

#[test]
#[ignore = "needs a GPU"]
fn an_operator_without_a_kernel_runs_on_the_cpu() {
    let graph = function(|builder, x| {
        let (size, axis) = (builder.apply(Unary::Abs, &[x])?, builder.scalar(0i64));
        let sums = builder.apply(
            Accumulate { combine: Binary::Add, exclusive: false, reverse: false },
            &[size, axis],
        )?;
        builder.apply(Binary::Div, &[size, sums])
    });
    // More than the staging memory holds.
    let x = noise(&[900_000], 0);
    assert_agrees(graph.clone(), &[&x]);
    let mut session = session(graph);
    run(&mut session, &[&x]);
    assert_eq!(launched(&mut session), ["Abs", "CumSum", "Div"]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_session_survives_running_out_of_memory() {
    let graph = graph([("x", DType::F32), ("shape", DType::I64)], |builder, [x, shape]| {
        let wide = builder.apply(Expand, &[x, shape])?;
        let sizes = builder.apply(Unary::Abs, &[wide])?;
        let op =
            Reduce { reduction: Reduction::Max, axes: ReduceAxes::ListedOrAll, keep_dims: false };
        Ok(vec![builder.apply(op, &[sizes])?])
    });
    let (mut session, x) = (session(graph), Tensor::scalar(-2f32));
    let other = CudaRuntime::new(0).unwrap().accelerator(None).unwrap().unwrap();
    let mut taken: Vec<_> = std::iter::from_fn(|| other.allocate(256 << 20).ok()).collect();
    taken.truncate(taken.len().saturating_sub(2));
    other.recover();
    let error = try_run(&mut session, &[&x, &Tensor::vector(&[1i64 << 29])]).unwrap_err();
    drop(taken);
    other.recover();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(error.to_string().contains("GPU"), "{error}");
    assert_eq!(run(&mut session, &[&x, &Tensor::vector(&[9i64])]), [Tensor::scalar(2f32)]);
}

#[test]
#[ignore = "needs a GPU"]
#[expect(unsafe_code, reason = "plays a caller that has memory and a stream of its own")]
fn a_caller_binds_its_own_memory_and_stream() {
    let caller = CudaRuntime::new(0).unwrap().accelerator(None).unwrap().unwrap();
    let buffers = [(); 3].map(|()| caller.allocate(64).unwrap());
    let [a, b, c] = buffers.each_ref().map(|buffer| buffer.span().pointer);
    // SAFETY: each buffer has sixteen floats.
    let on_device = |strides, pointer| unsafe {
        DeviceTensor::new(DType::F32, &[4], strides, pointer).unwrap()
    };
    // One result is a kernel's, and the other comes out of a loop by way of the host.
    for (graph, added) in [(graphs::chain(3), 3.0), (graphs::counted_loop(2), 2.0)] {
        let options = SessionOptions { stream: Some(caller.stream()), ..options() };
        let mut session = Engine::new().model(graph.unwrap()).session_with(options).unwrap();
        let (x, mut y) =
            (Tensor::vector(&[0f32, 9.0, 1.0, 9.0, 2.0, 9.0, 3.0]), Tensor::vector(&[0f32; 4]));
        // SAFETY: as above.
        unsafe { caller.upload(x.bytes(), a).unwrap() };
        session
            .run_on_device(&[], &[("x", on_device(&[2], a))], &[("y", on_device(&[], b))])
            .unwrap();
        let (inputs, outputs) = ([("x", on_device(&[], b))], [("y", on_device(&[], c))]);
        assert_eq!(session.run_on_device(&[], &inputs, &outputs).unwrap().shape("y").unwrap(), [4]);
        // SAFETY: as above.
        unsafe { caller.download(c, y.bytes_mut()).unwrap() };
        assert_eq!(y.as_slice::<f32>().unwrap(), [0.0, 1.0, 2.0, 3.0].map(|x| x + 2.0 * added));

        let error = session.run_on_device(&[], &inputs, &[("y", on_device(&[], b))]).unwrap_err();
        assert_eq!(error.to_string(), "the buffer of output 'y' overlaps 'x'");
        let long = [("x", TensorView::new(&[5], &[0f32; 5]).unwrap())];
        let error = session.run_on_device(&long, &[], &outputs).unwrap_err();
        assert!(error.to_string().ends_with("needs 20 bytes, but its buffer has 16"), "{error}");
        session
            .run_into([("x", x.view())], [("y", Tensor::vector(&[0f32; 7]).view_mut())])
            .unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn sessions_on_several_threads_share_a_model() {
    let model = Engine::new().model(graphs::chain(40).unwrap());
    std::thread::scope(|scope| {
        for thread in 0..4u8 {
            let model = &model;
            scope.spawn(move || {
                let mut session = model.session_with(options()).unwrap();
                for length in (1..30).map(|step| step % 3 + 1) {
                    let [x, y] = [0, 40]
                        .map(|added| Tensor::vector(&vec![f32::from(thread + added); length]));
                    assert_eq!(run(&mut session, &[&x]), [y]);
                }
            });
        }
    });
}
