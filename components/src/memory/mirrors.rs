//! The copies of slots in an accelerator's memory.
//!
//! A slot's contents are the first `ahead` bytes of its mirror, and then the rest of its window.
//! Bytes cross only when the other side needs them. So state, a loop's values and the tensors
//! between two of the device's segments never leave it, and the window's pages stay untouched.

use std::sync::{Arc, Mutex, PoisonError};

use super::{Address, Memory, Slot, Window, outside};
use crate::accelerator::{Accelerator, Delivery, DeviceBuffer, DeviceTensor, Span};
use crate::program::Site;
use crate::{Buffer, Result, ensure, error};

/// What a plan does with one slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotUse {
    /// The slot.
    pub slot: Slot,
    /// How many of its first bytes must be as they were. If none, all that it held is lost.
    pub kept: usize,
    /// How many of its first bytes the plan may write.
    pub written: usize,
}

#[derive(Default)]
struct Mirror {
    owned: Option<Arc<dyn DeviceBuffer>>,
    /// A caller's memory, which stands in for that.
    lent: Option<Span>,
    /// How many of the slot's first bytes it has.
    current: usize,
    /// How many of those the window lacks. The window has that many, in memory that is the table's
    /// own or lent to it exclusively.
    ahead: usize,
}

impl Mirror {
    fn span(&self) -> Span {
        self.lent.or_else(|| Some(self.owned.as_ref()?.span())).unwrap_or_default()
    }
}

pub(super) struct Mirrors {
    accelerator: Arc<dyn Accelerator>,
    slots: Vec<Mirror>,
    /// What shared borrows of the table have downloaded, until the next change.
    copies: Mutex<Vec<(Address, Buffer)>>,
}

impl Mirrors {
    fn change(&mut self, slot: Slot) -> &mut Mirror {
        self.copies.get_mut().unwrap_or_else(PoisonError::into_inner).clear();
        &mut self.slots[slot.index()]
    }

    /// Notes that the window of `slot` shows other memory, or with `frees` has lost its own.
    pub(super) fn forget(&mut self, slot: Slot, frees: bool) {
        let mirror = self.change(slot);
        *mirror = Mirror { owned: mirror.owned.take().filter(|_| !frees), ..Mirror::default() };
    }

    pub(super) fn swap(&mut self, a: Slot, b: Slot) {
        self.change(a);
        self.slots.swap(a.index(), b.index());
    }

    /// The part of `address` that only the device has.
    fn missing(&self, address: Address) -> Option<Span> {
        let mirror = self.slots.get(address.slot.index())?;
        let bytes = mirror.ahead.saturating_sub(address.offset).min(address.bytes);
        (bytes > 0).then(|| Span { pointer: mirror.span().pointer + address.offset as u64, bytes })
    }

    /// The contents of `address`, given what its `window` holds there.
    pub(super) fn read<'a>(&'a self, address: Address, window: &'a [u8]) -> Result<&'a [u8]> {
        let Some(missing) = self.missing(address) else { return Ok(window) };
        let mut copies = self.copies.lock().unwrap_or_else(PoisonError::into_inner);
        let position = copies.iter().position(|(copied, _)| *copied == address);
        if position.is_none() {
            let mut copy = Buffer::zeroed(address.bytes)?;
            let (head, rest) = copy.split_at_mut(missing.bytes);
            // SAFETY: the span is within the mirror.
            unsafe { self.accelerator.download(missing.pointer, head)? };
            rest.copy_from_slice(&window[missing.bytes..]);
            copies.push((address, copy));
        }
        let copy: *const [u8] = &*copies[position.unwrap_or(copies.len() - 1)].1;
        // SAFETY: a buffer's bytes do not move with it, and only `&mut self` drops a copy.
        Ok(unsafe { &*copy })
    }
}

impl Drop for Mirrors {
    /// Constants belong to no stream, so they must outlive the work that reads them.
    fn drop(&mut self) {
        self.accelerator.recover();
    }
}

impl Memory {
    /// Gives each slot a mirror on `accelerator`, which is allocated on first need.
    pub fn mirror_on(&mut self, accelerator: Arc<dyn Accelerator>) {
        let slots = self.windows.iter().map(|_| Mirror::default()).collect();
        self.mirrors = Some(Box::new(Mirrors { accelerator, slots, copies: Mutex::default() }));
    }

    /// The accelerator that the slots are mirrored on.
    #[inline]
    pub fn accelerator(&self) -> Option<&Arc<dyn Accelerator>> {
        Some(&self.mirrors.as_ref()?.accelerator)
    }

    /// Whether `slot` shows a constant, which goes to the device when a task is first recorded.
    pub fn is_constant(&self, slot: Slot) -> bool {
        self.backings.get(slot.index()).is_some_and(|backing| backing.constant.is_some())
    }

    /// Makes `slot` show a caller's memory on the device: an input, or else room for an output.
    pub fn lend_on_device(
        &mut self,
        slot: Slot,
        tensor: DeviceTensor<'_>,
        is_input: bool,
    ) -> Result {
        ensure!(self.mirrors.is_some(), Invalid, "the session does not run on an accelerator");
        let span = tensor.span();
        if self.backings[slot.index()].owned.len() < span.bytes {
            self.reallocate(slot, span.bytes, 0)?;
        }
        let window = Window::exclusive(&mut self.backings[slot.index()].owned[..span.bytes]);
        let (filled, writable) = if is_input { (span.bytes, 0) } else { (0, span.bytes) };
        self.begin_loan(slot, Window { writable, ..window });
        if let Some(mirror) = self.mirrors.as_mut().map(|mirrors| mirrors.change(slot)) {
            (mirror.lent, mirror.current, mirror.ahead) = (Some(span), filled, filled);
        }
        Ok(())
    }

