//! Observers and systems, on tensors that are on the device.

use stepwell::bevy_ecs::prelude::In;
use stepwell::observe::{CheckFinite, Dump, Profile, Profiler};
use stepwell::world::{TensorsMut, WatchedNode};
use stepwell::{DType, Engine, ErrorKind, Plugin, Result, Session, SessionOptions, Tensor, files};
use stepwell_tests::{noise, run, try_run};

use crate::{assert_near, options};

fn tiny(plugin: impl Plugin, options: SessionOptions) -> Session {
    let model = Engine::new()
        .with_plugin(plugin)
        .load_bytes(include_bytes!("../../../engine/examples/tiny.onnx"));
    model.unwrap().session_with(options).unwrap()
}

fn step(session: &mut Session) -> Vec<Tensor> {
    run(session, &[&noise(&[1, 4], 0), &noise(&[1, 8], 1)])
}

#[test]
#[ignore = "needs a GPU"]
fn a_dump_has_the_tensors_of_the_cpus() {
    let [expected, actual] = [SessionOptions::default(), options()].map(|options| {
        let folder = tempfile::tempdir().unwrap();
        step(&mut tiny(Dump::new(folder.path()), options));
        let entries = folder.path().join("rank_0/Net/0/0").read_dir().unwrap();
        let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        paths.retain(|path| path.extension().unwrap() == "npy");
        paths.sort();
        paths.iter().map(|path| files::read_tensors(path).unwrap().remove(0).1).collect::<Vec<_>>()
    });
    assert!(actual.len() == expected.len() && actual.len() > 3);
    actual.iter().zip(&expected).for_each(|(actual, expected)| assert_near(actual, expected));
}

#[test]
#[ignore = "needs a GPU"]
fn the_first_infinity_is_found() {
    let [expected, actual] = [SessionOptions::default(), options()].map(|options| {
        let huge = Tensor::new(&[1, 4], &[f32::MAX, f32::MAX, f32::MIN, f32::MIN]).unwrap();
        let state = Tensor::new(&[1, 8], &[f32::MAX; 8]).unwrap();
        try_run(&mut tiny(CheckFinite, options), &[&huge, &state]).unwrap_err()
    });
    assert_eq!((actual.kind(), actual.node()), (ErrorKind::NotFinite, expected.node()));
}

#[test]
#[ignore = "needs a GPU"]
fn the_profiler_has_the_devices_times() {
    let mut session = tiny(Profiler::default(), options());
    let first = step(&mut session);
    assert_eq!(step(&mut session), first);
    let kernels = Profile::take(&mut session).unwrap().kernels;
    assert!(
        kernels.len() > 1
            && kernels.iter().all(|kernel| kernel.launches == 2 && !kernel.time.is_zero())
    );
}

#[test]
#[ignore = "needs a GPU"]
fn later_kernels_read_what_a_system_writes() {
    fn clear(In(node): In<WatchedNode>, mut tensors: TensorsMut<'_, '_>) -> Result {
        node.outputs().try_for_each(|output| {
            let zeros = Tensor::zeros(DType::F32, tensors.view(output.tensor)?.shape())?;
            tensors.write(output.tensor, zeros.view())
        })
    }
    let plugin =
        |engine: &mut Engine| _ = engine.after_node(|node| &*node.operator == "Tanh", clear);
    let [expected, actual] =
        [SessionOptions::default(), options()].map(|options| step(&mut tiny(plugin, options)));
    actual.iter().zip(&expected).for_each(|(actual, expected)| assert_near(actual, expected));
    assert_ne!(expected, step(&mut tiny(|_: &mut Engine| {}, SessionOptions::default())));
}
