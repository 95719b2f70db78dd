//! Letting commands gather into a batch where the initiator and the ring's thread share one CPU.
//!
//! There each command wakes a sleeping thread, which takes the CPU and serves it alone. A thread that only
//! yields is not woken, so the initiator goes on until its queue is full.

use std::time::{Duration, Instant};

use crate::backoff::Backoff;
use crate::polling::{TIMEOUT_FACTOR, has_one_cpu};
use crate::priority::DEEP;

/// Yields in a row. The scheduler may come back before the initiator has finished.
const MOST_YIELDS: usize = 4;
/// A longer batch saves little more.
const ENOUGH: usize = 32;

#[derive(Debug)]
struct Pause {
    lasted: Duration,
    ended: Instant,
    commands: usize,
}

impl Pause {
    /// For a few commands a sleep is cheaper. And a pause that far outlasts their work has gone to another job.
    fn has_paid(&self, now: Instant) -> bool {
        self.commands >= DEEP && self.lasted <= (now - self.ended) * TIMEOUT_FACTOR
    }
}

/// Decides when a queue's thread yields in place of sleeping. It does nothing where there are several CPUs.
#[derive(Debug)]
pub struct Gathering {
    enabled: bool,
    /// Several commands have been in flight at once. A yield costs an initiator that waits for each.
    has_depth: bool,
    backoff: Backoff,
    last: Option<Pause>,
}

impl Default for Gathering {
    fn default() -> Gathering {
        Gathering {
            enabled: has_one_cpu(),
            has_depth: false,
            backoff: Backoff::default(),
            last: None,
        }
    }
}

impl Gathering {
    /// Call it after a sleep. `waiting` counts the commands that have come.
    #[inline]
    pub fn look_at(&mut self, waiting: impl FnOnce() -> usize) {
        self.has_depth |= self.enabled && waiting() > 1;
    }

    /// For an empty queue, whose commands `waiting` counts. Whether it has any now; if not, the caller sleeps.
    #[inline]
    pub fn gather(&mut self, waiting: impl FnMut() -> usize) -> bool {
        self.has_depth && self.judge_and_yield(waiting)
    }

    /// Whether `gather` may yield. The initiator should have its answers before it does.
    #[inline]
    pub fn is_on(&self) -> bool {
        self.has_depth
    }

    fn judge_and_yield(&mut self, mut waiting: impl FnMut() -> usize) -> bool {
        let began = Instant::now();
        if let Some(last) = self.last.take() {
            self.has_depth = last.has_paid(began);
            self.backoff.record(self.has_depth);
        }
        if !self.has_depth || self.backoff.skips() {
            self.has_depth = false;
            return false;
        }
        let mut commands = 0;
        for _ in 0..MOST_YIELDS {
            std::thread::yield_now();
            let before = std::mem::replace(&mut commands, waiting());
            if commands >= ENOUGH || (commands == before && commands > 0) {
                break;
            }
        }
        let ended = Instant::now();
        self.last = Some(Pause {
            lasted: ended - began,
            ended,
            commands,
        });
        commands > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_pays_only_with_a_deep_batch_that_came_soon() {
        let has_paid = |micros, commands| {
            let ended = Instant::now();
            let pause = Pause {
                lasted: Duration::from_micros(micros),
                ended,
                commands,
            };
            pause.has_paid(ended + Duration::from_micros(commands as u64))
        };
        assert_eq!(
            [has_paid(300, 64), has_paid(5, 1), has_paid(3000, 64)],
            [true, false, false]
        );
    }
}
