//! One batch's hold on a disk's lock, and the store that it sees.

use std::ops::Range;
use std::time::{Duration, Instant};

use parking_lot::{RwLockReadGuard, RwLockWriteGuard};
use scsi::{Access, Counters, Extent, Kind, Sense, Store, StoreError, Zone, ZoneAction};

use super::{Disk, State};
use crate::engine::request::Failure;
use crate::engine::stats::Tally;
use crate::engine::store::Volume;
use crate::engine::zones::Zones;

enum Guard<'a> {
    Shared(RwLockReadGuard<'a, State>),
    Exclusive(Exclusive<'a>),
    Between,
}

struct Exclusive<'a>(RwLockWriteGuard<'a, State>);

impl Drop for Exclusive<'_> {
    /// A queue that panics must not leave its transaction to the others.
    fn drop(&mut self) {
        if self.0.volume.in_transaction() {
            self.0.volume.abort();
        }
    }
}

pub struct Session<'a> {
    disk: &'a Disk,
    guard: Guard<'a>,
    tally: Tally,
    /// What the open transaction has changed, on a disk with a volatile cache.
    transaction: Option<Vec<Range<u64>>>,
    /// The log's length before this batch.
    log_start: Option<u64>,
    arrivals: u64,
    /// How long each request has waited that this batch has released.
    pub(in crate::engine) waits: Vec<Duration>,
}

impl Disk {
    #[inline]
    pub fn enter(&self) -> Session<'_> {
        self.enter_noting_wait(|| ())
    }

    /// Calls `before_waiting` if someone holds the lock exclusively.
    #[inline]
    pub fn enter_noting_wait(&self, before_waiting: impl FnOnce()) -> Session<'_> {
        let state = self.state.try_read().unwrap_or_else(|| {
            before_waiting();
            self.state.read()
        });
        Session {
            disk: self,
            guard: Guard::Shared(state),
            tally: Tally::default(),
            transaction: None,
            log_start: None,
            arrivals: 0,
            waits: Vec::new(),
        }
    }
}

impl Session<'_> {
    #[inline(always)]
    pub fn state(&self) -> &State {
        match &self.guard {
            Guard::Shared(state) => state,
            Guard::Exclusive(state) => &state.0,
            Guard::Between => unreachable!("only while `exclusive` runs"),
        }
    }

    /// Holds the lock exclusively for the rest of the batch. Others may have it first.
    pub fn exclusive(&mut self) -> &mut State {
        if matches!(self.guard, Guard::Shared(_)) {
            self.guard = Guard::Between;
            self.guard = Guard::Exclusive(Exclusive(self.disk.state.write()));
        }
        match &mut self.guard {
            Guard::Exclusive(state) => &mut state.0,
            _ => unreachable!("it has just been taken"),
        }
    }

    /// As `exclusive`, unless one of those who came first has cut the power or deleted the disk.
    pub(in crate::engine) fn volume_to_change(&mut self) -> Result<&mut Volume, StoreError> {
        let state = self.exclusive();
        state
            .outage()
            .map_or(Ok(&mut state.volume), |_| Err(StoreError::Failed))
    }

    /// Likewise, for a zoned disk.
    pub(in crate::engine) fn zones_to_change(
        &mut self,
    ) -> Result<(&mut Zones, &mut Volume), StoreError> {
        self.volume_to_change()?;
        let State { zones, volume, .. } = self.exclusive();
        Ok((zones.as_mut().ok_or(StoreError::Failed)?, volume))
    }

    pub(in crate::engine) fn act_on_zones(
        &mut self,
        action: ZoneAction,
        start: Option<u64>,
    ) -> Result<(), Failure> {
        let (zones, volume) = self.zones_to_change()?;
        zones.manage(volume, action, start)
    }

    /// The entries of earlier batches. The initiator has not heard yet of those that this one adds, so a
    /// flush in it does not cover them.
    pub(in crate::engine) fn completed_log_entries(&mut self) -> u64 {
        let len = self.exclusive().volume.log_len();
        *self.log_start.get_or_insert(len)
    }

    /// Likewise, for a request that will run later.
    pub(in crate::engine) fn completed_log_entries_so_far(&self) -> u64 {
        self.log_start
            .unwrap_or_else(|| self.state().volume.log_len())
    }

    /// For a queue that takes in new requests within a batch, and counts how often. Its initiator may have
    /// heard of the earlier ones by then.
    #[inline]
    pub fn follow_arrivals(&mut self, count: u64) {
        if std::mem::replace(&mut self.arrivals, count) != count {
            self.log_start = None;
        }
    }

    #[cold]
    pub(in crate::engine) fn clear_ended_rules(&mut self, now: Instant) {
        self.exclusive()
            .edit_regardless(|metadata| metadata.faults.clear_ended(now));
    }

    pub(in crate::engine) fn cut_power_as_armed(&mut self) {
        let state = self.exclusive();
        if let Some(Err(error)) = state
            .metadata()
            .faults
            .armed
            .map(|cut| state.cut_power(cut))
        {
            log::error!("{}: {error}", state.config().name);
        }
        self.disk.watchers.wake();
    }

    #[inline]
    pub(in crate::engine) fn count(&mut self, kind: Kind, commands: u64, blocks: u64) {
        self.tally.commands[kind as usize] += commands;
        self.tally.blocks[kind as usize] += blocks;
    }

    /// Counts a command that has ended, and traces it if it is known `since` when it was there.
    #[inline(always)]
    pub fn account(&mut self, access: &Access, good: bool, since: Option<Instant>) {
        self.count(access.kind, 1, if good { access.blocks } else { 0 });
        self.tally.errors[access.kind as usize] += u64::from(!good);
        if let Some(since) = since
            && let Some(trace) = &self.state().runtime.trace
        {
            trace.record(access, since, good);
        }
    }

    /// Lets go of the lock. The initiator hears of the whole batch at once, `latency` after it began.
    #[inline]
    pub fn leave(self, latency: Duration) {
        drop(self.guard);
        self.disk.stats.add_batch(&self.tally, latency, &self.waits);
    }

    pub(in crate::engine) fn begin(&mut self) -> Result<(), StoreError> {
        self.volume_to_change()?.begin();
        self.transaction = self.state().config().options.is_volatile().then(Vec::new);
        Ok(())
    }

    pub(in crate::engine) fn end<T, E: From<StoreError>>(
        &mut self,
        outcome: Result<T, E>,
    ) -> Result<T, E> {
        let changed = self.transaction.take();
        let volume = &mut self.exclusive().volume;
        let outcome = outcome.inspect_err(|_| volume.abort())?;
        // It goes past the cache, or a power cut could keep half of it.
        let changed = changed.unwrap_or_default();
        let reserved = changed.iter().try_for_each(|bytes| {
            volume.reserve_flush(bytes.start, bytes.end - bytes.start, false)
        });
        reserved.inspect_err(|_| volume.abort())?;
        volume.commit()?;
        for bytes in changed {
            volume.flush_range(bytes.start, bytes.end - bytes.start)?;
        }
        Ok(outcome)
    }

    #[inline]
    fn note_change(&mut self, offset: u64, len: u64) {
        if let Some(changed) = &mut self.transaction {
            extend_ranges(changed, offset..offset + len);
        }
    }

    fn has_cached_writes(&self) -> bool {
        self.state().config().options.is_volatile() && !self.state().volume.is_flushed()
    }

    #[cold]
    fn write_new_pages(&mut self, offset: u64, data: &[u8]) -> Result<(), StoreError> {
        self.volume_to_change()?.write(offset, data)
    }
}

