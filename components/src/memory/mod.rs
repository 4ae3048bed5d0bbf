//! The table of bases that every [`Address`] is relative to.
//!
//! Plans name memory by slot and offset. Binding a caller's buffer, swapping carried state or
//! growing the arena changes one row here, and every plan stays valid.
//!
//! Invariant: the window of a writable slot overlaps no other slot's window.
#![expect(unsafe_code, reason = "slots hold raw windows, so that tasks can borrow several at once")]

mod mirrors;

use std::fmt;
use std::sync::Arc;

use bevy_ecs::component::Component;

use self::mirrors::Mirrors;
pub use self::mirrors::SlotUse;
use crate::device::DeviceRuntime;
use crate::{Buffer, Result, Tensor, ensure, error};

/// A row of the [`Memory`] table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(pub u32);

impl Slot {
    /// The slot of the host's arena, which holds the tensors that live within one segment.
    pub const ARENA: Self = Self(0);

    /// The arena of the session's device, if that is not the host.
    pub const DEVICE_ARENA: Self = Self(1);

    /// Stands, among a task's operands, for an input whose memory the first output takes over.
    pub const OVERWRITTEN: Self = Self(u32::MAX);

    #[inline]
    fn index(self) -> usize {
        self.0 as usize
    }
}

/// Where a tensor's elements are. It is checked against the table on every use.
#[derive(Component, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Address {
    /// The buffer.
    pub slot: Slot,
    /// Bytes from the buffer's start to the first element.
    pub offset: usize,
    /// Bytes from the first element to the end of the last.
    pub bytes: usize,
}

impl Address {
    /// The first `bytes` of `slot`.
    #[inline]
    pub fn start_of(slot: Slot, bytes: usize) -> Self {
        Self { slot, offset: 0, bytes }
    }

    /// The `bytes` that start `offset` bytes into this address.
    #[inline]
    pub fn part(self, offset: usize, bytes: usize) -> Self {
        Self { slot: self.slot, offset: self.offset.saturating_add(offset), bytes }
    }

    /// The offset one past the last byte.
    #[inline]
    pub fn end(&self) -> usize {
        self.offset.saturating_add(self.bytes)
    }

    /// Whether the two share a byte.
    #[inline]
    pub fn overlaps(&self, other: &Self) -> bool {
        self.slot == other.slot && self.offset.max(other.offset) < self.end().min(other.end())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.slot {
            Slot::OVERWRITTEN => return f.write_str("in place"),
            Slot::ARENA => f.write_str("arena")?,
            Slot::DEVICE_ARENA => f.write_str("device")?,
            Slot(slot) => write!(f, "slot{slot}")?,
        }
        write!(f, "[{}..{}]", self.offset, self.end())
    }
}

#[derive(Clone, Copy)]
struct Window {
    base: *mut u8,
    readable: usize,
    writable: usize,
}

impl Window {
    fn shared(bytes: &[u8]) -> Self {
        Self { base: bytes.as_ptr().cast_mut(), readable: bytes.len(), writable: 0 }
    }

    fn exclusive(bytes: &mut [u8]) -> Self {
        Self { readable: bytes.len(), writable: bytes.len(), base: bytes.as_mut_ptr() }
    }
}

#[derive(Default)]
struct Backing {
    owned: Buffer,
    constant: Option<Arc<Tensor>>,
    lent: bool,
}

impl Backing {
    fn window(&mut self) -> Window {
        match &self.constant {
            Some(constant) => Window::shared(constant.bytes()),
            None => Window::exclusive(&mut self.owned),
        }
    }
}

/// The buffers of one session.
pub struct Memory {
    windows: Vec<Window>,
    backings: Vec<Backing>,
    loans: Vec<Slot>,
    mirrors: Option<Box<Mirrors>>,
    /// The host's, then the device's if there is one.
    runtimes: Vec<Arc<dyn DeviceRuntime>>,
    limit: usize,
    allocated: usize,
    moved: usize,
}

