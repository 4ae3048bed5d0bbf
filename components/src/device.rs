//! Device runtimes and their streams.
#![expect(unsafe_code, reason = "blocks of one task share slices, relying on `Stream`'s contract")]

use std::any::{Any, TypeId};
use std::fmt;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use ahash::AHashMap;
use bevy_ecs::component::Component;

use crate::accelerator::{Accelerator, RawStream};
use crate::queue::Queue;
use crate::{Buffer, Error, Result, Tensor, error};

/// A device: the name of its runtime, and which one of that kind. Written `cpu` or `cuda:1`.
#[derive(Component, Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Device {
    /// The name that the runtime is registered under.
    pub name: Arc<str>,
    /// The index among devices of that name.
    pub id: u32,
}

impl Device {
    /// Device `id` of the runtime `name`.
    pub fn new(name: &str, id: u32) -> Self {
        Self { name: name.into(), id }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, id) = text.split_once(':').unwrap_or((text, "0"));
        let id =
            id.parse().map_err(|_| error!(Invalid, "expected NAME or NAME:ID, got '{text}'"))?;
        Ok(Self::new(name, id))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.id)
    }
}

/// Identifies one model to the runtimes that hold resources for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GraphId(u64);

impl GraphId {
    /// An id that no other graph in this process has.
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// One device's memory, streams and per-model resources. Dropping it releases the device.
pub trait DeviceRuntime: Any + Send + Sync {
    /// A line about the hardware, for listings.
    fn describe(&self) -> String;

    /// Allocates exactly `bytes` that the host can address.
    fn allocate(&self, bytes: usize) -> Result<Buffer>;

    /// Opens a stream for one session, which uses up to `threads` host threads, or one a core.
    fn stream(&self, threads: Option<usize>) -> Result<Box<dyn Stream>>;

    /// Opens a queue for one session, if the device is asynchronous. Without one, each kernel
    /// runs as it is launched.
    fn queue(&self) -> Result<Option<Box<dyn Queue>>> {
        Ok(None)
    }

    /// Opens an accelerator for one session, on the caller's `stream` or on one of its own, if the
    /// host cannot address the device's memory.
    fn accelerator(&self, stream: Option<RawStream>) -> Result<Option<Arc<dyn Accelerator>>> {
        let _ = stream;
        Ok(None)
    }

    /// The weights prepared for `graph`, which all its programs share.
    fn weights(&self, graph: GraphId) -> Arc<PreparedWeights>;

    /// Drops what the runtime holds for `graph`.
    fn clear_graph(&self, graph: GraphId);
}

/// Runs the blocks of a session's tasks.
///
/// # Safety
/// [`threads`](Self::threads) must not change, and [`split`](Self::split) must keep its contract:
/// kernels hand out exclusive slices by block and by worker.
pub unsafe trait Stream: Send + Sync {
    /// The most blocks that run at once.
    fn threads(&self) -> usize;

    /// Calls `work(block, worker)` once for each block below `blocks`, and returns when all calls
    /// have. `worker` is below [`threads`](Self::threads), and calls that overlap differ in it.
    fn split(&self, blocks: usize, work: &(dyn Fn(usize, usize) + Sync));
}

impl dyn Stream + '_ {
    /// Calls `work(block, scratch)` for each block, where `scratch` is the running worker's own
    /// share of `workspace`. With one block, that is all of it.
    #[inline]
    pub fn for_each_block<W: Send>(
        &self,
        blocks: usize,
        workspace: &mut [W],
        work: impl Fn(usize, &mut [W]) + Sync,
    ) {
        if blocks == 1 {
            return work(0, workspace);
        }
        let share = workspace.len() / self.threads();
        let workspace = Parts::of(workspace);
        // SAFETY: calls that overlap have different workers.
        self.split(blocks, &|block, worker| work(block, unsafe { workspace.get(worker, share) }));
    }

    /// Cuts `output` into at most `blocks` runs of whole rows of `width` elements, and calls
    /// `work(first_row, run)` for each.
    #[inline]
    pub fn for_each_run<T: Send>(
        &self,
        blocks: usize,
        output: &mut [T],
        width: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        if output.is_empty() {
            return;
        }
        if blocks <= 1 {
            return work(0, output);
        }
        let rows = output.len().div_ceil(width).div_ceil(blocks);
        let (blocks, output) = (output.len().div_ceil(rows * width), Parts::of(output));
        self.split(blocks, &|block, _| {
            // SAFETY: each block runs once.
            work(block * rows, unsafe { output.get(block, rows * width) });
        });
    }
}

/// A slice whose parts several threads borrow at once.
struct Parts<T>(*mut [T]);

// SAFETY: it only hands out disjoint `&mut [T]`, which may go to any thread if `T` is `Send`.
unsafe impl<T: Send> Sync for Parts<T> {}

impl<T> Parts<T> {
    fn of(slice: &mut [T]) -> Self {
        Self(slice)
    }

    /// Part `index` when the slice is cut into parts of `length`. The last may be shorter.
    ///
    /// # Safety
    /// The slice must still be borrowed, and the part must not be in use.
    unsafe fn get<'a>(&self, index: usize, length: usize) -> &'a mut [T] {
        let start = (index * length).min(self.0.len());
        let length = length.min(self.0.len() - start);
        // SAFETY: the range is clipped to the slice, and the caller promises that it is free.
        unsafe { std::slice::from_raw_parts_mut(self.0.cast::<T>().add(start), length) }
    }
}

/// A stream that runs every block on the calling thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct SerialStream;

// SAFETY: blocks run one after another.
unsafe impl Stream for SerialStream {
    fn threads(&self) -> usize {
        1
    }

    fn split(&self, blocks: usize, work: &(dyn Fn(usize, usize) + Sync)) {
        (0..blocks).for_each(|block| work(block, 0));
    }
}

type Prepared = AHashMap<(TypeId, u64), Arc<dyn Any + Send + Sync>>;

/// One model's weights in the forms that a device's kernels read, such as packed panels.
///
/// Entries are found by content, so programs share them even where rewrites made the weight.
#[derive(Default)]
pub struct PreparedWeights {
    hasher: ahash::RandomState,
    entries: Mutex<Prepared>,
}

impl PreparedWeights {
    /// The `T` made from `weight`, calling `prepare` if there is none yet. `form` must hold
    /// everything else that the result depends on.
    pub fn get_or_prepare<T: Any + Send + Sync>(
        &self,
        weight: &Tensor,
        form: impl std::hash::Hash,
        prepare: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let content = self.hasher.hash_one((form, weight.dtype(), weight.shape(), weight.bytes()));
        let key = (TypeId::of::<T>(), content);
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(found) = entries.get(&key).and_then(|entry| entry.clone().downcast().ok()) {
            return Ok(found);
        }
        let prepared = Arc::new(prepare()?);
        entries.insert(key, prepared.clone());
        Ok(prepared)
    }

    /// The number of prepared weights.
    pub fn count(&self) -> usize {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner).len()
    }
}
