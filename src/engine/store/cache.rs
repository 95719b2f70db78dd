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
            Some(last) if last == pages => {}
            Some(last) if last.end == pages.start => last.end = pages.end,
            _ if is_full => *self = Dirty::Anywhere,
            _ => ranges.push(pages.clone()),
        }
    }
}

/// The first and the last of some data pages.
fn edges(pages: &Range<u64>) -> impl Iterator<Item = u64> + use<> {
    let mut pages = pages.clone();
    pages.next().into_iter().chain(pages.next_back())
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

    /// The most pages that `flush_range` takes: the nodes along both edges, and a page for each ragged end.
    fn cost_to_flush(&self, offset: u64, len: u64) -> u64 {
        let (flushed, (whole, ends)) = (self.tree(Root::Flushed), split_at_pages(offset, len));
        let nodes = edges(&whole).map(|index| flushed.cost_to_own_nodes(index));
        let ends = ends.map(|bytes| flushed.cost_to_own(touched(bytes.start, 1)));
        nodes.chain(ends.map(|cost| cost.added + cost.copied)).sum()
    }

    /// Takes the pages that `flush_range` will need, so that a change cannot land and then fail to be durable.
    /// For a change that `stores` data it takes those of `reserve` too. Past a limit it takes none.
    pub fn reserve_flush(&mut self, offset: u64, len: u64, stores: bool) -> Result<(), StoreError> {
        let cost = self.cost_to_flush(offset, len);
        if cost == 0 {
            return Ok(());
        }
        if !stores {
            return self.overdraw(|volume, terms| volume.own_flushed(offset, len, terms));
        }
        let budget = self.budget();
        let hold = budget.hold(cost, Terms::Strict)?;
        self.reserve(offset, len)?;
        drop(hold);
        self.own_flushed(offset, len, Terms::Overdraft)
    }

    fn own_flushed(&mut self, offset: u64, len: u64, terms: Terms) -> Result<(), StoreError> {
        let (whole, ends) = split_at_pages(offset, len);
        self.dirty.note(&touched(offset, len));
        let _hold = self
            .pool
            .budget
            .hold(self.cost_to_flush(offset, len), terms)?;
        let (mut editor, root) = (self.editor(), self.slot(Root::Flushed));
        edges(&whole).try_for_each(|index| editor.own_nodes(root, index).map(drop))?;
        ends.into_iter()
            .try_for_each(|bytes| editor.own(root, ROOT_LEVEL, touched(bytes.start, 1)))
    }

    /// Flushes one range and leaves the rest in the cache.
    pub fn flush_range(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        self.overdraw(|volume, terms| volume.flush_range_on(terms, offset, len))
    }

    fn flush_range_on(&mut self, terms: Terms, offset: u64, len: u64) -> Result<(), StoreError> {
        let (whole, ends) = split_at_pages(offset, len);
        if !whole.is_empty() {
            let nodes =
                edges(&whole).map(|index| self.tree(Root::Flushed).cost_to_own_nodes(index));
            let _hold = self.pool.budget.hold(nodes.sum(), terms)?;
            self.editor().graft(
                self.slot(Root::Flushed),
                ROOT_LEVEL,
                whole,
                self.tree(Root::Live).root,
            )?;
        }
        for bytes in ends {
            let (mut live, mut flushed) = ([0; PAGE_SIZE as usize], [0; PAGE_SIZE as usize]);
            let len = (bytes.end - bytes.start) as usize;
            self.tree(Root::Live).read(bytes.start, &mut live[..len]);
            self.tree(Root::Flushed)
                .read(bytes.start, &mut flushed[..len]);
            if live != flushed {
                self.own(Root::Flushed, touched(bytes.start, 1), terms, u64::MAX)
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
