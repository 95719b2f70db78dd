//! A recording disk's log: a tree of entries and their data, beside the tree that the disk began with.
//!
//! A write's data is the disk's own pages as that write left them. The log shares them, so it copies nothing.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, compiler_fence};

use byteorder::{ByteOrder, LittleEndian};
use scsi::StoreError;

use super::budget::Terms;
use super::replay::Recording;
use super::tree::{ROOT_LEVEL, Tree, span, touched};
use super::volume::{Root, Volume};
use super::{HOLE, PAGE_SIZE};
use crate::api::limits::{MAX_LOG_ENTRIES, MAX_MARK_LEN, MAX_SIZE};
use crate::api::{LogEntry, LogKind};
use crate::host::monotonic_time;

const ENTRY_LEN: u64 = 32;
/// The place of entry 0 holds this byte.
const WAS_FULL: u64 = 0;
const FIRST_DATA_PAGE: u64 = span(2);
/// An entry's kind is its place in here, from 1.
const KINDS: [LogKind; 5] = [
    LogKind::Write,
    LogKind::Zero,
    LogKind::Discard,
    LogKind::Flush,
    LogKind::Mark,
];
const KIND_AT: usize = 31;
const FLAGS_AT: usize = 30;
const FUA: u8 = 1;
const ATOMIC: u8 = 2;
/// The rest of the flags' byte counts the entries in flight.
const IN_FLIGHT_SHIFT: u32 = 2;
/// The low bits of the time, which come round after 78 hours.
const TIME_AT: usize = 24;
const TIME_LEN: usize = 6;

/// Later than any that an entry has, on whichever disk.
fn next_time() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    let now = monotonic_time();
    let next = |last: u64| now.max(last + 1);
    let (Ok(last) | Err(last)) = LAST.fetch_update(Relaxed, Relaxed, |last| Some(next(last)));
    next(last)
}

/// The latest time before `now` that has the entry's bits.
pub(super) fn read_time(log: Tree, number: u64, now: u64) -> u64 {
    let mut bytes = [0; TIME_LEN];
    log.read(number * ENTRY_LEN + TIME_AT as u64, &mut bytes);
    let age = now.wrapping_sub(LittleEndian::read_u48(&bytes)) % (1 << (8 * TIME_LEN));
    now.saturating_sub(age)
}

/// Where the log ends. A restart finds that from the entries.
#[derive(Clone, Copy, Default)]
pub(super) struct End {
    pub entries: u64,
    pub data_pages: u64,
}

fn data_pages(entry: &LogEntry) -> u64 {
    let pages = touched(entry.offset, entry.length);
    match entry.kind {
        LogKind::Write => pages.end - pages.start,
        LogKind::Mark => 1,
        _ => 0,
    }
}

/// An entry, with the offset of its first page in the log. None past the end, and for nonsense.
pub(super) fn read_entry(log: Tree, number: u64) -> Option<(LogEntry, u64)> {
    let (mut bytes, mut words) = ([0; ENTRY_LEN as usize], [0; 3]);
    log.read(number * ENTRY_LEN, &mut bytes);
    LittleEndian::read_u64_into(&bytes[..24], &mut words);
    let [offset, length, link] = words.map(|word| (word <= MAX_SIZE).then_some(word));
    let kind = *KINDS.get(usize::from(bytes[KIND_AT]).checked_sub(1)?)?;
    let (offset, length, link) = (offset?, length?, link?);
    let mut entry = LogEntry {
        number,
        fua: bytes[FLAGS_AT] & FUA != 0,
        atomic: bytes[FLAGS_AT] & ATOMIC != 0,
        in_flight: bytes[FLAGS_AT] >> IN_FLIGHT_SHIFT,
        covers: (kind == LogKind::Flush).then_some(link),
        ..LogEntry::new(kind, offset..offset + length)
    };
    if kind == LogKind::Mark {
        let mut text = vec![0; MAX_MARK_LEN.min(std::mem::take(&mut entry.length) as usize)];
        log.read(link, &mut text);
        entry.text = Some(String::from_utf8_lossy(&text).into_owned());
    }
    Some((entry, link))
}

