//! Sessions: steps, carried state and cancellation.

use std::ffi::{c_char, c_void};
use std::ops::{ControlFlow, Range};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use stepwell::{CancelToken, Inputs, Result, Session, SessionOptions, Tensor, ensure, error};

use crate::handle::{self, Opaque};
use crate::model::StepwellModel;
use crate::pointer;
use crate::status::{StepwellStatus, report};
use crate::step::{BetweenSteps, StepwellStepCallback, call_with_step};
use crate::tensor::{StepwellOutput, StepwellTensor};

/// The memory, plans and state of one stream of calls. A step that fails leaves it as it was.
pub struct StepwellSession {
    state: Mutex<State>,
    token: CancelToken,
    timeout: Option<Duration>,
}

struct State {
    session: Session,
    /// Where the last step's outputs that had no buffer are.
    shown: Vec<Range<usize>>,
    /// The inputs that it copied, which its outputs may show.
    copies: Vec<(String, Tensor)>,
}

impl Opaque for StepwellSession {
    const NAME: &str = "the session";
    const TAG: [u8; 8] = *b"swSess\0\0";
}

/// How a session runs. Zero is each field's default.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct StepwellOptions {
    /// The device, such as "cpu".
    pub device: *const c_char,
    /// The most threads that a step uses, the caller's included. The default is one a core.
    pub threads: usize,
    /// The most bytes of tensors, not counting weights.
    pub memory_limit: usize,
    /// The longest that a call may run, in milliseconds.
    pub timeout_ms: u64,
    /// The seed of random operators. The default differs for each session.
    pub seed: u64,
    /// Unless this is 0, constants are not folded and operators not fused.
    pub no_optimize: u8,
}

/// Runs `work` on the session's state, whose timeout starts now.
///
/// # Safety
/// As for [`handle::borrow`].
#[inline]
unsafe fn with_state(
    session: *mut StepwellSession,
    work: impl FnOnce(&mut State) -> Result,
) -> StepwellStatus {
    report(|| {
        // SAFETY: the caller promises it.
        let StepwellSession { state, timeout, .. } = unsafe { handle::borrow(session) }?;
        let mut state = handle::take_turn(StepwellSession::NAME, state)?;
        if let Some(timeout) = timeout {
            state.session.set_deadline(Instant::now().checked_add(*timeout));
        }
        work(&mut state)
    })
}

/// # Safety
/// As for [`handle::borrow`].
unsafe fn with(
    session: *mut StepwellSession,
    work: impl FnOnce(&mut Session) -> Result,
) -> StepwellStatus {
    // SAFETY: the caller promises it.
    unsafe { with_state(session, |state| work(&mut state.session)) }
}

/// Opens a session. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_session_new(
    model: *const StepwellModel,
    options: *const StepwellOptions,
    session: *mut *mut StepwellSession,
) -> StepwellStatus {
    let open = || {
        // SAFETY: the header's contract.
        let (model, given) = unsafe {
            (
                handle::borrow(model)?,
                pointer::slice("the options", options, usize::from(!options.is_null()))?,
            )
        };
        let (given, mut options) =
            (given.first().copied().unwrap_or_default(), SessionOptions::default());
        if !given.device.is_null() {
            // SAFETY: the header's contract.
            options.device = unsafe { pointer::text("the device", given.device) }?.parse()?;
        }
        options.threads = (given.threads > 0).then_some(given.threads);
        options.memory_limit = (given.memory_limit > 0).then_some(given.memory_limit);
        options.seed = (given.seed > 0).then_some(given.seed);
        options.optimize = given.no_optimize == 0;
        let timeout = (given.timeout_ms > 0).then(|| Duration::from_millis(given.timeout_ms));
        let session = model.model.session_with(options)?;
        let token = session.cancel_token();
        Ok(StepwellSession {
            state: Mutex::new(State { session, shown: Vec::new(), copies: Vec::new() }),
            token,
            timeout,
        })
    };
    // SAFETY: the header's contract.
    unsafe { handle::create(session, open) }
}

/// Frees a session, unless a call is using it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_session_free(session: *mut StepwellSession) -> StepwellStatus {
    let is_idle =
        |own: &StepwellSession| handle::take_turn(StepwellSession::NAME, &own.state).map(drop);
    // SAFETY: the header's contract.
    unsafe { handle::free(session, is_idle) }
}

