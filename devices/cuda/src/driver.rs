//! The driver's context, and the handles that belong to it.
//!
//! Every call but a drop needs the context to have been [entered](Context::enter) on its thread.
#![expect(unsafe_code, reason = "calls the driver")]

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::result::device;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use stepwell_components::accelerator::{DeviceBuffer, RawStream, Span};
use stepwell_components::{Result, ensure, error};

/// The oldest driver that has every function that is called, as it numbers itself.
const LEAST_VERSION: i32 = 13_000;

/// What a call of one of NVIDIA's libraries returns.
pub(crate) trait Status {
    fn check(self) -> Result;
}

impl Status for CUresult {
    fn check(self) -> Result {
        match self {
            Self::CUDA_SUCCESS => Ok(()),
            Self::CUDA_ERROR_OUT_OF_MEMORY => Err(error!(OutOfMemory, "the GPU is out of memory")),
            _ => Err(error!(Device, "the CUDA driver reports {self:?}")),
        }
    }
}

/// What `call` writes through its argument.
///
/// # Safety
/// If `call` succeeds, it must have written a valid `T`.
pub(crate) unsafe fn output<T, S: Status>(call: impl FnOnce(*mut T) -> S) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    call(value.as_mut_ptr()).check()?;
    // SAFETY: the call has succeeded.
    Ok(unsafe { value.assume_init() })
}

/// A GPU's primary context, which other libraries in the process use too.
pub(crate) struct Context {
    raw: sys::CUcontext,
    device: sys::CUdevice,
    /// The compute capability, as in `sm_90`.
    pub architecture: u32,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn open(id: u32) -> Result<Arc<Self>> {
        // SAFETY: loading the driver has no precondition. The calls only write their results.
        unsafe {
            ensure!(sys::is_culib_present(), Device, "NVIDIA's driver (libcuda) is not installed");
            let version = output(|to| sys::cuDriverGetVersion(to))?;
            let (major, minor) = (version / 1000, version % 1000 / 10);
            ensure!(
                version >= LEAST_VERSION,
                Device,
                "the driver is for CUDA {major}.{minor}, and 13.0 or later is needed"
            );
            sys::cuInit(0).check()?;
            let count = output(|to| sys::cuDeviceGetCount(to))?;
            ensure!(i64::from(id) < count.into(), Device, "the machine has {count} GPUs");
            let device = output(|to| sys::cuDeviceGet(to, id as i32))?;
            let read = |attribute| output(|to| sys::cuDeviceGetAttribute(to, attribute, device));
            let major = read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            let minor = read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            ensure!(major >= 8, Device, "compute capability {major}.{minor} is under 8.0");
            let raw = output(|to| sys::cuDevicePrimaryCtxRetain(to, device))?;
            Ok(Arc::new(Self { raw, device, architecture: (10 * major + minor) as u32 }))
        }
    }

    pub(crate) fn describe(&self) -> String {
        // SAFETY: the device is one that the driver gave.
        let bytes = unsafe { device::total_mem(self.device) }.unwrap_or(0);
        let name = device::get_name(self.device).unwrap_or_default();
        format!("{name}, sm_{}, {} GiB", self.architecture, bytes >> 30)
    }

    /// Runs `work` with this as the thread's context, and then gives the thread its own back.
    pub(crate) fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        struct Leave;
        impl Drop for Leave {
            fn drop(&mut self) {
                // SAFETY: it pops what was pushed.
                let _ = unsafe { output(|to| sys::cuCtxPopCurrent_v2(to)) };
            }
        }
        // SAFETY: the context is retained.
        unsafe { sys::cuCtxPushCurrent_v2(self.raw).check()? };
        let _leave = Leave;
        work()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained once, and each handle keeps it alive.
        let _ = unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

/// A handle that is destroyed when it is dropped.
pub(crate) struct Owned<T: Copy> {
    pub raw: T,
    destroy: Box<dyn Fn(T)>,
    pub context: Arc<Context>,
}

// SAFETY: handles may be used from any thread. Those that only one may use at a time are behind
// their session's lock. `destroy` is a plain function.
unsafe impl<T: Copy> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T: Copy> Sync for Owned<T> {}

impl<T: Copy + 'static> Owned<T> {
    /// # Safety
    /// If `create` succeeds, it must have written a handle that `destroy` takes.
    pub(crate) unsafe fn new<S: Status + 'static>(
        context: &Arc<Context>,
        create: impl FnOnce(*mut T) -> S,
        destroy: unsafe fn(T) -> S,
    ) -> Result<Self> {
        // SAFETY: the caller promises both, and only `drop` destroys it.
        let (raw, destroy) = unsafe { (output(create)?, Box::new(move |raw| _ = destroy(raw))) };
        Ok(Self { raw, destroy, context: Arc::clone(context) })
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        let _ = self.context.enter(|| {
            (self.destroy)(self.raw);
            Ok(())
        });
    }
}

/// A stream: our own, which does not wait for the default one, or the caller's.
pub(crate) struct Stream(Owned<sys::CUstream>);

