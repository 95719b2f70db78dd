//! What an administrator does with a recording disk's log.

use scsi::StoreError;

use super::{Disk, State};
use crate::api::{EntryDetail, Error, Log, LogEntry, LogKind, Point, Result, error, require};
use crate::engine::store::{Frozen, PAGE_SIZE, Recording};

impl State {
    fn require_log(&self) -> Result<()> {
        self.require_data()?;
        require!(
            self.config().options.device.record,
            Invalid,
            "{:?} keeps no log; create it, or clone it, with `record`",
            self.config().name
        );
        Ok(())
    }

    fn require_within(&self, offset: u64, length: u64) -> Result<()> {
        require!(
            offset.saturating_add(length) <= self.config().size,
            Invalid,
            "the log has a write past the end of the disk"
        );
        Ok(())
    }

    /// Refuses a change to the bytes that no entry could stand for.
    pub(super) fn require_no_log(&self) -> Result<()> {
        require!(
            !self.config().options.device.record,
            Invalid,
            "{:?} is recording, and its log would no longer be true; use 'tcmu-mem clone', with `at` for an earlier state",
            self.config().name
        );
        Ok(())
    }
}

fn no_room(error: StoreError) -> Error {
    match error {
        StoreError::NoSpace => error!(
            Limit,
            "the log is full, or the memory is at its limit; raise the `limit` of the disk or of 'tcmu-mem serve', or write less"
        ),
        StoreError::Failed => error!(System, "the log is damaged"),
    }
}

fn check(point: &Point, recording: &Recording) -> Result<()> {
    let (at, len) = (point.at, recording.len);
    require!(
        at <= len,
        NotFound,
        "the log has {len} entries, and no entry {at}; 'tcmu-mem log' lists them"
    );
    for lost in &point.lost {
        let write = recording
            .entry(lost.entry)
            .filter(|entry| entry.number <= at && entry.changes_data());
        let is_within = |entry: LogEntry| {
            let bytes = lost.bytes(&entry);
            entry.offset <= bytes.start && bytes.end <= entry.bytes().end
        };
        require!(
            write.is_some_and(is_within),
            Invalid,
            "{lost} is not a write, or bytes of one, among the first {at} entries; 'tcmu-mem log' lists them"
        );
    }
    Ok(())
}

impl Disk {
    pub fn recording(&self) -> Result<Recording> {
        let mut state = self.state.write();
        state.require_log()?;
        let size = state.config().size;
        Ok(state.volume.recording(size))
    }

    pub fn log(&self) -> Result<Log> {
        let (recording, config) = (self.recording()?, self.config());
        let entries: Option<_> = (1..=recording.len)
            .map(|number| recording.entry(number))
            .collect();
        Ok(Log {
            entries: entries.ok_or_else(|| no_room(StoreError::Failed))?,
            was_full: recording.was_full,
            physical: config.physical_block_size().into(),
            alignment: config.options.device.lowest_aligned.unwrap_or(0)
                * u64::from(config.block_size),
        })
    }

    pub fn log_details(&self) -> Result<Vec<EntryDetail>> {
        let details = self.recording()?.details();
        details.ok_or_else(|| no_room(StoreError::Failed))
    }

    /// Makes a clone of this disk read as it does, with the same log.
    pub fn copy_log_to(&self, clone: &Disk) -> Result<()> {
        let recording = self.recording()?;
        let end = Point {
            at: recording.len,
            lost: Vec::new(),
        };
        self.replay_onto(clone, &end)?;
        clone.change(|state| {
            state.require_log()?;
            state.volume.adopt_log(&recording);
            Ok(())
        })
    }

    /// Stores bytes of a log that is being imported. Its next entry, or its restart, stands for them.
    pub fn import_bytes(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let mut state = self.state.write();
        state.require_log()?;
        state.require_within(offset, bytes.len() as u64)?;
        state.volume.write(offset, bytes).map_err(no_room)
    }

    /// A write's bytes have been stored. A mark only keeps its place.
    pub fn import_entry(&self, kind: LogKind, offset: u64, length: u64) -> Result<()> {
        let mut state = self.state.write();
        state.require_log()?;
        state.require_within(offset, length)?;
        let entry = LogEntry {
            covers: (kind == LogKind::Flush).then(|| state.volume.log_len()),
            text: (kind == LogKind::Mark).then(|| "imported".to_owned()),
            ..LogEntry::new(kind, offset..offset + length)
        };
        let volume = &mut state.volume;
        if entry.changes_data() && kind != LogKind::Write {
            volume.discard(offset, length).map_err(no_room)?;
        }
        let pages = if kind == LogKind::Write {
            length / PAGE_SIZE + 2
        } else {
            1
        };
        volume
            .reserve_log(1, pages)
            .and_then(|()| volume.append_log(&entry))
            .map_err(no_room)
    }

    pub fn mark(&self, text: String) -> Result<()> {
        let mut state = self.state.write();
        state.require_log()?;
        let entry = LogEntry {
            text: Some(text),
            ..LogEntry::new(LogKind::Mark, 0..0)
        };
        let volume = &mut state.volume;
        let marked = volume
            .reserve_log(1, 1)
            .and_then(|()| volume.append_log(&entry));
        marked
            .inspect_err(|_| volume.note_log_full())
            .map_err(no_room)
    }

    /// All that has been written is durable from now on.
    pub fn restart_log(&self) -> Result<()> {
        self.change_and_collect(|state| {
            state.require_log()?;
            state.volume.flush();
            state.volume.restart_log();
            Ok(())
        })
    }

    fn replay(&self, point: &Point) -> Result<(Frozen, Recording)> {
        let recording = self.recording()?;
        check(point, &recording)?;
        Ok((recording.replay(point).map_err(no_room)?, recording))
    }

    pub fn freeze_at(&self, point: &Point) -> Result<Frozen> {
        Ok(self.replay(point)?.0)
    }

    /// Makes a clone of this disk read as a point in the log, which spares its device being made again.
    /// If the clone records, its log begins there. Returns a digest of those bytes.
    pub fn replay_onto(&self, clone: &Disk, point: &Point) -> Result<u128> {
        let (instant, recording) = self.replay(point)?;
        let is_clone = clone.freeze(None)?.shares_pool_with(&instant);
        clone.change(|state| {
            state.require_data()?;
            require!(
                is_clone,
                Invalid,
                "{:?} is not a clone of that disk",
                state.config().name
            );
            state.roll_to(&instant);
            if state.config().options.device.record {
                state.volume.restart_log();
            }
            state.fail_held();
            Ok(instant.digest(&recording.base))
        })
    }
}
