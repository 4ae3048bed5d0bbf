//! Errors in both directions. A Python exception travels through a step inside Stepwell's error.

use std::error::Error as _;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use stepwell::{Error, ErrorKind};

/// Either kind of failure, so that `?` works on both.
pub(crate) enum Failure {
    Engine(Error),
    /// Boxed, so that results stay small.
    Python(Box<PyErr>),
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Engine(error)
    }
}

impl From<PyErr> for Failure {
    #[cold]
    fn from(error: PyErr) -> Self {
        Self::Python(Box::new(error))
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Engine(error) => Python::attach(|py| raise(py, &error)),
            Failure::Python(error) => *error,
        }
    }
}

fn raise(py: Python<'_>, error: &Error) -> PyErr {
    let cause = error.source().and_then(|source| source.downcast_ref::<PyErr>());
    let cause = cause.map(|cause| cause.clone_ref(py));
    // What a signal raised, and what is no error, such as `SystemExit`, go on as they are.
    let is_own = |cause: &PyErr| {
        error.kind() == ErrorKind::Cancelled || !cause.is_instance_of::<PyException>(py)
    };
    match cause {
        Some(cause) if is_own(&cause) => cause,
        cause => {
            let details = (format!("{:?}", error.kind()), error.to_string(), error.node());
            let made = py
                .import("stepwell._errors")
                .and_then(|errors| errors.call_method1("make", details));
            let raised = made.map_or_else(|failure| failure, PyErr::from_value);
            raised.set_cause(py, cause);
            raised
        }
    }
}

/// Runs Python code for the engine.
pub(crate) fn call_back<T>(work: impl FnOnce(Python<'_>) -> Outcome<T>) -> stepwell::Result<T> {
    Python::attach(work).map_err(|failure| match failure {
        Failure::Engine(error) => error,
        Failure::Python(error) => Error::caused_by(ErrorKind::System, *error),
    })
}
