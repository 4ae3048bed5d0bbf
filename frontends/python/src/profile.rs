//! The profiler's results.

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use stepwell::Stage;

use crate::errors::Outcome;

/// The measurements of some steps. `str` of it is a table.
#[pyclass(frozen, module = "stepwell")]
pub(crate) struct Profile(pub stepwell::observe::Profile);

#[derive(IntoPyObject)]
struct Kernel<'a> {
    name: &'a str,
    operator: &'a str,
    nodes: Vec<&'a str>,
    launches: u64,
    seconds: f64,
    flops: u64,
    bytes: u64,
}

fn text(write: impl FnOnce(&mut Vec<u8>) -> stepwell::Result) -> Outcome<String> {
    let mut bytes = Vec::new();
    write(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[pymethods]
impl Profile {
    fn __str__(&self) -> String {
        self.0.to_string()
    }

    #[getter]
    fn steps(&self) -> u64 {
        self.0.steps
    }

    #[getter]
    fn stages<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let timed =
            |stage| (format!("{stage:?}").to_lowercase(), self.0.stages.time(stage).as_secs_f64());
        Stage::ALL.map(timed).into_py_dict(py)
    }

    #[getter]
    fn kernels(&self) -> Vec<Kernel<'_>> {
        let kernels = self.0.kernels.iter().map(|kernel| {
            let (launches, seconds) = (kernel.launches, kernel.time.as_secs_f64());
            let nodes = kernel.origin.0.iter().map(|node| &*node.name).collect();
            let (flops, bytes) = (kernel.work.flops, kernel.work.bytes);
            Kernel {
                name: &kernel.name,
                operator: &kernel.operator,
                nodes,
                launches,
                seconds,
                flops,
                bytes,
            }
        });
        kernels.collect()
    }

    fn trace(&self) -> Outcome<String> {
        text(|out| self.0.write_trace(out))
    }

    #[pyo3(signature = (title = "model"))]
    fn html(&self, title: &str) -> Outcome<String> {
        text(|out| self.0.write_html(title, out))
    }
}
