//! The ONNX reader.

use std::fs;
use std::path::Path;

use stepwell::onnx::OnnxReader;
use stepwell::onnx::proto::{Attribute, Declaration, Entry, Graph, Model, Node, Tensor as Weight};
use stepwell::onnx::proto::{Container, Opset, Type};
use stepwell::{DType, Dim, Engine, ErrorKind, Form, Tensor, Value};
use stepwell_tests::{assert_close, floats, launched, noise, run};

fn matrix(name: &str) -> Declaration {
    Declaration::new(name, DType::F32, &["n".into(), "n".into()])
}

fn graph(nodes: Vec<Node>) -> Graph {
    Graph { nodes, inputs: vec![matrix("x")], outputs: vec![matrix("y")], ..Graph::default() }
}

fn load(graph: Graph, opset: i64) -> stepwell::Result<stepwell::Model> {
    Engine::new().load_bytes(&Model::new(graph, opset).to_bytes())
}

fn ints(name: &str, values: &[i64]) -> Attribute {
    Attribute { name: name.into(), kind: 7, ints: values.to_vec(), ..Attribute::default() }
}

#[test]
fn an_operator_means_what_its_opset_says_and_names_are_not_trusted() {
    let softmax = |opset| {
        let axis = int("axis", 0);
        let node = Node { attributes: vec![axis], ..Node::new("Softmax", &["x"], &["y"]) };
        run(
            &mut load(graph(vec![node]), opset).unwrap().session().unwrap(),
            &[&floats(&[1, 2], &[0.0; 2])],
        )
    };
    assert_eq!(
        (softmax(11), softmax(13)),
        (vec![floats(&[1, 2], &[0.5; 2])], vec![floats(&[1, 2], &[1.0; 2])])
    );
}

#[test]
fn every_unsupported_operator_is_listed_at_once() {
    let foreign = Node { domain: "com.example".into(), ..Node::new("Relu", &["b"], &["y"]) };
    let error = load(
        graph(vec![
            Node::new("ZipMap", &["x"], &["a"]),
            Node::new("ZipMap", &["a"], &["b"]),
            foreign,
        ]),
        17,
    )
    .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_eq!(
        error.to_string(),
        "unsupported operators:\n  ZipMap (node 'a' and 1 more)\n  com.example.Relu (node 'y')"
    );
}

#[test]
fn a_malformed_graph_is_refused_with_the_cause() {
    let relu = |input, output| Node::new("Relu", &[input], &[output]);
    for (nodes, expected) in [
        (vec![relu("z", "y")], "node 'y' (Relu): 'z' is not defined"),
        (vec![relu("x", "y"), relu("x", "y")], "node 'y' (Relu): 'y' is defined twice"),
        (
            vec![Node::new("Add", &["x"], &["y"])],
            "node 'y' (Add): expected at least 2 inputs, got 1",
        ),
        (
            vec![Node { attributes: vec![ints("axes", &[0])], ..relu("x", "y") }],
            "node 'y' (Relu): attribute 'axes' is not supported",
        ),
    ] {
        assert_eq!(load(graph(nodes), 17).unwrap_err().to_string(), expected);
    }
    assert!(
        Engine::new()
            .load_bytes(b"<text>")
            .unwrap_err()
            .to_string()
            .starts_with("not an ONNX model")
    );
}

/// Running sums of the columns from the last, stacked twice: as they come, and back in place.
fn reverse_scan() -> Graph {
    let vector = |name| Declaration::new(name, DType::F32, &[Dim::Fixed(2)]);
    let body = Graph {
        nodes: vec![Node::new("Add", &["sum", "column"], &["next"])],
        inputs: vec![vector("sum"), vector("column")],
        outputs: vec![vector("next"); 3],
        ..Graph::default()
    };
    let attributes = vec![
        Attribute {
            name: "body".into(),
            kind: 5,
            graph: Some(body.into()),
            ..Attribute::default()
        },
        int("num_scan_inputs", 1),
        ints("scan_input_axes", &[-1]),
        ints("scan_input_directions", &[1]),
        ints("scan_output_axes", &[0, -1]),
        ints("scan_output_directions", &[0, 1]),
    ];
    Graph {
        outputs: ["total", "sums", "in_place"].map(matrix).into(),
        initializers: vec![Weight::new("zeros", &floats(&[2], &[0.0; 2]))],
        ..graph(vec![Node {
            attributes,
            ..Node::new("Scan", &["zeros", "x"], &["total", "sums", "in_place"])
        }])
    }
}

