//! The MindIR reader, on MindSpore's exports and on files that no exporter would write.

use std::fs;
use std::path::{Path, PathBuf};

use stepwell::mindir::proto::{self, Attribute, Declaration, External, Node, Primitive, kind};
use stepwell::{Engine, ErrorKind, Model, Result, SessionOptions, Tensor, files};
use stepwell_tests::{floats, launched, run, try_run};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("mindir/fixtures").join(name)
}

fn load_fixture(name: &str) -> Model {
    Engine::new().load(fixture(name).join("model.mindir")).unwrap()
}

fn first_inputs(name: &str) -> [Tensor; 2] {
    let read = |number| {
        files::read_tensors(fixture(name).join(format!("test_data_set_0/input_{number}.npy")))
    };
    [0, 1].map(|number| read(number).unwrap().remove(0).1)
}

/// The type of a vector of two floats.
fn pair() -> proto::Tensor {
    proto::Tensor { dims: vec![2], dtype: kind::FLOAT, ..Default::default() }
}

/// A function written as `name inputs...`, then a line `result operator operands...` for each node.
/// It returns its last node.
fn function(text: &str) -> proto::Graph {
    let mut lines =
        text.lines().map(|line| line.split_whitespace().map(String::from).collect::<Vec<_>>());
    let head = lines.next().unwrap();
    let shape = Attribute {
        name: "shape".into(),
        kind: kind::TENSORS,
        tensors: vec![pair()],
        ..Default::default()
    };
    let node = |words: Vec<String>| Node {
        output: words[0].clone(),
        operator: format!("REF::{}", words[1]),
        inputs: words[2..].to_vec(),
        attributes: vec![shape.clone()],
        ..Default::default()
    };
    let nodes: Vec<Node> = lines.map(node).collect();
    let declare =
        |name: &String| Declaration { name: name.clone(), tensors: vec![pair()], other: None };
    let outputs = vec![declare(nodes.last().map_or(&head[1], |node| &node.output))];
    let inputs = head[1..].iter().map(declare).collect();
    proto::Graph { name: head[0].clone(), nodes, inputs, outputs, parameters: Vec::new() }
}

/// A model of these functions, with the weight `w` and the token `u`. An operator that starts with
/// a capital is a primitive.
fn model<T: AsRef<str>>(functions: &[T]) -> proto::Model {
    let mut functions: Vec<_> = functions.iter().map(|text| function(text.as_ref())).collect();
    let names =
        functions.iter().flat_map(|graph| &graph.nodes).map(|node| node.operator[5..].to_owned());
    let primitive =
        |name: String| Primitive { name: name.clone(), operator: name, attributes: Vec::new() };
    let primitives =
        names.filter(|name| name.starts_with(char::is_uppercase)).map(primitive).collect();
    let mut main = functions.remove(0);
    let raw = floats(&[2], &[1.0, 2.0]).bytes().to_vec().into();
    main.parameters.push(proto::Tensor { name: "w".into(), raw, ..pair() });
    let attributes = vec![Attribute { kind: kind::MEMORY_TOKEN, ..Default::default() }];
    main.nodes.insert(
        0,
        Node { output: "u".into(), operator: "Constant".into(), attributes, ..Default::default() },
    );
    proto::Model {
        ir_version: "1.1".into(),
        graph: Some(main),
        functions,
        primitives,
        little_endian: Some(true),
    }
}

fn load<T: AsRef<str>>(functions: &[T]) -> Result<Model> {
    Engine::new().load_bytes(&model(functions).to_bytes())
}

