//! Devices that run kernels while the engine goes on launching.
//!
//! The session's memory moves into a batch of jobs and is taken back after the device has been
//! waited for. So a device that drops, delays or reorders jobs can fail a step but nothing worse.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::device::Stream;
use crate::memory::Memory;
use crate::task::{Context, Draw, Tasks};
use crate::{Error, Result, catch_panic, ensure};

/// One session's queue on an asynchronous device.
pub trait Queue: Send + Sync {
    /// Has `job` [run](Job::run) after those submitted before it, without waiting for that.
    fn submit(&self, job: Job) -> Result;

    /// Waits until every submitted job has run, and reports a failure of the device.
    fn sync(&self) -> Result;
}

/// The launch of one kernel.
pub struct Job {
    tasks: Tasks,
    position: usize,
    batch: Arc<Batch>,
}

impl Job {
    /// Runs the kernel on the calling thread. If it fails, the step does, and the jobs after it
    /// do nothing.
    pub fn run(self) {
        let Batch { stream, draw, between, .. } = &*self.batch;
        let Progress { memory: Some(memory), finished, failure: failure @ None } =
            &mut *self.batch.progress()
        else {
            return;
        };
        let outcome = catch_panic(|| {
            ensure!(self.position == *finished, Device, "the device ran its jobs out of order");
            between()?;
            self.tasks.run(memory, &Context { stream: &**stream, draw: *draw })
        });
        match outcome {
            Ok(()) => *finished += 1,
            Err(error) => *failure = Some(error),
        }
    }
}

struct Progress {
    memory: Option<Memory>,
    finished: usize,
    failure: Option<Error>,
}

/// What the jobs between two waits share.
pub struct Batch {
    stream: Arc<dyn Stream>,
    draw: Draw,
    between: Box<dyn Fn() -> Result + Send + Sync>,
    progress: Mutex<Progress>,
}

impl Batch {
    /// A batch whose jobs split their blocks over `stream`, and call `between` first.
    pub fn new(
        stream: Arc<dyn Stream>,
        draw: Draw,
        between: impl Fn() -> Result + Send + Sync + 'static,
    ) -> Self {
        let progress = Mutex::new(Progress { memory: None, finished: 0, failure: None });
        Self { stream, draw, between: Box::new(between), progress }
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Submits each of `kernels` and waits for them. A failure comes with the position of the
    /// first kernel that did not finish.
    pub fn launch<'a>(
        self,
        queue: &dyn Queue,
        memory: &mut Memory,
        kernels: impl ExactSizeIterator<Item = Result<&'a Tasks>>,
    ) -> Result<(), (usize, Error)> {
        let (batch, count) = (Arc::new(self), kernels.len());
        batch.progress().memory = Some(std::mem::replace(memory, Memory::new(0)));
        let submit = |(position, tasks): (usize, Result<&Tasks>)| {
            queue.submit(Job { tasks: tasks?.clone(), position, batch: Arc::clone(&batch) })
        };
        let submitted = catch_panic(|| kernels.enumerate().try_for_each(submit));
        let synced = catch_panic(|| queue.sync());

        let mut progress = batch.progress();
        *memory = progress.memory.take().expect("jobs only borrow the memory");
        let finished = progress.finished;
        let outcome = progress.failure.take().map_or(submitted.and(synced), Err).and_then(|()| {
            ensure!(finished == count, Device, "the device ran {finished} of {count} jobs");
            Ok(())
        });
        outcome.map_err(|error| (finished, error))
    }
}
