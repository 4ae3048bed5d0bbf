//! The observers need only the public interface: here their source is part of another crate.
#![cfg(feature = "observers")]

use stepwell::*;

#[path = "../src/observe/mod.rs"]
pub mod observe;

#[test]
fn an_observer_built_outside_the_crate_works() {
    let engine = Engine::new().with_plugin(observe::CheckFinite);
    let mut session =
        engine.load_bytes(include_bytes!("../examples/tiny.onnx")).unwrap().session().unwrap();
    session.carry("next_state", "state").unwrap();
    let features = Tensor::new(&[1, 4], &[f32::MAX, f32::MAX, f32::MIN, f32::MAX]).unwrap();
    assert_eq!(session.run([("features", features.view())]).unwrap_err().node(), Some("projected"));
}
