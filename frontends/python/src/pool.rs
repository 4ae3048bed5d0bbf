//! What `InferenceSession.run` is: a step on whichever session is free.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use smallvec::SmallVec;
use stepwell::{Model, SessionOptions, error};

use crate::errors::Outcome;
use crate::step::{self, Stepper};
use crate::{engine, session};

/// As many sessions of one model as there have been calls at once.
#[pyclass(frozen, subclass, module = "stepwell._native")]
#[derive(Default)]
pub(crate) struct SessionPool {
    source: OnceLock<(Model, SessionOptions)>,
    /// Locked only while the GIL is held, so a fork never finds it locked. Each is boxed because it
    /// is large, and moves on every call.
    idle: Mutex<Vec<Box<Stepper>>>,
}

impl SessionPool {
    fn idle(&self) -> MutexGuard<'_, Vec<Box<Stepper>>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    fn with_session<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Model, &mut Stepper) -> Outcome<T>,
    ) -> Outcome<T> {
        let (model, options) =
            self.source.get().ok_or_else(|| error!(Invalid, "the session has no model"))?;
        let free = self.idle().pop();
        let mut session =
            free.map_or_else(|| session::open(py, model, options.clone()).map(Box::new), Ok)?;
        let outcome = work(model, &mut session);
        self.idle().push(session);
        outcome
    }
}

#[pymethods]
impl SessionPool {
    #[new]
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn new(_arguments: &Bound<'_, PyTuple>, _keywords: Option<&Bound<'_, PyDict>>) -> Self {
        Self::default()
    }

    fn _open(
        &self,
        py: Python<'_>,
        model: &engine::Model,
        device: &str,
        threads: Option<usize>,
        optimize: bool,
    ) -> Outcome {
        let options = SessionOptions {
            device: device.parse()?,
            threads,
            optimize,
            ..SessionOptions::default()
        };
        let first = Box::new(session::open(py, &model.0, options.clone())?);
        let opened = self.source.set((model.0.clone(), options));
        opened.map_err(|_| error!(Invalid, "the session has a model already"))?;
        self.idle().push(first);
        Ok(())
    }

    #[pyo3(signature = (output_names, input_feed, run_options = None))]
    fn run<'py>(
        &self,
        output_names: &Bound<'py, PyAny>,
        input_feed: &Bound<'py, PyAny>,
        run_options: Option<&Bound<'py, PyAny>>,
    ) -> Outcome<Bound<'py, PyList>> {
        let (py, names_some) =
            (input_feed.py(), !output_names.is_none() && output_names.is_truthy()?);
        self.with_session(py, |model, session| {
            step::run((model, session), input_feed, run_options, |results| {
                if !names_some {
                    return results.list();
                }
                let mut values = SmallVec::<_, 4>::new();
                for name in output_names.try_iter()? {
                    let name = name?.cast_into::<PyString>().map_err(PyErr::from)?;
                    values.push(results.get(name.to_str()?)?);
                }
                Ok(PyList::new(py, &values)?)
            })
        })
    }
}
