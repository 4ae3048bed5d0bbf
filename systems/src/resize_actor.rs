//! A thread with a mailbox, on which kernels are resized while others launch.

use std::pin::Pin;
use std::sync::mpsc::{Sender, channel};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use stepwell_components::{Error, Result, catch_panic, error};

/// Waking a parked thread takes about this long, so a shorter wait is better spent spinning.
const SPIN: Duration = Duration::from_micros(100);

type Job = Box<dyn FnOnce() + Send>;

/// Runs jobs in the order of their submission, on a thread that ends with the last clone.
#[derive(Clone, Debug)]
pub struct ResizeActor {
    mailbox: Sender<Job>,
    thread: ThreadId,
    process: u32,
}

impl ResizeActor {
    /// Starts the thread.
    pub fn spawn() -> Result<Self> {
        let (mailbox, jobs) = channel::<Job>();
        let thread = thread::Builder::new().name("stepwell-resize".into());
        let thread = thread.spawn(move || jobs.into_iter().for_each(|job| job()))?.thread().id();
        Ok(Self { mailbox, thread, process: std::process::id() })
    }

    /// Whether the thread exists. It does not in a forked child.
    pub(crate) fn is_running(&self) -> bool {
        self.process == std::process::id()
    }

    /// Queues `job`. Its result, its error or its panic reaches the ticket, and the thread goes
    /// on. If the ticket is dropped before the job starts, the job is skipped.
    pub fn submit<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Ticket<T> {
        let (sender, receiver) = oneshot::channel();
        let job = move || {
            if !sender.is_closed() {
                // The ticket may be dropped meanwhile, and then nobody wants the result.
                let _ = sender.send(catch_panic(job));
            }
        };
        // If there is no thread, dropping the job closes the ticket, which then reports that.
        if self.is_running() {
            let _ = self.mailbox.send(Box::new(job));
        }
        Ticket(receiver)
    }

    /// Waits for all jobs submitted so far. From one of those jobs it returns at once, since the
    /// earlier ones are done and waiting for the later would never end.
    pub fn wait(&self) -> Result {
        if thread::current().id() == self.thread { Ok(()) } else { self.submit(|| Ok(())).wait() }
    }
}

/// The result of a job, to [`wait`](Self::wait) for or to `.await`.
#[must_use = "dropping a ticket skips its job"]
#[derive(Debug)]
pub struct Ticket<T>(oneshot::Receiver<Result<T>>);

impl<T> Ticket<T> {
    /// Blocks until the job has run.
    pub fn wait(self) -> Result<T> {
        let start = Instant::now();
        while !self.0.has_message() && start.elapsed() < SPIN {
            thread::yield_now();
        }
        self.0.recv().map_err(gone)?
    }
}

impl<T: Send + 'static> IntoFuture for Ticket<T> {
    type Output = Result<T>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.0.await.map_err(gone)? })
    }
}

fn gone(_: oneshot::RecvError) -> Error {
    error!(Device, "the resize thread is gone")
}