    /// Brings to `site` what a plan will read there, and notes what it will write.
    pub fn stage(&mut self, site: Site, SlotUse { slot, kept, written }: SlotUse) -> Result {
        let is_writable = self.writable(&Address::start_of(slot, written)).is_some();
        ensure!(is_writable, Invalid, "{slot:?} has no room for {written} bytes");
        match site {
            Site::Host if kept > 0 => self.bring_home(slot)?,
            Site::Host => {}
            Site::Device => self.send(slot, kept, kept.max(written))?,
        }
        let Some(mirrors) = self.mirrors.as_mut().filter(|_| written > 0) else { return Ok(()) };
        let mirror = mirrors.change(slot);
        (mirror.current, mirror.ahead) = match site {
            Site::Host => (0, 0),
            Site::Device if kept == 0 => (written, written),
            Site::Device => (mirror.current.max(written), mirror.ahead.max(written)),
        };
        Ok(())
    }

    /// Makes the window of `slot` hold all of its contents.
    pub fn bring_home(&mut self, slot: Slot) -> Result {
        let Some(mirrors) = &mut self.mirrors else { return Ok(()) };
        let Some(missing) = mirrors.missing(Address::start_of(slot, usize::MAX)) else {
            return Ok(());
        };
        let base = self.windows[slot.index()].base;
        // SAFETY: the span is within the mirror, the window can take it as `ahead` says, and `self`
        // is borrowed exclusively.
        unsafe {
            let window = std::slice::from_raw_parts_mut(base, missing.bytes);
            mirrors.accelerator.download(missing.pointer, window)?;
        }
        mirrors.change(slot).ahead = 0;
        Ok(())
    }

    /// Puts the first `bytes` of `slot` where the caller looks: in the memory that it lent on the
    /// device, or else on the host.
    pub fn deliver(&mut self, slot: Slot, bytes: usize) -> Result {
        match self.mirrors.as_ref().and_then(|mirrors| mirrors.slots[slot.index()].lent) {
            Some(_) => self.send(slot, bytes, bytes),
            None => self.bring_home(slot),
        }
    }

    /// Makes the mirror of `slot` hold its first `bytes`, and have `room`.
    fn send(&mut self, slot: Slot, bytes: usize, room: usize) -> Result {
        let whole = Address::start_of(slot, room);
        let window = self.readable(&whole).ok_or_else(|| outside(whole))?;
        let old = self.mirror_span(slot).bytes;
        if old < room {
            self.bring_home(slot)?;
        }
        let capacity = self.capacity(slot);
        let Some(mirrors) = &mut self.mirrors else { return Ok(()) };
        if old < room {
            mirrors.forget(slot, true);
            // A caller's inputs may grow a little with each step.
            let roomy = mirrors.accelerator.allocate(capacity.max(old + old / 2));
            let buffer = roomy.or_else(|_| mirrors.accelerator.allocate(room))?;
            mirrors.slots[slot.index()].owned = Some(buffer);
        }
        let mirror = &mut mirrors.slots[slot.index()];
        if mirror.current < bytes {
            let target = mirror.span().pointer + mirror.current as u64;
            // SAFETY: the window is live, and the mirror has room. If it is a caller's input, all
            // of it is current.
            unsafe { mirrors.accelerator.upload(&(&*window)[mirror.current..bytes], target)? };
            mirror.current = bytes;
        }
        Ok(())
    }

    /// Where the mirror of `slot` is. It is empty until a plan on the device has used the slot.
    pub fn mirror_span(&self, slot: Slot) -> Span {
        let mirror = self.mirrors.as_ref().and_then(|mirrors| mirrors.slots.get(slot.index()));
        mirror.map(Mirror::span).unwrap_or_default()
    }

    /// Where an operand of a task is on the device.
    pub(crate) fn locate(&mut self, address: Address, is_written: bool) -> Result<Span> {
        if address.bytes == 0 {
            return Ok(Span::default());
        }
        let is_allowed = match is_written {
            true => self.writable(&address).is_some(),
            false => self.readable(&address).is_some(),
        };
        let mirrors =
            self.mirrors.as_mut().filter(|_| is_allowed).ok_or_else(|| outside(address))?;
        let mirror = &mut mirrors.slots[address.slot.index()];
        if let (Some(constant), None) =
            (&self.backings[address.slot.index()].constant, &mirror.owned)
        {
            mirror.owned = Some(mirrors.accelerator.constant(constant)?);
        }
        let (Span { pointer, bytes }, Address { offset, .. }) = (mirror.span(), address);
        let span = Span { pointer: pointer + offset as u64, bytes: address.bytes };
        (address.end() <= bytes)
            .then_some(span)
            .ok_or_else(|| error!(Invalid, "{address} is not on the device"))
    }

    /// If only the device has the bytes at `address`, starts copying them without waiting for it.
    pub fn snapshot(&self, address: Address) -> Result<Option<Delivery>> {
        let Some(mirrors) = &self.mirrors else { return Ok(None) };
        let missing = mirrors.missing(address).filter(|missing| missing.bytes == address.bytes);
        // SAFETY: the span is within the mirror.
        missing.map(|missing| unsafe { mirrors.accelerator.snapshot(missing) }).transpose()
    }

    /// Readies the windows for the host to read `from` and to write part of `to`.
    #[cold]
    pub(super) fn claim(&mut self, from: Slot, to: Address) -> Result {
        self.bring_home(from)?;
        self.writable(&to).ok_or_else(|| outside(to))?;
        self.stage(Site::Host, SlotUse { slot: to.slot, kept: to.end(), written: to.end() })
    }
}
