//! Runs an ONNX file whose node `com.example.Snake` only we know: x + sin(alpha x)² / alpha.

use stepwell::onnx::proto::{self, Attribute, Declaration, Node, Opset};
use stepwell::{DType, Engine, Result, Tensor, ops::Custom};

fn snake(engine: &mut Engine) {
    engine.onnx().add_operator("com.example", "Snake", |node| {
        let alpha = node.float("alpha")?.unwrap_or(1.0);
        let op = Custom::like_input("Snake", move |inputs, outputs| {
            let (xs, ys) = (inputs[0].as_slice::<f32>()?, outputs[0].as_mut_slice::<f32>()?);
            ys.iter_mut().zip(xs).for_each(|(y, x)| *y = x + (alpha * x).sin().powi(2) / alpha);
            Ok(())
        });
        Ok(vec![node.forward(op)?])
    });
}

/// What an exporter would have written.
fn model_file() -> Vec<u8> {
    let list = |name| vec![Declaration::new(name, DType::F32, &["length".into()])];
    let (domain, attributes) = ("com.example".to_owned(), vec![Attribute::float("alpha", 2.0)]);
    let node = Node { domain: domain.clone(), attributes, ..Node::new("Snake", &["x"], &["y"]) };
    let (inputs, outputs, nodes) = (list("x"), list("y"), vec![node]);
    let graph = proto::Graph { inputs, outputs, nodes, ..Default::default() };
    let mut model = proto::Model::new(graph, 17);
    model.opsets.push(Opset { domain, version: 1 });
    model.to_bytes()
}

fn main() -> Result {
    let model = Engine::new().with_plugin(snake).load_bytes(&model_file())?;
    let x = Tensor::vector(&[0f32, std::f32::consts::FRAC_PI_4]);
    println!("{:?}", model.session()?.run([("x", x.view())])?);
    Ok(())
}
