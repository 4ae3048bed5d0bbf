//! Large buffers that are cut, one after another, from a region of huge pages.
//!
//! Filling a huge page is several times faster than faulting in its small ones, and reading it
//! needs fewer translations. Most weights are smaller than one, so they must share. Each buffer
//! still owns its own small pages, and gives them back when it is dropped.
#![expect(unsafe_code, reason = "maps and unmaps memory")]

use std::sync::Mutex;

/// The address space that is reserved at a time. Only what is written takes memory.
const REGION: usize = 256 << 20;

/// Zeroed pages of an anonymous mapping, owned exclusively.
pub(crate) struct Pages(*mut [u8]);

// SAFETY: it owns its bytes, as a `Box<[u8]>` would.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// At least `bytes`, unless the system has no such pages or another thread is taking some.
    pub(crate) fn take(bytes: usize) -> Option<Self> {
        static UNUSED: Mutex<Option<Pages>> = Mutex::new(None);
        // SAFETY: the call has no precondition.
        let page = usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).ok()?;
        let bytes = bytes.checked_next_multiple_of(page)?;
        // Never waiting also keeps a child safe that was forked while the lock was held.
        let mut unused = UNUSED.try_lock().ok()?;
        if unused.as_ref().is_none_or(|unused| unused.0.len() < bytes) {
            *unused = Some(Self::map(bytes.max(REGION))?);
        }
        let unused = unused.as_mut()?;
        let (first, rest) = (unused.0.cast::<u8>(), unused.0.len() - bytes);
        unused.0 = std::ptr::slice_from_raw_parts_mut(first.wrapping_add(bytes), rest);
        Some(Self(std::ptr::slice_from_raw_parts_mut(first, bytes)))
    }

    fn map(bytes: usize) -> Option<Self> {
        let (access, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new mapping disturbs nothing, and the advice changes no byte of it.
        unsafe {
            let first = libc::mmap(std::ptr::null_mut(), bytes, access, kind, -1, 0);
            (first != libc::MAP_FAILED).then(|| {
                libc::madvise(first, bytes, libc::MADV_HUGEPAGE);
                Self(std::ptr::slice_from_raw_parts_mut(first.cast(), bytes))
            })
        }
    }

    pub(crate) fn as_mut_ptr(&mut self) -> *mut u8 {
        self.0.cast()
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: these are whole pages that nothing else owns.
        unsafe { libc::munmap(self.0.cast(), self.0.len()) };
    }
}
