//! Leaves out, for a while, a worker that keeps its caller waiting.
//!
//! A worker that shares its core with another process is preempted in the middle of a block, and
//! the caller then waits for a whole time slice. That costs more than the worker's help is worth.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// A shorter wait is no sign of preemption.
const STALL: Duration = Duration::from_micros(700);

/// A stall counts only if it comes this soon after another, or after a rest.
const RECENTLY: Duration = Duration::from_millis(20);

const SHORTEST_REST: Duration = Duration::from_millis(40);
const LONGEST_REST: Duration = Duration::from_millis(640);

/// One stream's record of one worker. Times are in microseconds since the stream was opened.
#[derive(Default)]
pub(super) struct Rest {
    /// When the last rest ends, or else when the last stall did. It is 0 before the first.
    until: AtomicU64,
    length: AtomicU64,
}

fn micros(time: Duration) -> u64 {
    time.as_micros() as u64
}

impl Rest {
    pub(super) fn is_over(&self, now: Duration) -> bool {
        micros(now) >= self.until.load(Relaxed)
    }

    /// Notes that the caller `worked` and then `waited` for the worker until `now`.
    pub(super) fn note(&self, worked: Duration, waited: Duration, now: Duration) {
        if waited < STALL.max(worked) {
            return;
        }
        let until = self.until.load(Relaxed);
        let length = if until > 0 && micros(now - waited) <= until + micros(RECENTLY) {
            (2 * self.length.load(Relaxed)).clamp(micros(SHORTEST_REST), micros(LONGEST_REST))
        } else {
            0
        };
        self.length.store(length, Relaxed);
        self.until.store(micros(now) + length, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_repeated_stalls_bring_a_rest_and_each_is_longer() {
        let (rest, ms) = (Rest::default(), Duration::from_millis);
        let stall = |now| rest.note(ms(1), ms(3), ms(now));
        [10, 500].into_iter().for_each(stall);
        assert!(rest.is_over(ms(500)));
        rest.note(ms(8), ms(3), ms(505));
        assert!(rest.is_over(ms(505)), "a long task may end unevenly");
        stall(510);
        assert!(!rest.is_over(ms(549)) && rest.is_over(ms(550)));
        stall(555);
        assert!(!rest.is_over(ms(634)) && rest.is_over(ms(635)));
        stall(2000);
        assert!(rest.is_over(ms(2000)));
    }
}
