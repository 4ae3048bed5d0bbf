//! One step, from a mapping of Python values to Python values.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use smallvec::SmallVec;
use stepwell::{Form, Inputs, Model, Outputs, Port, Session};

use crate::arrays::{Borrowed, from_value, to_array, to_tensor, to_value};
use crate::errors::{Failure, Outcome};
use crate::interrupt::detached;

type Feed<'py, T> = SmallVec<[(Bound<'py, PyString>, T); 4]>;

/// Converts each value of the mapping `feed` for the input that it names.
#[inline]
fn convert<'py, T>(
    model: &Model,
    feed: &Bound<'py, PyAny>,
    converted: &mut Feed<'py, T>,
    convert: impl Fn(&Bound<'py, PyAny>, &Port) -> Outcome<T>,
) -> Outcome {
    let feed = match feed.cast::<PyDict>() {
        Ok(feed) => feed.clone(),
        Err(_) => {
            feed.py().get_type::<PyDict>().call1((feed,))?.cast_into().map_err(PyErr::from)?
        }
    };
    for (name, value) in feed {
        let name = name.cast_into::<PyString>().map_err(PyErr::from)?;
        let port = model.input(name.to_str()?)?;
        let value = convert(&value, port).map_err(|failure| match failure {
            Failure::Engine(error) => error.context(format_args!("input '{}'", port.name)).into(),
            failure => failure,
        })?;
        converted.push((name, value));
    }
    Ok(())
}

/// Copies `feed` to be the next of many steps' inputs.
pub(crate) fn set_inputs(model: &Model, feed: &Bound<'_, PyAny>, inputs: &mut Inputs) -> Outcome {
    let mut tensors = Feed::new();
    convert(model, feed, &mut tensors, |value, port| to_tensor(value, port.dtype))?;
    for (name, tensor) in tensors {
        inputs.set(name.to_str()?, tensor);
    }
    Ok(())
}

/// What a step gave.
pub(crate) struct Results<'a, 'py> {
    py: Python<'py>,
    model: &'a Model,
    outputs: Outputs<'a>,
}

impl<'a, 'py> Results<'a, 'py> {
    pub(crate) fn new(py: Python<'py>, model: &'a Model, outputs: Outputs<'a>) -> Self {
        Self { py, model, outputs }
    }

    /// A copy of the output or pinned tensor called `name`.
    #[inline]
    pub(crate) fn get(&self, name: &str) -> Outcome<Bound<'py, PyAny>> {
        let is_compound = |port: &Port| port.form != Form::Tensor && *port.name == *name;
        if self.model.outputs().iter().any(is_compound) {
            return from_value(self.py, &self.outputs.value(name)?);
        }
        to_array(self.py, self.outputs.get(name)?)
    }

    /// Copies of them all, by name.
    pub(crate) fn to_dict(&self) -> Outcome<Bound<'py, PyDict>> {
        let all = PyDict::new(self.py);
        for (name, _) in self.outputs.iter() {
            all.set_item(name, self.get(name)?)?;
        }
        Ok(all)
    }
}

/// Runs a step of `session`, whose model is `model`, without the GIL, and has `read` copy what
/// is wanted of its results.
#[inline]
pub(crate) fn run<'py, T>(
    (model, session): (&Model, &mut Session),
    feed: &Bound<'py, PyAny>,
    run_options: Option<&Bound<'py, PyAny>>,
    read: impl FnOnce(Results<'_, 'py>) -> Outcome<T>,
) -> Outcome<T> {
    let (py, mut arrays, tensors) = (feed.py(), Feed::new(), &mut Vec::new());
    let mut views = SmallVec::<[_; 4]>::new();
    if model.inputs().iter().all(|port| port.form == Form::Tensor) {
        convert(model, feed, &mut arrays, |value, port| Borrowed::new(value, port.dtype))?;
        for (name, array) in &arrays {
            views.push((name.to_str()?, array.view()?));
        }
    } else {
        let mut values = Feed::new();
        convert(model, feed, &mut values, to_value)?;
        let values = values.iter().map(|(name, value)| Ok((name.to_str()?, value)));
        *tensors = model.split_values(values.collect::<PyResult<Vec<_>>>()?)?;
        views.extend(tensors.iter().map(|(name, tensor)| (&**name, tensor.view())));
    }
    let views = &views[..];
    let outputs = detached(py, run_options, move || { session }.run(views.iter().copied()))?;
    read(Results::new(py, model, outputs))
}
