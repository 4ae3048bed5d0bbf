//! The commands, run on the model that the README uses.

use std::fs;
use std::path::Path;
use std::process::Command;

use stepwell::{Tensor, files};
use tempfile::{TempDir, tempdir};

/// A folder with `model.onnx`, and its inputs in `test_data_set_0`.
fn zoo() -> TempDir {
    let folder = tempdir().unwrap();
    let (model, case) = (
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../engine/examples/tiny.onnx"),
        folder.path().join("test_data_set_0"),
    );
    fs::copy(model, folder.path().join("model.onnx")).and(fs::create_dir(&case)).unwrap();
    for (index, width) in [4, 8].into_iter().enumerate() {
        let tensor = Tensor::new(&[2, width], &vec![0.25f32; 2 * width]).unwrap();
        files::write_npy(case.join(format!("input_{index}.npy")), tensor.view()).unwrap();
    }
    folder
}

/// The exit status, standard output and standard error.
fn stepwell(folder: &TempDir, arguments: &str) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_stepwell"));
    let output = command.current_dir(folder).args(arguments.split(' ')).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[test]
fn run_says_when_it_makes_up_inputs() {
    let (status, out, err) = stepwell(&zoo(), "run model.onnx --dim batch=5");
    assert!(status == 0 && out.starts_with("probabilities: f32 [5, 3]"), "{out}{err}");
    assert!(err.contains("using seeded values for 'features', f32 [5, 4]"));
}

#[test]
fn check_passes_what_run_wrote_and_fails_what_differs() {
    let folder = zoo();
    assert_eq!(
        stepwell(
            &folder,
            "run model.onnx --inputs test_data_set_0 --output test_data_set_0 --no-optimize"
        )
        .0,
        0
    );
    let (status, out, _) = stepwell(&folder, "check . --threads 2 --strategy pipeline");
    assert!(status == 0 && out.ends_with("1 passed, 0 failed\n"), "{out}");

    let wrong = Tensor::new(&[2, 3], &[f32::NAN; 6]).unwrap();
    files::write_npy(folder.path().join("test_data_set_0/output_0.npy"), wrong.view()).unwrap();
    let (status, out, _) = stepwell(&folder, "check .");
    assert!(
        status == 1
            && out.contains("output 'probabilities': 6 of 6 elements differ")
            && out.ends_with("0 passed, 1 failed\n"),
        "{out}"
    );
}

#[test]
fn carried_steps_equal_steps_fed_by_hand() {
    let folder = zoo();
    stepwell(&folder, "run model.onnx --inputs test_data_set_0 --output first");
    let by_hand = stepwell(
        &folder,
        "run model.onnx --inputs test_data_set_0 --input state=first/output_1.npy --summary logits",
    );
    let carried = stepwell(
        &folder,
        "run model.onnx --inputs test_data_set_0 --steps 2 \
         --carry next_state=state --summary logits",
    );
    assert!(carried.1.contains("\nlogits: f32 [2, 3]"), "{carried:?}");
    assert_eq!(carried, by_hand);
}

#[test]
fn bench_and_inspect_print_json() {
    let folder = zoo();
    let json = |arguments| {
        serde_json::from_str::<serde_json::Value>(&stepwell(&folder, arguments).1).unwrap()
    };
    let bench = json("bench model.onnx --json --steps 7");
    assert!(
        bench["steps"] == 7
            && bench["load_ns"].is_u64()
            && bench["median_ns"].as_u64() <= bench["p99_ns"].as_u64()
    );
    let inspect = json("inspect model.onnx --json --dim batch=8");
    assert_eq!(
        (&inspect["inputs"][0]["shape"], &inspect["peak_live_bytes"]),
        (&serde_json::json!(["batch", 4]), &256.into())
    );
    assert_eq!(inspect["arena_bytes"], 256);
}

#[test]
fn failures_exit_with_1_and_wrong_usage_with_2() {
    let folder = zoo();
    for (arguments, status, message) in [
        ("run missing.onnx", 1, "missing.onnx"),
        ("run model.onnx --input nope=x.npy", 1, "no input 'nope'; it has: features, state"),
        (
            "run model.onnx --input features=test_data_set_0/input_1.npy",
            1,
            "expected f32 [batch, 4], got f32 [2, 8]",
        ),
        ("run model.onnx --dim time=3", 1, "no input has a dimension called 'time'"),
        ("run model.onnx --device npu", 1, "no runtime is registered for npu:0"),
        ("run model.onnx --timeout 0.05 --steps 10000000000", 1, "passed its deadline"),
        ("run model.onnx --threads 0", 2, "--threads"),
        ("run model.onnx --carry state", 2, "OUTPUT=INPUT"),
    ] {
        let (actual, out, err) = stepwell(&folder, arguments);
        assert!(actual == status && out.is_empty() && err.contains(message), "{arguments}: {err}");
    }
    assert!(stepwell(&folder, "devices").1.starts_with("cpu: "));
}

#[test]
fn a_dump_takes_nodes_and_steps_and_warns_of_a_pattern_that_matches_nothing() {
    let (folder, chosen) = (zoo(), "--dump-node tanh --dump-node nothing --dump-steps 1");
    let (status, _, err) =
        stepwell(&folder, &format!("run model.onnx --steps 3 --dump out {chosen}"));
    assert!(status == 0 && err.contains("warning: no node to dump matches 'nothing'"), "{err}");
    let list = |path| -> Vec<String> {
        let entries = fs::read_dir(folder.path().join("out/rank_0/Net").join(path)).unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    };
    assert_eq!((list("0"), list("0/1").len()), (vec!["1".to_owned()], 2));
    assert!(list("0/1").iter().any(|file| file.starts_with("Tanh.next_state.")));
}

#[test]
fn check_finite_names_the_node_and_record_lists_the_launches() {
    let (folder, huge) = (zoo(), [f32::MAX, f32::MAX, f32::MIN, f32::MAX].repeat(2));
    let features = Tensor::new(&[2, 4], &huge).unwrap();
    files::write_npy(folder.path().join("test_data_set_0/input_0.npy"), features.view()).unwrap();
    let command = "run model.onnx --inputs test_data_set_0 --check-finite --record 4";
    let (status, _, err) = stepwell(&folder, command);
    assert!(status == 1 && err.contains("node 'projected' (Gemm): made "), "{err}");
    assert!(
        err.contains("input 0 'features': f32 [2, 4], min") && err.contains("the last launches")
    );
}

#[test]
fn profile_prints_a_table_and_writes_its_files() {
    let folder = zoo();
    let (status, out, err) =
        stepwell(&folder, "profile model.onnx --steps 7 --trace t.json --html p.html");
    assert!(status == 0 && out.contains("7 steps; plans: 7 hits, 0 misses"), "{out}{err}");
    assert!(out.lines().any(|line| line.starts_with("Softmax") && line.ends_with("probabilities")));
    let read = |file| fs::read_to_string(folder.path().join(file)).unwrap();
    assert_eq!(read("t.json").matches("\"name\":\"probabilities\"").count(), 7);
    assert!(read("p.html").contains("\"name\":\"probabilities\""));
}

#[test]
fn inspect_lists_tasks_with_their_addresses() {
    let (status, out, _) = stepwell(&zoo(), "inspect model.onnx --tasks");
    let task = out.lines().find(|line| line.contains("MatMul 'projected'")).unwrap();
    assert!(
        status == 0 && task.starts_with("      0      0      1") && task.contains("arena["),
        "{out}"
    );
}
