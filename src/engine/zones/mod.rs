//! A host-managed zoned disk: ZBC's rules for reads and writes, and its zones' state machine.
//!
//! A sequential zone holds no data above its pointer. So data goes in before the pointer rises, and the
//! pointer falls before data goes, and whatever a kill leaves between the two is trimmed.

mod image;
mod open;
mod recovery;
mod table;

use std::collections::HashSet;
use std::ops::Range;
use std::time::Instant;

use scsi::ZoneCondition::{self, *};
use scsi::{StoreError, Zone, ZoneAction};

use super::config::Config;
use super::request::Failure;
use super::store::Volume;
use open::OpenZones;
pub use recovery::Pointers;
use table::Entry;

pub struct Zones {
    zone_size: u64,
    /// The part of a sequential zone that can be written.
    capacity: u64,
    disk_size: u64,
    conventional: u64,
    /// A write ends on a multiple of this.
    physical: u64,
    volatile: bool,
    max_open: Option<usize>,
    /// It is kept only with `max_open`.
    open: OpenZones,
    /// Until then initiators may repeat what an earlier daemon has not answered, but not in these zones.
    retries: Option<(Instant, HashSet<u64>)>,
}

/// What a write that is allowed will be.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Write {
    Conventional,
    AtPointer,
    /// Perhaps one that had landed when the daemon was killed. If its data differs, this is its answer.
    Repeat(Failure),
}

impl Zones {
    /// None unless the disk is zoned.
    pub fn of(config: &Config, volume: &Volume) -> Option<Zones> {
        let device = &config.options.device;
        let mut zones = Zones {
            zone_size: device.zoned?,
            capacity: device.zone_capacity.or(device.zoned)?,
            disk_size: config.size,
            conventional: device.zone_conventional.unwrap_or(0),
            physical: config.physical_block_size().into(),
            volatile: config.options.is_volatile(),
            max_open: device.max_open_zones().map(|most| most as usize),
            open: OpenZones::default(),
            retries: None,
        };
        if zones.max_open.is_some() {
            for (index, entry) in table::used(volume, zones.count()) {
                zones.open.note(index, entry.condition);
            }
        }
        Some(zones)
    }

    fn count(&self) -> u64 {
        self.disk_size.div_ceil(self.zone_size)
    }

    /// The last zone may be shorter than the others.
    fn bytes(&self, index: u64) -> Range<u64> {
        index * self.zone_size..self.disk_size.min((index + 1) * self.zone_size)
    }

    /// Of a sequential zone.
    fn writable(&self, index: u64) -> Range<u64> {
        let zone = self.bytes(index);
        zone.start..zone.end.min(zone.start + self.capacity)
    }

    fn sequential_start(&self) -> u64 {
        self.conventional * self.zone_size
    }

    /// Of the zones that are not empty.
    fn indexes(&self, volume: &Volume, chosen: impl Fn(Entry) -> bool) -> Vec<u64> {
        let used = table::used(volume, self.count()).into_iter();
        used.filter_map(|(index, entry)| chosen(entry).then_some(index))
            .collect()
    }

    /// The zone that holds this byte.
    pub fn zone(&self, volume: &Volume, offset: u64) -> Option<Zone> {
        let index = (offset < self.disk_size).then(|| offset / self.zone_size)?;
        let (Range { start, end }, entry) = (self.bytes(index), table::get(volume, index));
        Some(Zone {
            start,
            end,
            pointer: end.min(start + entry.written),
            condition: if index < self.conventional {
                Conventional
            } else {
                entry.condition
            },
        })
    }

    fn set(&mut self, volume: &mut Volume, index: u64, entry: Entry) -> Result<(), StoreError> {
        table::set(volume, index, entry)?;
        if self.max_open.is_some() {
            self.open.note(index, entry.condition);
        }
        Ok(())
    }

    fn end_retries(&mut self, index: u64) {
        match &mut self.retries {
            Some((until, changed)) if Instant::now() < *until => drop(changed.insert(index)),
            retries => *retries = None,
        }
    }

    /// Closes zones that writes have opened until so many more can be open, or else closes none.
    fn make_room(&mut self, volume: &mut Volume, more: usize) -> Result<(), Failure> {
        let most = self.max_open.unwrap_or(usize::MAX);
        let excess = (self.open.count() + more).saturating_sub(most);
        for index in self
            .open
            .to_close(excess)
            .ok_or(Failure::TooManyOpenZones)?
        {
            self.set(
                volume,
                index,
                Entry::closed(table::get(volume, index).written),
            )?;
        }
        Ok(())
    }

    fn leaves_conventional_zones(&self, bytes: &Range<u64>) -> bool {
        bytes.start < self.sequential_start() && bytes.end > self.sequential_start()
    }

    pub fn check_read(&self, bytes: &Range<u64>) -> Result<(), Failure> {
        match self.leaves_conventional_zones(bytes) {
            true => Err(Failure::ReadAcrossZones),
            false => Ok(()),
        }
    }

