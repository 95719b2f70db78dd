//! Watching for work for a moment before sleeping, for as long as that pays.

use std::time::{Duration, Instant};

/// After this many fruitless polls in a row, polling is tried only once in 2^N waits.
const MOST_MISSES: u32 = 8;

/// An adaptive poller. A sleep and its wake-up cost more than a command does, so it spins while
/// commands follow each other closely, and backs off exponentially when they do not.
#[derive(Debug)]
pub struct Polling {
    window: Duration,
    misses: u32,
    waits_to_skip: u32,
}

impl Polling {
    /// Polls for at most `window` at a time. With one CPU it never polls: no work could arrive meanwhile.
    pub fn new(window: Duration) -> Polling {
        let alone = std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() == 1);
        Polling {
            window: if alone { Duration::ZERO } else { window },
            misses: 0,
            waits_to_skip: 0,
        }
    }

    /// Whether `has_work` came true within the window. If not, the caller sleeps.
    #[inline]
    pub fn poll(&mut self, has_work: impl FnMut() -> bool) -> bool {
        !self.window.is_zero() && self.spin(has_work)
    }

    fn spin(&mut self, mut has_work: impl FnMut() -> bool) -> bool {
        if has_work() {
            return true;
        }
        if self.waits_to_skip > 0 {
            self.waits_to_skip -= 1;
            return false;
        }
        let deadline = Instant::now() + self.window;
        loop {
            // The kernel finishes our completions in a worker thread, often on this very CPU.
            std::thread::yield_now();
            if has_work() {
                self.misses = 0;
                return true;
            }
            if Instant::now() >= deadline {
                self.waits_to_skip = (1 << self.misses) - 1;
                self.misses = (self.misses + 1).min(MOST_MISSES);
                return false;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
        let mut polling = Polling {
            window: Duration::from_nanos(1),
            misses: 0,
            waits_to_skip: 0,
        };
        assert!((0..1000).filter(|_| spun(&mut polling, false)).count() < 15);
        assert!((0..1000).filter(|_| spun(&mut polling, true)).count() > 700);
    }

    #[test]
    fn a_window_of_zero_never_spins() {
        assert!(!spun(&mut Polling::new(Duration::ZERO), true));
    }
}
