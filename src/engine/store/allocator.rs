//! Taking pages from a pool, sharing them, and letting go of them.

use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, MutexGuard};

use scsi::StoreError;

use super::garbage::{DeadNode, Garbage, drop_reference, split_kernel_pages};
use super::mapping::{HUGE_PAGES, ZEROS};
use super::pool::{Pool, Punched};
use super::{HOLE, Page, Shortage};

/// Small pages allocated ahead of need, so that first writes share their system calls.
const MOST_SPARE: u64 = 64;
/// A small pool has at most one spare page for this many in use.
const IN_USE_PER_SPARE: u64 = 256;
/// A pool with this many pages in use takes its memory a huge page at a time.
const LARGE_POOL: u64 = 2 * HUGE_PAGES as u64;
/// The kernel searches hard before it refuses a huge page, so the next so many are not asked for.
const PAUSE_AFTER_REFUSAL: u32 = 32;
/// Freed pages that may wait to be used again for as long as they like.
const MOST_RECYCLED: usize = 64;
/// Dead nodes that one change walks itself: those of a path and a few more. The rest are garbage.
const NODES_PER_CHANGE: u32 = 8;

#[derive(Default)]
pub struct FreePages {
    /// Start and end of each hole in the file. A page taken from here starts as zeros.
    holes: BTreeMap<Page, Page>,
    spare: Range<Page>,
    /// Freed pages that still have their memory and their old bytes.
    recycled: VecDeque<Page>,
    dead: Vec<DeadNode>,
    /// With those beneath dead nodes.
    in_use: u64,
    /// The collector is to take the spare pages too.
    trimming: bool,
    /// The collector knows of this pool.
    scheduled: bool,
    huge_pages_to_skip: u32,
}

impl FreePages {
    pub fn in_use(&self) -> u64 {
        self.in_use
    }
}

/// Held for one change to a tree. The budget learns of it when it is dropped.
pub struct Allocator<'a> {
    pub pool: &'a Arc<Pool>,
    free: MutexGuard<'a, FreePages>,
    in_use_before: u64,
    expected: u64,
    nodes_to_walk: u32,
}

impl<'a> Allocator<'a> {
    pub fn new(pool: &'a Arc<Pool>, free: MutexGuard<'a, FreePages>) -> Self {
        Allocator {
            pool,
            in_use_before: free.in_use,
            free,
            expected: 0,
            nodes_to_walk: NODES_PER_CHANGE,
        }
    }

    /// Announces how many pages the change will take, so that they come in one run.
    pub fn expect(&mut self, pages: u64) {
        self.expected = pages;
    }

    /// A page of zeros with one reference.
    #[inline]
    pub fn zeroed(&mut self) -> Result<Page, StoreError> {
        let page = match self.free.recycled.pop_front() {
            Some(page) => {
                self.pool.map.write::<false>(page, 0, &ZEROS);
                page
            }
            None => self.take_spare()?,
        };
        Ok(self.hand_out(page))
    }

    /// A copy of a page with one reference. The copy of a node shares the node's children.
    pub fn copy_of(&mut self, original: Page, level: u32) -> Result<Page, StoreError> {
        let copy = match self.free.recycled.pop_front() {
            Some(page) => page,
            None => self.take_spare()?,
        };
        let map = &self.pool.map;
        map.copy_page(original, copy);
        if level > 0 {
            map.for_each_child(copy, |child| self.retain(child));
        }
        Ok(self.hand_out(copy))
    }

    #[inline]
    fn take_spare(&mut self) -> Result<Page, StoreError> {
        if self.free.spare.is_empty() {
            self.refill()?;
        }
        self.free.spare.next().ok_or(StoreError::NoSpace)
    }

    #[inline]
    fn hand_out(&mut self, page: Page) -> Page {
        self.pool.map.references(page).store(1, Release);
        self.free.in_use += 1;
        self.expected = self.expected.saturating_sub(1);
        page
    }

    #[inline]
    pub fn retain(&mut self, page: Page) {
        if page != HOLE {
            self.pool.map.references(page).fetch_add(1, Relaxed);
        }
    }

    /// Drops a reference that the files no longer hold.
    #[inline]
    pub fn release(&mut self, page: Page, level: u32) {
        if drop_reference(&self.pool.map, page) {
            self.free_page(page, level);
        }
    }

    fn free_page(&mut self, page: Page, level: u32) {
        let FreePages {
            recycled,
            dead,
            in_use,
            ..
        } = &mut *self.free;
        let (garbage, waiting) = (dead.len(), recycled.len());
        match level {
            0 => recycled.push_back(page),
            _ => dead.push(DeadNode { page, level }),
        }
        while dead.len() > garbage
            && self.nodes_to_walk > 0
            && let Some(node) = dead.pop()
        {
            self.nodes_to_walk -= 1;
            node.free(&self.pool.map, dead, |page| recycled.push_back(page));
        }
        *in_use -= (recycled.len() - waiting) as u64;
    }