impl Stream {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the two calls are a pair.
        unsafe { Owned::new(context, |to| sys::cuStreamCreate(to, flags), sys::cuStreamDestroy_v2) }
            .map(Self)
    }

    pub(crate) fn borrowed(context: &Arc<Context>, stream: RawStream) -> Self {
        let raw = std::ptr::with_exposed_provenance_mut(stream.handle());
        Self(Owned { raw, destroy: Box::new(drop), context: Arc::clone(context) })
    }

    pub(crate) fn raw(&self) -> sys::CUstream {
        self.0.raw
    }

    pub(crate) fn handle(&self) -> RawStream {
        // SAFETY: it is a stream. Whoever passes it on must see to its lifetime, as with any.
        unsafe { RawStream::new(self.0.raw.expose_provenance()) }
    }

    pub(crate) fn wait(&self) -> Result {
        // SAFETY: the stream is live.
        unsafe { sys::cuStreamSynchronize(self.raw()).check() }
    }

    /// Makes its later work wait for what `event` last marked.
    pub(crate) fn follow(&self, event: &Event) -> Result {
        // SAFETY: both are live.
        unsafe { sys::cuStreamWaitEvent(self.raw(), event.0.raw, 0).check() }
    }

    /// Makes `event` stand for its work so far.
    pub(crate) fn mark(&self, event: &Event) -> Result {
        // SAFETY: both are live.
        unsafe { sys::cuEventRecord(event.0.raw, self.raw()).check() }
    }

    /// # Safety
    /// `to` must have room, and `from` must stay as it is until the stream has got there.
    pub(crate) unsafe fn upload(&self, from: &[u8], to: u64) -> Result {
        // SAFETY: as the caller promises.
        unsafe {
            sys::cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.raw()).check()
        }
    }

    /// Fills `to`, and waits for that.
    ///
    /// # Safety
    /// `from` must point to as many bytes.
    pub(crate) unsafe fn download(&self, from: u64, to: &mut [u8]) -> Result {
        // SAFETY: as the caller promises, and `to` stays borrowed until the copy has ended.
        unsafe { sys::cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), self.raw()) }
            .check()?;
        self.wait()
    }

    /// Memory that may be used from this point of the stream on. Unlike the plain calls, neither
    /// this nor freeing it waits for other streams.
    pub(crate) fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Allocation> {
        // SAFETY: the call only writes its result.
        let pointer = unsafe { output(|to| sys::cuMemAllocAsync(to, bytes, self.raw())) };
        let pointer = pointer.map_err(|error| error.context(format_args!("{bytes} bytes")))?;
        Ok(Allocation { span: Span { pointer, bytes }, stream: Arc::clone(self) })
    }

    /// A new allocation with what `from` holds at this point of the stream.
    ///
    /// # Safety
    /// `from` must be memory of this device.
    pub(crate) unsafe fn duplicate(self: &Arc<Self>, from: Span) -> Result<Allocation> {
        let copy = self.allocate(from.bytes)?;
        // SAFETY: both have that many bytes.
        unsafe {
            sys::cuMemcpyDtoDAsync_v2(copy.span.pointer, from.pointer, from.bytes, self.raw())
        }
        .check()?;
        Ok(copy)
    }
}

/// Device memory, which is freed in the order of its stream.
pub(crate) struct Allocation {
    span: Span,
    stream: Arc<Stream>,
}

impl DeviceBuffer for Allocation {
    fn span(&self) -> Span {
        self.span
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it is freed once.
        let free = || unsafe { sys::cuMemFreeAsync(self.span.pointer, self.stream.raw()).check() };
        let _ = self.stream.0.context.enter(free);
    }
}

/// A point in a stream.
pub(crate) struct Event(Owned<sys::CUevent>);

impl Event {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        Self::with_flags(context, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// One that also notes the time, which is slower.
    pub(crate) fn timed(context: &Arc<Context>) -> Result<Self> {
        Self::with_flags(context, sys::CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with_flags(context: &Arc<Context>, flags: sys::CUevent_flags) -> Result<Self> {
        // SAFETY: the two calls are a pair.
        unsafe {
            Owned::new(context, |to| sys::cuEventCreate(to, flags as u32), sys::cuEventDestroy_v2)
        }
        .map(Self)
    }

    pub(crate) fn wait(&self) -> Result {
        // SAFETY: the event is live.
        unsafe { sys::cuEventSynchronize(self.0.raw).check() }
    }

    /// The time between two timed events that have passed.
    pub(crate) fn since(&self, start: &Self) -> Result<Duration> {
        // SAFETY: both are live.
        let milliseconds =
            unsafe { output(|to| sys::cuEventElapsedTime_v2(to, start.0.raw, self.0.raw))? };
        Ok(Duration::try_from_secs_f32(milliseconds / 1000.0).unwrap_or_default())
    }
}

/// Zeroed host memory that the device can reach, at the same address.
pub(crate) struct Pinned(Owned<*mut std::ffi::c_void>);

impl Pinned {
    pub(crate) fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        // SAFETY: the two calls are a pair, and the memory has that many bytes.
        unsafe {
            let allocate = |to| sys::cuMemHostAlloc(to, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP);
            let memory = Self(Owned::new(context, allocate, sys::cuMemFreeHost)?);
            memory.pointer().write_bytes(0, bytes);
            Ok(memory)
        }
    }

    pub(crate) fn pointer(&self) -> *mut u8 {
        self.0.raw.cast()
    }
}
