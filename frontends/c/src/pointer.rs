//! Checks pointers from C as far as they can be checked. `what` names the argument in errors.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use stepwell::{Result, ensure, error};

/// `count` elements at `pointer`, which may be null if there are none.
#[inline]
pub(crate) fn array<T>(what: &str, pointer: *const T, count: usize) -> Result<NonNull<[T]>> {
    if count == 0 {
        return Ok(NonNull::slice_from_raw_parts(NonNull::dangling(), 0));
    }
    let start =
        NonNull::new(pointer.cast_mut()).ok_or_else(|| error!(Invalid, "{what} is null"))?;
    ensure!(start.is_aligned(), Invalid, "{what} is not aligned");
    let fits = count <= isize::MAX as usize / size_of::<T>();
    ensure!(fits, Invalid, "{what} cannot have {count} elements");
    Ok(NonNull::slice_from_raw_parts(start, count))
}

/// # Safety
/// Unless it is null, `pointer` must have `count` elements that nothing changes for `'a`.
#[inline]
pub(crate) unsafe fn slice<'a, T>(what: &str, pointer: *const T, count: usize) -> Result<&'a [T]> {
    // SAFETY: `array` has checked what the caller does not promise.
    Ok(unsafe { array(what, pointer, count)?.as_ref() })
}

/// # Safety
/// Unless it is null, `pointer` must be writable for `'a`, and not otherwise used.
#[inline]
pub(crate) unsafe fn result<'a, T>(what: &str, pointer: *mut T) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: as for `slice`, and the old contents need not be valid.
    Ok(unsafe { array(what, pointer, 1)?.cast().as_mut() })
}

/// # Safety
/// Unless it is null, `pointer` must be a string that ends in a zero and lasts for `'a`.
#[inline]
pub(crate) unsafe fn text<'a>(what: &str, pointer: *const c_char) -> Result<&'a str> {
    ensure!(!pointer.is_null(), Invalid, "{what} is null");
    // SAFETY: the caller promises it.
    unsafe { CStr::from_ptr(pointer) }.to_str().map_err(|_| error!(Invalid, "{what} is not UTF-8"))
}