pub(super) fn was_full(log: Tree) -> bool {
    let mut byte = [0];
    log.read(WAS_FULL, &mut byte);
    byte != [0]
}

impl Volume {
    pub fn log_len(&self) -> u64 {
        self.log_end.entries
    }

    /// The memory that the log refers to. Some of it is the disk's too.
    pub fn log_bytes(&self) -> u64 {
        self.log_end.data_pages * PAGE_SIZE + self.log_end.entries * ENTRY_LEN
    }

    /// Finds the end of the log that an earlier daemon has kept.
    pub fn open_log(&mut self) {
        let (log, mut end) = (self.tree(Root::Log), End::default());
        while end.entries < MAX_LOG_ENTRIES
            && let Some((entry, _)) = read_entry(log, end.entries + 1)
        {
            end.entries += 1;
            end.data_pages += data_pages(&entry);
        }
        self.log_end = end;
    }

    /// Begins an empty log, from the disk as it is now.
    pub fn restart_log(&mut self) {
        let mut editor = self.editor();
        // A kill in between leaves the old log on the new base, which still replays to the disk as it is.
        editor.share(
            self.slot(Root::LogBase),
            self.tree(Root::Live).root,
            ROOT_LEVEL,
        );
        editor.replace(self.slot(Root::Log), HOLE, ROOT_LEVEL);
        editor.allocator.trim();
        drop(editor);
        (self.log_end, self.log_reserved) = Default::default();
        self.log_overflowed = false;
    }

    /// Takes over another disk's log, from the same pool. The caller makes the bytes those of its end.
    pub fn adopt_log(&mut self, recording: &Recording) {
        let mut editor = self.editor();
        // A kill in between leaves an empty log.
        editor.replace(self.slot(Root::Log), HOLE, ROOT_LEVEL);
        editor.share(self.slot(Root::LogBase), recording.base.root, ROOT_LEVEL);
        editor.share(self.slot(Root::Log), recording.log.root, ROOT_LEVEL);
        editor.allocator.trim();
        drop(editor);
        self.log_reserved = End::default();
        self.log_overflowed = recording.was_full;
        self.open_log();
    }

    fn own_log(&self, offset: u64, len: u64, terms: Terms) -> Result<(), StoreError> {
        if self.tree(Root::Log).owns(offset, len) {
            return Ok(());
        }
        self.own(Root::Log, touched(offset, len), terms, u64::MAX).0
    }

    fn write_log(&self, offset: u64, data: &[u8]) -> Result<(), StoreError> {
        let written = self.tree(Root::Log).overwrite::<false>(offset, data);
        written.then_some(()).ok_or(StoreError::Failed)
    }

    /// Makes sure that so many entries with so many pages can be appended, and a flush after them.
    pub fn reserve_log(&mut self, entries: u64, pages: u64) -> Result<(), StoreError> {
        if self.pages + self.log_bytes() / PAGE_SIZE + pages > self.limit {
            return Err(StoreError::NoSpace);
        }
        self.reserve_entries(entries + 1, pages, Terms::Strict)
    }

    /// A write that has been accepted can be flushed, whatever the limits are by then.
    pub fn reserve_log_flush(&mut self) -> Result<(), StoreError> {
        self.reserve_entries(1, 0, Terms::Overdraft)
    }

    fn reserve_entries(
        &mut self,
        entries: u64,
        pages: u64,
        terms: Terms,
    ) -> Result<(), StoreError> {
        let end = self.log_end;
        if end.entries + entries > MAX_LOG_ENTRIES {
            return Err(StoreError::NoSpace);
        }
        let wanted = End {
            entries: end.entries + entries,
            data_pages: end.data_pages + pages,
        };
        if wanted.entries <= self.log_reserved.entries
            && wanted.data_pages <= self.log_reserved.data_pages
        {
            return Ok(());
        }
        self.extend_log(wanted, terms)
    }

