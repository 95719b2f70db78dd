//! The volatile write cache: a second root that holds the disk as it was last flushed.

use std::ops::Range;

use scsi::StoreError;

use super::PAGE_SIZE;
use super::budget::Terms;
use super::tree::{ROOT_LEVEL, touched};
use super::volume::{Root, Volume, split_at_pages};

/// Past this many ranges, a flush shares the whole tree.
const MOST_DIRTY_RANGES: usize = 4096;

/// Where the live tree may differ from the flushed one.
pub(super) enum Dirty {
    Anywhere,
    /// Ranges of data pages.
    Within(Vec<Range<u64>>),
}

impl Dirty {
    pub const NOWHERE: Dirty = Dirty::Within(Vec::new());

    /// A flush leaves every page shared, so none changes without being noted here first.
    #[inline]
    pub fn note(&mut self, pages: &Range<u64>) {
        let Dirty::Within(ranges) = self else {
            return;
        };
        let is_full = ranges.len() == MOST_DIRTY_RANGES;
        match ranges.last_mut() {
            _ if pages.is_empty() => {}
            Some(last) if last.end == pages.start => last.end = pages.end,
            _ if is_full => *self = Dirty::Anywhere,
            _ => ranges.push(pages.clone()),
        }
    }
}

impl Volume {
    /// Whether `flush` would change nothing.
    pub fn is_flushed(&self) -> bool {
        matches!(&self.dirty, Dirty::Within(ranges) if ranges.is_empty())
            || self.tree(Root::Flushed).root == self.tree(Root::Live).root
    }

    /// Updates the flushed tree's own nodes in place. If it shared the live tree's, the next write would
    /// have to copy a node of each level again. A kill may leave it partly done, as it may any flush.
    pub fn flush(&mut self) {
        let dirty = std::mem::replace(&mut self.dirty, Dirty::Anywhere);
        let (flushed, live) = (self.slot(Root::Flushed), self.tree(Root::Live).root);
        let mut editor = self.editor();
        match dirty {
            Dirty::Anywhere => editor.share(flushed, live, ROOT_LEVEL),
            Dirty::Within(mut ranges) => {
                // Write pointers lie above the data, and must not be durable before it.
                ranges.sort_unstable_by_key(|pages| pages.start);
                for pages in ranges {
                    editor.graft_at_least(flushed, ROOT_LEVEL, pages, live);
                }
            }
        }
        drop(editor);
        self.dirty = Dirty::NOWHERE;
    }

    /// Flushes one range and leaves the rest in the cache.
    pub fn flush_range(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        let (whole, ends) = split_at_pages(offset, len);
        if !whole.is_empty() {
            let hold = self
                .pool
                .budget
                .hold(2 * u64::from(ROOT_LEVEL), Terms::Overdraft)?;
            self.editor().graft(
                self.slot(Root::Flushed),
                ROOT_LEVEL,
                whole,
                self.tree(Root::Live).root,
            )?;
            drop(hold);
        }
        for bytes in ends {
            let (mut live, mut flushed) = ([0; PAGE_SIZE as usize], [0; PAGE_SIZE as usize]);
            let len = (bytes.end - bytes.start) as usize;
            self.tree(Root::Live).read(bytes.start, &mut live[..len]);
            self.tree(Root::Flushed)
                .read(bytes.start, &mut flushed[..len]);
            if live != flushed {
                self.own(
                    Root::Flushed,
                    touched(bytes.start, 1),
                    Terms::Overdraft,
                    u64::MAX,
                )
                .0?;
                self.tree(Root::Flushed)
                    .overwrite::<false>(bytes.start, &live[..len])
                    .then_some(())
                    .ok_or(StoreError::Failed)?;
            }
        }
        Ok(())
    }

    /// Flushes the blocks that `chosen` picks, by their offset, from those that may be in the cache.
    /// Where memory is short a block stays in the cache, which a power cut may do to any of them.
    pub fn flush_some(&mut self, block_size: u64, chosen: impl Fn(u64) -> bool) {
        for page in self
            .tree(Root::Live)
            .differences(self.tree(Root::Flushed).root)
        {
            let blocks = (page * PAGE_SIZE..(page + 1) * PAGE_SIZE).step_by(block_size as usize);
            for offset in blocks.filter(|&offset| chosen(offset)) {
                let _ = self.flush_range(offset, block_size);
            }
        }
    }

    /// Forgets whatever was not flushed.
    pub fn drop_cache(&mut self) {
        let mut editor = self.editor();
        editor.share(
            self.slot(Root::Live),
            self.tree(Root::Flushed).root,
            ROOT_LEVEL,
        );
        editor.allocator.trim();
        drop(editor);
        self.dirty = Dirty::NOWHERE;
        self.pages = self.tree(Root::Live).pages();
    }
}