    /// Makes the start of the first hole the spare pages.
    #[cold]
    fn refill(&mut self) -> Result<(), StoreError> {
        let pool = self.pool;
        let (start, end) = match self.free.holes.pop_first() {
            Some(hole) => hole,
            None => pool
                .map
                .grow(&pool.file)
                .map(|pages| (pages.start, pages.end))
                .map_err(|error| match error.kind() {
                    ErrorKind::StorageFull => Shortage::PoolSize,
                    _ => Shortage::AddressSpace,
                })?,
        };
        // No run crosses into the next huge page, which could then not be had whole.
        let room = (end - start).min(HUGE_PAGES - start % HUGE_PAGES);
        let is_huge = room == HUGE_PAGES && self.free.in_use + self.expected >= LARGE_POOL;
        let ahead = (self.free.in_use / IN_USE_PER_SPARE).min(MOST_SPARE);
        let len = if is_huge {
            room
        } else {
            self.expected.max(ahead).clamp(1, room.into()) as Page
        };
        let wanted = start..start + len;
        if is_huge {
            self.ask_for_huge_page(&wanted);
        }
        let granted = if pool.allocate(&wanted) {
            Some(wanted)
        } else {
            // Asking for the huge page may have left a small one.
            pool.punch(&wanted);
            Some(start..start + 1).filter(|page| pool.allocate(page))
        };
        self.add_hole(granted.as_ref().map_or(start, |pages| pages.end)..end);
        self.free.spare = granted.ok_or(Shortage::Tmpfs)?;
        pool.map.populate(self.free.spare.clone());
        Ok(())
    }

    /// Small pages do as well, so no error matters. Linux 6.1 even reports one when it has done as asked.
    fn ask_for_huge_page(&mut self, pages: &Range<Page>) {
        if self.free.huge_pages_to_skip > 0 {
            self.free.huge_pages_to_skip -= 1;
        } else if self
            .pool
            .ask_for_huge_page(pages)
            .is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
        {
            self.free.huge_pages_to_skip = PAUSE_AFTER_REFUSAL;
        }
    }

    /// Returns the hole that they have become a part of.
    fn add_hole(&mut self, Range { mut start, mut end }: Range<Page>) -> Range<Page> {
        if start == end {
            return start..end;
        }
        if let Some((&before, _)) = self
            .free
            .holes
            .range(..start)
            .next_back()
            .filter(|&(_, &until)| until == start)
        {
            start = before;
        }
        end = self.free.holes.remove(&end).unwrap_or(end);
        self.free.holes.insert(start, end);
        start..end
    }

    /// A kernel with larger pages has only zeroed the ends of what was punched. Here no hole can be taken meanwhile.
    fn add_punched(&mut self, pages: Range<Page>) {
        let hole = self.add_hole(pages.clone());
        for whole in split_kernel_pages(&pages, &hole) {
            self.pool.punch(&whole);
        }
    }

    /// Gives back unreferenced pages that were found when the pool was opened.
    pub fn punch(&mut self, pages: Range<Page>) {
        if !pages.is_empty() && self.pool.punch(&pages) != Punched::Failed {
            self.add_hole(pages);
        }
    }

    /// Has every page that is kept only for speed given back, if this change has freed any.
    pub fn trim(&mut self) {
        self.free.trimming |= self.free.in_use < self.in_use_before;
    }

    /// Nothing uses these pages again until `take_back`.
    pub fn take_garbage(&mut self) -> Garbage {
        let free = &mut *self.free;
        let mut pages = Vec::from(std::mem::take(&mut free.recycled));
        if std::mem::take(&mut free.trimming) {
            pages.extend(std::mem::take(&mut free.spare));
        }
        free.scheduled = false;
        Garbage {
            nodes: std::mem::take(&mut free.dead),
            pages,
        }
    }

    /// Takes back garbage, of which `counted` pages were still in use. What the kernel has `kept` is offered to
    /// it again in the next collection.
    pub fn take_back(mut self, holes: Vec<Range<Page>>, kept: Vec<Page>, counted: u64) {
        holes.into_iter().for_each(|hole| self.add_punched(hole));
        self.free.trimming |= !kept.is_empty();
        self.free.recycled.extend(kept);
        self.free.in_use -= counted;
    }

    /// Counts pages that were found in use when the pool was opened.
    pub fn adopt(&mut self, pages: u64) {
        self.free.in_use += pages;
    }
}

impl Drop for Allocator<'_> {
    fn drop(&mut self) {
        let free = &mut *self.free;
        let has_garbage =
            free.trimming || !free.dead.is_empty() || free.recycled.len() > MOST_RECYCLED;
        if has_garbage && !std::mem::replace(&mut free.scheduled, true) {
            self.pool.budget.collector.schedule(self.pool);
        }
        match self.free.in_use.checked_sub(self.in_use_before) {
            Some(taken) => self.pool.budget.charge(taken),
            None => self
                .pool
                .budget
                .refund(self.in_use_before - self.free.in_use),
        }
    }
}