    /// Takes the nodes and the pages of entries up to there, which gives room to the end of the last of each.
    #[cold]
    fn extend_log(&mut self, wanted: End, terms: Terms) -> Result<(), StoreError> {
        let end = self.log_end;
        self.own_log(
            (end.entries + 1) * ENTRY_LEN,
            (wanted.entries - end.entries) * ENTRY_LEN,
            terms,
        )?;
        let mut page = end.data_pages;
        while page < wanted.data_pages {
            let _hold = self.pool.budget.hold(ROOT_LEVEL.into(), Terms::Strict)?;
            self.editor()
                .link(self.slot(Root::Log), FIRST_DATA_PAGE + page, HOLE)?;
            page = (page + 1).next_multiple_of(span(1));
        }
        self.log_reserved = End {
            entries: (wanted.entries + 1).next_multiple_of(PAGE_SIZE / ENTRY_LEN) - 1,
            data_pages: page.max(self.log_reserved.data_pages),
        };
        Ok(())
    }

    /// Room for it is reserved. A write's data is what the disk has there now.
    pub fn append_log(&mut self, entry: &LogEntry) -> Result<(), StoreError> {
        let first = FIRST_DATA_PAGE + self.log_end.data_pages;
        let mut length = entry.length;
        if let Some(text) = &entry.text {
            length = text.len() as u64;
            self.own_log(first * PAGE_SIZE, length, Terms::Strict)?;
            self.write_log(first * PAGE_SIZE, text.as_bytes())?;
        } else if entry.kind == LogKind::Write {
            let (live, mut editor) = (self.tree(Root::Live), self.editor());
            let pages = touched(entry.offset, entry.length);
            if let Some(slots) = self
                .tree(Root::Log)
                .own_entries(&(first..first + data_pages(entry)))
            {
                slots
                    .iter()
                    .zip(pages)
                    .for_each(|(slot, page)| editor.share(slot, live.page(page), 0));
            } else {
                for (index, page) in (first..).zip(pages) {
                    editor.link(self.slot(Root::Log), index, live.page(page))?;
                }
            }
        }
        let mut bytes = [0; KIND_AT];
        let link = entry.covers.unwrap_or(first * PAGE_SIZE);
        LittleEndian::write_u64_into(&[entry.offset, length, link], &mut bytes[..24]);
        bytes[TIME_AT..][..TIME_LEN].copy_from_slice(&next_time().to_le_bytes()[..TIME_LEN]);
        bytes[FLAGS_AT] = (u8::from(entry.fua) * FUA)
            | (u8::from(entry.atomic) * ATOMIC)
            | entry.in_flight.min(u8::MAX >> IN_FLIGHT_SHIFT) << IN_FLIGHT_SHIFT;
        let place = ((self.log_end.entries + 1) * ENTRY_LEN) as usize;
        let page = self.tree(Root::Log).page(place as u64 / PAGE_SIZE);
        assert_ne!(page, HOLE, "the entry is reserved");
        self.pool.map.write::<false>(page, place, &bytes);
        // The kind makes it an entry, so a kill leaves all of it or none.
        compiler_fence(SeqCst);
        let kind = KINDS.iter().take_while(|&&kind| kind != entry.kind).count() as u8 + 1;
        self.pool.map.write::<false>(page, place + KIND_AT, &[kind]);
        self.log_end.entries += 1;
        self.log_end.data_pages += data_pages(entry);
        Ok(())
    }

    /// Notes for good that a request has been refused for want of memory.
    pub fn note_log_full(&mut self) {
        let owned = self.own_log(WAS_FULL, 1, Terms::Overdraft);
        self.log_overflowed = owned.and_then(|()| self.write_log(WAS_FULL, &[1])).is_err();
    }

    /// The log as it is now, readable without the disk's lock.
    pub fn recording(&mut self, size: u64) -> Recording {
        // What was the log's own is shared from here on.
        self.log_reserved = End::default();
        let (base, log) = (self.tree(Root::LogBase), self.tree(Root::Log));
        Recording {
            was_full: self.log_overflowed || was_full(log),
            base: self.frozen(base.root, 0, size),
            log: self.frozen(log.root, 0, 0),
            len: self.log_end.entries,
            taken: next_time(),
        }
    }
}
