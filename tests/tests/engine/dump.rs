//! The dump, and MindSpore's configuration of it.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use stepwell::observe::{Dump, FirstOverflow};
use stepwell::ops::{Binary, Gather, Unary};
use stepwell::world::Origin;
use stepwell::{DType, Engine, ErrorKind, Graph, Result, Session, Tensor, files};
use stepwell_tests::{function, graph, run, try_run};
use tempfile::tempdir;

/// `x` plus the weight `w`, then its root, then the negative of that.
fn named(names: [&str; 3]) -> Graph {
    function(|builder, x| {
        let weight = builder.constant(Tensor::vector(&[1f32, 2.0]));
        builder.name(weight, "w");
        let ops = [Binary::Add.into(), Unary::Sqrt.into(), Unary::Neg.into()];
        let mut inputs = vec![x, weight];
        for (name, op) in names.into_iter().zip::<[stepwell::extend::Op; 3]>(ops) {
            let origin = Origin::new(name, op.name());
            builder.set_origin(Some(origin.clone()));
            let output = builder.apply(op, &inputs)?;
            builder.record_source(
                origin.0[0].clone(),
                inputs.into_iter().map(Some),
                [Some(output)],
            );
            inputs = vec![output];
        }
        Ok(inputs[0])
    })
}

const NAMES: [&str; 3] = ["Default/sum.0", "Default/root", "other/negative"];

fn config(folder: &Path, settings: Value) -> String {
    let mut common = json!({
        "dump_mode": 0, "path": folder, "net_name": "Net", "iteration": "all", "input_output": 2,
        "kernels": [], "support_device": [0, 1], "op_debug_mode": 0,
    });
    common.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    let e2e = json!({ "enable": true, "trans_flag": true });
    format!("{:#}", json!({ "common_dump_settings": common, "e2e_dump_settings": e2e }))
}

fn read_config(folder: &Path, bytes: impl AsRef<[u8]>) -> Result<Dump> {
    fs::write(folder.join("dump.json"), bytes).unwrap();
    Dump::from_config(folder.join("dump.json"))
}

fn configured(folder: &Path, graph: Graph, settings: Value) -> Session {
    let dump = read_config(folder, config(folder, settings)).unwrap();
    Engine::new().with_plugin(dump).model(graph).session().unwrap()
}

/// The `.npy` files of a step in the order of their tasks, each without its task and its time.
fn dumped(folder: &Path, step: u64) -> Vec<(String, Tensor)> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder.join(format!("rank_0/Net/0/{step}"))).into_iter().flatten() {
        let path = entry.unwrap().path();
        let parts: Vec<_> = path.file_name().unwrap().to_str().unwrap().split('.').collect();
        if let [operator, name, task, "0", _, side, slot, "DefaultFormat", dtype, "npy"] = parts[..]
        {
            let label = format!("{operator}.{name}.{side}.{slot}.{dtype}");
            found.push((task.to_owned(), label, files::read_tensors(&path).unwrap().remove(0).1));
        }
    }
    found.sort_by(|a, b| (&a.0, &a.1).cmp(&(&b.0, &b.1)));
    found.into_iter().map(|(_, label, tensor)| (label, tensor)).collect()
}

fn labels(folder: &Path, step: u64) -> Vec<String> {
    dumped(folder, step).into_iter().map(|(label, _)| label).collect()
}

fn text(folder: &Path, file: &str) -> String {
    fs::read_to_string(folder.join("rank_0").join(file)).unwrap()
}