#[track_caller]
fn assert_refused<T: AsRef<str>>(functions: &[T], expected: &str) {
    let message = load(functions).unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn a_load_keeps_its_value_and_later_readers_see_the_write() {
    let main = "main x\n old Load w u\n set AssignAdd w x u\n new Load w u\n y Mul old new";
    let (mut session, x) = (load(&[main]).unwrap().session().unwrap(), floats(&[2], &[1.0, 1.0]));
    assert_eq!(run(&mut session, &[&x]), [floats(&[2], &[2.0, 6.0])]);
    assert_eq!(run(&mut session, &[&x]), [floats(&[2], &[6.0, 12.0])]);
    assert_eq!(session.state("w").unwrap(), Some(floats(&[2], &[3.0, 4.0])));
}

#[test]
fn training_is_bit_identical_on_any_threads_and_survives_a_failed_step() {
    let (model, [x, labels]) = (load_fixture("train_batch_norm"), first_inputs("train_batch_norm"));
    let [mut first, mut second] = [1, 2].map(|threads| {
        model.session_with(SessionOptions { threads: Some(threads), ..Default::default() }).unwrap()
    });
    let losses = [(); 3].map(|()| run(&mut first, &[&x, &labels]));
    for (loss, label) in losses.iter().zip([5, -1, 70]) {
        try_run(&mut second, &[&x, &Tensor::vector(&[0, 1, label, 2])]).unwrap_err();
        assert_eq!(&run(&mut second, &[&x, &labels]), loss);
    }
    assert_ne!(losses[0], losses[2]);
    for name in model.weights().iter().map(|weight| &weight.port.name) {
        assert_eq!(first.state(name).unwrap(), second.state(name).unwrap(), "{name}");
    }
}

#[test]
fn an_exception_fails_the_step_and_a_summary_can_be_pinned() {
    let (mut session, x) =
        (load_fixture("control_picked").session().unwrap(), floats(&[3], &[1.0, -2.0, 4.0]));
    let message = try_run(&mut session, &[&x, &Tensor::scalar(101)]).unwrap_err().to_string();
    assert!(message.ends_with("ValueError: n is too large"), "{message}");
    session.pin("total").unwrap();
    assert_eq!(
        run(&mut session, &[&x, &Tensor::scalar(1)]),
        [floats(&[3], &[1.0, 0.0, 4.0]), Tensor::scalar(3f32)]
    );
}

#[test]
fn dropout_keeps_its_share_and_scales_it() {
    let mut file = model(&["main x\n y Dropout x"]);
    let keep =
        Attribute { name: "keep_prob".into(), kind: kind::FLOAT, float: 0.8, ..Default::default() };
    file.primitives[0].attributes.push(keep);
    let model = Engine::new().load_bytes(&file.to_bytes()).unwrap();
    let mut session =
        model.session_with(SessionOptions { seed: Some(1), ..Default::default() }).unwrap();
    let draws = (0..1000).flat_map(|_| {
        run(&mut session, &[&floats(&[2], &[4.0; 2])])[0].as_slice::<f32>().unwrap().to_vec()
    });
    let kept: Vec<f32> = draws.filter(|&value| value != 0.0).collect();
    assert!(
        (1540..1660).contains(&kept.len()) && kept.iter().all(|&value| value == 5.0),
        "{}",
        kept.len()
    );
}

#[test]
fn a_primitive_of_ones_own_is_fused_with_the_rest() {
    let (mut engine, file) =
        (Engine::new(), model(&["main x\n a Cube x\n b Cube a\n y Erfinv b"]).to_bytes());
    let error = engine.load_bytes(&file).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_eq!(
        error.to_string(),
        "unsupported primitives:\n  Cube (node 'a' and 1 more)\n  Erfinv (node 'y')"
    );

    engine.mindir().add_primitive("Cube", |node| node.operands().map(|[x]| vec![x * x * x]));
    let file = model(&["main x\n a Cube x\n y Neg a"]).to_bytes();
    let mut session = engine.load_bytes(&file).unwrap().session().unwrap();
    assert_eq!(run(&mut session, &[&floats(&[2], &[2.0, 3.0])]), [floats(&[2], &[-8.0, -27.0])]);
    assert_eq!(launched(&mut session).len(), 1);
}

#[test]
fn split_out_weights_are_read_from_the_models_folder_only() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir_all(folder.path().join("model/variables")).unwrap();
    let data = [&[1; 64], floats(&[2], &[5.0, 7.0]).bytes()].concat();
    ["model/variables/data_0", "outside"]
        .iter()
        .for_each(|name| fs::write(folder.path().join(name), &data).unwrap());
    let load = |location: &str, offset| {
        let (mut file, path) = (model(&["main x\n y Add x w"]), folder.path().join("model/graph"));
        file.graph.as_mut().unwrap().parameters[0].external =
            Some(External { location: location.into(), offset, length: 8 });
        fs::write(&path, file.to_bytes()).unwrap();
        Engine::new().load(path)
    };
    let mut session = load("variables/data_0", 64).unwrap().session().unwrap();
    assert_eq!(run(&mut session, &[&floats(&[2], &[1.0; 2])]), [floats(&[2], &[6.0, 8.0])]);
    assert!(
        load("../outside", 64).unwrap_err().to_string().ends_with("outside the model's folder")
    );
    assert!(load("variables/data_0", 65).unwrap_err().to_string().ends_with("too few for 8 at 65"));
}

