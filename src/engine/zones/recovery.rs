//! Making pointers and data agree: after a kill, and after a power cut.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::{Duration, Instant};

use scsi::{StoreError, ZoneCondition};

use super::Zones;
use super::table::{self, Entry};
use crate::engine::store::Volume;

/// The zones that were not empty at some instant.
pub struct Pointers(BTreeMap<u64, Entry>);

impl Zones {
    pub fn pointers(&self, volume: &Volume) -> Pointers {
        Pointers(table::used(volume, self.count()))
    }

    /// The starts of the zones whose pointers are no longer where they were.
    pub fn moved_since(&self, volume: &Volume, before: &Pointers) -> BTreeSet<u64> {
        let now = self.pointers(volume);
        let place = |pointers: &Pointers, index| {
            let entry = pointers.0.get(index).unwrap_or(&Entry::EMPTY);
            (entry.written, entry.condition == ZoneCondition::Full)
        };
        (before.0.keys().chain(now.0.keys()))
            .filter(|&index| place(before, index) != place(&now, index))
            .map(|index| index * self.zone_size)
            .collect()
    }

    pub fn sequential_starts(&self) -> BTreeSet<u64> {
        (self.conventional..self.count())
            .map(|index| index * self.zone_size)
            .collect()
    }

    pub fn is_conventional(&self, offset: u64) -> bool {
        offset < self.sequential_start()
    }

    /// The sequential zones that hold any memory.
    pub(super) fn with_data(&self, volume: &Volume) -> Vec<u64> {
        let (mut found, mut offset) = (Vec::new(), self.sequential_start());
        while offset < self.disk_size {
            if volume.extent(offset, 1).mapped {
                found.push(offset / self.zone_size);
                offset = self.bytes(offset / self.zone_size).end;
            } else {
                offset += volume.extent(offset, self.disk_size - offset).len;
            }
        }
        found
    }

    /// Removes what lies above the pointers.
    pub fn trim(&self, volume: &mut Volume) -> Result<(), StoreError> {
        self.with_data(volume).into_iter().try_for_each(|index| {
            let zone = self.bytes(index);
            let pointer = zone.end.min(zone.start + table::get(volume, index).written);
            volume.discard(pointer, zone.end - pointer)
        })
    }

    /// Initiators send again what the last daemon has not answered, and give up after `timeout`.
    pub fn expect_retries(&mut self, timeout: Duration) {
        self.retries = Some((Instant::now() + timeout, HashSet::new()));
    }

    /// So much written in this zone, which is not open.
    pub(super) fn at_rest(&self, index: u64, written: u64) -> Entry {
        let zone = self.writable(index);
        match written == zone.end - zone.start {
            true => Entry {
                condition: ZoneCondition::Full,
                written,
            },
            false => Entry::closed(written),
        }
    }

    /// Flushes a prefix of what each zone has in the cache. `draw` gives a zone's random number.
    /// Where memory is short a zone keeps none of it, as it may at any power cut.
    pub fn flush_prefixes(&self, volume: &mut Volume, draw: impl Fn(u64) -> u64) {
        let (live, cached) = (volume.freeze(0), self.pointers(volume));
        volume.drop_cache();
        let durable = self.pointers(volume);
        volume.roll_to(&live);
        for (index, entry) in cached.0 {
            let from = durable.0.get(&index).map_or(0, |entry| entry.written);
            let choices = entry.written.saturating_sub(from) / self.physical + 1;
            let kept = draw(index) % choices * self.physical;
            if kept > 0 {
                let _ = (volume.flush_range(self.bytes(index).start + from, kept))
                    .and_then(|()| table::set(volume, index, self.at_rest(index, from + kept)))
                    .and_then(|()| table::flush(volume, index));
            }
        }
    }

    /// No zone is open after a loss of power. The cache has just been dropped.
    pub fn settle_after_power_cut(&mut self, volume: &mut Volume) -> Result<(), StoreError> {
        self.retries = None;
        self.trim(volume)?;
        for index in self.indexes(volume, Entry::is_open) {
            self.set(
                volume,
                index,
                Entry::closed(table::get(volume, index).written),
            )?;
        }
        volume.flush();
        Ok(())
    }
}
