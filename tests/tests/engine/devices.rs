//! Graphs that are split between an asynchronous device and the CPU.

use std::sync::{Arc, Mutex};

use stepwell::cpu::{self, CpuRuntime, InstructionSet};
use stepwell::extend::{Buffer, DeviceRuntime, GraphId, Job, KernelRequest, PreparedWeights};
use stepwell::extend::{Queue, Stream};
use stepwell::ops::{Binary, Unary};
use stepwell::{Engine, ErrorKind, Graph, Result, RuntimeManager, Session, SessionOptions};
use stepwell::{Strategy, Tensor, error};
use stepwell_benches::graphs;
use stepwell_tests::{Moment, Probe, function, launched, noise, run, try_run, unfused};

/// What a device does with the jobs that it holds when it is waited for.
type Drain = fn(Vec<Job>) -> Result;

fn in_order(jobs: Vec<Job>) -> Result {
    std::thread::spawn(|| jobs.into_iter().for_each(Job::run)).join().unwrap();
    Ok(())
}

/// Runs nothing until it is waited for.
struct Lazy(CpuRuntime, Drain);

struct Held(Mutex<Vec<Job>>, Drain);

impl Queue for Held {
    fn submit(&self, job: Job) -> Result {
        self.0.lock().unwrap().push(job);
        Ok(())
    }

    fn sync(&self) -> Result {
        self.1(std::mem::take(&mut self.0.lock().unwrap()))
    }
}

impl DeviceRuntime for Lazy {
    fn describe(&self) -> String {
        "lazy".into()
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.0.allocate(bytes)
    }

    fn stream(&self, threads: Option<usize>) -> Result<Box<dyn Stream>> {
        self.0.stream(threads)
    }

    fn queue(&self) -> Result<Option<Box<dyn Queue>>> {
        Ok(Some(Box::new(Held(Mutex::default(), self.1))))
    }

    fn weights(&self, graph: GraphId) -> Arc<PreparedWeights> {
        self.0.weights(graph)
    }

    fn clear_graph(&self, graph: GraphId) {
        self.0.clear_graph(graph);
    }
}

/// A session on a device that has `Binary` and `Probe`, and nothing else.
fn split(graph: Graph, drain: Drain, strategy: Strategy) -> Session {
    let mut engine = Engine::new().with_runtimes(Arc::new(RuntimeManager::new()));
    engine.runtimes().register("lazy", move |_| Ok(Lazy(CpuRuntime::default(), drain))).unwrap();
    let cpu = cpu::backend(InstructionSet::default());
    let binary = move |&op: &Binary, request: &KernelRequest<'_>| cpu.kernel(&op.into(), request);
    engine.backend("lazy").add_kernel(binary).add_kernel(|probe: &Probe, _| Ok(probe.kernel()));
    let options = SessionOptions { device: "lazy".parse().unwrap(), strategy, ..unfused() };
    engine.model(graph).session_with(options).unwrap()
}

fn there_and_back() -> Graph {
    function(|builder, x| {
        let doubled = builder.apply(Binary::Add, &[x, x])?;
        let size = builder.apply(Unary::Abs, &[doubled])?;
        builder.apply(Binary::Mul, &[size, doubled])
    })
}

#[test]
fn the_engine_copies_between_the_device_and_the_cpu() {
    let mut session = split(there_and_back(), in_order, Strategy::Step);
    assert_eq!(
        run(&mut session, &[&Tensor::vector(&[-1f32, 2.0])]),
        [Tensor::vector(&[-4f32, 16.0])]
    );
    let expected = "Upload Add Download Abs Upload Upload Mul Download";
    assert_eq!(launched(&mut session).join(" "), expected);
}

#[test]
fn split_graphs_give_the_cpus_results_at_changing_shapes() {
    for graph in [graphs::mixed_dag(200), graphs::fan_out(20), graphs::counted_loop(7)] {
        let graph = graph.unwrap();
        let mut whole = Engine::new().model(graph.clone()).session_with(unfused()).unwrap();
        for strategy in [Strategy::Step, Strategy::Pipeline] {
            let mut session = split(graph.clone(), in_order, strategy);
            for x in [3, 9000, 3, 0, 9000].map(|length| noise(&[length], 1)) {
                assert_eq!(run(&mut session, &[&x]), run(&mut whole, &[&x]));
            }
        }
    }
}

#[test]
fn a_kernel_that_fails_on_the_device_is_named_and_the_session_goes_on() {
    let failures = Mutex::new(vec![error!(Device, "a fault")]);
    let probe = Probe::new(move |moment| match moment {
        Moment::Launch => failures.lock().unwrap().pop().map_or(Ok(()), Err),
        _ => Ok(()),
    });
    let graph = function(|builder, x| builder.apply(probe, &[x]));
    let (mut session, x) = (split(graph, in_order, Strategy::Step), noise(&[4], 0));
    assert_eq!(
        try_run(&mut session, &[&x]).unwrap_err().to_string(),
        "node 'Probe_0' (Probe): a fault"
    );
    assert_eq!(run(&mut session, &[&x]), [x]);
}

#[test]
fn a_device_that_mishandles_its_jobs_fails_the_step() {
    let faults: [(Drain, &str); 3] = [
        (|_| Ok(()), "the device ran 0 of 3 jobs"),
        (|jobs| in_order(jobs.into_iter().rev().collect()), "the device ran its jobs out of order"),
        (|jobs| in_order(jobs).and(Err(error!(Device, "it is lost"))), "it is lost"),
    ];
    for (drain, message) in faults {
        let mut session = split(there_and_back(), drain, Strategy::Step);
        let error = try_run(&mut session, &[&noise(&[2], 0)]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Device);
        assert!(error.to_string().ends_with(message), "{error}");
    }
}