#[test]
fn what_cannot_be_a_graph_is_refused_by_name() {
    assert_refused(&["main x\n y f x", "f a\n b f a\n c Neg b"], "function 'f' is recursive");
    assert_refused(
        &["main x\n y f x", "f a\n b g a", "g c\n d f c"],
        "function 'f' calls itself without end",
    );
    assert_refused(&["main x\n a Neg b\n b Neg a"], "'b' is not defined before it is used");
    assert_refused(&["main x\n y f x x", "f a"], "takes 1 arguments, but gets 2");
    assert_refused(
        &["main x\n a Neg x\n v TExt a u\n b InplaceMul v x u\n y Neg a"],
        "changed in place through a view",
    );
    let error = Engine::new().load_bytes(&[0xD8, 0x5E, 0x3A, 0x7F, 1, 2, 3]).unwrap_err();
    assert!(error.to_string().contains("encrypted with AES-GCM"), "{error}");
}

#[test]
fn a_small_file_cannot_make_the_reader_deep_or_slow() {
    let chain = |count: usize, body: &dyn Fn(usize) -> String| {
        let functions = (0..count).map(|at| format!("f{at} x\n{}", body(at + 1)));
        functions.chain([format!("f{count} x")]).collect::<Vec<_>>()
    };
    assert_refused(&chain(5000, &|next| format!("a f{next} x\n b Neg a")), "nest over 64 deep");
    assert_refused(
        &chain(60, &|next| format!("a f{next} x\n b f{next} a\n c Depend a b\n d Neg c")),
        "with its functions inlined",
    );
    let tuples = |operands: &str| {
        let lines = (0..5000).map(|at| {
            format!("\n t{} MakeTuple {}", at + 1, operands.replace('#', &at.to_string()))
        });
        ["main t0".to_owned() + &lines.collect::<String>()]
    };
    assert_refused(&tuples("t#"), "tuples nest over");
    assert_refused(&tuples("t# t#"), "a tuple has over");
    // Jumps that follow each other need no stack, and both sides of a branch share what follows.
    load(&chain(5000, &|next| format!("a f{next} x"))).unwrap();
    load(&chain(200, &|next| {
        format!("n Neg x\n p Partial f{next} x\n q Partial f{next} n\n s Switch x p q\n y s")
    }))
    .unwrap();
}

#[test]
fn a_file_that_is_cut_short_or_corrupt_never_panics() {
    let mut random = fastrand::Rng::with_seed(0);
    for name in ["control_loops", "control_exits", "train_batch_norm"] {
        let whole = fs::read(fixture(name).join("model.mindir")).unwrap();
        for _ in 0..60 {
            let mut bytes = whole.clone();
            bytes[random.usize(..whole.len())] ^= 1 << random.u8(..8);
            let opened = Engine::new().load_bytes(&bytes).and_then(|model| model.session());
            assert!(opened.err().is_none_or(|error| error.kind() != ErrorKind::Panic), "{name}");
            let cut = &whole[..random.usize(..whole.len() - 2)];
            assert_ne!(Engine::new().load_bytes(cut).unwrap_err().kind(), ErrorKind::Panic);
        }
    }
}

#[test]
fn the_manual_lists_every_primitive() {
    let manual = include_str!("../../../docs/mindspore.md");
    let (_, list) = manual.split_once("<!-- primitives -->").unwrap();
    let listed: Vec<&str> =
        list.split([',', '.']).map(str::trim).filter(|name| !name.is_empty()).collect();
    let reader = stepwell::mindir::MindirReader::standard();
    assert!(
        listed == reader.primitives(),
        "the list should be:\n{}.",
        reader.primitives().join(", ")
    );
}
