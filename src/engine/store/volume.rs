//! One disk's bytes: its tree, its limit and its transactions.
//!
//! `&self` reads and overwrites in place, from any number of threads. `&mut self` changes the tree.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicU32, AtomicU64};

use scsi::{Extent, StoreError};

use super::budget::{Budget, Terms};
use super::cache::Dirty;
use super::cursor::Cursor;
use super::edit::Editor;
use super::mapping::{Direction, Window, ZEROS};
use super::pool::Pool;
use super::snapshot::Snapshot;
use super::tree::{Cost, ROOT_LEVEL, Tree, touched};
use super::{HOLE, PAGE_SIZE, Page, Shortage, log};

const PAGE: usize = PAGE_SIZE as usize;

/// The words of a disk's anchor page that hold roots.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Root {
    Live = 0,
    /// What a volatile cache has made durable.
    Flushed = 1,
    /// An unfinished transaction, which a restart forgets.
    Shadow = 2,
    /// Of a disk that records: what it began with, and its log.
    LogBase = 3,
    Log = 4,
}

pub struct Volume {
    pub(super) pool: Arc<Pool>,
    /// None for a volume that only stands in for a lost one.
    pub(super) manifest: Option<PathBuf>,
    pub(super) anchor: Page,
    pub(super) snapshots: Vec<Snapshot>,
    /// The root that reads and writes go through, and its count of pages.
    pub(super) current: Root,
    pub(super) pages: u64,
    pub(super) dirty: Dirty,
    pages_before_transaction: u64,
    pub(super) limit: u64,
    /// The pages that it has taken past the daemon's limit.
    debt: u64,
    pub(super) journal_len: u64,
    pub(super) log_end: log::End,
    /// How far it can grow without a new page of its own.
    pub(super) log_reserved: log::End,
    /// The log was full, and there was no page left even to note that in.
    pub(super) log_overflowed: bool,
}

/// Splits a range of bytes into its whole pages and the ragged ends.
pub(super) fn split_at_pages(
    offset: u64,
    len: u64,
) -> (Range<u64>, impl Iterator<Item = Range<u64>>) {
    let end = offset + len;
    let head_end = offset.next_multiple_of(PAGE_SIZE).min(end);
    let tail_start = (end / PAGE_SIZE * PAGE_SIZE).max(head_end);
    let ends = [offset..head_end, tail_start..end]
        .into_iter()
        .filter(|bytes| !bytes.is_empty());
    (touched(head_end, tail_start - head_end), ends)
}

impl Volume {
    pub(super) fn at(
        pool: Arc<Pool>,
        manifest: Option<PathBuf>,
        anchor: Page,
        pages: u64,
    ) -> Volume {
        let snapshots = Vec::new();
        *super::lock(&pool.members) += usize::from(manifest.is_some());
        Volume {
            pool,
            manifest,
            anchor,
            snapshots,
            current: Root::Live,
            pages,
            dirty: Dirty::Anywhere,
            pages_before_transaction: 0,
            limit: u64::MAX,
            debt: 0,
            journal_len: 0,
            log_end: log::End::default(),
            log_reserved: log::End::default(),
            log_overflowed: false,
        }
    }

    pub(super) fn empty(
        pool: Arc<Pool>,
        id: &str,
        manifest: Option<PathBuf>,
    ) -> Result<Volume, StoreError> {
        let mut allocator = pool.allocator();
        let anchor = allocator.zeroed()?;
        if pool.seal_anchor(id, anchor).is_err() {
            allocator.release(anchor, 0);
            return Err(StoreError::Failed);
        }
        drop(allocator);
        Ok(Volume::at(pool, manifest, anchor, 0))
    }

    #[inline]
    pub(super) fn slot(&self, root: Root) -> &AtomicU32 {
        &self.pool.map.node(self.anchor)[root as usize]
    }

