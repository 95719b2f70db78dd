//! Watching for work for a moment before sleeping, for as long as that pays.

use std::time::{Duration, Instant};

use crate::backoff::Backoff;

/// A poll lasts this many times as long as the work before it. An initiator's answer takes microseconds
/// on a real CPU and a hundred times that on an emulated one, so no fixed time suits both.
pub(crate) const TIMEOUT_FACTOR: u32 = 32;

pub(crate) fn has_one_cpu() -> bool {
    std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() == 1)
}

/// An adaptive poller. A sleep and its wake-up cost more than a command does, so it spins while
/// commands follow each other closely, and backs off exponentially when they do not.
#[derive(Debug)]
pub struct Polling {
    longest: Duration,
    working_since: Instant,
    backoff: Backoff,
}

impl Polling {
    /// Polls for at most `longest` at a time. With one CPU it never polls: no work could arrive meanwhile.
    pub fn new(longest: Duration) -> Polling {
        Polling {
            longest: if has_one_cpu() {
                Duration::ZERO
            } else {
                longest
            },
            working_since: Instant::now(),
            backoff: Backoff::default(),
        }
    }

    /// Call it before each batch, for [`poll`](Self::poll). [`poll_after`](Self::poll_after) needs no such call.
    #[inline]
    pub fn start_work(&mut self) {
        if !self.longest.is_zero() {
            self.working_since = Instant::now();
        }
    }

    /// Whether `has_work` came true in time. If not, the caller sleeps.
    #[inline]
    pub fn poll(&mut self, has_work: impl FnMut() -> bool) -> bool {
        self.poll_after(self.working_since, has_work)
    }

    /// As [`poll`](Self::poll), for a caller that has read the clock itself at the start of the batch.
    #[inline]
    pub fn poll_after(&mut self, work_began: Instant, has_work: impl FnMut() -> bool) -> bool {
        !self.longest.is_zero() && self.spin(work_began, has_work)
    }

    fn deadline(&self, work_began: Instant, now: Instant) -> Instant {
        now + ((now - work_began) * TIMEOUT_FACTOR).min(self.longest)
    }

    fn spin(&mut self, work_began: Instant, mut has_work: impl FnMut() -> bool) -> bool {
        if has_work() {
            return true;
        }
        if self.backoff.skips() {
            return false;
        }
        let deadline = self.deadline(work_began, Instant::now());
        loop {
            // The kernel finishes our completions in a worker thread, often on this very CPU.
            std::thread::yield_now();
            let found = has_work();
            if found || Instant::now() >= deadline {
                self.backoff.record(found);
                return found;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_any_machine(longest: Duration) -> Polling {
        Polling {
            longest,
            ..Polling::new(longest)
        }
    }

    fn spun(polling: &mut Polling, work_comes: bool) -> bool {
        let mut looks = 0;
        polling.poll(|| {
            looks += 1;
            work_comes && looks > 1
        });
        looks > 1
    }

    #[test]
    fn it_backs_off_when_no_work_comes_and_returns_when_it_does() {
        let mut polling = on_any_machine(Duration::from_nanos(1));
        assert!((0..1000).filter(|_| spun(&mut polling, false)).count() < 15);
        assert!((0..1000).filter(|_| spun(&mut polling, true)).count() > 700);
    }

    #[test]
    fn a_poll_grows_with_the_work_before_it_up_to_the_limit() {
        let polling = on_any_machine(Duration::from_millis(1));
        let window_after = |micros| {
            let began = Instant::now();
            let now = began + Duration::from_micros(micros);
            (polling.deadline(began, now) - now).as_micros()
        };
        assert_eq!((window_after(2), window_after(200)), (64, 1000));
    }

    #[test]
    fn a_poll_is_timed_from_the_start_that_the_caller_gives() {
        let longest = Duration::from_millis(20);
        let (mut polling, now) = (on_any_machine(longest), Instant::now());
        assert!(!polling.poll_after(now - longest, || false));
        assert!(now.elapsed() >= longest);
    }

    #[test]
    fn a_limit_of_zero_never_spins() {
        assert!(!spun(&mut Polling::new(Duration::ZERO), true));
    }
}
