//! Checks the workers' mailbox under every interleaving that `loom` can find.
#![expect(unsafe_code, reason = "the mailbox's interface is unsafe")]

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;

#[path = "../src/workers/mailbox.rs"]
mod mailbox;

mod sync {
    pub(super) use loom::sync::atomic::{AtomicPtr, Ordering};

    pub(super) fn pause() -> impl FnMut() {
        loom::thread::yield_now
    }
}

/// A counter whose every access `loom` checks for a race.
struct Job(UnsafeCell<usize>);

// SAFETY: the tests exist to show that the mailbox orders all accesses.
unsafe impl Sync for Job {}

impl Job {
    fn add(&self, amount: usize) -> usize {
        // SAFETY: `loom` fails the test if this races.
        let count = self.0.with_mut(|count| unsafe { &mut *count });
        *count += amount;
        *count
    }
}

type Mailbox = Arc<mailbox::Mailbox<Job>>;

/// Offers one job, and returns how often it was served.
fn call(mailbox: &Mailbox) -> usize {
    let job = Job(UnsafeCell::new(0));
    // SAFETY: the job outlives `close`, which is called once after an offer that succeeded.
    unsafe {
        if mailbox.offer(&job) {
            mailbox.close(&job);
        }
    }
    job.add(0)
}

fn spawn_worker(mailbox: &Mailbox, polls: usize) -> thread::JoinHandle<usize> {
    let mailbox = Arc::clone(mailbox);
    thread::spawn(move || (0..polls).filter(|_| mailbox.serve(|job| _ = job.add(1))).count())
}

#[test]
fn each_job_is_served_once_or_taken_back() {
    loom::model(|| {
        let mailbox = Arc::new(mailbox::Mailbox::new());
        let worker = spawn_worker(&mailbox, 2);
        let served = [call(&mailbox), call(&mailbox)];
        assert!(served.iter().all(|&count| count <= 1));
        assert_eq!(served.iter().sum::<usize>(), worker.join().unwrap());
    });
}

#[test]
fn two_callers_share_one_worker() {
    loom::model(|| {
        let mailbox = Arc::new(mailbox::Mailbox::new());
        let worker = spawn_worker(&mailbox, 1);
        let shared = Arc::clone(&mailbox);
        let other = thread::spawn(move || call(&shared));
        let served = call(&mailbox) + other.join().unwrap();
        assert_eq!(served, worker.join().unwrap());
    });
}