    /// After `AtPointer`, `end_write` has to follow. The bytes lie on the disk. Only if it `is_strict` must they end on a
    /// physical block.
    pub fn begin_write(
        &mut self,
        volume: &mut Volume,
        bytes: &Range<u64>,
        block_size: u64,
        is_strict: bool,
    ) -> Result<Write, Failure> {
        if self.leaves_conventional_zones(bytes) {
            return Err(Failure::WriteAcrossZones { pointer: None });
        }
        let zone = self.zone(volume, bytes.start);
        let Some(zone) = zone.filter(|zone| zone.condition != Conventional && !bytes.is_empty())
        else {
            return Ok(Write::Conventional);
        };
        let index = zone.start / self.zone_size;
        let pointer = Some(zone.pointer / block_size);
        let (is_whole, end) = (
            !is_strict || bytes.end.is_multiple_of(self.physical),
            self.writable(index).end,
        );
        let refusal = match zone.condition {
            _ if bytes.start >= end => Failure::GapZone,
            Full => Failure::InvalidZone,
            _ if bytes.end > end => Failure::WriteAcrossZones { pointer },
            _ if bytes.start != zone.pointer || !is_whole => Failure::UnalignedWrite { pointer },
            condition => {
                table::reserve(volume, index)?;
                self.make_room(volume, usize::from(matches!(condition, Empty | Closed)))?;
                return Ok(Write::AtPointer);
            }
        };
        let may_be_retry = self
            .retries
            .as_ref()
            .is_some_and(|(until, changed)| Instant::now() < *until && !changed.contains(&index));
        match may_be_retry && is_whole && bytes.end <= zone.pointer {
            true => Ok(Write::Repeat(refusal)),
            false => Err(refusal),
        }
    }

    /// Moves the pointer over the first `done` bytes of the write. One that has failed keeps whole physical blocks.
    pub fn end_write(
        &mut self,
        volume: &mut Volume,
        bytes: &Range<u64>,
        done: u64,
    ) -> Result<(), StoreError> {
        let index = bytes.start / self.zone_size;
        let (zone, reached) = (self.writable(index), bytes.start + done);
        let pointer = if reached == bytes.end {
            reached
        } else {
            bytes.start.max(reached - reached % self.physical)
        };
        if pointer > bytes.start {
            let condition = match table::get(volume, index).condition {
                _ if pointer == zone.end => Full,
                ExplicitlyOpen => ExplicitlyOpen,
                _ => ImplicitlyOpen,
            };
            let written = pointer - zone.start;
            self.set(volume, index, Entry { condition, written })?;
            self.end_retries(index);
        }
        if pointer < bytes.end {
            volume.discard(pointer, bytes.end - pointer)?;
        }
        Ok(())
    }

    /// Takes what `persist` needs beyond the pages of these bytes themselves.
    pub fn reserve_persist(
        &self,
        volume: &mut Volume,
        bytes: &Range<u64>,
    ) -> Result<(), StoreError> {
        let index = bytes.start / self.zone_size;
        if index < self.conventional || bytes.is_empty() {
            return Ok(());
        }
        let start = self.bytes(index).start;
        volume.reserve_flush(start, bytes.end - start, false)?;
        table::reserve_flush(volume, index)
    }

    /// Makes durable the sequential zones that hold these bytes, each with its pointer: a power cut
    /// cannot keep a block without those before it.
    pub fn persist(&self, volume: &mut Volume, bytes: &Range<u64>) -> Result<(), StoreError> {
        let first = self.conventional.max(bytes.start / self.zone_size);
        for index in (first..bytes.end.div_ceil(self.zone_size)).filter(|_| self.volatile) {
            volume.flush_range(self.bytes(index).start, table::get(volume, index).written)?;
            table::flush(volume, index)?;
        }
        Ok(())
    }

    /// Acts on the zone that starts at `start`, or on all that the action suits.
    pub fn manage(
        &mut self,
        volume: &mut Volume,
        action: ZoneAction,
        start: Option<u64>,
    ) -> Result<(), Failure> {
        let Some(start) = start else {
            let chosen = self.indexes(volume, |entry| match action {
                ZoneAction::Open => entry.condition == Closed,
                ZoneAction::Close => entry.is_open(),
                ZoneAction::Finish => entry.condition != Full,
                _ => true,
            });
            if action == ZoneAction::Open {
                self.make_room(volume, chosen.len())?;
            }
            return (chosen.into_iter()).try_for_each(|index| self.act(volume, action, index));
        };
        let zone = self.zone(volume, start);
        let zone = zone.filter(|zone| zone.start == start && zone.condition != Conventional);
        let condition = zone.ok_or(Failure::InvalidZone)?.condition;
        // A zone is open for as long as it takes to finish it.
        if matches!(
            (action, condition),
            (ZoneAction::Open | ZoneAction::Finish, Empty | Closed)
        ) {
            self.make_room(volume, 1)?;
        }
        self.act(volume, action, start / self.zone_size)
    }

    /// A reset and a finish are durable at once.
    fn act(&mut self, volume: &mut Volume, action: ZoneAction, index: u64) -> Result<(), Failure> {
        let (entry, zone) = (table::get(volume, index), self.bytes(index));
        let now = |condition: ZoneCondition| Entry { condition, ..entry };
        match action {
            ZoneAction::Reset => {
                self.set(volume, index, Entry::EMPTY)?;
                self.end_retries(index);
                volume.discard(zone.start, zone.end - zone.start)?;
                if self.volatile {
                    table::flush(volume, index)?;
                    volume.flush_range(zone.start, zone.end - zone.start)?;
                }
            }
            ZoneAction::Finish => {
                self.set(volume, index, now(Full))?;
                self.persist(volume, &zone)?;
            }
            ZoneAction::Open if entry.condition != Full => {
                self.set(volume, index, now(ExplicitlyOpen))?;
            }
            ZoneAction::Close if entry.is_open() => {
                self.set(volume, index, Entry::closed(entry.written))?;
            }
            _ => {}
        }
        Ok(())
    }
}
