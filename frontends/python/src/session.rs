//! The session, with its state and its step loops.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use stepwell::{CancelToken, Inputs, Model, Result, SessionOptions, error};

use crate::arrays::to_array;
use crate::errors::{Outcome, call_back};
use crate::interrupt::{self, detached};
use crate::profile::Profile;
use crate::spares::Spares;
use crate::step::{self, Results, Stepper, set_inputs};

/// Opens a session whose steps Python can interrupt.
pub(crate) fn open(py: Python<'_>, model: &Model, options: SessionOptions) -> Outcome<Stepper> {
    let mut session = py.detach(|| model.session_with(options))?;
    session.set_check(interrupt::check);
    Ok(Stepper { session, spares: Spares::default() })
}

/// The memory, plans and state of one stream of calls.
#[pyclass(frozen, module = "stepwell")]
pub(crate) struct Session {
    stepper: Mutex<Stepper>,
    model: Model,
    token: CancelToken,
    timeout: Option<Duration>,
}

impl Session {
    pub(crate) fn new(stepper: Stepper, timeout: Option<Duration>) -> Self {
        let (model, token) = (stepper.session.model().clone(), stepper.session.cancel_token());
        Self { stepper: Mutex::new(stepper), model, token, timeout }
    }

    /// Takes the session for one call. Waiting could be for a call that is waiting for us.
    fn take_turn(&self) -> Result<MutexGuard<'_, Stepper>> {
        let mut stepper = self.stepper.try_lock().or_else(|failure| match failure {
            TryLockError::Poisoned(poisoned) => Ok(poisoned.into_inner()),
            TryLockError::WouldBlock => {
                Err(error!(Invalid, "the session is in use by another call"))
            }
        })?;
        if let Some(timeout) = self.timeout {
            stepper.session.set_deadline(Instant::now().checked_add(timeout));
        }
        Ok(stepper)
    }

    /// Any call may compile the model, and so run operators that need the GIL on other threads.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut stepwell::Session) -> Result<T> + Send,
    ) -> Outcome<T> {
        Ok(detached(py, None, || work(&mut self.take_turn()?.session))?)
    }
}

#[pymethods]
impl Session {
    fn run<'py>(&self, inputs: &Bound<'py, PyAny>) -> Outcome<Bound<'py, PyDict>> {
        step::run((&self.model, &mut *self.take_turn()?), inputs, None, |results| results.dict())
    }

    fn run_on_device<'py>(
        &self,
        inputs: &Bound<'py, PyDict>,
        outputs: &Bound<'py, PyDict>,
    ) -> Outcome<Bound<'py, PyDict>> {
        step::run_on_device((&self.model, &mut *self.take_turn()?), inputs, outputs)
    }

    #[pyo3(signature = (batches, observe = None, *, count = None))]
    fn run_steps(
        &self,
        batches: &Bound<'_, PyAny>,
        observe: Option<Py<PyAny>>,
        count: Option<u64>,
    ) -> Outcome<u64> {
        let (py, batches) = (batches.py(), batches.try_iter()?.unbind());
        let next_batch = |py: Python<'_>| {
            let Some(feed) = batches.bind(py).clone().next() else { return Ok(None) };
            let mut inputs = Inputs::new();
            set_inputs(&self.model, &feed?, &mut inputs).map(|()| Some(inputs))
        };
        let spares = &mut Spares::default();
        self.with(py, |session| {
            let mut failure = None;
            let batches = std::iter::from_fn(|| {
                call_back(next_batch).map_err(|error| failure = Some(error)).ok()?
            });
            let steps = session.run_steps(count.unwrap_or(u64::MAX), batches, |outputs| {
                let Some(observe) = &observe else { return Ok(()) };
                call_back(|py| {
                    Ok(observe
                        .call1(py, (Results::new(py, &self.model, outputs, spares).dict()?,))
                        .map(drop)?)
                })
            });
            failure.map_or(steps, Err)
        })
    }

    #[pyo3(signature = (first, respond, *, count = None))]
    fn run_steps_with(
        &self,
        first: &Bound<'_, PyAny>,
        respond: Py<PyAny>,
        count: Option<u64>,
    ) -> Outcome<u64> {
        let mut inputs = Inputs::new();
        set_inputs(&self.model, first, &mut inputs)?;
        let spares = &mut Spares::default();
        self.with(first.py(), |session| {
            session.run_steps_with(count.unwrap_or(u64::MAX), inputs, |outputs, next| {
                call_back(|py| {
                    let feed =
                        respond
                            .bind(py)
                            .call1((Results::new(py, &self.model, outputs, spares).dict()?,))?;
                    if feed.is_none() {
                        return Ok(ControlFlow::Break(()));
                    }
                    set_inputs(&self.model, &feed, next).map(ControlFlow::Continue)
                })
            })
        })
    }

    #[pyo3(signature = (output, input, *, once = false))]
    fn carry(&self, py: Python<'_>, output: &str, input: &str, once: bool) -> Outcome {
        self.with(
            py,
            |own| if once { own.carry_once(output, input) } else { own.carry(output, input) },
        )
    }

    fn state<'py>(&self, py: Python<'py>, name: &str) -> Outcome<Option<Bound<'py, PyAny>>> {
        self.with(py, |own| own.state(name))?.map(|state| to_array(py, state.view())).transpose()
    }

    fn reset_state(&self, py: Python<'_>) -> Outcome {
        self.with(py, stepwell::Session::reset_state)
    }

    fn save_state(&self, py: Python<'_>, path: PathBuf) -> Outcome {
        self.with(py, |own| own.save_state(path))
    }

    fn restore_state(&self, py: Python<'_>, path: PathBuf) -> Outcome {
        self.with(py, |own| own.restore_state(path))
    }

    fn pin(&self, py: Python<'_>, name: &str) -> Outcome {
        self.with(py, |own| own.pin(name))
    }

    fn unpin(&self, name: &str) -> Outcome {
        self.take_turn()?.session.unpin(name);
        Ok(())
    }

    fn trim(&self) -> Outcome {
        self.take_turn()?.session.trim();
        Ok(())
    }

    fn cancel(&self) {
        self.token.cancel();
    }

    fn resume(&self) {
        self.token.reset();
    }

    fn take_profile(&self, py: Python<'_>) -> Outcome<Profile> {
        self.with(py, stepwell::observe::Profile::take).map(Profile)
    }

    #[getter]
    fn total_steps(&self) -> Outcome<u64> {
        Ok(self.take_turn()?.session.total_steps())
    }
}
