//! Opaque handles. Each starts with a tag, so that one of the wrong type is an error.

use std::sync::{Mutex, MutexGuard, TryLockError};

use stepwell::{Result, bail, ensure};

use crate::pointer;
use crate::status::{StepwellStatus, report};

/// A type that C holds by pointer.
pub(crate) trait Opaque {
    /// What errors call it.
    const NAME: &str;
    /// What no other type's handle starts with.
    const TAG: [u8; 8];
}

/// What a handle points to.
#[repr(C)]
pub(crate) struct Tagged<T> {
    tag: [u8; 8],
    value: T,
}

impl<T: Opaque> Tagged<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { tag: T::TAG, value }
    }

    /// A handle that is valid while this is borrowed.
    pub(crate) fn handle(&self) -> *mut T {
        std::ptr::from_ref(self).cast_mut().cast()
    }
}

/// Makes a value and gives C its handle, or null if that fails.
///
/// # Safety
/// As for [`pointer::result`].
pub(crate) unsafe fn create<T: Opaque>(
    out: *mut *mut T,
    make: impl FnOnce() -> Result<T>,
) -> StepwellStatus {
    report(|| {
        // SAFETY: the caller promises it.
        let out = unsafe { pointer::result("the place for the handle", out) }?;
        let out = out.write(std::ptr::null_mut());
        *out = Box::into_raw(Box::new(Tagged::new(make()?))).cast();
        Ok(())
    })
}

/// # Safety
/// Unless it is null, `handle` must be a handle of some type that is not freed during `'a`.
#[inline]
pub(crate) unsafe fn borrow<'a, T: Opaque>(handle: *const T) -> Result<&'a T> {
    // SAFETY: every handle starts with a tag.
    let tag = unsafe { pointer::slice(T::NAME, handle.cast::<[u8; 8]>(), 1) }?[0];
    ensure!(tag == T::TAG, Invalid, "{} is a handle of another type", T::NAME);
    // SAFETY: only `Tagged<T>` has this tag.
    Ok(unsafe { &(*handle.cast::<Tagged<T>>()).value })
}

/// Frees what [`create`] made, if `check` allows.
///
/// # Safety
/// As for [`borrow`], and `handle` must not be used afterwards.
pub(crate) unsafe fn free<T: Opaque>(handle: *mut T, check: fn(&T) -> Result) -> StepwellStatus {
    report(|| {
        if !handle.is_null() {
            // SAFETY: the caller promises it, and a handle with this tag came from a `Box`.
            unsafe {
                check(borrow(handle)?)?;
                drop(Box::from_raw(handle.cast::<Tagged<T>>()));
            }
        }
        Ok(())
    })
}

/// Takes what serves one call at a time. Waiting could be for a call that is waiting for us.
#[inline]
pub(crate) fn take_turn<'a, T>(name: &str, shared: &'a Mutex<T>) -> Result<MutexGuard<'a, T>> {
    match shared.try_lock() {
        Ok(guard) => Ok(guard),
        Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => bail!(Invalid, "{name} is in use by another call"),
    }
}
