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
    let inspect = json("inspect model.onnx --json --dim batch=64");
    assert_eq!(
        (&inspect["inputs"][0]["shape"], &inspect["peak_live_bytes"]),
        (&serde_json::json!(["batch", 4]), &2048.into())
    );
    assert_eq!(inspect["arena_bytes"], 2048);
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
        ("run model.onnx --device cuda", 1, "no runtime is registered for cuda:0"),
        ("run model.onnx --timeout 0.05 --steps 10000000000", 1, "passed its deadline"),
        ("run model.onnx --threads 0", 2, "--threads"),
        ("run model.onnx --carry state", 2, "OUTPUT=INPUT"),
    ] {
        let (actual, out, err) = stepwell(&folder, arguments);
        assert!(actual == status && out.is_empty() && err.contains(message), "{arguments}: {err}");
    }
    assert!(stepwell(&folder, "devices").1.starts_with("cpu: "));
}
