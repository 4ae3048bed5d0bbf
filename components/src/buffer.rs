//! Owned, aligned host memory.
#![expect(unsafe_code, reason = "the bytes may be a vector's or a mapping's")]

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::{slice_from_raw_parts_mut, without_provenance_mut};

use crate::{Result, ensure, error, machine_bytes};

/// The alignment of every buffer and of every tensor in the arena: one cache line.
pub const ALIGNMENT: usize = 64;

/// Zero-initialised bytes, aligned to [`ALIGNMENT`].
pub struct Buffer {
    /// Aligned, and inside what `owner` keeps alive.
    bytes: *mut [u8],
    #[expect(dead_code, reason = "it is only dropped")]
    owner: Owner,
}

#[expect(dead_code, reason = "as above")]
enum Owner {
    Heap(Vec<u8>),
    #[cfg(all(target_os = "linux", not(miri)))]
    Pages(crate::pages::Pages),
}

// SAFETY: it owns its bytes, as a `Vec<u8>` would.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Allocates `bytes` zeros, or fails if the allocator cannot.
    pub fn zeroed(bytes: usize) -> Result<Self> {
        if bytes == 0 {
            return Ok(Self::default());
        }
        check_size(bytes)?;
        // It over-allocates instead of asking for alignment, because only then do large buffers
        // come as untouched pages that cost nothing until they are written.
        let mut storage = bytemuck::try_zeroed_vec::<u8>(bytes.saturating_add(ALIGNMENT - 1))
            .map_err(|()| error!(OutOfMemory, "cannot allocate {bytes} bytes"))?;
        let first = storage.as_mut_ptr().map_addr(|address| address.next_multiple_of(ALIGNMENT));
        Ok(Self { bytes: slice_from_raw_parts_mut(first, bytes), owner: Owner::Heap(storage) })
    }

    /// As [`zeroed`](Self::zeroed), for weights and arenas. On Linux a large one lies in huge
    /// pages, right after the last, and costs a system call to free.
    pub fn lasting(bytes: usize) -> Result<Self> {
        check_size(bytes)?;
        #[cfg(all(target_os = "linux", not(miri)))]
        if let Some(mut pages) =
            (bytes >= 64 << 10).then(|| crate::pages::Pages::take(bytes)).flatten()
        {
            let bytes = slice_from_raw_parts_mut(pages.as_mut_ptr(), bytes);
            return Ok(Self { bytes, owner: Owner::Pages(pages) });
        }
        Self::zeroed(bytes)
    }

    /// Allocates a copy of `bytes`.
    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::zeroed(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }
}

fn check_size(bytes: usize) -> Result {
    let most = machine_bytes();
    ensure!(bytes <= most, OutOfMemory, "cannot allocate {bytes} bytes: there are only {most}");
    Ok(())
}

impl Default for Buffer {
    fn default() -> Self {
        let bytes = slice_from_raw_parts_mut(without_provenance_mut(ALIGNMENT), 0);
        Self { bytes, owner: Owner::Heap(Vec::new()) }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the owner keeps the bytes alive, and only `self` reaches them.
        unsafe { &*self.bytes }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { &mut *self.bytes }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        Self::copy_of(self).expect("out of memory while cloning a buffer")
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len())
    }
}
