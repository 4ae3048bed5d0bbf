//! Devices whose memory the host cannot address.
//!
//! Their tasks run nothing: each adds commands to a [`Recorder`], and the device runs those in
//! order while the step goes on. The [memory table](crate::memory::Memory) copies a slot across
//! only when the other side reads it.
#![expect(unsafe_code, reason = "a device's addresses and streams are plain numbers")]

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use crate::entities::Origin;
use crate::layout::extent;
use crate::{Buffer, DType, Layout, Result, Tensor, byte_size, ensure};

/// A range of an accelerator's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// The address of its first byte.
    pub pointer: u64,
    /// Its length.
    pub bytes: usize,
}

impl Span {
    /// Whether the two share a byte.
    pub fn overlaps(self, other: Self) -> bool {
        let end = |span: Self| span.pointer.saturating_add(span.bytes as u64);
        self.pointer.max(other.pointer) < end(self).min(end(other))
    }
}

/// Memory on an accelerator. Dropping it frees it, after the work that has been launched.
pub trait DeviceBuffer: Send + Sync {
    /// Where it is.
    fn span(&self) -> Span;
}

/// What has been launched since the device was last waited for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pending {
    /// Nothing.
    #[default]
    Nothing,
    /// Work that fails only if the device does.
    Work,
    /// Kernels that may reject their data, as for an index out of range.
    Checks,
}

/// Waits for a copy that is under way, on any thread, and gives its bytes.
pub type Delivery = Box<dyn FnOnce() -> Result<Buffer> + Send>;

/// Takes the commands of one launch. A device's tasks downcast it to the device's own type.
pub trait Recorder: Any {
    /// Attributes the commands that follow to a kernel.
    fn begin_kernel(&mut self, id: u64, origin: &Origin);

    /// Starts the next of some branches that may run side by side.
    fn branch(&mut self);

    /// Makes what follows wait for those branches.
    fn join(&mut self);
}

/// What the engine says about a launch besides its commands.
#[derive(Clone, Copy, Debug)]
pub struct Submission<'a> {
    /// Launches with equal keys have equal commands, so the device may replay them.
    pub key: Option<&'a [u64]>,
    /// Whether to wait for it, and give the time that it took on the device.
    pub is_timed: bool,
}

/// What the device says about a launch.
#[derive(Clone, Copy, Debug)]
pub struct Launched {
    /// Whether it was given as one piece that the device had kept, as opposed to kernel by kernel.
    pub is_replayed: bool,
    /// The time that it took, if it was timed.
    pub elapsed: Option<Duration>,
}

/// One session's stream on an accelerator. Everything that it is given happens in order.
///
/// Once a kernel has failed, each call that waits reports that, until [`recover`](Self::recover).
pub trait Accelerator: Send + Sync {
    /// Allocates `bytes`, with arbitrary contents.
    fn allocate(&self, bytes: usize) -> Result<Arc<dyn DeviceBuffer>>;

    /// The device's copy of a constant, which sessions share.
    fn constant(&self, tensor: &Arc<Tensor>) -> Result<Arc<dyn DeviceBuffer>>;

    /// Copies `from`, which is free again on return, to the device.
    ///
    /// # Safety
    /// `to` must point to as many writable bytes of this device.
    unsafe fn upload(&self, from: &[u8], to: u64) -> Result;

    /// Fills `to` from the device, and so waits for it.
    ///
    /// # Safety
    /// `from` must point to as many bytes of this device.
    unsafe fn download(&self, from: u64, to: &mut [u8]) -> Result;

    /// Starts a copy of what `from` holds at this point of the stream, without waiting.
    ///
    /// # Safety
    /// `from` must be memory of this device.
    unsafe fn snapshot(&self, from: Span) -> Result<Delivery>;

    /// Launches the commands that `record` gives, which it need not call for a key that it knows.
    ///
    /// # Safety
    /// The memory that was recorded under this key must be where it was then.
    unsafe fn launch(
        &self,
        submission: Submission<'_>,
        record: &mut dyn FnMut(&mut dyn Recorder) -> Result,
    ) -> Result<Launched>;

    /// What has not been waited for.
    fn pending(&self) -> Pending;

    /// Waits for everything that has been launched.
    fn wait(&self) -> Result;

    /// Waits, and forgets a kernel's failure.
    fn recover(&self);

    /// The stream that the work goes to.
    fn stream(&self) -> RawStream;
}

/// What an accelerator's task is given.
pub struct Recording<'a> {
    /// Its inputs. One that it overwrites in place is the same as the first output.
    pub reads: &'a [Span],
    /// Its outputs, then its workspace.
    pub writes: &'a [Span],
    /// Where its commands go.
    pub recorder: &'a mut dyn Recorder,
}

/// The handle of an accelerator's stream, such as a `cudaStream_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawStream(usize);

impl RawStream {
    /// Wraps a handle.
    ///
    /// # Safety
    /// It must be a stream of the device that it is used with, and outlive the sessions that use
    /// it.
    pub unsafe fn new(handle: usize) -> Self {
        Self(handle)
    }

    /// The handle.
    pub fn handle(self) -> usize {
        self.0
    }
}

/// A caller's tensor in an accelerator's memory.
#[derive(Clone, Copy, Debug)]
pub struct DeviceTensor<'a> {
    dtype: DType,
    shape: &'a [usize],
    strides: &'a [usize],
    span: Span,
}

impl<'a> DeviceTensor<'a> {
    /// Describes the elements at `pointer`, which lie `strides` apart. No strides mean row-major.
    ///
    /// # Safety
    /// They must be on the device of the session that they are given to, and stay allocated until
    /// its stream has run the step. As an output they must be writable.
    pub unsafe fn new(
        dtype: DType,
        shape: &'a [usize],
        strides: &'a [usize],
        pointer: u64,
    ) -> Result<Self> {
        byte_size(dtype, shape)?;
        let fits = strides.is_empty() || strides.len() == shape.len();
        ensure!(fits, Invalid, "strides {strides:?} do not fit shape {shape:?}");
        let is_aligned = pointer.is_multiple_of(dtype.size() as u64);
        ensure!(is_aligned, Invalid, "the data is not aligned for {dtype}");
        let bytes = extent(shape, strides).saturating_mul(dtype.size());
        Ok(Self { dtype, shape, strides, span: Span { pointer, bytes } })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// How the elements lie.
    pub fn layout(&self) -> Layout {
        match self.strides {
            [] => Layout::DENSE,
            strides => Layout::strided(self.shape, strides),
        }
    }

    /// The memory from the first element to the last.
    pub fn span(&self) -> Span {
        self.span
    }
}
