//! Status codes, and the message behind the last one.

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use stepwell::{ErrorKind, Result, catch_panic};

/// How a call ended.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepwellStatus {
    /// It succeeded.
    Ok = 0,
    /// A model or a state file is malformed.
    Format = 1,
    /// The request is valid, but Stepwell does not implement it.
    Unsupported = 2,
    /// An argument, name, type, shape or value does not fit where it is used.
    Invalid = 3,
    /// A file could not be read or written.
    Io = 4,
    /// An allocation failed or would pass the memory limit.
    OutOfMemory = 5,
    /// A device is unknown, unavailable or failed.
    Device = 6,
    /// A callback failed.
    Callback = 7,
    /// The step was cancelled.
    Cancelled = 8,
    /// The step passed its timeout.
    TimedOut = 9,
    /// Stepwell has a fault. The session can still be used.
    Internal = 10,
}

impl From<ErrorKind> for StepwellStatus {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::Format => Self::Format,
            ErrorKind::Unsupported => Self::Unsupported,
            ErrorKind::Invalid => Self::Invalid,
            ErrorKind::Io => Self::Io,
            ErrorKind::OutOfMemory => Self::OutOfMemory,
            ErrorKind::Device => Self::Device,
            ErrorKind::System => Self::Callback,
            ErrorKind::Cancelled => Self::Cancelled,
            ErrorKind::TimedOut => Self::TimedOut,
            _ => Self::Internal,
        }
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// `text` for C. A zero in it, which would end it early, is spelled out.
pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Does the work of a function, so that neither an error nor a panic leaves it.
#[inline]
pub(crate) fn report(work: impl FnOnce() -> Result) -> StepwellStatus {
    let Err(error) = catch_panic(work) else { return StepwellStatus::Ok };
    set_last_error(c_string(&error.to_string()));
    error.kind().into()
}

/// Replaces this thread's message, and returns the one that it had.
pub(crate) fn set_last_error(message: CString) -> CString {
    // The storage is gone while a thread exits, when C may still be freeing handles.
    LAST_ERROR.try_with(|last| last.replace(message)).unwrap_or_default()
}

/// The message of the last failure on this thread. It is valid until the next one.
#[unsafe(no_mangle)]
pub extern "C" fn stepwell_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn stepwell_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