#[cold]
fn extend_ranges(ranges: &mut Vec<Range<u64>>, bytes: Range<u64>) {
    match ranges.last_mut() {
        Some(last) if last.end == bytes.start => last.end = bytes.end,
        _ => ranges.push(bytes),
    }
}

impl Store for Session<'_> {
    #[inline(always)]
    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), StoreError> {
        self.state().volume.read(offset, buffer);
        Ok(())
    }

    #[inline(always)]
    fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), StoreError> {
        self.note_change(offset, data.len() as u64);
        if self.state().volume.overwrite(offset, data) {
            Ok(())
        } else {
            self.write_new_pages(offset, data)
        }
    }

    fn reserve(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        if self.state().volume.owns(offset, len) {
            Ok(())
        } else {
            self.volume_to_change()?.reserve(offset, len)
        }
    }

    fn discard(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        self.note_change(offset, len);
        self.volume_to_change()?.discard(offset, len)
    }

    fn extent(&mut self, offset: u64, max_len: u64) -> Extent {
        self.state().volume.extent(offset, max_len)
    }

    fn flush(&mut self) -> Result<(), StoreError> {
        if self.has_cached_writes() {
            self.volume_to_change()?.flush();
        }
        Ok(())
    }

    fn reserve_persist(&mut self, offset: u64, len: u64, stores: bool) -> Result<(), StoreError> {
        if !self.state().config().options.is_volatile() {
            return Ok(());
        }
        self.volume_to_change()?
            .reserve_flush(offset, len, stores)?;
        let State { zones, volume, .. } = self.exclusive();
        zones.as_ref().map_or(Ok(()), |zones| {
            zones.reserve_persist(volume, &(offset..offset + len))
        })
    }

    fn persist(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        if self.has_cached_writes() {
            self.volume_to_change()?.flush_range(offset, len)
        } else {
            Ok(())
        }
    }

    fn atomically<T, E: From<StoreError>>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        self.begin()?;
        let outcome = work(self);
        self.end(outcome)
    }

    fn zone(&mut self, offset: u64) -> Option<Zone> {
        let state = self.state();
        state.zones.as_ref()?.zone(&state.volume, offset)
    }

    fn manage_zones(&mut self, action: ZoneAction, start: Option<u64>) -> Result<(), Sense> {
        // The trait speaks SCSI, since only a SCSI command calls it.
        self.act_on_zones(action, start)
            .map_err(|failure| match failure {
                Failure::NoSpace => StoreError::NoSpace.into(),
                Failure::TooManyOpenZones => Sense::INSUFFICIENT_ZONE_RESOURCES,
                Failure::InvalidZone => Sense::INVALID_FIELD_IN_CDB,
                _ => StoreError::Failed.into(),
            })
    }

    fn defects(&self) -> scsi::Defects {
        self.state().defects()
    }

    fn counters(&self) -> Counters {
        let (read_errors, write_errors) = self.state().uncorrected_errors();
        let (state, mut tally) = (self.state(), self.disk.stats.tally());
        tally.add(&self.tally);
        let (read, write, block_size) = (
            Kind::Read as usize,
            Kind::Write as usize,
            u64::from(state.config().block_size),
        );
        Counters {
            reads: tally.commands[read],
            writes: tally.commands[write],
            bytes_read: tally.blocks[read].wrapping_mul(block_size),
            bytes_written: tally.blocks[write].wrapping_mul(block_size),
            read_errors,
            write_errors,
            used_bytes: state.volume.used_bytes(),
            available_bytes: state.volume.available_bytes(),
        }
    }
}
