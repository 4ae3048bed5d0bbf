//! Writes `tiny.onnx`, the model that the README runs: one recurrent cell and a classifier.
//!
//!     cargo run --example make_tiny_model -- engine/examples/tiny.onnx

use std::path::PathBuf;

use clap::Parser;
use stepwell::onnx::proto::{self, Declaration, Graph, Model, Node};
use stepwell::{DType, Result, Tensor};

#[derive(Parser)]
struct Arguments {
    /// Where to write the model
    path: PathBuf,
}

/// Eighths between -1 and 1, so that every machine writes the same file.
fn weights(name: &str, shape: &[usize]) -> Result<proto::Tensor> {
    let eighths = (0..shape.iter().product()).map(|index: usize| (index * 7 + name.len()) % 17);
    let values: Vec<f32> = eighths.map(|eighths| eighths as f32 / 8.0 - 1.0).collect();
    Ok(proto::Tensor::new(name, &Tensor::new(shape, &values)?))
}

fn main() -> Result {
    let rows =
        |name, width: usize| Declaration::new(name, DType::F32, &["batch".into(), width.into()]);
    let graph = Graph {
        name: "tiny".into(),
        inputs: vec![rows("features", 4), rows("state", 8)],
        outputs: vec![rows("probabilities", 3), rows("next_state", 8)],
        initializers: vec![
            weights("input_weights", &[4, 8])?,
            weights("bias", &[8])?,
            weights("recurrent_weights", &[8, 8])?,
            weights("classifier", &[8, 3])?,
        ],
        nodes: vec![
            Node::new("Gemm", &["features", "input_weights", "bias"], &["projected"]),
            Node::new("Gemm", &["state", "recurrent_weights", "projected"], &["mixed"]),
            Node::new("Tanh", &["mixed"], &["next_state"]),
            Node::new("MatMul", &["next_state", "classifier"], &["logits"]),
            Node::new("Softmax", &["logits"], &["probabilities"]),
        ],
        ..Graph::default()
    };
    Ok(std::fs::write(Arguments::parse().path, Model::new(graph, 17).to_bytes())?)
}
