//! One step, from a mapping of Python values to Python values.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use smallvec::SmallVec;
use stepwell::world::Name;
use stepwell::{Form, Inputs, Model, Outputs, Port, Session, Tensor, TensorView};

use crate::arrays::{Borrowed, from_value, to_spare_array, to_tensor, to_value};
use crate::dlpack::{Lent, misplaced};
use crate::errors::{Failure, Outcome};
use crate::gil;
use crate::interrupt::detached;
use crate::spares::Spares;

/// A session, with the arrays that its results go into.
pub(crate) struct Stepper {
    pub session: Session,
    pub spares: Spares,
}

type Feed<'a, T> = SmallVec<(&'a str, T), 4>;

#[cold]
fn naming(failure: Failure, side: &str, name: &str) -> Failure {
    match failure {
        Failure::Engine(error) => error.context(format_args!("{side} '{name}'")).into(),
        failure => failure,
    }
}

/// Converts each value of the mapping `feed` for the input that it names.
#[inline]
fn convert<'a, 'py, T>(
    model: &'a Model,
    feed: &Bound<'py, PyAny>,
    converted: &mut Feed<'a, T>,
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
        let value =
            convert(&value, port).map_err(|failure| naming(failure, "input", &port.name))?;
        converted.push((&port.name, value));
    }
    Ok(())
}

/// Copies `feed` to be the next of many steps' inputs.
pub(crate) fn set_inputs(model: &Model, feed: &Bound<'_, PyAny>, inputs: &mut Inputs) -> Outcome {
    let mut tensors = Feed::new();
    convert(model, feed, &mut tensors, |value, port| to_tensor(value, port.dtype))?;
    for (name, tensor) in tensors {
        inputs.set(name, tensor);
    }
    Ok(())
}

/// What a step gave.
pub(crate) struct Results<'a, 'py> {
    py: Python<'py>,
    model: &'a Model,
    outputs: Outputs<'a>,
    spares: &'a mut Spares,
}

impl<'a, 'py> Results<'a, 'py> {
    pub(crate) fn new(
        py: Python<'py>,
        model: &'a Model,
        outputs: Outputs<'a>,
        spares: &'a mut Spares,
    ) -> Self {
        Self { py, model, outputs, spares }
    }

    /// A copy of the output or pinned tensor called `name`.
    #[inline(never)]
    pub(crate) fn get(&mut self, name: &str) -> Outcome<Bound<'py, PyAny>> {
        let is_compound = |port: &Port| port.form != Form::Tensor && *port.name == *name;
        if self.model.outputs().iter().any(is_compound) {
            return from_value(self.py, &self.outputs.value(name)?);
        }
        to_spare_array(self.py, self.outputs.get(name)?, self.spares)
    }

    /// Copies of the model's outputs, in its order.
    #[inline]
    pub(crate) fn list(&mut self) -> Outcome<Bound<'py, PyList>> {
        let mut values = SmallVec::<_, 4>::new();
        for (position, port) in self.model.outputs().iter().enumerate() {
            values.push(match port.form {
                Form::Tensor => to_spare_array(self.py, self.outputs.at(position)?, self.spares)?,
                _ => self.get(&port.name)?,
            });
        }
        Ok(PyList::new(self.py, &values)?)
    }

    /// Copies of them all, by name.
    pub(crate) fn dict(&mut self) -> Outcome<Bound<'py, PyDict>> {
        let all = PyDict::new(self.py);
        for name in self.outputs.names() {
            all.set_item(name, self.get(name)?)?;
        }
        Ok(all)
    }
}

