//! The engine and its models. The package wraps both, so that they can be pickled.

use std::path::PathBuf;
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use stepwell::cuda::Precision;
use stepwell::observe::{CheckFinite, Dump, NodePattern, Profiler, Recorder};
use stepwell::world::Side;
use stepwell::{Dim, Plugin, Port, Result, SessionOptions, Stage, error};

use crate::arrays::descriptor;
use crate::errors::Outcome;
use crate::session::{self, Session};
use crate::{callbacks, dlpack};

#[pyclass(module = "stepwell._native")]
pub(crate) struct Engine(stepwell::Engine);

fn patterns(texts: &[String]) -> Result<Vec<NodePattern>> {
    texts.iter().map(|text| text.parse()).collect()
}

#[pymethods]
impl Engine {
    #[new]
    fn new() -> Self {
        Self(stepwell::Engine::new())
    }

    fn allow_tf32(&mut self) {
        self.0 = self.0.clone().with_cuda_precision(Precision::Tf32);
    }

    fn check_finite(&mut self) {
        CheckFinite.build(&mut self.0);
    }

    fn record(&mut self, capacity: usize) {
        Recorder { capacity }.build(&mut self.0);
    }

    fn profile(&mut self) {
        Profiler::default().build(&mut self.0);
    }

    fn dump(&mut self, folder: PathBuf, nodes: Vec<String>, steps: &str, inputs: bool) -> Outcome {
        let (nodes, steps) = (patterns(&nodes)?, Dump::parse_steps(steps)?);
        let sides = inputs.then_some(Side::Input).into_iter().chain([Side::Output]).collect();
        Dump { nodes, steps, sides, ..Dump::new(folder) }.build(&mut self.0);
        Ok(())
    }

    fn dump_config(&mut self, path: PathBuf) -> Outcome {
        Dump::from_config(path)?.build(&mut self.0);
        Ok(())
    }

    fn add_system(&mut self, name: &str, stage: &str, before: bool, system: Py<PyAny>) -> Outcome {
        let found =
            Stage::ALL.into_iter().find(|own| format!("{own:?}").eq_ignore_ascii_case(stage));
        let stage = found
            .ok_or_else(|| error!(Invalid, "expected one of {:?}, got '{stage}'", Stage::ALL))?;
        callbacks::add_system(
            &mut self.0,
            name,
            if before { stage.before() } else { stage.into() },
            system,
        );
        Ok(())
    }

    fn after_node(&mut self, nodes: Vec<String>, watcher: Py<PyAny>) -> Outcome {
        let nodes = patterns(&nodes)?;
        self.0.after_node(
            move |node| NodePattern::choose(&nodes, node),
            callbacks::node_watcher(watcher),
        );
        Ok(())
    }

    fn add_operator(&mut self, domain: &str, name: String, bind: Py<PyAny>) {
        self.0.onnx().add_operator(domain, &name.clone(), move |node| {
            callbacks::read_node(&name, &bind, node)
        });
    }

    fn load(&self, py: Python<'_>, path: PathBuf) -> Outcome<Model> {
        Ok(Model(py.detach(|| self.0.load(path))?))
    }

    fn load_bytes(&self, py: Python<'_>, bytes: &[u8], path: Option<PathBuf>) -> Outcome<Model> {
        let load = || match path {
            Some(path) => self.0.load_bytes_from(bytes, path),
            None => self.0.load_bytes(bytes),
        };
        Ok(Model(py.detach(load)?))
    }
}

#[pyclass(frozen, module = "stepwell._native")]
pub(crate) struct Model(pub stepwell::Model);

/// The arguments of the package's `Port`.
fn describe<'py, 'a>(
    py: Python<'py>,
    ports: impl IntoIterator<Item = &'a Port>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let dim = |dim: &Dim| match dim {
        Dim::Fixed(size) => size.into_py_any(py),
        Dim::Named(name) => (**name).into_py_any(py),
        Dim::Any => Ok(py.None()),
    };
    let port = |Port { name, dtype, dims, form }: &Port| {
        let shape = dims.as_ref().map(|dims| dims.iter().map(dim).collect::<PyResult<Vec<_>>>());
        (
            &**name,
            descriptor(py, *dtype)?,
            shape.transpose()?,
            form.is_sequence(),
            form.is_optional(),
        )
            .into_bound_py_any(py)
    };
    ports.into_iter().map(port).collect()
}

#[pymethods]
impl Model {
    fn inputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        describe(py, self.0.inputs())
    }

    fn outputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        describe(py, self.0.outputs())
    }

    fn weights<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        describe(py, self.0.weights().iter().map(|weight| &weight.port))
    }

    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let metadata = self.0.metadata();
        let fields = [
            ("producer_name", &metadata.producer),
            ("graph_name", &metadata.name),
            ("domain", &metadata.domain),
            ("description", &metadata.description),
            ("graph_description", &metadata.graph_description),
        ];
        let fields = fields.into_py_dict(py)?;
        fields.set_item("version", metadata.version)?;
        fields.set_item("custom_metadata_map", &metadata.properties)?;
        Ok(fields)
    }

    fn session(&self, py: Python<'_>, options: Options) -> Outcome<Session> {
        let Options { device, stream, threads, optimize, memory_limit, seed, timeout } = options;
        let timeout = timeout.map(Duration::try_from_secs_f64).transpose();
        let timeout = timeout.map_err(|error| error!(Invalid, "timeout: {error}"))?;
        let device = device.parse()?;
        let options = SessionOptions {
            device,
            stream: stream.map(dlpack::stream),
            threads,
            optimize,
            memory_limit,
            seed,
            ..SessionOptions::default()
        };
        Ok(Session::new(session::open(py, &self.0, options)?, timeout))
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Options {
    device: String,
    stream: Option<usize>,
    threads: Option<usize>,
    optimize: bool,
    memory_limit: Option<usize>,
    seed: Option<u64>,
    timeout: Option<f64>,
}
