//! Replaces sqrt(a² + b²) by one operator, which does not overflow on the way.

use stepwell::extend::{Editor, Node};
use stepwell::ops::{Binary, Custom, Unary};
use stepwell::{DType, Engine, GraphBuilder, Result, Tensor, ValueId, ensure};

fn fuse(editor: &mut Editor, node: &Node) -> Result<Option<ValueId>> {
    let square = |value| editor.operands(value, Unary::Square).map(|[root]| root);
    let legs = || {
        (node.op == Unary::Sqrt.into() && editor.is_f32(node.outputs[0])).then_some(())?;
        let [a, b] = editor.operands(node.inputs[0], Binary::Add)?;
        Some([square(a)?, square(b)?])
    };
    let Some(legs) = legs() else { return Ok(None) };
    let hypot = Custom::like_input("Hypot", |inputs, outputs| {
        ensure!(inputs[0].shape() == inputs[1].shape(), Unsupported, "it does not broadcast");
        let legs = inputs[0].as_slice::<f32>()?.iter().zip(inputs[1].as_slice::<f32>()?);
        outputs[0].as_mut_slice()?.iter_mut().zip(legs).for_each(|(y, (a, &b))| *y = a.hypot(b));
        Ok(())
    });
    editor.apply(hypot, &legs).map(Some)
}

fn main() -> Result {
    let mut graph = GraphBuilder::new();
    let [a, b] = ["a", "b"].map(|name| graph.input(name, DType::F32, [2]));
    let squares = [graph.apply(Unary::Square, &[a])?, graph.apply(Unary::Square, &[b])?];
    let sum = graph.apply(Binary::Add, &squares)?;
    let length = graph.apply(Unary::Sqrt, &[sum])?;
    graph.output("length", length)?;

    let mut engine = Engine::new();
    engine.add_rewrite(|graph| graph.rewrite(fuse));
    let mut session = engine.model(graph.finish()).session()?;
    let (a, b) = (Tensor::vector(&[3f32, 3e30]), Tensor::vector(&[4f32, 4e30]));
    println!("{:?}", session.run([("a", a.view()), ("b", b.view())])?);
    Ok(())
}
