//! The open zones of a disk that limits their number.

use std::collections::{BTreeMap, HashMap};

use scsi::ZoneCondition::{self, ExplicitlyOpen, ImplicitlyOpen};

#[derive(Default)]
pub struct OpenZones {
    /// For each, when it was last written or opened.
    times: HashMap<u64, u64>,
    /// Those that the disk may close, by that time.
    implicit: BTreeMap<u64, u64>,
    clock: u64,
}

impl OpenZones {
    pub fn count(&self) -> usize {
        self.times.len()
    }

    pub fn note(&mut self, index: u64, condition: ZoneCondition) {
        if let Some(time) = self.times.remove(&index) {
            self.implicit.remove(&time);
        }
        self.clock += 1;
        if matches!(condition, ImplicitlyOpen | ExplicitlyOpen) {
            self.times.insert(index, self.clock);
        }
        if condition == ImplicitlyOpen {
            self.implicit.insert(self.clock, index);
        }
    }

    /// So many of those that writes have opened, the least recently written first. None if there are fewer.
    pub fn to_close(&self, count: usize) -> Option<Vec<u64>> {
        (self.implicit.len() >= count)
            .then(|| self.implicit.values().take(count).copied().collect())
    }
}
