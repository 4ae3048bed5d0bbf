//! The process's worker threads.
//!
//! The caller of a split works too, and blocks are claimed from counters, so a worker that is
//! late or preempted costs only the block that it holds. Each thread starts on its own run of
//! blocks, whose rows it probably wrote in the kernel before, and then helps with the others.
//! Workers start on first need, spin for a bounded time after each job, and then park.
#![expect(unsafe_code, reason = "workers borrow a job from the caller's stack")]

mod mailbox;
mod rest;

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use crossbeam_utils::sync::{Parker, Unparker};
use stepwell_components::device::Stream;

use self::mailbox::Mailbox;
use self::rest::Rest;
use crate::matrix::share;

mod sync {
    pub(super) use std::sync::atomic::{AtomicPtr, Ordering};

    pub(super) fn pause() -> impl FnMut() {
        let backoff = crossbeam_utils::Backoff::new();
        move || backoff.snooze()
    }
}

/// Long enough to bridge the serial kernels of a step, and short enough that a session called
/// every few milliseconds leaves its cores idle in between.
const SPIN: Duration = Duration::from_micros(200);

/// After this much of the spin, a worker gives way: on a busy machine it may have its caller's
/// core.
const GREEDY_SPIN: Duration = Duration::from_micros(5);

/// One bit each in a caller's record of the workers that it has.
const MOST_WORKERS: usize = u128::BITS as usize;

/// With more threads than this, several start on the same run of blocks.
const MOST_RUNS: usize = 8;

/// The threads that the process may run at once.
pub(crate) fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

struct Job<'a> {
    work: &'a (dyn Fn(usize, usize) + Sync),
    blocks: usize,
    /// The blocks are cut into this many runs.
    runs: usize,
    /// How many blocks of each run have been claimed.
    claimed: [CachePadded<AtomicUsize>; MOST_RUNS],
    next_worker: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job<'_> {
    fn work_as(&self, worker: usize) {
        let drain = |run: usize| {
            let blocks = share(self.blocks, self.runs, run);
            let claim = || blocks.clone().nth(self.claimed[run].fetch_add(1, Ordering::Relaxed));
            std::iter::from_fn(claim).for_each(|block| (self.work)(block, worker));
        };
        let run = || (worker..worker + self.runs).for_each(|run| drain(run % self.runs));
        if let Err(payload) = catch_unwind(AssertUnwindSafe(run)) {
            self.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(payload);
        }
    }
}

struct Worker {
    mailbox: CachePadded<Mailbox<Job<'static>>>,
    thread: OnceLock<Unparker>,
}

impl Worker {
    fn wake(&'static self) {
        let start = || {
            let parker = Parker::new();
            let unparker = parker.unparker().clone();
            // If no thread can be had, offers go unanswered and callers do the work themselves.
            let _ = std::thread::Builder::new()
                .name("stepwell-worker".into())
                .spawn(move || self.serve(&parker));
            unparker
        };
        self.thread.get_or_init(start).unpark();
    }

    fn serve(&self, parker: &Parker) {
        let work = |job: &Job<'_>| job.work_as(job.next_worker.fetch_add(1, Ordering::Relaxed));
        let mut idle_since = Instant::now();
        loop {
            let served = (0..64).any(|_| {
                std::hint::spin_loop();
                self.mailbox.serve(work)
            });
            if served {
                idle_since = Instant::now();
                continue;
            }
            let idle = idle_since.elapsed();
            if idle > SPIN {
                parker.park();
                // A token left by an offer that was already served must not restart the spin.
                if self.mailbox.serve(work) {
                    idle_since = Instant::now();
                }
            } else if idle > GREEDY_SPIN {
                std::thread::yield_now();
            }
        }
    }
}

/// The pool, or null until it is needed.
static POOL: AtomicPtr<[Worker; MOST_WORKERS]> = AtomicPtr::new(std::ptr::null_mut());

