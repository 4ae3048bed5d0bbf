//! Named weights: those that a step updates, and those that a caller replaces.

use stepwell::onnx::proto::{self, Declaration, Node};
use stepwell::ops::{Binary, Distribution, Gather, Random};
use stepwell::{DType, Engine, GraphBuilder, Model, Session, Tensor, files};
use stepwell_tests::{floats, launched, run, try_run};

/// Gives `total[index]`, and adds `rate` to the total, with noise if asked.
fn counter(is_noisy: bool) -> Model {
    let mut builder = GraphBuilder::new();
    let mut rate = builder.weight("rate", Tensor::scalar(0.5f32));
    let total = builder.weight("total", Tensor::vector(&[1f32, 2.0]));
    let index = builder.input("index", DType::I64, [1]);
    if is_noisy {
        let distribution = Distribution::Uniform(0.0, 1.0);
        let random = Random { distribution, dtype: DType::F32, seed: None, sequence: 0 };
        let shape = builder.integers(&[2]);
        rate = builder.apply(random, &[shape]).unwrap();
    }
    let next = builder.apply(Binary::Add, &[total, rate]).unwrap();
    builder.name(next, "next");
    builder.update(total, next).unwrap();
    let picked = builder.apply(Gather(0), &[total, index]).unwrap();
    builder.output("y", picked).unwrap();
    Engine::new().model(builder.finish())
}

fn step(session: &mut Session) -> f32 {
    run(session, &[&Tensor::vector(&[0i64])])[0].as_slice().unwrap()[0]
}

#[test]
fn updated_weights_are_hidden_and_belong_to_the_session() {
    let model = counter(false);
    assert_eq!((model.inputs().len(), model.outputs().len(), model.weights().len()), (1, 1, 2));
    let (mut first, mut second) = (model.session().unwrap(), model.session().unwrap());
    assert_eq!([step(&mut first), step(&mut first), step(&mut second)], [1.0, 1.5, 1.0]);
    first.pin("next").unwrap();
    assert_eq!(run(&mut first, &[&Tensor::vector(&[1i64])])[1], Tensor::vector(&[2.5f32, 3.5]));
    first.reset_state().unwrap();
    assert_eq!(step(&mut first), 1.0);
}

#[test]
fn a_failed_step_leaves_the_weights() {
    let mut session = counter(false).session().unwrap();
    step(&mut session);
    try_run(&mut session, &[&Tensor::vector(&[7i64])]).unwrap_err();
    assert_eq!(session.state("total").unwrap(), Some(Tensor::vector(&[1.5f32, 2.5])));
}

#[test]
fn a_fixed_weight_is_replaced_for_a_step_or_by_a_file() {
    let (folder, mut session) = (tempfile::tempdir().unwrap(), counter(false).session().unwrap());
    let (index, rate) = (Tensor::vector(&[0i64]), Tensor::scalar(10f32));
    session.run([("index", index.view()), ("rate", rate.view())]).unwrap();
    assert_eq!([step(&mut session), step(&mut session)], [11.0, 11.5]);

    let path = folder.path().join("state");
    files::write_safetensors(&path, &[("rate", &rate)]).unwrap();
    session.restore_state(&path).unwrap();
    assert_eq!([step(&mut session), step(&mut session), step(&mut session)], [1.0, 11.0, 21.0]);

    files::write_safetensors(&path, &[("rate", &rate), ("other", &rate)]).unwrap();
    let message = session.restore_state(&path).unwrap_err().to_string();
    assert!(message.contains("no input or weight 'other'"), "{message}");
    assert_eq!(step(&mut session), 31.0);
}

#[test]
fn a_resumed_session_goes_on_with_the_same_random_numbers() {
    let (folder, model) = (tempfile::tempdir().unwrap(), counter(true));
    let (mut unbroken, mut resumed) = (model.session().unwrap(), model.session().unwrap());
    step(&mut unbroken);
    unbroken.save_state(folder.path().join("state")).unwrap();
    resumed.restore_state(folder.path().join("state")).unwrap();
    for _ in 0..3 {
        assert_eq!(step(&mut resumed), step(&mut unbroken));
    }
}

#[test]
fn an_initializer_that_is_an_input_is_folded_until_it_is_given() {
    let declare = |name| Declaration::new(name, DType::F32, &[2.into()]);
    let graph = proto::Graph {
        nodes: vec![
            Node::new("Neg", &["w"], &["negated"]),
            Node::new("Pow", &["x", "negated"], &["y"]),
        ],
        initializers: vec![proto::Tensor::new("w", &floats(&[2], &[-1.0, 0.0]))],
        inputs: vec![declare("x"), declare("w")],
        outputs: vec![declare("y")],
        ..Default::default()
    };
    let model = Engine::new().load_bytes(&proto::Model::new(graph, 17).to_bytes()).unwrap();
    let (mut session, [x, w]) =
        (model.session().unwrap(), [[4.0, 4.0], [0.0, 1.0]].map(|values| floats(&[2], &values)));
    assert_eq!(run(&mut session, &[&x]), [floats(&[2], &[4.0, 1.0])]);
    assert_eq!(launched(&mut session), ["Pow"]);
    let outputs = session.run([("w", w.view()), ("x", x.view())]).unwrap();
    assert_eq!(outputs.get("y").unwrap().as_slice::<f32>().unwrap(), [1.0, 0.25]);
    assert_eq!(run(&mut session, &[&x]), [floats(&[2], &[4.0, 1.0])]);
}