/// Runs one step. The inputs are read where they lie, except that one in the session's own memory
/// is copied first. A buffer may not overlap an input or another buffer, and holds arbitrary
/// values if the step fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_session_run(
    session: *mut StepwellSession,
    inputs: *const StepwellTensor,
    input_count: usize,
    outputs: *mut StepwellOutput,
    output_count: usize,
) -> StepwellStatus {
    // SAFETY: the header's contract.
    unsafe {
        with_state(session, |state| {
            let inputs = pointer::slice("the list of inputs", inputs, input_count)?;
            state
                .run(inputs, pointer::array("the list of outputs", outputs, output_count)?.as_mut())
        })
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

impl State {
    /// # Safety
    /// Each pointer in `inputs` and `outputs` must be null or valid.
    #[inline]
    unsafe fn run(&mut self, inputs: &[StepwellTensor], outputs: &mut [StepwellOutput]) -> Result {
        type List<T> = SmallVec<T, 4>;
        let (mut views, mut copies, mut buffers, mut names) =
            (List::new(), Vec::new(), List::new(), List::new());
        for input in inputs {
            // SAFETY: the caller promises it.
            let (name, view) = unsafe { input.view() }?;
            if self.shown.iter().any(|own| overlap(own, &input.addresses())) {
                copies.push((name.to_owned(), view.to_tensor()?));
            } else {
                views.push((name, view));
            }
        }
        for (index, output) in outputs.iter().enumerate() {
            // SAFETY: the caller promises it.
            let name = unsafe { pointer::text("an output's name", output.name) }?;
            names.push(name);
            if !output.buffer.is_null() {
                let mut others = (inputs.iter().map(StepwellTensor::addresses))
                    .chain(outputs[..index].iter().map(StepwellOutput::addresses))
                    .chain(self.shown.iter().cloned());
                let is_apart = !others.any(|other| overlap(&other, &output.addresses()));
                ensure!(is_apart, Invalid, "the buffer of '{name}' overlaps another tensor");
                // SAFETY: as above, and nothing else uses that memory.
                buffers.push((name, unsafe { output.lend() }?));
            }
        }
        self.copies = copies;
        views.extend(self.copies.iter().map(|(name, copy)| (&**name, copy.view())));

        self.shown.clear();
        let results = self.session.run_into(views.iter().copied(), buffers.drain(..))?;
        for (output, name) in outputs.iter_mut().zip(&names) {
            output.show(results.get(name)?);
            let own = output.tensor.addresses();
            if output.buffer.is_null()
                && !inputs.iter().any(|input| overlap(&own, &input.addresses()))
            {
                self.shown.push(own);
            }
        }
        Ok(())
    }
}

/// Runs up to `count` steps, starting on copies of `inputs`. After each, `respond` can read its
/// outputs, write the inputs that change, and stop.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_session_run_steps(
    session: *mut StepwellSession,
    count: u64,
    inputs: *const StepwellTensor,
    input_count: usize,
    respond: StepwellStepCallback,
    data: *mut c_void,
) -> StepwellStatus {
    let run = |session: &mut Session| {
        let respond = respond.ok_or_else(|| error!(Invalid, "the callback is null"))?;
        let (mut first, mut finished) = (Inputs::new(), 0);
        // SAFETY: the header's contract.
        for input in unsafe { pointer::slice("the list of inputs", inputs, input_count) }? {
            // SAFETY: the header's contract.
            let (name, value) = unsafe { input.view() }?;
            first.write(name, value)?;
        }
        let steps = session.run_steps_with(count, first, |outputs, next| {
            finished += 1;
            let mut step = BetweenSteps { outputs, next, finished, is_stopped: false };
            call_with_step(respond, data, &mut step)?;
            Ok(if step.is_stopped { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        });
        steps.map(drop)
    };
    // SAFETY: the header's contract.
    unsafe { with(session, run) }
}

/// Feeds `output` back as `input` from each step to the next, without a copy. The state starts as
/// zeros, and giving the input to a step replaces it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_session_carry(
    session: *mut StepwellSession,
    output: *const c_char,
    input: *const c_char,
) -> StepwellStatus {
    // SAFETY: the header's contract.
    unsafe {
        with(session, |own| {
            own.carry(pointer::text("the output", output)?, pointer::text("the input", input)?)
        })
    }
}

/// As `stepwell_session_carry` for the next step, after which the input keeps that value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_session_carry_once(
    session: *mut StepwellSession,
    output: *const c_char,
    input: *const c_char,
) -> StepwellStatus {
    // SAFETY: the header's contract.
    unsafe {
        with(session, |own| {
            own.carry_once(pointer::text("the output", output)?, pointer::text("the input", input)?)
        })
    }
}

/// Forgets carried state, and gives trained weights their first values again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_session_reset_state(
    session: *mut StepwellSession,
) -> StepwellStatus {
    // SAFETY: the header's contract.
    unsafe { with(session, Session::reset_state) }
}

/// Writes carried state and trained weights to a safetensors file, replacing it only when whole.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_session_save_state(
    session: *mut StepwellSession,
    path: *const c_char,
) -> StepwellStatus {
    // SAFETY: the header's contract.
    unsafe { with(session, |own| own.save_state(pointer::text("the path", path)?)) }
}

/// Replaces them by what was saved. If the file does not fit, they stay as they were.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_session_restore_state(
    session: *mut StepwellSession,
    path: *const c_char,
) -> StepwellStatus {
    // SAFETY: the header's contract.
    unsafe { with(session, |own| own.restore_state(pointer::text("the path", path)?)) }
}

/// Lets the intermediate tensor called `name` be asked for like an output, without a buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_session_pin(
    session: *mut StepwellSession,
    name: *const c_char,
) -> StepwellStatus {
    // SAFETY: the header's contract.
    unsafe { with(session, |own| own.pin(pointer::text("the name", name)?)) }
}

/// Gives back the memory that steps have used. Carried state stays.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_session_trim(session: *mut StepwellSession) -> StepwellStatus {
    let trim = |own: &mut Session| {
        own.trim();
        Ok(())
    };
    // SAFETY: the header's contract.
    unsafe { with(session, trim) }
}

/// Fails the running step between two kernels, and every later one until
/// `stepwell_session_resume`. This may be called while another thread uses the session.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_session_cancel(
    session: *const StepwellSession,
) -> StepwellStatus {
    // SAFETY: the header's contract.
    report(|| unsafe { handle::borrow(session) }.map(|own| own.token.cancel()))
}

/// Lets steps run again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_session_resume(
    session: *const StepwellSession,
) -> StepwellStatus {
    // SAFETY: the header's contract.
    report(|| unsafe { handle::borrow(session) }.map(|own| own.token.reset()))
}
