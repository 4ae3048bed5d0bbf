//! `stepwell check`

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use serde::Deserialize;
use stepwell::{DType, Error, Result, Session, Tensor, Value, bail, ensure, error, files};

use crate::inputs::{numbered, read_folder, read_numbered, views};
use crate::options::EngineOptions;
use crate::progress;

const MODEL_FILES: [&str; 2] = ["model.onnx", "model.mindir"];
const STATE_FILE: &str = "state.safetensors";

#[derive(Args)]
pub(crate) struct Arguments {
    /// Folders that hold model.onnx or model.mindir and test_data_set_N, or folders of such folders
    #[arg(required = true, value_name = "DIR")]
    folders: Vec<PathBuf>,
    /// Fill the arena with NaN before each case, so that a kernel that reads stale memory shows
    #[arg(long)]
    poison: bool,
    #[command(flatten)]
    engine: EngineOptions,
}

/// A model's `data.json`. An element passes if `|actual - expected| <= atol + rtol * |expected|`.
#[derive(Deserialize)]
#[serde(default)]
struct Tolerances {
    rtol: f64,
    atol: f64,
    /// The least cosine between a float output and the expected one.
    cosine: Option<f64>,
    /// A label for each case.
    cases: Vec<String>,
}

/// The tolerances of ONNX's own tests.
impl Default for Tolerances {
    fn default() -> Self {
        Self { rtol: 1e-3, atol: 1e-7, cosine: None, cases: Vec::new() }
    }
}

impl Tolerances {
    fn read(folder: &Path) -> Result<Self> {
        match std::fs::read_to_string(folder.join("data.json")) {
            Ok(text) => serde_json::from_str(text.trim_start_matches('\u{feff}'))
                .map_err(|error| error!(Format, "data.json: {error}")),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            Err(error) => Err(Error::from(error).context("data.json")),
        }
    }

    /// Returns the largest difference.
    fn compare_values(&self, actual: &Value, expected: &Value) -> Result<f64> {
        match (actual, expected) {
            (Value::Tensor(actual), Value::Tensor(expected)) => self.compare(actual, expected),
            (Value::Sequence(actual), Value::Sequence(expected)) => {
                let (count, wanted) = (actual.len(), expected.len());
                ensure!(count == wanted, Invalid, "expected {wanted} items, got {count}");
                (0..count).try_fold(0f64, |largest, at| {
                    let difference = self.compare(&actual[at], &expected[at]);
                    Ok(largest
                        .max(difference.map_err(|error| error.context(format_args!("item {at}")))?))
                })
            }
            (Value::Absent, Value::Absent) => Ok(0.0),
            _ => bail!(Invalid, "expected {expected:?}, got {actual:?}"),
        }
    }

    fn check_direction(&self, actual: &[f64], expected: &[f64]) -> Result {
        let Some(least) = self.cosine.filter(|_| actual != expected) else { return Ok(()) };
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let cosine = dot(actual, expected) / (dot(actual, actual) * dot(expected, expected)).sqrt();
        ensure!(cosine >= least, Invalid, "the cosine is {cosine:.4}, under {least}");
        Ok(())
    }

    fn compare(&self, actual: &Tensor, expected: &Tensor) -> Result<f64> {
        let (got, wanted) =
            ((actual.dtype(), actual.shape()), (expected.dtype(), expected.shape()));
        ensure!(
            got == wanted,
            Invalid,
            "expected {} {:?}, got {} {:?}",
            wanted.0,
            wanted.1,
            got.0,
            got.1
        );
        let (values, expected_values) = (actual.view().to_f64()?, expected.view().to_f64()?);
        if got.0.is_float() {
            self.check_direction(&values, &expected_values)?;
        }
        // ONNX's own runner allows `bf16` two units in its last place.
        let rtol = self.rtol.max(if got.0 == DType::BF16 { 1.0 / 64.0 } else { 0.0 });
        let size = got.0.size();
        let (mut largest, mut wrong) = (0f64, Vec::new());
        for (index, (&value, &wanted)) in values.iter().zip(&expected_values).enumerate() {
            let difference = (value - wanted).abs();
            let passes = match got.0.integer_range().is_none() && got.0 != DType::Bool {
                true if wanted.is_finite() => difference <= self.atol + rtol * wanted.abs(),
                true => value == wanted || value.is_nan() && wanted.is_nan(),
                false => {
                    actual.bytes()[index * size..][..size]
                        == expected.bytes()[index * size..][..size]
                }
            };
            largest = largest.max(difference);
            wrong.extend((!passes).then_some(index));
        }
        let Some(&first) = wrong.first() else { return Ok(largest) };
        let (count, total, wanted, value) =
            (wrong.len(), values.len(), expected_values[first], values[first]);
        bail!(
            Invalid,
            "{count} of {total} elements differ, by up to {largest:.2e}; \
             at {first}, expected {wanted}, got {value}"
        )
    }
}

