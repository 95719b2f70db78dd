//! Building the disk as of a point in its log. The result is a tree that shares the log's pages.

use std::ops::Range;
use std::sync::atomic::AtomicU32;

use rangemap::RangeSet;
use scsi::StoreError;

use super::PAGE_SIZE;
use super::budget::Terms;
use super::edit::Editor;
use super::log::{read_entry, read_time};
use super::mapping::ZEROS;
use super::snapshot::Frozen;
use super::tree::{ROOT_LEVEL, span, touched};
use super::volume::split_at_pages;
use crate::api::{EntryDetail, LogEntry, LogKind, Point};

pub struct Recording {
    pub base: Frozen,
    pub(super) log: Frozen,
    pub len: u64,
    pub was_full: bool,
    /// A time after that of its last entry.
    pub(super) taken: u64,
}

impl Frozen {
    /// Nothing else may know of the tree yet.
    fn edit(
        &mut self,
        most_pages: u64,
        change: impl FnOnce(&mut Editor, &AtomicU32) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        let _hold = self.pool.budget.hold(most_pages, Terms::Strict)?;
        let root = AtomicU32::new(self.root);
        let changed = change(&mut Editor::new(self.pool.allocator()), &root);
        self.root = root.into_inner();
        changed
    }
}

impl Recording {
    pub fn entry(&self, number: u64) -> Option<LogEntry> {
        let found = (1..=self.len)
            .contains(&number)
            .then(|| read_entry(self.log.tree(), number));
        Some(found??.0)
    }

    /// Some of the bytes that an entry has written, from this offset of the disk on.
    pub fn read(&self, entry: &LogEntry, offset: u64, bytes: &mut [u8]) {
        let log = self.log.tree();
        match read_entry(log, entry.number).filter(|_| entry.kind == LogKind::Write) {
            Some((_, link)) => log.read(
                link + (offset - entry.offset / PAGE_SIZE * PAGE_SIZE),
                bytes,
            ),
            None => bytes.fill(0),
        }
    }

    fn matches_base(&self, entry: &LogEntry) -> bool {
        let (Range { mut start, end }, mut old, mut new) = (entry.bytes(), ZEROS, ZEROS);
        while start < end {
            let extent = self.base.extent(start, end - start);
            if entry.kind != LogKind::Write && !extent.mapped {
                start += extent.len;
                continue;
            }
            let len = PAGE_SIZE.min(end - start) as usize;
            self.base.read(start, &mut old[..len]);
            self.read(entry, start, &mut new[..len]);
            if old[..len] != new[..len] {
                return false;
            }
            start += len as u64;
        }
        true
    }

    /// None if the log is damaged.
    pub fn details(&self) -> Option<Vec<EntryDetail>> {
        let mut changed = RangeSet::new();
        let detail = |number| {
            let entry = self.entry(number)?;
            let (bytes, has_bytes) = (entry.bytes(), entry.length > 0);
            let is_redundant = has_bytes && !changed.overlaps(&bytes) && self.matches_base(&entry);
            if has_bytes && !is_redundant {
                changed.insert(bytes);
            }
            let time = read_time(self.log.tree(), number, self.taken);
            Some(EntryDetail { time, is_redundant })
        };
        (1..=self.len).map(detail).collect()
    }

    /// Applies some bytes of an entry whose first page is at `link` in the log.
    fn apply(
        &self,
        state: &mut Frozen,
        entry: &LogEntry,
        link: u64,
        bytes: Range<u64>,
    ) -> Result<(), StoreError> {
        const EDGES: u64 = 2 * ROOT_LEVEL as u64;
        let (log, has_data) = (self.log.tree(), entry.kind == LogKind::Write);
        let in_log = |offset: u64| link + (offset - entry.offset / PAGE_SIZE * PAGE_SIZE);
        let (mut whole, ends) = split_at_pages(bytes.start, bytes.end - bytes.start);
        if has_data {
            state.edit(
                EDGES + (whole.end - whole.start) / span(1),
                |editor, root| {
                    whole.try_for_each(|page| {
                        editor.link(root, page, log.page(in_log(page * PAGE_SIZE) / PAGE_SIZE))
                    })
                },
            )?;
        } else if !whole.is_empty() {
            state.edit(EDGES, |editor, root| editor.clear(root, ROOT_LEVEL, whole))?;
        }
        for end in ends {
            let mut page = ZEROS;
            let data = &mut page[..(end.end - end.start) as usize];
            if has_data {
                log.read(in_log(end.start), data);
            }
            state.edit(EDGES, |editor, root| {
                editor.own(root, ROOT_LEVEL, touched(end.start, 1))
            })?;
            let written = state.tree().overwrite::<false>(end.start, data);
            written.then_some(()).ok_or(StoreError::Failed)?;
        }
        Ok(())
    }

    /// What is lost lies within its entry.
    pub fn replay(&self, point: &Point) -> Result<Frozen, StoreError> {
        let mut lost: Vec<_> = point.lost.iter().collect();
        lost.sort_by_key(|lost| (lost.entry, lost.part));
        let (mut state, mut lost) = (self.base.share(), lost.into_iter().peekable());
        for number in 1..=point.at {
            let (entry, link) = read_entry(self.log.tree(), number).ok_or(StoreError::Failed)?;
            let Range { mut start, end } = entry.bytes();
            let gaps = std::iter::from_fn(|| lost.next_if(|lost| lost.entry == number));
            for gap in gaps
                .map(|lost| lost.bytes(&entry))
                .chain(std::iter::once(end..end))
            {
                if start < gap.start {
                    self.apply(&mut state, &entry, link, start..gap.start)?;
                }
                start = start.max(gap.end);
            }
        }
        state.pages = state.tree().pages();
        Ok(state)
    }
}
