//! Copies between the host and the device, through pinned memory.
//!
//! Uploads fill its two halves in turn, and wait only when they catch up with the stream.

use std::sync::Arc;

use stepwell_components::{ALIGNMENT, Result};

use crate::driver::{Context, Event, Pinned, Stream};

const HALF: usize = 1 << 20;

pub(super) struct Staging {
    memory: Pinned,
    /// For each half, the point after which the stream no longer reads it.
    released: [Event; 2],
    half: usize,
    used: usize,
}

impl Staging {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        let released = [Event::new(context)?, Event::new(context)?];
        Ok(Self { memory: Pinned::new(context, 2 * HALF)?, released, half: 0, used: 0 })
    }

    /// `bytes` of the memory, at most a half, that the stream does not use.
    fn take(&mut self, stream: &Stream, bytes: usize) -> Result<&mut [u8]> {
        if self.used + bytes > HALF {
            stream.mark(&self.released[self.half])?;
            self.released[1 - self.half].wait()?;
            (self.half, self.used) = (1 - self.half, 0);
        }
        let start = self.half * HALF + self.used;
        self.used += bytes.next_multiple_of(ALIGNMENT);
        // SAFETY: the range is within the memory, and every copy that used it has ended.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.memory.pointer().add(start), bytes) })
    }

    /// # Safety
    /// `to` must point to as many writable bytes.
    pub(super) unsafe fn upload(&mut self, stream: &Stream, from: &[u8], to: u64) -> Result {
        for (part, to) in from.chunks(HALF).zip((to..).step_by(HALF)) {
            let staged = self.take(stream, part.len())?;
            staged.copy_from_slice(part);
            // SAFETY: `take` does not hand the range out again until the stream is past this copy.
            unsafe { stream.upload(staged, to)? };
        }
        Ok(())
    }

    /// # Safety
    /// `from` must point to as many bytes.
    pub(super) unsafe fn download(&mut self, stream: &Stream, from: u64, to: &mut [u8]) -> Result {
        for (part, from) in to.chunks_mut(HALF).zip((from..).step_by(HALF)) {
            let staged = self.take(stream, part.len())?;
            // SAFETY: the caller promises the same.
            unsafe { stream.download(from, staged)? };
            part.copy_from_slice(staged);
            self.used = 0;
        }
        Ok(())
    }
}
