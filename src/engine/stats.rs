//! A disk's counters since the daemon started. A batch adds to them once.

use std::time::Duration;

use hdrhistogram::Histogram;
use parking_lot::Mutex;
use scsi::Kind;

use crate::api::{Latency, Totals};

const KINDS: usize = Kind::Other as usize + 1;
const LONGEST_LATENCY_NS: u64 = 60_000_000_000;

/// Indexed by `Kind`.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    pub commands: [u64; KINDS],
    pub blocks: [u64; KINDS],
    pub errors: [u64; KINDS],
}

impl Tally {
    #[inline]
    pub fn add(&mut self, other: &Tally) {
        for kind in 0..KINDS {
            self.commands[kind] += other.commands[kind];
            self.blocks[kind] = self.blocks[kind].wrapping_add(other.blocks[kind]);
            self.errors[kind] += other.errors[kind];
        }
    }
}

struct Inner {
    tally: Tally,
    doorbells: u64,
    latency_ns: Histogram<u64>,
}

pub struct Stats(Mutex<Inner>);

impl Default for Stats {
    fn default() -> Stats {
        let latency_ns =
            Histogram::new_with_bounds(1, LONGEST_LATENCY_NS, 2).expect("valid bounds");
        Stats(Mutex::new(Inner {
            tally: Tally::default(),
            doorbells: 0,
            latency_ns,
        }))
    }
}

impl Stats {
    /// `held` has the latency of each of its commands that has waited.
    #[inline]
    pub(super) fn add_batch(&self, batch: &Tally, latency: Duration, held: &[Duration]) {
        let commands: u64 = batch.commands.iter().sum();
        if commands > 0 {
            let mut inner = self.0.lock();
            inner.tally.add(batch);
            inner.doorbells += 1;
            inner.latency_ns.saturating_record_n(
                latency.as_nanos() as u64,
                commands.saturating_sub(held.len() as u64),
            );
            for time in held {
                inner.latency_ns.saturating_record(time.as_nanos() as u64);
            }
        }
    }

    pub(super) fn tally(&self) -> Tally {
        self.0.lock().tally
    }

    pub fn totals(&self, block_size: u32) -> Totals {
        let inner = self.0.lock();
        let Tally {
            commands: counts,
            blocks,
            errors,
        } = inner.tally;
        let bytes = |kind: Kind| blocks[kind as usize].wrapping_mul(block_size.into());
        let latency = |quantile| inner.latency_ns.value_at_quantile(quantile) as f64 / 1000.0;
        let (commands, refused) = (counts.iter().sum(), errors[Kind::Other as usize]);
        Totals {
            commands,
            reads: counts[Kind::Read as usize],
            writes: counts[Kind::Write as usize],
            discards: counts[Kind::Discard as usize],
            flushes: counts[Kind::Flush as usize],
            bytes_read: bytes(Kind::Read),
            bytes_written: bytes(Kind::Write),
            bytes_discarded: bytes(Kind::Discard),
            errors: errors.iter().sum::<u64>() - refused,
            refused,
            doorbells: inner.doorbells,
            commands_per_doorbell: commands as f64 / inner.doorbells.max(1) as f64,
            latency_us: Latency {
                p50: latency(0.5),
                p90: latency(0.9),
                p99: latency(0.99),
                p999: latency(0.999),
                max: latency(1.0),
            },
        }
    }
}
