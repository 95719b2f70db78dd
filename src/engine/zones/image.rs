//! Write pointers and images. An image holds only bytes, so the pointers are saved beside it or else guessed.

use std::collections::BTreeMap;

use scsi::ZoneCondition::Full;

use super::Zones;
use super::table::{self, Entry};
use crate::api::{Result, SavedZones, require};
use crate::engine::store::{Contents, Frozen, Volume, explain};

impl Zones {
    pub fn save(&self, instant: &Frozen, block: u64) -> SavedZones {
        let saved = |(index, Entry { condition, written })| {
            (
                index,
                written,
                condition == Full && self.at_rest(index, written).condition != Full,
                self.data_len(index, block, instant),
            )
        };
        SavedZones {
            zone_size: self.zone_size,
            zone_capacity: self.capacity,
            conventional_zones: self.conventional,
            written: table::used(instant, self.count())
                .into_iter()
                .map(saved)
                .collect(),
        }
    }

    /// The bytes up to the end of the zone's last block that is not zeros.
    fn data_len(&self, index: u64, block: u64, contents: &impl Contents) -> u64 {
        let (zone, mut bytes) = (self.bytes(index), vec![0; block as usize]);
        let (mut offset, mut end) = (zone.start, zone.start);
        while offset < zone.end {
            let extent = contents.extent(offset, zone.end - offset);
            offset += extent.len;
            end = if extent.mapped {
                offset.next_multiple_of(block)
            } else {
                end
            };
        }
        while end > zone.start {
            contents.read(end - block, &mut bytes);
            if bytes.iter().any(|&byte| byte != 0) {
                break;
            }
            end -= block;
        }
        end - zone.start
    }

    /// The error says why they are not this disk's.
    fn saved_entries(
        &self,
        saved: &SavedZones,
        data: &BTreeMap<u64, u64>,
        block: u64,
    ) -> Result<BTreeMap<u64, Entry>, String> {
        if (
            saved.zone_size,
            saved.zone_capacity,
            saved.conventional_zones,
        ) != (self.zone_size, self.capacity, self.conventional)
        {
            return Err(format!("the image was saved with {}", saved.options()));
        }
        let mut entries = BTreeMap::new();
        let changed = |index| format!("zone {index} has changed since the pointers were saved");
        for &(index, written, is_finished, data_len) in &saved.written {
            if !(self.conventional..self.count()).contains(&index)
                || written > self.writable(index).end - self.writable(index).start
                || !written.is_multiple_of(block)
            {
                return Err(format!(
                    "the saved pointer of zone {index} does not fit this disk"
                ));
            }
            if data.get(&index).copied().unwrap_or(0) != data_len {
                return Err(changed(index));
            }
            let finished = Entry {
                condition: Full,
                written,
            };
            entries.insert(
                index,
                if is_finished {
                    finished
                } else {
                    self.at_rest(index, written)
                },
            );
        }
        match data
            .iter()
            .find(|&(index, &len)| len > entries.get(index).map_or(0, |entry| entry.written))
        {
            Some((&index, _)) => Err(changed(index)),
            None => Ok(entries),
        }
    }

    /// Gives pointers to a disk that has just loaded an image of `len` bytes. Returns a warning if it has had to guess.
    pub fn load(
        &self,
        volume: &mut Volume,
        len: u64,
        saved: Option<&SavedZones>,
        block: u64,
    ) -> Result<Option<String>> {
        // A clone has its parent's.
        if len == 0 {
            return Ok(None);
        }
        let zones = self.with_data(volume).into_iter();
        let data: BTreeMap<_, _> = zones
            .map(|index| (index, self.data_len(index, block, volume)))
            .collect();
        for (index, &len) in &data {
            require!(
                len <= self.capacity,
                Invalid,
                "the image has data past the capacity of zone {index}; give a larger `zone-capacity`, or none"
            );
        }
        let known = match saved {
            Some(saved) => self.saved_entries(saved, &data, block),
            None if len <= self.sequential_start() => Ok(BTreeMap::new()),
            None => Err("no file IMAGE.zones is beside the image".to_owned()),
        };
        let warning = known.as_ref().err().map(|cause| {
            format!("{cause}, so the write pointers are guessed: each is after the last block of its zone that is not zeros")
        });
        let guess = |(&index, len): (_, &u64)| {
            (
                index,
                self.at_rest(index, len.next_multiple_of(self.physical)),
            )
        };
        for (index, entry) in known.unwrap_or_else(|_| data.iter().map(guess).collect()) {
            table::set(volume, index, entry).map_err(explain)?;
        }
        Ok(warning)
    }
}
