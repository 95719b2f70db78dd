//! Changes to the shape of a tree. Each fills a page, publishes it with one store, and only then lets
//! go of the page that it replaces.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use scsi::StoreError;

use super::allocator::Allocator;
use super::tree::{ROOT_LEVEL, child, children, count, find, index_at, is_own, part_of, span};
use super::{HOLE, PAGE_SIZE, Page, step};

/// Edits one tree, and keeps count of the pages that `own` and `clear` add to it and take from it.
pub struct Editor<'a> {
    pub allocator: Allocator<'a>,
    pub growth: i64,
}

impl<'a> Editor<'a> {
    pub fn new(allocator: Allocator<'a>) -> Self {
        Editor {
            allocator,
            growth: 0,
        }
    }

    /// Hands the caller's reference to `page` over to a slot.
    #[inline]
    pub fn replace(&mut self, slot: &AtomicU32, page: Page, level: u32) {
        let old = slot.swap(page, AcqRel);
        step();
        self.allocator.release(old, level);
    }

    /// Makes a slot name `page` too.
    pub fn share(&mut self, slot: &AtomicU32, page: Page, level: u32) {
        self.allocator.retain(page);
        self.replace(slot, page, level);
    }

    #[inline(always)]
    fn own_page(&mut self, slot: &AtomicU32, level: u32) -> Result<Page, StoreError> {
        let old = slot.load(Acquire);
        if is_own(&self.allocator.pool.map, old) {
            return Ok(old);
        }
        let page = if old == HOLE {
            self.allocator.zeroed()?
        } else {
            self.allocator.copy_of(old, level)?
        };
        self.growth += i64::from(old == HOLE);
        self.replace(slot, page, level);
        Ok(page)
    }

    /// Makes a range the tree's own, without changing what it reads as.
    pub fn own(
        &mut self,
        slot: &AtomicU32,
        level: u32,
        pages: Range<u64>,
    ) -> Result<(), StoreError> {
        let page = self.own_page(slot, level)?;
        let node = self.allocator.pool.map.node(page);
        if level == 1 {
            return self.own_entries(part_of(node, &pages));
        }
        children(level, pages).try_for_each(|(index, part)| self.own(&node[index], level - 1, part))
    }

    /// As `own`, for entries of a leaf that is the tree's own already.
    #[inline]
    pub fn own_entries(&mut self, entries: &[AtomicU32]) -> Result<(), StoreError> {
        entries
            .iter()
            .try_for_each(|entry| self.own_page(entry, 0).map(drop))
    }

    /// Makes the nodes above the data page with this index the tree's own, and returns its slot.
    pub fn own_nodes<'slot>(
        &mut self,
        root: &'slot AtomicU32,
        index: u64,
    ) -> Result<&'slot AtomicU32, StoreError>
    where
        'a: 'slot,
    {
        let (map, mut slot) = (&self.allocator.pool.map, root);
        for level in (1..=ROOT_LEVEL).rev() {
            slot = &map.node(self.own_page(slot, level)?)[index_at(level, index * PAGE_SIZE)];
        }
        Ok(slot)
    }

    /// Makes the data page with this index share `page`, which may be from anywhere in the pool. It does not
    /// count in `growth`.
    pub fn link(&mut self, root: &AtomicU32, index: u64, page: Page) -> Result<(), StoreError> {
        let slot = self.own_nodes(root, index)?;
        self.share(slot, page, 0);
        Ok(())
    }

    /// Makes a range holes.
    pub fn clear(
        &mut self,
        slot: &AtomicU32,
        level: u32,
        pages: Range<u64>,
    ) -> Result<(), StoreError> {
        let (map, page) = (&self.allocator.pool.map, slot.load(Acquire));
        if page == HOLE {
            return Ok(());
        }
        if pages == (0..span(level)) {
            self.growth -= count(map, page, level, &|page| page != HOLE) as i64;
            self.replace(slot, HOLE, level);
            return Ok(());
        }
        if !is_own(map, page) && find(map, page, level, pages.clone(), true).is_none() {
            return Ok(());
        }
        let node = map.node(self.own_page(slot, level)?);
        children(level, pages)
            .try_for_each(|(index, part)| self.clear(&node[index], level - 1, part))?;
        self.prune(slot, level);
        Ok(())
    }

    /// Makes a range share the pages that another tree has there. `source` is that tree's page for this slot.
    pub fn graft(
        &mut self,
        slot: &AtomicU32,
        level: u32,
        pages: Range<u64>,
        source: Page,
    ) -> Result<(), StoreError> {
        if slot.load(Acquire) == source {
            return Ok(());
        }
        if pages == (0..span(level)) {
            self.share(slot, source, level);
            return Ok(());
        }
        let map = &self.allocator.pool.map;
        let node = map.node(self.own_page(slot, level)?);
        children(level, pages).try_for_each(|(index, part)| {
            self.graft(&node[index], level - 1, part, child(map, source, index))
        })?;
        self.prune(slot, level);
        Ok(())
    }

    /// As `graft`, but it may take more of `source` than the range, and so needs no page.
    pub fn graft_at_least(
        &mut self,
        slot: &AtomicU32,
        level: u32,
        pages: Range<u64>,
        source: Page,
    ) {
        let (map, page) = (&self.allocator.pool.map, slot.load(Acquire));
        if page == source {
            return;
        }
        if pages == (0..span(level)) || source == HOLE || !is_own(map, page) {
            return self.share(slot, source, level);
        }
        for (index, part) in children(level, pages) {
            self.graft_at_least(
                &map.node(page)[index],
                level - 1,
                part,
                child(map, source, index),
            );
        }
    }

    fn prune(&mut self, slot: &AtomicU32, level: u32) {
        if self
            .allocator
            .pool
            .map
            .node(slot.load(Acquire))
            .iter()
            .all(|entry| entry.load(Acquire) == HOLE)
        {
            self.growth -= 1;
            self.replace(slot, HOLE, level);
        }
    }
}