#[test]
fn everything_is_written_in_mindspores_layout() {
    let (folder, pair) = (tempdir().unwrap(), |a: f32, b| Tensor::vector(&[a, b]));
    let mut session = configured(folder.path(), named(NAMES), json!({ "iteration": "0|2-3" }));
    (0..5).for_each(|_| drop(run(&mut session, &[&pair(3.0, 7.0)])));
    let expected = [
        ("Add.Default_sum_0.output.0.Float32", pair(4.0, 9.0)),
        ("Sqrt.Default_root.output.0.Float32", pair(2.0, 3.0)),
        ("Neg.other_negative.output.0.Float32", pair(-2.0, -3.0)),
        ("Parameter.w.output.0.Float32", pair(1.0, 2.0)),
        ("Parameter.x.output.0.Float32", pair(3.0, 7.0)),
    ];
    assert_eq!(
        dumped(folder.path(), 3),
        expected.map(|(label, tensor)| (label.to_owned(), tensor))
    );
    assert_eq!(fs::read_dir(folder.path().join("rank_0/Net/0")).unwrap().count(), 3);
    assert_eq!(
        text(folder.path(), "execution_order/ms_global_execution_order_graph_0.csv"),
        "0\n2\n3\n"
    );
    assert_eq!(
        text(folder.path(), "execution_order/ms_execution_order_graph_0.csv"),
        format!("NodeExecutionOrder-FullNameWithScope\n{}\n", NAMES.join("\n"))
    );
}

#[test]
fn nodes_are_chosen_by_name_type_or_expression() {
    let cases: [(&str, &[&str]); 4] = [
        ("Default/root", &["Sqrt"]),
        ("sq", &["Sqrt"]),
        ("name-regex(Default/.+)", &["Add", "Add", "Sqrt"]),
        ("name-regex(root)", &[]),
    ];
    for (pattern, expected) in cases {
        let folder = tempdir().unwrap();
        let settings = json!({ "dump_mode": 1, "kernels": [pattern], "input_output": 1 });
        run(&mut configured(folder.path(), named(NAMES), settings), &[&Tensor::vector(&[3f32])]);
        let labels = labels(folder.path(), 0);
        let found: Vec<_> = labels.iter().map(|label| label.split('.').next().unwrap()).collect();
        assert_eq!(found, expected, "{pattern}");
        assert!(labels.iter().all(|label| label.contains(".input.")));
    }
}

#[test]
fn statistics_have_the_chosen_columns_and_leave_out_what_is_not_finite() {
    let folder = tempdir().unwrap();
    let columns = ["max", "avg", "nan count", "negative zero count", "l2norm"];
    let settings = json!({
        "dump_mode": 1, "kernels": ["Neg"], "saved_data": "statistic", "statistic_category": columns,
    });
    let x = Tensor::new(&[2, 2], &[8f32, 14.0, -5.0, -5.0]).unwrap();
    run(&mut configured(folder.path(), named(NAMES), settings), &[&x]);
    let table = text(folder.path(), "Net/0/0/statistic.csv");
    let [headings, row] = table.lines().collect::<Vec<_>>()[..] else { panic!("{table}") };
    let expected = "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape,\
        Max Value,Avg Value,NaN Count,Negative Zero Count,L2 Value";
    assert_eq!(headings, expected);
    assert!(row.starts_with("Neg,other/negative,0,0,"), "{row}");
    assert!(row.ends_with(",output,0,16,float32,\"(2,2)\",-3.0,-3.5,2,2,5.0"), "{row}");
    assert!(labels(folder.path(), 0).is_empty());
}

#[test]
fn a_name_cannot_leave_the_folder_or_become_a_formula() {
    let (folder, long) = (tempdir().unwrap(), "名".repeat(400));
    let graph = named(["../../../../x", "=1+1,\"\n", &long]);
    let engine = Engine::new().with_plugin(Dump::new(folder.path()));
    run(&mut engine.model(graph).session().unwrap(), &[&Tensor::vector(&[3f32])]);
    let labels = labels(folder.path(), 0);
    assert_eq!(
        labels[..2],
        ["Add.____________x.output.0.Float32", "Sqrt._1_1___.output.0.Float32"]
    );
    assert_eq!((labels.len(), fs::read_dir(folder.path()).unwrap().count()), (3, 1));
    for file in ["Net/0/0/statistic.csv", "execution_order/ms_execution_order_graph_0.csv"] {
        assert!(text(folder.path(), file).contains("\"'=1+1,\"\"\n\""));
    }
}

