//! What a disk's faults have done, as SMART reports it. The counts outlive the daemon.

use std::sync::atomic::Ordering::Relaxed;

use scsi::{Defects, Sense};

use super::State;
use crate::engine::request::{Failure, Operation, Outcome};

/// Of the volume's counters: failed reads, failed writes, corrected reads and corrected writes.
const FIRST_COUNTER: usize = 251;

impl State {
    #[cold]
    pub(in crate::engine) fn count_error(&self, operation: Operation, outcome: Outcome) {
        const RECOVERED_ERROR: u8 = 0x1;
        let is_the_drives = |sense: Sense| {
            [
                Sense::WRITE_ERROR.key(),
                Sense::INTERNAL_TARGET_FAILURE.key(),
            ]
            .contains(&sense.key())
        };
        let writes = operation.changes_data() || operation == Operation::Flush;
        let index = match (outcome, outcome.failure()) {
            _ if !writes && operation != Operation::Read => return,
            (_, Some(Failure::BadBlock { writing, .. })) => usize::from(writing),
            (_, Some(Failure::Sense(sense))) if is_the_drives(sense) => usize::from(writes),
            (Outcome::Recovered(sense), _) if sense.key() == RECOVERED_ERROR => {
                2 + usize::from(writes)
            }
            _ => return,
        };
        self.volume.counters()[FIRST_COUNTER + index].fetch_add(1, Relaxed);
    }

    fn error_count(&self, index: usize) -> u64 {
        self.volume.counters()[FIRST_COUNTER + index].load(Relaxed)
    }

    /// Of reads, and of writes.
    pub(super) fn uncorrected_errors(&self) -> (u64, u64) {
        (self.error_count(0), self.error_count(1))
    }

    pub(super) fn forget_errors(&self) {
        self.volume.counters()[FIRST_COUNTER..][..4]
            .iter()
            .for_each(|counter| counter.store(0, Relaxed));
    }

    pub(super) fn defects(&self) -> Defects {
        let mut defects = self.metadata().faults.defects(self.volume.counters());
        (defects.corrected_reads, defects.corrected_writes) =
            (self.error_count(2), self.error_count(3));
        defects
    }
}
