//! What all callbacks share: the caller's data, and how they fail.

use std::ffi::{CString, c_char, c_int, c_void};

use stepwell::{Result, bail};

use crate::pointer;
use crate::status::{c_string, set_last_error};

/// Your data for the callbacks that an engine keeps.
#[repr(C)]
pub struct StepwellContext {
    /// What each callback is given. Sessions on several threads may use it at once.
    pub data: *mut c_void,
    /// Unless it is NULL, this is called on `data` when nothing can call back any more, which is
    /// at once if the function that took the context failed.
    pub release: Option<unsafe extern "C" fn(data: *mut c_void)>,
}

// SAFETY: the header asks for data that any thread may use.
unsafe impl Send for StepwellContext {}
// SAFETY: as above.
unsafe impl Sync for StepwellContext {}

impl Drop for StepwellContext {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: C gave the two together, and this is the only call.
            unsafe { release(self.data) }
        }
    }
}

/// Calls back. A failure has the message of the last one inside the callback.
pub(crate) fn call(callback: impl FnOnce() -> c_int) -> Result {
    let earlier = set_last_error(CString::default());
    let (code, message) = (callback(), set_last_error(earlier));
    match code {
        0 => Ok(()),
        _ if message.is_empty() => bail!(System, "the callback returned {code}"),
        _ => bail!(System, "{}", message.to_string_lossy()),
    }
}

/// Says why a callback fails, and returns 1: `return stepwell_fail("too large");`. Without this,
/// the reason is the callback's last failed call of Stepwell.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_fail(message: *const c_char) -> c_int {
    // SAFETY: the header's contract.
    let message = unsafe { pointer::text("the message", message) };
    set_last_error(message.map_or_else(|error| c_string(&error.to_string()), c_string));
    1
}
