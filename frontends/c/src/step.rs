//! What a callback sees of the running step.

use std::ffi::{c_char, c_int, c_void};
use std::sync::{Mutex, MutexGuard};

use stepwell::world::{LoopCount, TensorsMut};
use stepwell::{Inputs, Outputs, Result, TensorView};

use crate::handle::{self, Opaque, Tagged};
use crate::status::{StepwellStatus, report};
use crate::tensor::StepwellTensor;
use crate::{callback, pointer};

/// A system, or what answers each of many steps.
pub type StepwellStepCallback =
    Option<unsafe extern "C" fn(data: *mut c_void, step: *mut StepwellStep<'_>) -> c_int>;

/// The running step. It is valid during the callback that is given it, on that thread.
pub struct StepwellStep<'a>(Mutex<&'a mut dyn Access>);

impl Opaque for StepwellStep<'_> {
    const NAME: &'static str = "the step";
    const TAG: [u8; 8] = *b"swStep\0\0";
}

pub(crate) trait Access {
    fn read(&self, name: &str) -> Result<TensorView<'_>>;
    fn write(&mut self, name: &str, value: TensorView<'_>) -> Result;
    fn finished(&self) -> u64;
    fn stop(&mut self);
}

/// What a system has.
pub(crate) struct InStage<'a, 'w, 's> {
    pub tensors: TensorsMut<'w, 's>,
    pub count: &'a mut LoopCount,
}

impl Access for InStage<'_, '_, '_> {
    fn read(&self, name: &str) -> Result<TensorView<'_>> {
        self.tensors.view(self.tensors.find(name)?)
    }

    fn write(&mut self, name: &str, value: TensorView<'_>) -> Result {
        self.tensors.write(self.tensors.find(name)?, value)
    }

    fn finished(&self) -> u64 {
        self.count.current()
    }

    fn stop(&mut self) {
        self.count.stop();
    }
}

/// What the answer to a step has.
pub(crate) struct BetweenSteps<'a> {
    pub outputs: Outputs<'a>,
    pub next: &'a mut Inputs,
    pub finished: u64,
    pub is_stopped: bool,
}

impl Access for BetweenSteps<'_> {
    fn read(&self, name: &str) -> Result<TensorView<'_>> {
        self.outputs.get(name)
    }

    fn write(&mut self, name: &str, value: TensorView<'_>) -> Result {
        self.next.write(name, value)
    }

    fn finished(&self) -> u64 {
        self.finished
    }

    fn stop(&mut self) {
        self.is_stopped = true;
    }
}

pub(crate) fn call_with_step(
    callback: unsafe extern "C" fn(*mut c_void, *mut StepwellStep<'_>) -> c_int,
    data: *mut c_void,
    access: &mut dyn Access,
) -> Result {
    let step = Tagged::new(StepwellStep(Mutex::new(access)));
    // SAFETY: C gave the callback with its data, and the step outlives the call.
    callback::call(|| unsafe { callback(data, step.handle()) })
}

/// # Safety
/// As for [`handle::borrow`].
unsafe fn access<'a>(step: *const StepwellStep<'a>) -> Result<MutexGuard<'a, &'a mut dyn Access>> {
    // SAFETY: the caller promises it.
    handle::take_turn(StepwellStep::NAME, &unsafe { handle::borrow(step) }?.0)
}

/// Shows an output or a pinned tensor, or in a system also an input, until the callback returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_step_read(
    step: *const StepwellStep<'_>,
    name: *const c_char,
    tensor: *mut StepwellTensor,
) -> StepwellStatus {
    report(|| {
        // SAFETY: the header's contract.
        let (step, name, tensor) = unsafe {
            (
                access(step)?,
                pointer::text("the name", name)?,
                pointer::result("the tensor", tensor)?,
            )
        };
        tensor.write(step.read(name)?.into());
        Ok(())
    })
}

/// In a system, overwrites the output or pinned tensor of this name, type and shape. Between
/// steps, copies the tensor to be that input from the next step on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_step_write(
    step: *mut StepwellStep<'_>,
    tensor: *const StepwellTensor,
) -> StepwellStatus {
    report(|| {
        // SAFETY: the header's contract.
        let (name, value) = unsafe { pointer::slice("the tensor", tensor, 1)?[0].view() }?;
        // It may be what `stepwell_step_read` showed, which must not be borrowed while it changes.
        let value = value.to_tensor()?;
        // SAFETY: the header's contract.
        unsafe { access(step) }?.write(name, value.view())
    })
}

/// Gives the number of steps that this call has finished.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_step_count(
    step: *const StepwellStep<'_>,
    count: *mut u64,
) -> StepwellStatus {
    // SAFETY: the header's contract.
    report(|| unsafe {
        pointer::result("the count", count)?.write(access(step)?.finished());
        Ok(())
    })
}

/// Makes this step the last of its call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_step_stop(step: *mut StepwellStep<'_>) -> StepwellStatus {
    // SAFETY: the header's contract.
    report(|| unsafe { access(step) }.map(|mut step| step.stop()))
}
