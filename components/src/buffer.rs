//! Owned, aligned host memory.

use std::fmt;
use std::ops::{Deref, DerefMut};

use crate::{Result, error};

/// The alignment of every buffer and of every tensor in the arena: one cache line.
pub const ALIGNMENT: usize = 64;

/// Zero-initialised bytes, aligned to [`ALIGNMENT`].
///
/// It over-allocates instead of asking the allocator for alignment, because only then do large
/// buffers come as untouched pages that cost nothing until they are written.
#[derive(Default)]
pub struct Buffer {
    // A `Vec`, since moving a `Box` would invalidate the pointers that `Memory` keeps into it.
    storage: Vec<u8>,
    start: usize,
}

#[repr(align(64))]
struct Aligned([u8; 0]);

impl Buffer {
    /// Allocates `bytes` zeros, or fails if the allocator cannot.
    pub fn zeroed(bytes: usize) -> Result<Self> {
        if bytes == 0 {
            return Ok(Self::default());
        }
        let mut storage = bytemuck::try_zeroed_vec::<u8>(bytes.saturating_add(ALIGNMENT - 1))
            .map_err(|()| error!(OutOfMemory, "cannot allocate {bytes} bytes"))?;
        let start = storage.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        storage.truncate(start + bytes);
        Ok(Self { storage, start })
    }

    /// Allocates a copy of `bytes`.
    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::zeroed(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        if self.storage.is_empty() {
            let empty: &'static Aligned = &Aligned([]);
            return &empty.0;
        }
        &self.storage[self.start..]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        if self.storage.is_empty() {
            // A zero-sized box allocates nothing, and still has its type's alignment.
            return &mut Box::leak(Box::new(Aligned([]))).0;
        }
        &mut self.storage[self.start..]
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