/// Runs a step of `session`, whose model is `model`, and has `read` copy what is wanted of its
/// results.
#[inline]
pub(crate) fn run<'py, T>(
    (model, Stepper { session, spares }): (&Model, &mut Stepper),
    feed: &Bound<'py, PyAny>,
    run_options: Option<&Bound<'py, PyAny>>,
    read: impl FnOnce(&mut Results<'_, 'py>) -> Outcome<T>,
) -> Outcome<T> {
    let (py, mut arrays, tensors) = (feed.py(), Feed::new(), &mut Vec::new());
    let mut views = Feed::new();
    if model.inputs().iter().all(|port| port.form == Form::Tensor) {
        convert(model, feed, &mut arrays, |value, port| Borrowed::new(value, port.dtype))?;
        for (name, array) in &arrays {
            views.push((*name, array.view()?));
        }
    } else {
        views = split_values(model, feed, tensors)?;
    }
    if gil::is_only_caller(py)
        && run_options.is_none()
        && let Some(outputs) = session.run_if_brief(&views)?
    {
        return read(&mut Results::new(py, model, outputs, spares));
    }
    read(&mut Results::new(py, model, run_detached(py, session, &views, run_options)?, spares))
}

/// Views of the `tensors` that it makes of `feed`, some of whose values are sequences or optional.
#[inline(never)]
fn split_values<'a>(
    model: &Model,
    feed: &Bound<'_, PyAny>,
    tensors: &'a mut Vec<(Name, Tensor)>,
) -> Outcome<Feed<'a, TensorView<'a>>> {
    let mut values = Feed::new();
    convert(model, feed, &mut values, to_value)?;
    *tensors = model.split_values(values.iter().map(|(name, value)| (*name, value)))?;
    Ok(tensors.iter().map(|(name, tensor)| (&**name, tensor.view())).collect())
}

#[inline(never)]
fn run_detached<'a>(
    py: Python<'_>,
    session: &'a mut Session,
    views: &[(&'a str, TensorView<'a>)],
    run_options: Option<&Bound<'_, PyAny>>,
) -> Outcome<Outputs<'a>> {
    Ok(detached(py, run_options, move || { session }.run(views.iter().copied()))?)
}

/// Runs a step on inputs that may be on the GPU, and writes `outputs` there. Gives copies of the
/// other outputs, and the shapes of those.
pub(crate) fn run_on_device<'py>(
    (model, Stepper { session, spares }): (&Model, &mut Stepper),
    inputs: &Bound<'py, PyDict>,
    outputs: &Bound<'py, PyDict>,
) -> Outcome<Bound<'py, PyDict>> {
    let (py, stream) = (inputs.py(), detached(inputs.py(), None, || session.stream())?);
    let (from_host, mut arrays, mut lent) =
        (PyDict::new(py), Feed::new(), [Vec::new(), Vec::new()]);
    for ((side, values), lent) in
        [("input", inputs), ("output", outputs)].into_iter().zip(&mut lent)
    {
        for (name, value) in values {
            let tensor = match Lent::is_on_gpu(&value)? {
                true => Lent::new(&value, session.device(), stream),
                false if side == "output" => Err(misplaced(session.device()).into()),
                false => {
                    from_host.set_item(name, value)?;
                    continue;
                }
            };
            let name: String = name.extract()?;
            lent.push((tensor.map_err(|failure| naming(failure, side, &name))?, name));
        }
    }
    convert(model, &from_host, &mut arrays, |value, port| Borrowed::new(value, port.dtype))?;
    let views = arrays.iter().map(|(name, array)| Ok((*name, array.view()?)));
    let views = &views.collect::<Outcome<Vec<_>>>()?;
    let [on_device, buffers] = lent.each_ref().map(|lent| {
        lent.iter()
            .map(|(lent, name)| Ok((&**name, lent.tensor()?)))
            .collect::<stepwell::Result<Vec<_>>>()
    });
    let (on_device, buffers) = (&on_device?, &buffers?);
    let results = detached(py, None, move || { session }.run_on_device(views, on_device, buffers))?;
    let all = PyDict::new(py);
    for name in results.names() {
        match outputs.contains(name)? {
            true => all.set_item(name, PyTuple::new(py, results.shape(name)?)?)?,
            false => all.set_item(name, Results::new(py, model, results, spares).get(name)?)?,
        }
    }
    Ok(all)
}
