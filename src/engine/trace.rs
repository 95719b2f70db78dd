//! A record of each command, kept only while someone is tracing.

use std::time::Instant;

use parking_lot::Mutex;
use scsi::Access;

use crate::api::Traced;

/// Commands kept for a reader that is behind: 10 MiB of them.
const BACKLOG: usize = 1 << 18;

pub struct Trace {
    began: Instant,
    /// The commands not yet taken, and how many did not fit since the trace began.
    backlog: Mutex<(Vec<Traced>, u64)>,
}

impl Trace {
    pub fn begin() -> Trace {
        Trace {
            began: Instant::now(),
            backlog: Mutex::default(),
        }
    }

    pub(super) fn record(&self, access: &Access, started: Instant, good: bool) {
        let start_ns = started.saturating_duration_since(self.began).as_nanos() as u64;
        let latency_ns = started.elapsed().as_nanos() as u64;
        let (commands, dropped) = &mut *self.backlog.lock();
        if commands.len() < BACKLOG {
            commands.push(Traced {
                start_ns,
                latency_ns,
                lba: access.lba,
                blocks: access.blocks,
                kind: access.kind,
                good,
            });
        } else {
            *dropped += 1;
        }
    }

    /// The commands since the last call, and the count of all that were dropped.
    pub fn take(&self) -> (Vec<Traced>, u64) {
        let (commands, dropped) = &mut *self.backlog.lock();
        (std::mem::take(commands), *dropped)
    }
}

#[cfg(test)]
mod tests {
    use scsi::Kind;

    use super::*;

    #[test]
    fn what_does_not_fit_is_counted() {
        let (trace, now) = (Trace::begin(), Instant::now());
        (0..BACKLOG + 5).for_each(|_| {
            trace.record(
                &Access {
                    kind: Kind::Read,
                    lba: 0,
                    blocks: 1,
                    fua: false,
                },
                now,
                true,
            )
        });
        let (commands, dropped) = trace.take();
        assert_eq!((commands.len(), dropped), (BACKLOG, 5));
    }
}
