//! Python functions as systems, node watchers and operators.
#![expect(unsafe_code, reason = "lends a system's parameters to Python for one call")]

use std::sync::{Arc, Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::PyDict;
use stepwell::bevy_ecs::prelude::{In, Single};
use stepwell::extend::{DTypes, Dims, Layout, Shapes, TensorInfo};
use stepwell::onnx::{AttributeValue, OnnxNode};
use stepwell::ops::{Custom, CustomOutput};
use stepwell::world::{LoopCount, Side, Tensors, TensorsMut, WatchedNode};
use stepwell::{DType, Engine, Position, Result, TensorView, ValueId, ensure, error};

use crate::arrays::{Borrowed, descriptor, element_type, to_array};
use crate::errors::{Outcome, call_back};

struct Parameters<'a, 'w, 's> {
    tensors: TensorsMut<'w, 's>,
    count: &'a mut LoopCount,
}

/// The running step, for as long as the system that was given it runs.
#[pyclass(frozen, module = "stepwell")]
pub(crate) struct Step(Mutex<Option<Parameters<'static, 'static, 'static>>>);

impl Step {
    fn with<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Parameters<'_, '_, '_>) -> Outcome<T>,
    ) -> Outcome<T> {
        let mut parameters = self.0.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner);
        work(parameters.as_mut().ok_or_else(|| error!(Invalid, "the step's system has returned"))?)
    }
}

#[pymethods]
impl Step {
    fn read<'py>(&self, py: Python<'py>, name: &str) -> Outcome<Bound<'py, PyAny>> {
        self.with(py, |own| to_array(py, own.tensors.view(own.tensors.find(name)?)?))
    }

    fn write(&self, py: Python<'_>, name: &str, value: &Bound<'_, PyAny>) -> Outcome {
        // Converting may run Python code that uses this step, so that is not done under its lock.
        let dtype = self.with(py, |own| Ok(own.tensors.view(own.tensors.find(name)?)?.dtype()))?;
        let value = Borrowed::new(value, dtype)?;
        self.with(py, |own| Ok(own.tensors.write(own.tensors.find(name)?, value.view()?)?))
    }

    fn stop(&self, py: Python<'_>) -> Outcome {
        self.with(py, |own| {
            own.count.stop();
            Ok(())
        })
    }

    #[getter]
    fn count(&self, py: Python<'_>) -> Outcome<u64> {
        self.with(py, |own| Ok(own.count.current()))
    }
}

/// Takes a step's parameters back, however its system ends.
struct Loan<'py>(Bound<'py, Step>);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        *self.0.get().0.lock_py_attached(self.0.py()).unwrap_or_else(PoisonError::into_inner) =
            None;
    }
}

pub(crate) fn add_system(engine: &mut Engine, name: &str, position: Position, function: Py<PyAny>) {
    let function = Arc::new(function);
    let system = move |tensors: TensorsMut<'_, '_>, mut count: Single<'_, '_, &mut LoopCount>| {
        let parameters = Parameters { tensors, count: &mut count };
        call_back(|py| {
            // SAFETY: only the lifetimes change, and `Loan` ends every use before they do.
            let parameters = unsafe {
                std::mem::transmute::<Parameters<'_, '_, '_>, Parameters<'static, 'static, 'static>>(
                    parameters,
                )
            };
            let step = Loan(Bound::new(py, Step(Mutex::new(Some(parameters))))?);
            Ok(function.call1(py, (&step.0,)).map(drop)?)
        })
    };
    engine.add_named_system(name, position, system);
}

/// The system that calls `function(name, operator, inputs, outputs)`.
pub(crate) fn node_watcher(
    function: Py<PyAny>,
) -> impl Fn(In<WatchedNode>, Tensors<'_, '_>) -> Result + Clone + Send + Sync + 'static {
    let function = Arc::new(function);
    move |node, tensors| {
        call_back(|py| {
            let (inputs, outputs, source) = (PyDict::new(py), PyDict::new(py), node.source());
            for operand in node.operands() {
                let side = if operand.side == Side::Input { &inputs } else { &outputs };
                side.set_item(&**operand.name, to_array(py, tensors.view(operand.tensor)?)?)?;
            }
            Ok(function.call1(py, (&*source.name, &*source.operator, inputs, outputs)).map(drop)?)
        })
    }
}

/// The reader's rule for an operator. `bind(attributes)` gives an object with the methods
/// `dtypes`, `infer` and `compute`, each from a list for the inputs to a list for the outputs.
pub(crate) fn read_node(
    name: &str,
    bind: &Py<PyAny>,
    node: &mut OnnxNode<'_, '_>,
) -> Result<Vec<ValueId>> {
    let typed = Arc::new(call_back(|py| {
        let attributes = PyDict::new(py);
        for (name, value) in node.attributes()? {
            match value {
                AttributeValue::Text(text) => attributes.set_item(name, text)?,
                AttributeValue::Numbers(tensor) => {
                    attributes.set_item(name, to_array(py, tensor.view())?)?
                }
            }
        }
        Ok(bind.call1(py, (attributes,))?)
    })?);
    let (shaped, computed) = (Arc::clone(&typed), Arc::clone(&typed));
    node.forward_many(Custom::new(
        name,
        move |inputs| call_back(|py| dtypes(typed.bind(py), inputs)),
        move |inputs, outputs| call_back(|py| infer(shaped.bind(py), inputs, outputs)),
        move |inputs, outputs| call_back(|py| compute(computed.bind(py), inputs, outputs)),
    ))
}

fn dtypes(op: &Bound<'_, PyAny>, inputs: &[DType]) -> Outcome<DTypes> {
    let inputs =
        inputs.iter().map(|&dtype| descriptor(op.py(), dtype)).collect::<Outcome<Vec<_>>>()?;
    op.call_method1("dtypes", (inputs,))?.try_iter()?.map(|dtype| element_type(&dtype?)).collect()
}

fn infer(op: &Bound<'_, PyAny>, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Outcome {
    let inputs: Vec<&[usize]> = inputs.iter().map(|input| input.shape).collect();
    let shapes: Vec<Vec<usize>> = op.call_method1("infer", (inputs,))?.extract()?;
    outputs.extend(shapes.into_iter().map(Dims::from_vec));
    Ok(())
}

fn compute(
    op: &Bound<'_, PyAny>,
    inputs: &[TensorView<'_>],
    outputs: &mut [CustomOutput<'_>],
) -> Outcome {
    let inputs =
        inputs.iter().map(|&input| to_array(op.py(), input)).collect::<Outcome<Vec<_>>>()?;
    let results: Vec<Bound<'_, PyAny>> = op.call_method1("compute", (inputs,))?.extract()?;
    let (expected, given) = (outputs.len(), results.len());
    let fill = |output: &mut CustomOutput<'_>, result: TensorView<'_>| {
        let CustomOutput { dtype, shape, .. } = *output;
        let fits = (dtype, shape) == (result.dtype(), result.shape());
        ensure!(
            fits,
            Invalid,
            "expected {dtype} {shape:?}, got {} {:?}",
            result.dtype(),
            result.shape()
        );
        result.copy_to(&Layout::DENSE, output.bytes);
        Ok(())
    };
    if expected != given {
        return Err(error!(Invalid, "expected {expected} results, got {given}").into());
    }
    for (output, result) in outputs.iter_mut().zip(&results) {
        fill(output, Borrowed::new(result, output.dtype)?.view()?)?;
    }
    Ok(())
}
