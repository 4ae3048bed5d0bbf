//! Ends a call of many steps once the loss has stopped falling.

use stepwell::bevy_ecs::prelude::*;
use stepwell::world::{LoopCount, Tensors};
use stepwell::{DType, Engine, GraphBuilder, Inputs, Result, Stage, Tensor, ops};

fn stop_on_plateau(
    tensors: Tensors,
    mut count: Single<&mut LoopCount>,
    mut previous: Local<Option<f32>>,
) -> Result {
    let loss = tensors.view(tensors.find("loss")?)?.as_slice::<f32>()?[0];
    if previous.replace(loss).is_some_and(|previous| previous - loss < 1e-4) {
        count.stop();
    }
    Ok(())
}

fn main() -> Result {
    let mut graph = GraphBuilder::new();
    let (error, decay) = (graph.input("error", DType::F32, [1]), graph.scalar(0.8f32));
    let next = graph.apply(ops::Binary::Mul, &[error, decay])?;
    let loss = graph.apply(ops::Unary::Square, &[next])?;
    graph.output("loss", loss)?;
    graph.output("next", next)?;

    let mut engine = Engine::new();
    engine.add_system(Stage::Count, stop_on_plateau);
    let mut session = engine.model(graph.finish()).session()?;
    session.carry("next", "error")?;
    let first = Inputs::from([("error", Tensor::vector(&[1f32]))]);
    let batches = [first].into_iter().chain(std::iter::repeat_with(Inputs::new));
    println!("stopped after {} of 1000 steps", session.run_steps(1000, batches, |_| Ok(()))?);
    Ok(())
}