// SAFETY: windows point into buffers that `Memory` owns or has borrowed, as a `Vec<u8>`, `&[u8]`
// or `&mut [u8]` would, and every write through one needs `&mut Memory`.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// A table of empty slots in host memory.
    pub fn new(slots: usize) -> Self {
        let mut backings: Vec<Backing> = (0..slots).map(|_| Backing::default()).collect();
        let windows = backings.iter_mut().map(Backing::window).collect();
        let (loans, mirrors, runtimes) = (Vec::new(), None, Vec::new());
        Self {
            windows,
            backings,
            loans,
            mirrors,
            runtimes,
            limit: usize::MAX,
            allocated: 0,
            moved: 0,
        }
    }

    /// A table of empty slots that allocates at most `limit` bytes. They come from the first of
    /// `runtimes`, except that the device's arena comes from the last.
    pub fn on_devices(slots: usize, runtimes: Vec<Arc<dyn DeviceRuntime>>, limit: usize) -> Self {
        Self { runtimes, limit, ..Self::new(slots) }
    }

    /// Makes `slot` show a constant, read-only.
    pub fn share(&mut self, slot: Slot, constant: Arc<Tensor>) {
        self.backings[slot.index()].constant = Some(constant);
        self.refresh(slot);
    }

    /// Makes `slot` show a caller's memory, read-only.
    ///
    /// # Safety
    /// Once the borrow of `bytes` ends, [`end_loans`](Self::end_loans) must be called before
    /// anything reads or writes through this table.
    #[inline]
    pub unsafe fn lend(&mut self, slot: Slot, bytes: &[u8]) {
        self.begin_loan(slot, Window::shared(bytes));
    }

    /// Makes `slot` show a caller's memory, writable.
    ///
    /// # Safety
    /// As for [`lend`](Self::lend).
    #[inline]
    pub unsafe fn lend_mut(&mut self, slot: Slot, bytes: &mut [u8]) {
        self.begin_loan(slot, Window::exclusive(bytes));
    }

    #[inline]
    fn begin_loan(&mut self, slot: Slot, window: Window) {
        self.loans.push(slot);
        self.backings[slot.index()].lent = true;
        self.show(slot, window);
    }

    /// Makes every lent slot show its own buffer again.
    #[inline]
    pub fn end_loans(&mut self) {
        while let Some(slot) = self.loans.pop() {
            self.refresh(slot);
        }
    }

    /// Whether `slot` shows a caller's memory.
    #[inline]
    pub fn is_lent(&self, slot: Slot) -> bool {
        self.backings[slot.index()].lent
    }

    #[inline]
    fn refresh(&mut self, slot: Slot) {
        let backing = &mut self.backings[slot.index()];
        backing.lent = false;
        let window = backing.window();
        self.show(slot, window);
    }

    #[inline]
    fn show(&mut self, slot: Slot, window: Window) {
        self.windows[slot.index()] = window;
        if let Some(mirrors) = &mut self.mirrors {
            mirrors.forget(slot, false);
        }
    }

    /// The bytes that `slot` shows.
    #[inline]
    pub fn capacity(&self, slot: Slot) -> usize {
        self.windows[slot.index()].readable
    }

    /// The bytes that all slots own.
    pub fn allocated(&self) -> usize {
        self.allocated
    }

    /// The bytes copied so far to keep the contents of slots that grew.
    pub fn moved(&self) -> usize {
        self.moved
    }

    /// Gives `slot` a new buffer of `bytes` that starts with the first `keep` bytes of the old.
    /// On failure those bytes are still there.
    pub fn reallocate(&mut self, slot: Slot, bytes: usize, keep: usize) -> Result {
        let keep = keep.min(bytes).min(self.backings[slot.index()].owned.len());
        let total =
            (self.allocated - self.backings[slot.index()].owned.len()).saturating_add(bytes);
        let limit = self.limit;
        ensure!(total <= limit, OutOfMemory, "{total} bytes are needed, over the limit of {limit}");
        if keep == 0 {
            // Freeing first keeps the peak at the larger of the two sizes.
            self.replace(slot, Buffer::default());
        }
        self.bring_home(slot)?;
        let runtime =
            if slot == Slot::DEVICE_ARENA { self.runtimes.last() } else { self.runtimes.first() };
        let mut buffer = match runtime {
            Some(runtime) => runtime.allocate(bytes)?,
            None => Buffer::zeroed(bytes)?,
        };
        buffer[..keep].copy_from_slice(&self.backings[slot.index()].owned[..keep]);
        self.moved += keep;
        self.replace(slot, buffer);
        Ok(())
    }

    /// The bytes that are left within the limit.
    pub fn spare(&self) -> usize {
        self.limit.saturating_sub(self.allocated)
    }

    /// The most bytes that `slot` could grow to within the limit.
    pub fn headroom(&self, slot: Slot) -> usize {
        self.limit.saturating_sub(self.allocated - self.backings[slot.index()].owned.len())
    }

    /// Puts `buffer` in `slot`, and returns the one that it owned, without what only an accelerator
    /// had: see [`bring_home`](Self::bring_home).
    pub fn replace(&mut self, slot: Slot, buffer: Buffer) -> Buffer {
        self.allocated += buffer.len();
        let old = std::mem::replace(&mut self.backings[slot.index()].owned, buffer);
        self.allocated -= old.len();
        self.refresh(slot);
        if let Some(mirrors) = &mut self.mirrors {
            mirrors.forget(slot, true);
        }
        old
    }

    /// Exchanges the buffers of two slots. Panics if either is lent.
    #[inline]
    pub fn swap(&mut self, a: Slot, b: Slot) {
        assert!(!self.is_lent(a) && !self.is_lent(b), "a caller's memory cannot change slots");
        self.backings.swap(a.index(), b.index());
        self.windows.swap(a.index(), b.index());
        if let Some(mirrors) = &mut self.mirrors {
            mirrors.swap(a, b);
        }
    }

    /// The bytes at `address`. If only an accelerator has them, this waits for a copy.
    #[inline]
    pub fn read(&self, address: Address) -> Result<&[u8]> {
        let bytes = self.readable(&address).ok_or_else(|| outside(address))?;
        // SAFETY: the range is inside a live window, and writes need `&mut self`.
        let window = unsafe { &*bytes };
        self.mirrors.as_ref().map_or(Ok(window), |mirrors| mirrors.read(address, window))
    }

    /// The writable bytes at `address`.
    #[inline]
    pub fn write(&mut self, address: Address) -> Result<&mut [u8]> {
        if self.mirrors.is_some() {
            self.claim(address.slot, address)?;
        }
        let bytes = self.writable(&address).ok_or_else(|| outside(address))?;
        // SAFETY: the range is inside a live, writable window, and `self` is borrowed exclusively.
        Ok(unsafe { &mut *bytes })
    }

    /// The bytes at `from` and the writable bytes at `to`, which must not overlap.
    #[inline]
    pub fn read_and_write(&mut self, from: Address, to: Address) -> Result<(&[u8], &mut [u8])> {
        if self.mirrors.is_some() {
            self.claim(from.slot, to)?;
        }
        let source = self.readable(&from).ok_or_else(|| outside(from))?;
        let target =
            self.writable(&to).filter(|_| !from.overlaps(&to)).ok_or_else(|| outside(to))?;
        // SAFETY: both ranges are inside live windows. They are disjoint: within one slot by the
        // check above, and across slots by the module's invariant.
        Ok(unsafe { (&*source, &mut *target) })
    }

    #[inline(always)]
    pub(crate) fn readable(&self, address: &Address) -> Option<*const [u8]> {
        let window = self.windows.get(address.slot.index())?;
        range_in(window.base, window.readable, address).map(<*mut [u8]>::cast_const)
    }

    #[inline(always)]
    pub(crate) fn writable(&self, address: &Address) -> Option<*mut [u8]> {
        let window = self.windows.get(address.slot.index())?;
        range_in(window.base, window.writable, address)
    }
}

#[inline(always)]
fn range_in(base: *mut u8, length: usize, address: &Address) -> Option<*mut [u8]> {
    let fits = address.offset.checked_add(address.bytes)? <= length;
    fits.then(|| {
        std::ptr::slice_from_raw_parts_mut(base.wrapping_add(address.offset), address.bytes)
    })
}

#[cold]
fn outside(address: Address) -> crate::Error {
    error!(Invalid, "{address:?} is outside the memory that it may use")
}