fn model_file(folder: &Path) -> Option<PathBuf> {
    MODEL_FILES.iter().map(|name| folder.join(name)).find(|path| path.exists())
}

/// `folder` if it holds a model, or else its subfolders that do.
fn model_folders(folder: &Path) -> Result<Vec<PathBuf>> {
    if model_file(folder).is_some() {
        return Ok(vec![folder.to_owned()]);
    }
    let entries =
        folder.read_dir().map_err(|error| Error::from(error).context(folder.display()))?;
    let mut found = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    found.retain(|path| model_file(path).is_some());
    ensure!(
        !found.is_empty(),
        Invalid,
        "{}: there is no {} in it or its subfolders",
        folder.display(),
        MODEL_FILES.join(" or ")
    );
    found.sort();
    Ok(found)
}

pub(crate) fn check(arguments: &Arguments, out: &mut impl Write) -> Result {
    let folders = arguments
        .folders
        .iter()
        .map(|folder| model_folders(folder))
        .collect::<Result<Vec<_>>>()?
        .concat();
    let (bar, mut passed, mut failed) = (progress::bar(folders.len() as u64, "models"), 0, 0);
    bar.tick();
    for folder in &folders {
        let results = check_model(folder, arguments)
            .unwrap_or_else(|error| vec![(folder.display().to_string(), Err(error))]);
        for (label, result) in results {
            *if result.is_ok() { &mut passed } else { &mut failed } += 1;
            bar.suspend(|| match result {
                Ok(largest) => writeln!(out, "ok    {label}: differs by up to {largest:.2e}"),
                Err(error) => writeln!(out, "FAIL  {label}: {error}"),
            })?;
        }
        bar.inc(1);
    }
    bar.finish_and_clear();
    writeln!(out, "{passed} passed, {failed} failed")?;
    ensure!(failed == 0, Invalid, "the check failed");
    Ok(())
}

/// The label and result of each case. All run on one session, as a program's calls would.
fn check_model(folder: &Path, arguments: &Arguments) -> Result<Vec<(String, Result<f64>)>> {
    let (tolerances, cases) = (Tolerances::read(folder)?, numbered(folder, "test_data_set")?);
    ensure!(!cases.is_empty(), Invalid, "it has no test_data_set_N folder");
    let mut session = arguments.engine.open(&model_file(folder).unwrap_or_default())?;
    let check = |(number, case): (usize, PathBuf)| {
        let label =
            tolerances.cases.get(number).map_or_else(|| format!("case {number}"), String::clone);
        let prepared = if arguments.poison { poison(&mut session) } else { Ok(()) };
        let result = prepared.and_then(|()| check_case(&mut session, &case, &tolerances));
        (format!("{} ({label})", folder.display()), result)
    };
    let (mut results, state): (Vec<_>, _) =
        (cases.into_iter().map(check).collect(), folder.join(STATE_FILE));
    if state.exists() {
        results.push((
            format!("{} (state)", folder.display()),
            check_state(&mut session, &state, &tolerances),
        ));
    }
    Ok(results)
}

/// Reserving fills the arena with ones, which are NaN. The first case gets a mebibyte of them.
fn poison(session: &mut Session) -> Result {
    let bytes = session.memory().arena.max(1 << 20);
    session.reserve(bytes)
}

/// Compares the weights that the cases have left with those in a file.
fn check_state(session: &mut Session, path: &Path, tolerances: &Tolerances) -> Result<f64> {
    files::read_safetensors(path)?.iter().try_fold(0f64, |largest, (name, expected)| {
        let actual =
            session.state(name)?.ok_or_else(|| error!(Invalid, "'{name}' has no state"))?;
        let difference = tolerances.compare(&actual, expected);
        Ok(largest.max(difference.map_err(|error| error.context(format_args!("weight '{name}'")))?))
    })
}

fn check_case(session: &mut Session, case: &Path, tolerances: &Tolerances) -> Result<f64> {
    let model = session.model().clone();
    let inputs = read_folder(case, model.inputs())?;
    let expected = read_numbered(case, "output", model.outputs())?;
    ensure!(!expected.is_empty(), Invalid, "it has no output_N file");
    let outputs = session.run(views(&inputs, &[], true))?;
    expected.iter().try_fold(0f64, |largest, (port, expected)| {
        let name = &port.name;
        let difference = tolerances.compare_values(&outputs.value(name)?, expected);
        Ok(largest.max(difference.map_err(|error| error.context(format_args!("output '{name}'")))?))
    })
}