#[inline]
fn pool() -> &'static [Worker; MOST_WORKERS] {
    // SAFETY: a pool is never freed once it is shared.
    unsafe { POOL.load(Ordering::Acquire).as_ref() }.unwrap_or_else(new_pool)
}

/// It takes no lock, since a child could find that held by a thread that it does not have.
#[cold]
fn new_pool() -> &'static [Worker; MOST_WORKERS] {
    #[cfg(unix)]
    {
        /// A forked child has none of its parent's threads.
        extern "C" fn forget_pool() {
            POOL.store(std::ptr::null_mut(), Ordering::Relaxed);
        }
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::pthread_atfork(None, None, Some(forget_pool)) };
    }
    let worker = |_| Worker { mailbox: CachePadded::new(Mailbox::new()), thread: OnceLock::new() };
    let made = Box::into_raw(Box::new(std::array::from_fn(worker)));
    if POOL
        .compare_exchange(std::ptr::null_mut(), made, Ordering::Release, Ordering::Relaxed)
        .is_err()
    {
        // SAFETY: another thread's pool won, so this one was never shared.
        drop(unsafe { Box::from_raw(made) });
    }
    pool()
}

/// A stream that shares its blocks with whichever workers are free.
pub(crate) struct PooledStream {
    threads: usize,
    /// One for each of the pool's workers that it may ask.
    rests: Box<[Rest]>,
    opened: Instant,
}

impl PooledStream {
    pub(crate) fn new(threads: usize) -> Self {
        // Now, so that no step has to allocate it.
        pool();
        let threads = threads.min(MOST_WORKERS + 1);
        let workers = (threads.max(cores()) - 1).min(MOST_WORKERS);
        Self {
            threads,
            rests: (0..workers).map(|_| Rest::default()).collect(),
            opened: Instant::now(),
        }
    }
}

/// The workers that have been offered a job. Dropping it waits for them.
struct Offers<'a> {
    job: &'a Job<'a>,
    workers: &'static [Worker],
    taken: u128,
    stream: &'a PooledStream,
    /// When the offers were made, by the stream's clock.
    made: Duration,
}

impl Drop for Offers<'_> {
    fn drop(&mut self) {
        let (clock, rests) = (self.stream.opened, &self.stream.rests);
        let mut last = clock.elapsed();
        for (index, worker) in self.workers.iter().enumerate() {
            if self.taken >> index & 1 == 1 {
                // SAFETY: the bit was set when this worker's `offer` of this job returned true.
                unsafe { worker.mailbox.close(std::ptr::from_ref(self.job).cast()) };
                let now = clock.elapsed();
                rests[index].note(last.saturating_sub(self.made), now.saturating_sub(last), now);
                last = now;
            }
        }
    }
}

// SAFETY: the counters hand out each block once. The caller is worker 0, and each of the at most
// `threads - 1` others takes its own number. `Offers` waits for them before `split` returns.
unsafe impl Stream for PooledStream {
    fn threads(&self) -> usize {
        self.threads
    }

    fn split(&self, blocks: usize, work: &(dyn Fn(usize, usize) + Sync)) {
        let (runs, next_worker) = (self.threads.min(MOST_RUNS), AtomicUsize::new(1));
        let job = Job {
            work,
            blocks,
            runs,
            claimed: Default::default(),
            next_worker,
            panic: Mutex::new(None),
        };
        let (workers, made) = (&pool()[..self.rests.len()], self.opened.elapsed());
        let mut offers = Offers { job: &job, workers, taken: 0, stream: self, made };
        for (index, worker) in workers.iter().enumerate() {
            if offers.taken.count_ones() as usize + 1 >= self.threads.min(blocks) {
                break;
            }
            if !self.rests[index].is_over(made) {
                continue;
            }
            // SAFETY: `offers` borrows the job, and closes the mailbox when it is dropped.
            if unsafe { worker.mailbox.offer(std::ptr::from_ref(&job).cast()) } {
                offers.taken |= 1 << index;
                worker.wake();
            }
        }
        job.work_as(0);
        drop(offers);
        if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(payload);
        }
    }
}