#[test]
fn scan_takes_directions_negative_axes_and_no_trips() {
    let mut session = load(reverse_scan(), 17).unwrap().session().unwrap();
    let expected = [
        floats(&[2], &[6.0, 15.0]),
        floats(&[3, 2], &[3.0, 6.0, 5.0, 11.0, 6.0, 15.0]),
        floats(&[2, 3], &[6.0, 5.0, 3.0, 15.0, 11.0, 6.0]),
    ];
    assert_eq!(run(&mut session, &[&floats(&[2, 3], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])]), expected);
    assert_eq!(
        run(&mut session, &[&floats(&[2, 0], &[])]),
        [floats(&[2], &[0.0; 2]), floats(&[0, 2], &[]), floats(&[2, 0], &[])]
    );
}

/// Writes a model that adds the second float of the file at `location`.
fn write_external(path: &Path, location: &str) {
    let external = [("location", location), ("offset", "4")]
        .map(|(key, value)| Entry { key: key.into(), value: value.into() });
    let weight = Weight {
        raw: Default::default(),
        location: 1,
        external: external.into(),
        ..Weight::new("w", &Tensor::scalar(0f32))
    };
    let graph =
        Graph { initializers: vec![weight], ..graph(vec![Node::new("Add", &["x", "w"], &["y"])]) };
    fs::write(path, Model::new(graph, 17).to_bytes()).unwrap();
}

#[test]
#[cfg(unix)]
fn external_data_loads_from_a_linked_cache_but_never_from_outside() {
    use std::os::unix::fs::symlink;
    let root = tempfile::tempdir().unwrap();
    let [blobs, snapshot] = ["blobs", "snapshot"].map(|name| root.path().join(name));
    [&blobs, &snapshot].iter().for_each(|folder| fs::create_dir(folder).unwrap());
    let (data, secret, model) =
        (Tensor::vector(&[0f32, 5.0]), root.path().join("secret"), snapshot.join("model.onnx"));
    [&blobs.join("data"), &secret].iter().for_each(|path| fs::write(path, data.bytes()).unwrap());
    for (target, link) in
        [("../blobs/model", "model.onnx"), ("../blobs/data", "weights"), ("../secret", "link")]
    {
        symlink(target, snapshot.join(link)).unwrap();
    }

    write_external(&blobs.join("model"), "weights");
    let mut session = Engine::new().load(&model).unwrap().session().unwrap();
    fs::write(blobs.join("data"), b"").unwrap();
    assert_eq!(run(&mut session, &[&floats(&[1, 1], &[1.0])]), [floats(&[1, 1], &[6.0])]);
    assert!(
        Engine::new().load(&model).unwrap_err().to_string().contains("it has 0 bytes, too few")
    );

    for location in ["../secret", secret.to_str().unwrap(), "link"] {
        write_external(&blobs.join("model"), location);
        assert!(
            Engine::new()
                .load(&model)
                .unwrap_err()
                .to_string()
                .contains("outside the model's folder")
        );
    }
}

fn int(name: &str, int: i64) -> Attribute {
    Attribute { name: name.into(), kind: 2, int, ..Attribute::default() }
}

/// A value whose type the reader works out, or is told later.
fn untyped(name: &str) -> Declaration {
    Declaration { name: name.into(), kind: None }
}