#[test]
fn overflow_mode_writes_only_the_node_that_overflowed() {
    let folder = tempdir().unwrap();
    let settings = json!({ "op_debug_mode": 3, "overflow_number": 1 });
    let mut session = configured(folder.path(), named(NAMES), settings);
    [3f32, -9.0, -9.0].iter().for_each(|&x| drop(run(&mut session, &[&Tensor::vector(&[x])])));
    let expected = ["input", "output"].map(|side| format!("Sqrt.Default_root.{side}.0.Float32"));
    assert_eq!(
        [0, 1, 2].map(|step| labels(folder.path(), step)),
        [vec![], expected.to_vec(), vec![]]
    );
    assert_eq!(session.world().unwrap().resource::<FirstOverflow>().0.node(), Some("Default/root"));
}

#[test]
fn failure_mode_writes_the_inputs_of_the_kernel_that_failed() {
    let graph = graph([("x", DType::F32), ("at", DType::I64)], |builder, [x, at]| {
        let negated = builder.apply(Unary::Neg, &[x])?;
        Ok(vec![builder.apply(Gather(0), &[negated, at])?])
    });
    let (folder, at) = (tempdir().unwrap(), Tensor::vector(&[9i64]));
    let mut session = configured(folder.path(), graph, json!({ "op_debug_mode": 4 }));
    try_run(&mut session, &[&Tensor::vector(&[1f32]), &at]).unwrap_err();
    let tensors: Vec<_> = dumped(folder.path(), 0).into_iter().map(|(_, tensor)| tensor).collect();
    assert_eq!(tensors, [Tensor::vector(&[-1f32]), at]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_fails_the_step_and_not_the_session() {
    let (folder, x) = (tempdir().unwrap(), Tensor::vector(&[3f32]));
    let table = folder.path().join("rank_0/Net/0/0/statistic.csv");
    fs::create_dir_all(table.parent().unwrap()).unwrap();
    std::os::unix::fs::symlink("/dev/full", &table).unwrap();
    let engine = Engine::new().with_plugin(Dump::new(folder.path()));
    let mut session = engine.model(named(NAMES)).session().unwrap();
    let error = try_run(&mut session, &[&x]).unwrap_err();
    assert_eq!((error.kind(), session.total_steps()), (ErrorKind::Io, 0));
    assert!(error.to_string().contains("statistic.csv: No space left"), "{error}");
    fs::remove_file(table).unwrap();
    run(&mut session, &[&x]);
}

#[test]
fn a_config_reads_the_same_however_it_was_saved() {
    let folder = tempdir().unwrap();
    let text = config(Path::new("/tmp/转储 a"), json!({ "iteration": "1 | 3 - 4" }));
    let read = |bytes: Vec<u8>| format!("{:?}", read_config(folder.path(), bytes).unwrap());
    let marked = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    let utf16 = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!([read(marked.into()), read(utf16)], [read(text.clone().into()), read(text.into())]);
}

#[test]
fn a_wrong_setting_is_named() {
    let cases = [
        (json!({ "dump_mode": "0" }), "common_dump_settings.dump_mode: invalid type: string"),
        (json!({ "dump_mode": 1 }), "dump_mode is 1, but kernels is empty"),
        (
            json!({ "iteration": "5-2" }),
            "iteration: expected 'all' or steps like '0|5-8', got '5-2'",
        ),
        (json!({ "net_name": "../up" }), "net_name: expected letters"),
        (json!({ "saved_data": "both" }), "saved_data: unknown variant `both`"),
        (json!({ "dump_mode": 1, "kernels": ["name-regex(()"] }), "name-regex((): "),
    ];
    let folder = tempdir().unwrap();
    for (settings, expected) in cases {
        let error = read_config(folder.path(), config(folder.path(), settings)).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}
