//! Finds the range of every product's operands over some batches, and from it their int8 scales.

use std::collections::BTreeMap;

use stepwell::bevy_ecs::{self, prelude::*};
use stepwell::world::{Name, Tensors, WatchedNode};
use stepwell::{Engine, Result, Tensor};

#[derive(Resource, Default)]
struct Ranges(BTreeMap<Name, (f64, f64)>);

fn widen(node: In<WatchedNode>, tensors: Tensors, mut ranges: ResMut<Ranges>) -> Result {
    for operand in node.operands() {
        // A range must hold 0, so that 0 has an exact code.
        let (low, high) = ranges.0.entry(operand.name.clone()).or_default();
        for value in tensors.view(operand.tensor)?.to_f64()? {
            (*low, *high) = (low.min(value), high.max(value));
        }
    }
    Ok(())
}

fn main() -> Result {
    let mut engine = Engine::new();
    engine.add_setup(|world| _ = world.init_resource::<Ranges>());
    engine.after_node(|node| ["Gemm", "MatMul"].contains(&&*node.operator), widen);
    let mut session = engine.load_bytes(include_bytes!("tiny.onnx"))?.session()?;
    session.carry("next_state", "state")?;
    for level in [-2f32, 0.5, 3.0] {
        session.run([("features", Tensor::new(&[1, 4], &[level; 4])?.view())])?;
    }

    for (name, (low, high)) in &session.world()?.resource::<Ranges>().0 {
        let scale = (high - low) / 255.0;
        let zero_point = (-128.0 - low / scale).round();
        println!("{name}: {low:.3} to {high:.3}, scale {scale:.5}, zero point {zero_point}");
    }
    Ok(())
}
