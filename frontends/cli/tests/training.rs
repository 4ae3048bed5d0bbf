//! The commands, on MindSpore's exports.

use std::path::{Path, PathBuf};
use std::process::Command;

use stepwell::{Tensor, files};

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/mindir/fixtures")
}

/// Whether it succeeds, and all that it prints.
fn stepwell(folder: &Path, arguments: &str) -> (bool, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_stepwell"));
    let output = command.current_dir(folder).args(arguments.split(' ')).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn outputs_losses_and_final_weights_match_mindspores() {
    for options in ["--threads 1", "--threads 2 --strategy pipeline", "--no-optimize"] {
        let (passes, report) = stepwell(&fixtures(), &format!("check . {options}"));
        assert!(passes && report.contains("train_decoder (state)"), "{options}: {report}");
    }
}

/// A folder with the decoder's training step, and the inputs of these of its cases, joined.
fn training_data(folder: &Path, name: &str, cases: &[usize]) {
    let model = fixtures().join("train_decoder");
    std::fs::copy(model.join("model.mindir"), folder.join("step.mindir")).unwrap();
    std::fs::create_dir(folder.join(name)).unwrap();
    for input in ["input_0.npy", "input_1.npy"] {
        let read = |case| files::read_tensors(model.join(format!("test_data_set_{case}/{input}")));
        let parts: Vec<Tensor> = cases.iter().map(|case| read(case).unwrap().remove(0).1).collect();
        let (mut shape, bytes) = (parts[0].shape().to_vec(), parts.iter().flat_map(Tensor::bytes));
        shape[0] *= parts.len();
        let joined =
            Tensor::from_bytes(parts[0].dtype(), &shape, &bytes.copied().collect::<Vec<_>>());
        files::write_npy(folder.join(name).join(input), joined.unwrap().view()).unwrap();
    }
}

#[test]
fn batches_are_successive_steps_and_a_saved_state_resumes_them() {
    let folder = tempfile::tempdir().unwrap();
    let run = |arguments: &str| stepwell(folder.path(), &format!("run step.mindir {arguments}"));
    for (name, cases) in [("all", &[0, 1, 2][..]), ("first", &[0, 1]), ("last", &[2])] {
        training_data(folder.path(), name, cases);
    }
    let unbroken = run("--inputs all --batch 4 --save-state unbroken");
    assert!(unbroken.0 && unbroken.1.starts_with("loss: f32 []"), "{unbroken:?}");
    assert!(run("--inputs first --batch 4 --save-state resumed").0);
    assert_eq!(run("--inputs last --load-state resumed --save-state resumed"), unbroken);

    let state = |name| files::read_safetensors(folder.path().join(name)).unwrap();
    assert_eq!(state("resumed"), state("unbroken"));
    assert!(state("resumed").contains(&("global_step".into(), Tensor::vector(&[3]))));

    let (passes, message) = run("--inputs last --batch 5 --save-state resumed");
    assert!(!passes && message.contains("4 rows, too few for a batch of 5"), "{message}");
    assert_eq!(state("resumed"), state("unbroken"));
}

#[test]
fn a_weight_can_be_given_like_an_input() {
    let folder = tempfile::tempdir().unwrap();
    training_data(folder.path(), "one", &[0]);
    files::write_npy(folder.path().join("zero.npy"), Tensor::scalar(0f32).view()).unwrap();
    let run = |arguments: &str| {
        stepwell(folder.path(), &format!("run step.mindir --inputs one {arguments}"))
    };
    assert_eq!(run("--steps 3 --input learning_rate=zero.npy"), run("--steps 1"));
    assert_ne!(run("--steps 3"), run("--steps 1"));
}