#[test]
fn sequences_and_optionals_pass_through_the_rust_interface() {
    let inside = |element| Some(Box::new(Container { element }));
    let list = Type { sequence: inside(matrix("").kind), ..Type::default() };
    let maybe = Type { optional: inside(matrix("").kind), ..Type::default() };
    let graph = Graph {
        inputs: [("list", list), ("maybe", maybe)]
            .map(|(name, kind)| Declaration { kind: Some(kind), ..untyped(name) })
            .into(),
        outputs: ["shorter", "maybe"].map(untyped).into(),
        ..graph(vec![Node::new("SequenceErase", &["list"], &["shorter"])])
    };
    let model = load(graph, 18).unwrap();
    let forms: Vec<Form> =
        model.inputs().iter().chain(model.outputs()).map(|port| port.form).collect();
    assert_eq!(forms, [Form::Sequence, Form::OptionalTensor].repeat(2));

    let (mut session, items) =
        (model.session().unwrap(), [&[2, 3][..], &[], &[0]].map(|shape| noise(shape, 0)));
    let (list, shorter, one) =
        (items.to_vec().into(), Value::from(items[..2].to_vec()), Value::from(noise(&[1, 2], 1)));
    assert_eq!(session.run_values([("list", &list)]).unwrap(), [shorter.clone(), Value::Absent]);
    assert_eq!(
        session.run_values([("list", &list), ("maybe", &one)]).unwrap(),
        [shorter, one.clone()]
    );
    assert_eq!(
        session.run_values([("list", &one)]).unwrap_err().to_string(),
        "input 'list': expected a sequence"
    );
}

#[test]
fn the_caches_of_grouped_attention_grow_in_place() {
    let node = Node {
        domain: "com.microsoft".into(),
        attributes: vec![int("num_heads", 2), int("kv_num_heads", 1)],
        ..Node::new(
            "GroupQueryAttention",
            &["x", "", "", "k", "v", "last", "total"],
            &["y", "keys", "values"],
        )
    };
    let cache =
        |name| Declaration::new(name, DType::F32, &[1.into(), 1.into(), "past".into(), 4.into()]);
    let count = |name| Declaration::new(name, DType::I32, &[1.into()]);
    let x = Declaration::new("x", DType::F32, &[1.into(), 1.into(), 16.into()]);
    let inputs = vec![x, count("last"), count("total"), cache("k"), cache("v")];
    let outputs = ["y", "keys", "values"].map(untyped).into();
    let mut file = Model::new(Graph { inputs, outputs, ..graph(vec![node]) }, 21);
    file.opsets.push(Opset { domain: "com.microsoft".into(), version: 1 });
    let model = Engine::new().load_bytes(&file.to_bytes()).unwrap();

    let (mut carried, mut copying) = (model.session().unwrap(), model.session().unwrap());
    carried.carry("keys", "k").and_then(|()| carried.carry("values", "v")).unwrap();
    let mut past = vec![noise(&[1, 1, 0, 4], 0); 2];
    for step in 0..20 {
        let (x, [last, total]) =
            (noise(&[1, 1, 16], step), [0, 1].map(|more| Tensor::vector(&[step as i32 + more])));
        let mut expected = run(&mut copying, &[&x, &last, &total, &past[0], &past[1]]);
        assert_close(&run(&mut carried, &[&x, &last, &total])[0], &expected[0]);
        past = expected.split_off(1);
    }
    let mut kernels = launched(&mut carried);
    kernels.retain(|name| ["Append", "Attention", "Concat"].contains(&&name[..]));
    assert_eq!(kernels, ["Append", "Append", "Attention"]);
}

/// A row for each domain, and in the default one for each initial.
fn operator_table(reader: &OnnxReader) -> String {
    let mut table = String::from("| Domain | Operators |\n|---|---|\n");
    for domain in reader.domains() {
        let label = if domain.is_empty() { "default" } else { domain };
        for row in reader.operators(domain).chunk_by(|a, b| !domain.is_empty() || a[..1] == b[..1])
        {
            table += &format!("| {label} | {} |\n", row.join(", "));
        }
    }
    table
}

/// With `UPDATE_DOCS` set, this writes the table instead.
#[test]
fn the_manual_lists_exactly_the_operators_that_are_read() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/onnx.md");
    let (manual, table) =
        (fs::read_to_string(&path).unwrap(), operator_table(Engine::new().onnx()));
    let start = manual.find("| Domain | Operators |").unwrap();
    let listed = start..start + manual[start..].find("\n\n").unwrap() + 1;
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(path, [&manual[..listed.start], &table, &manual[listed.end..]].concat())
            .unwrap();
    }
    assert_eq!(manual[listed], table, "run: UPDATE_DOCS=1 cargo test --test engine the_manual");
}
