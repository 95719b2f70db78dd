//! One batch's stay inside a disk's gate.

use std::ops::Range;
use std::sync::{RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use scsi::{Access, Counters, Extent, Kind, Store, StoreError};

use super::stats::Tally;
use super::{Disk, State};
use crate::fault::Verdict;
use crate::store::Window;

enum Guard<'a> {
    Shared(RwLockReadGuard<'a, State>),
    Alone(RwLockWriteGuard<'a, State>),
    Between,
}

pub struct Session<'a> {
    disk: &'a Disk,
    guard: Guard<'a>,
    tally: Tally,
    /// What the open transaction has changed, on a disk with a volatile cache.
    transaction: Option<Vec<Range<u64>>>,
}

impl Disk {
    #[inline]
    pub fn enter(&self) -> Session<'_> {
        self.enter_noting_wait(|| ())
    }

    /// Calls `before_waiting` if someone has the gate alone.
    #[inline]
    pub fn enter_noting_wait(&self, before_waiting: impl FnOnce()) -> Session<'_> {
        let state = self.gate.try_read().unwrap_or_else(|_| {
            before_waiting();
            self.state()
        });
        Session {
            disk: self,
            guard: Guard::Shared(state),
            tally: Tally::default(),
            transaction: None,
        }
    }
}

impl Session<'_> {
    #[inline(always)]
    pub fn state(&self) -> &State {
        match &self.guard {
            Guard::Shared(state) => state,
            Guard::Alone(state) => state,
            Guard::Between => unreachable!("only while `alone` runs"),
        }
    }

    /// Takes the gate alone for the rest of the batch. Others may pass through it first.
    pub fn alone(&mut self) -> &mut State {
        if matches!(self.guard, Guard::Shared(_)) {
            self.guard = Guard::Between;
            self.guard = Guard::Alone(self.disk.state_alone());
        }
        match &mut self.guard {
            Guard::Alone(state) => state,
            _ => unreachable!("it has just been taken"),
        }
    }

    /// As `alone`, unless one of those who passed first has cut the power or deleted the disk.
    fn alone_to_write(&mut self) -> Result<&mut State, StoreError> {
        let state = self.alone();
        if state.outage().is_some() {
            Err(StoreError::Failed)
        } else {
            Ok(state)
        }
    }

    #[inline]
    pub fn count(&mut self, access: &Access) {
        self.count_many(access.kind, 1, access.blocks);
    }

    #[inline]
    pub fn count_many(&mut self, kind: Kind, commands: u64, blocks: u64) {
        self.tally.commands[kind as usize] += commands;
        self.tally.blocks[kind as usize] += blocks;
    }

    pub fn count_failure(&mut self, kind: Kind) {
        self.tally.commands[kind as usize] += 1;
        self.tally.errors[kind as usize] += 1;
    }

    /// Adds a command to the trace, if one is running. It has to be counted as well.
    pub fn trace(&self, access: &Access, started: Instant, good: bool) {
        if let Some(trace) = &self.state().trace {
            trace.record(access, started, good);
        }
    }

    /// Leaves the gate. The initiator hears of the whole batch at once, `latency` after it began.
    #[inline]
    pub fn leave(self, latency: Duration) {
        drop(self.guard);
        self.disk.stats.add_batch(&self.tally, latency);
    }

    /// Decides a command's fate on a disk that is not calm. In an outage only what does not touch the
    /// medium may run.
    pub fn judge(&mut self, access: &Access, readiness_test: bool) -> Verdict {
        let state = self.state();
        if state.outage().is_none()
            && state
                .record
                .faults
                .cut_due(access.kind, state.volume.counters())
                .is_some()
        {
            let state = self.alone();
            if let Some(Err(error)) = state.record.faults.armed.map(|cut| state.cut_power(cut)) {
                log::error!("{}: {error:#}", state.record.name);
            }
            self.disk.wake_sleepers();
        }
        let state = self.state();
        match state.outage() {
            Some(_) if access.kind == Kind::Other => Verdict::Run(None),
            Some(sense) => Verdict::Fail(sense),
            None => state.record.faults.judge(
                access,
                readiness_test,
                state.record.block_size,
                state.volume.counters(),
            ),
        }
    }

    pub(super) fn begin(&mut self) -> Result<(), StoreError> {
        let state = self.alone_to_write()?;
        state.volume.begin();
        self.transaction = state.record.options.is_volatile().then(Vec::new);
        Ok(())
    }

    pub(super) fn end<T, E: From<StoreError>>(&mut self, outcome: Result<T, E>) -> Result<T, E> {
        let changed = self.transaction.take();
        let volume = &mut self.alone().volume;
        let outcome = outcome.inspect_err(|_| volume.abort())?;
        volume.commit()?;
        // It goes past the cache, or a power cut could keep half of it.
        for bytes in changed.into_iter().flatten() {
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
        self.state().record.options.is_volatile() && !self.state().volume.is_flushed()
    }

    /// As `read`, with the kernel doing the copy.
    #[inline]
    pub fn read_into(&mut self, offset: u64, mut window: Window) -> Result<(), StoreError> {
        self.state()
            .volume
            .read_into(offset, &mut window)
            .then_some(())
            .ok_or(StoreError::Failed)
    }

    /// As `write`, with the kernel doing the copy.
    #[inline]
    pub fn write_from(&mut self, offset: u64, mut window: Window) -> Result<(), StoreError> {
        let mut copied = self.state().volume.overwrite_from(offset, &mut window);
        if copied.is_none() {
            let volume = &mut self.alone_to_write()?.volume;
            volume.reserve(offset, window.len as u64)?;
            copied = volume.overwrite_from(offset, &mut window);
        }
        (copied == Some(true))
            .then_some(())
            .ok_or(StoreError::Failed)
    }

    #[cold]
    fn write_new_pages(&mut self, offset: u64, data: &[u8]) -> Result<(), StoreError> {
        self.alone_to_write()?.volume.write(offset, data)
    }
}

#[cold]
pub(super) fn extend_ranges(ranges: &mut Vec<Range<u64>>, bytes: Range<u64>) {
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
            self.alone_to_write()?.volume.reserve(offset, len)
        }
    }

    fn discard(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        self.note_change(offset, len);
        self.alone_to_write()?.volume.discard(offset, len)
    }

    fn extent(&mut self, offset: u64, max_len: u64) -> Extent {
        self.state().volume.extent(offset, max_len)
    }

    fn flush(&mut self) -> Result<(), StoreError> {
        if self.has_cached_writes() {
            self.alone_to_write()?.volume.flush();
        }
        Ok(())
    }

    fn persist(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        if self.has_cached_writes() {
            self.alone_to_write()?.volume.flush_range(offset, len)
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

    fn counters(&self) -> Counters {
        let (state, mut tally) = (self.state(), self.disk.stats.tally());
        tally.add(&self.tally);
        let (read, write, block_size) = (
            Kind::Read as usize,
            Kind::Write as usize,
            u64::from(state.record.block_size),
        );
        Counters {
            reads: tally.commands[read],
            writes: tally.commands[write],
            bytes_read: tally.blocks[read].wrapping_mul(block_size),
            bytes_written: tally.blocks[write].wrapping_mul(block_size),
            read_errors: tally.errors[read],
            write_errors: tally.errors[write],
            used_bytes: state.volume.used_bytes(),
            available_bytes: state.volume.available_bytes(),
        }
    }
}