    #[inline]
    pub(super) fn tree(&self, root: Root) -> Tree<'_> {
        Tree {
            map: &self.pool.map,
            root: self.slot(root).load(Acquire),
        }
    }

    pub(super) fn editor(&self) -> Editor<'_> {
        Editor::new(self.pool.allocator())
    }

    /// Numbers that survive a restart at the price of a store each. A new volume's are zero.
    pub fn counters(&self) -> &[AtomicU64] {
        self.pool.map.counters(self.anchor)
    }

    pub fn budget(&self) -> Arc<Budget> {
        self.pool.budget.clone()
    }

    pub fn set_limit(&mut self, bytes: Option<u64>) {
        self.limit = bytes.map_or(u64::MAX, |bytes| bytes / PAGE_SIZE);
    }

    /// The memory that the disk refers to, its tree included.
    pub fn used_bytes(&self) -> u64 {
        self.pages * PAGE_SIZE
    }

    /// How much more it may take, within its own limit and the daemon's.
    pub fn available_bytes(&self) -> u64 {
        let budget = &self.pool.budget;
        let own = self
            .limit
            .saturating_sub(self.pages)
            .saturating_mul(PAGE_SIZE);
        own.min(budget.limit_bytes().saturating_sub(budget.used_bytes()))
    }

    #[inline(always)]
    pub fn read(&self, offset: u64, buffer: &mut [u8]) {
        self.tree(self.current).read(offset, buffer);
    }

    /// Writes if that needs no new page; otherwise changes nothing and returns false.
    #[inline(always)]
    pub fn overwrite(&self, offset: u64, data: &[u8]) -> bool {
        self.tree(self.current).overwrite::<true>(offset, data)
    }

    /// As `read`, with the kernel doing the copy. Returns whether that succeeded.
    #[inline]
    pub fn read_into(&self, offset: u64, window: &mut Window) -> bool {
        self.tree(self.current)
            .exchange(Direction::ToFile, offset, window)
            == Some(true)
    }

    /// Likewise for `overwrite`. None if the write needs a new page.
    #[inline]
    pub fn overwrite_from(&self, offset: u64, window: &mut Window) -> Option<bool> {
        self.tree(self.current)
            .exchange(Direction::FromFile, offset, window)
    }

    #[inline]
    pub fn cursor(&self) -> Cursor<'_> {
        Cursor::new(self.tree(self.current))
    }

    /// Whether `overwrite` would succeed.
    pub fn owns(&self, offset: u64, len: u64) -> bool {
        self.tree(self.current).owns(offset, len)
    }

    pub fn extent(&self, offset: u64, max_len: u64) -> Extent {
        self.tree(self.current).extent(offset, max_len)
    }

    /// Allocates whatever `overwrite` needs in a range. Past a limit it allocates nothing.
    pub fn reserve(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        let terms = if self.in_transaction() {
            Terms::Overdraft
        } else {
            Terms::Strict
        };
        let pages = touched(offset, len);
        self.dirty.note(&pages);
        self.own_within_limit(pages.clone(), terms).or_else(|_| {
            // Garbage may be what fills the tmpfs.
            self.pool.budget.collect_garbage();
            self.own_within_limit(pages, terms)
        })
    }

    #[inline]
    fn own_within_limit(&mut self, pages: Range<u64>, terms: Terms) -> Result<(), StoreError> {
        let room = self.limit.saturating_sub(self.pages);
        let (result, growth) = self.own(self.current, pages, terms, room);
        self.pages = self.pages.saturating_add_signed(growth);
        result
    }

    /// Also returns the pages that the tree has gained, which it may have even after an error.
    pub(super) fn own(
        &self,
        root: Root,
        pages: Range<u64>,
        terms: Terms,
        room: u64,
    ) -> (Result<(), StoreError>, i64) {
        if pages.is_empty() {
            return (Ok(()), 0);
        }
        let (tree, mut cost) = (self.tree(root), Cost::default());
        let entries = tree.own_entries(&pages);
        match entries {
            Some(entries) => cost.add_entries(tree.map, entries, true),
            None => cost = tree.cost_to_own(pages.clone()),
        }
        match self.pool.budget.hold(cost.added + cost.copied, terms) {
            Ok(_hold) if cost.added <= room => {
                let mut editor = self.editor();
                editor.allocator.expect(cost.added + cost.copied);
                let result = match entries {
                    Some(entries) => editor.own_entries(entries),
                    None => editor.own(self.slot(root), ROOT_LEVEL, pages),
                };
                let growth = editor.growth;
                // The pages are charged here, and until then the hold must cover them.
                drop(editor);
                (result, growth)
            }
            Ok(_) => (Err(Shortage::DiskLimit.into()), 0),
            Err(error) => (Err(error), 0),
        }
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), StoreError> {
        self.reserve(offset, data.len() as u64)?;
        // New pages have just been zeroed or copied, so they are in the caches already.
        self.tree(self.current)
            .overwrite::<false>(offset, data)
            .then_some(())
            .ok_or(StoreError::Failed)
    }

    /// As `write`, with the kernel doing the copy.
    pub fn write_from(&mut self, offset: u64, window: &mut Window) -> Result<(), StoreError> {
        self.reserve(offset, window.len as u64)?;
        (self.overwrite_from(offset, window) == Some(true))
            .then_some(())
            .ok_or(StoreError::Failed)
    }

    /// Runs a step that may go past the daemon's limit, and leaves other volumes room to do the same.
    pub(super) fn overdraw<T>(&mut self, step: impl FnOnce(&mut Volume, Terms) -> T) -> T {
        let before = self.pool.budget.excess();
        let debt = self.debt.min(before);
        let outcome = step(self, Terms::Share(debt));
        self.debt = (debt + self.pool.budget.excess()).saturating_sub(before);
        outcome
    }

    /// Makes a range read as zeros, and frees the pages that hold nothing else. On failure it reads as before.
    pub fn discard(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        self.dirty.note(&touched(offset, len));
        match self.in_transaction() {
            true => self.discard_on(Terms::Overdraft, offset, len),
            false => self.overdraw(|volume, terms| volume.discard_on(terms, offset, len)),
        }
    }

    fn discard_on(&mut self, terms: Terms, offset: u64, len: u64) -> Result<(), StoreError> {
        let (mut emptied, ends) = (touched(offset, len), split_at_pages(offset, len).1);
        let mut zeroed = [0..0, 0..0];
        for (bytes, zeroed) in ends.zip(&mut zeroed) {
            let (start, len) = (
                bytes.start as usize % PAGE,
                (bytes.end - bytes.start) as usize,
            );
            let (mut page, index) = ([0; PAGE], bytes.start / PAGE_SIZE);
            self.read(index * PAGE_SIZE, &mut page);
            let already_zero = page[start..][..len] == ZEROS[..len];
            page[start..][..len].fill(0);
            if page == ZEROS {
                continue;
            }
            match index == emptied.start {
                true => emptied.start += 1,
                false => emptied.end -= 1,
            }
            if !already_zero {
                self.own(self.current, index..index + 1, terms, 0).0?;
                *zeroed = bytes;
            }
        }
        self.clear(emptied, terms)?;
        let is_zeroed = |bytes: &Range<u64>| {
            self.overwrite(bytes.start, &ZEROS[..(bytes.end - bytes.start) as usize])
        };
        zeroed
            .iter()
            .all(is_zeroed)
            .then_some(())
            .ok_or(StoreError::Failed)
    }

    fn clear(&mut self, pages: Range<u64>, terms: Terms) -> Result<(), StoreError> {
        if pages.is_empty() {
            return Ok(());
        }
        // At most the nodes along the two edges of the range are copied, and only in a shared tree.
        let tree = self.tree(self.current);
        let copied = match tree.own_entries(&pages) {
            Some(_) => 0,
            None => [pages.start, pages.end - 1]
                .iter()
                .map(|&page| tree.cost_to_own(page..page + 1).copied)
                .sum(),
        };
        let hold = self.pool.budget.hold(copied, terms)?;
        let mut editor = self.editor();
        let result = editor.clear(self.slot(self.current), ROOT_LEVEL, pages);
        editor.allocator.trim();
        let growth = editor.growth;
        drop((editor, hold));
        self.pages = self.pages.saturating_add_signed(growth);
        result
    }

    /// Sends changes to a copy of the tree until `commit` or `abort`.
    pub fn begin(&mut self) {
        self.editor().share(
            self.slot(Root::Shadow),
            self.tree(Root::Live).root,
            ROOT_LEVEL,
        );
        (self.current, self.pages_before_transaction) = (Root::Shadow, self.pages);
    }

    pub fn in_transaction(&self) -> bool {
        self.current == Root::Shadow
    }

    /// Publishes the changes since `begin` with one store, unless they would stay beyond the daemon's limit.
    pub fn commit(&mut self) -> Result<(), StoreError> {
        let overdrawn = self.pool.budget.overdrawn();
        if overdrawn > 0 {
            let (freed, taken) = (
                self.tree(Root::Live).own_pages(),
                self.tree(Root::Shadow).own_pages(),
            );
            if taken > freed && overdrawn > freed {
                self.abort();
                return Err(Shortage::DaemonLimit.into());
            }
        }
        self.editor().share(
            self.slot(Root::Live),
            self.tree(Root::Shadow).root,
            ROOT_LEVEL,
        );
        self.end_transaction();
        Ok(())
    }

    pub fn abort(&mut self) {
        self.pages = self.pages_before_transaction;
        self.end_transaction();
    }

    fn end_transaction(&mut self) {
        self.editor()
            .replace(self.slot(Root::Shadow), HOLE, ROOT_LEVEL);
        self.current = Root::Live;
    }
}
