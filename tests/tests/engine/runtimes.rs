//! The runtime manager, and what runtimes hold for models.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use stepwell::cpu::{self, CpuRuntime, InstructionSet};
use stepwell::{Device, Engine, RuntimeManager, SessionOptions, ops};
use stepwell_tests::{function, noise, run};

/// A manager with `twin`, a second CPU, and the number of times that one was created.
fn with_twin() -> (Arc<RuntimeManager>, Arc<AtomicUsize>) {
    let (manager, created) = (Arc::new(RuntimeManager::new()), Arc::new(AtomicUsize::new(0)));
    let count = Arc::clone(&created);
    let create = move |_| {
        count.fetch_add(1, Relaxed);
        CpuRuntime::new(0)
    };
    manager.register("twin", create).unwrap();
    (manager, created)
}

fn product() -> stepwell::Graph {
    function(|builder, x| {
        let weights = builder.constant(noise(&[8, 8], 0));
        let y = builder.apply(ops::MatMul, &[x, weights])?;
        builder.name(y, "product");
        builder.apply(ops::Unary::Relu, &[y])
    })
}

#[test]
fn a_runtime_is_created_once_for_each_id_until_it_is_released() {
    let ((manager, created), [first, second]) =
        (with_twin(), [0, 1].map(|id| Device::new("twin", id)));
    std::thread::scope(|scope| {
        (0..8).for_each(|_| _ = scope.spawn(|| manager.get(&first).unwrap()))
    });
    manager.get(&second).unwrap();
    assert_eq!(created.load(Relaxed), 2);
    let runtime = Arc::downgrade(&manager.get(&first).unwrap());
    (0..2).for_each(|_| manager.release(&first));
    assert!(runtime.upgrade().is_none());
    manager.get(&second).unwrap();
    assert_eq!(created.load(Relaxed), 2);
    manager.clear();
    manager.get(&second).unwrap();
    assert_eq!(created.load(Relaxed), 3);
}

#[test]
fn refusals_name_the_devices() {
    let (manager, _) = with_twin();
    let message = |result: stepwell::Result<_>| result.map(drop).unwrap_err().to_string();
    assert_eq!(
        message(manager.get(&Device::new("npu", 2))),
        "no runtime is registered for npu:2; there are: cpu, cuda, twin"
    );
    manager
        .get_single(&Device::new("twin", 0))
        .and(manager.get_single(&Device::new("twin", 0)))
        .unwrap();
    assert_eq!(
        message(manager.get_single(&Device::new("cpu", 0))),
        "cannot open cpu:0 alone: twin:0 is in use"
    );
    assert_eq!(
        manager.register("twin", CpuRuntime::new).unwrap_err().to_string(),
        "a runtime is already registered as 'twin'"
    );
}

#[test]
fn programs_share_packed_weights_which_go_with_the_model() {
    let manager = Arc::new(RuntimeManager::new());
    let runtime = manager.get(&Device::new("cpu", 0)).unwrap();
    let graphs = || (&*runtime as &dyn Any).downcast_ref::<CpuRuntime>().unwrap().graph_count();
    let model = Engine::new().with_runtimes(manager).model(product());
    let (mut plain, mut pinned) = (model.session().unwrap(), model.session().unwrap());
    pinned.pin("product").unwrap();
    let x = noise(&[2, 8], 1);
    assert_eq!(run(&mut plain, &[&x])[0], run(&mut pinned, &[&x])[0]);
    assert_eq!((graphs(), runtime.weights(model.id()).count()), (1, 1));
    drop((model, plain));
    assert_eq!(graphs(), 1);
    drop(pinned);
    assert_eq!(graphs(), 0);
}

#[test]
fn a_session_on_a_registered_device_outlives_its_release() {
    let (manager, _) = with_twin();
    let mut engine = Engine::new().with_runtimes(Arc::clone(&manager));
    *engine.backend("twin") = cpu::backend(InstructionSet::default());
    let (model, x) = (engine.model(product()), noise(&[2, 8], 1));
    let mut session = model
        .session_with(SessionOptions { device: "twin:3".parse().unwrap(), ..Default::default() })
        .unwrap();
    manager.clear();
    let moved = std::thread::spawn({
        let x = x.clone();
        move || run(&mut session, &[&x])
    });
    assert_eq!(moved.join().unwrap(), run(&mut model.session().unwrap(), &[&x]));
}
