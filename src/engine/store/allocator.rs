//! Taking pages from a pool, sharing them, and giving them back to the kernel.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use scsi::StoreError;

use super::pool::Pool;
use super::{HOLE, PAGE_SIZE, Page, step};

/// Pages allocated ahead of need, so that first writes share their system calls.
const MOST_SPARE: u64 = 64;
/// A small pool has at most one spare page for this many in use.
const IN_USE_PER_SPARE: u64 = 256;
/// Freed pages kept for the next copy on write, which overwrites them whole.
const MOST_RECYCLED: usize = 64;

#[derive(Default)]
pub struct FreePages {
    /// Start and end of each hole in the file. A page taken from here starts as zeros.
    holes: BTreeMap<Page, Page>,
    spare: Range<Page>,
    recycled: Vec<Page>,
    in_use: u64,
}

impl FreePages {
    pub fn in_use(&self) -> u64 {
        self.in_use
    }
}

/// Held for one change to a tree. Pages that it frees go back when it is dropped.
pub struct Allocator<'a> {
    pub pool: &'a Pool,
    free: MutexGuard<'a, FreePages>,
    in_use_before: u64,
    expected: u64,
}

impl<'a> Allocator<'a> {
    pub fn new(pool: &'a Pool, free: MutexGuard<'a, FreePages>) -> Self {
        Allocator {
            pool,
            in_use_before: free.in_use,
            free,
            expected: 0,
        }
    }

    /// Announces how many pages the change will take, so that they come in one run.
    pub fn expect(&mut self, pages: u64) {
        self.expected = pages;
    }

    /// A page of zeros with one reference.
    pub fn zeroed(&mut self) -> Result<Page, StoreError> {
        if self.free.spare.is_empty() {
            self.refill()?;
        }
        let page = self.free.spare.next().ok_or(StoreError::NoSpace)?;
        Ok(self.hand_out(page))
    }

    /// A copy of a page with one reference. The copy of a node shares the node's children.
    pub fn copy_of(&mut self, original: Page, level: u32) -> Result<Page, StoreError> {
        let copy = match self.free.recycled.pop() {
            Some(page) => self.hand_out(page),
            None => self.zeroed()?,
        };
        self.pool.map.copy_page(original, copy);
        if level > 0 {
            self.pool
                .map
                .node(copy)
                .iter()
                .for_each(|child| self.retain(child.load(Relaxed)));
        }
        Ok(copy)
    }

    fn hand_out(&mut self, page: Page) -> Page {
        self.pool.map.references(page).store(1, Release);
        self.free.in_use += 1;
        self.expected = self.expected.saturating_sub(1);
        page
    }

    pub fn retain(&mut self, page: Page) {
        if page != HOLE {
            self.pool.map.references(page).fetch_add(1, Relaxed);
        }
    }

    /// Drops a reference that the files no longer hold.
    pub fn release(&mut self, page: Page, level: u32) {
        if page == HOLE || self.pool.map.references(page).fetch_sub(1, AcqRel) > 1 {
            return;
        }
        if level > 0 {
            for child in self.pool.map.node(page) {
                self.release(child.load(Acquire), level - 1);
            }
        }
        self.free.in_use -= 1;
        self.free.recycled.push(page);
    }

    /// `fallocate` reports a full tmpfs as an error, where a page fault would be a SIGBUS.
    fn refill(&mut self) -> Result<(), StoreError> {
        let (start, end) = match self.free.holes.pop_first() {
            Some(hole) => hole,
            None => self
                .pool
                .map
                .grow(&self.pool.file)
                .map(|pages| (pages.start, pages.end))
                .map_err(|_| StoreError::NoSpace)?,
        };
        let ahead = (self.free.in_use / IN_USE_PER_SPARE).min(MOST_SPARE);
        let run = |pages: u64| start..start + pages.clamp(1, (end - start).into()) as Page;
        let granted = [run(self.expected.max(ahead)), run(1)]
            .into_iter()
            .find(|pages| self.fallocate(FallocateFlags::empty(), pages).is_ok());
        self.add_hole(granted.as_ref().map_or(start, |pages| pages.end)..end);
        self.free.spare = granted.ok_or(StoreError::NoSpace)?;
        self.pool.map.populate(self.free.spare.clone());
        Ok(())
    }

    fn fallocate(&self, mode: FallocateFlags, pages: &Range<Page>) -> nix::Result<()> {
        let bytes = |pages: Page| i64::from(pages) * PAGE_SIZE as i64;
        loop {
            match fallocate(
                &self.pool.file,
                mode,
                bytes(pages.start),
                bytes(pages.end - pages.start),
            ) {
                Err(Errno::EINTR) => {}
                result => return result.inspect(|()| step()),
            }
        }
    }

    fn add_hole(&mut self, Range { mut start, mut end }: Range<Page>) {
        if start == end {
            return;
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
    }

    /// Gives unreferenced pages back to the kernel.
    pub fn punch(&mut self, pages: Range<Page>) {
        if pages.is_empty() {
            return;
        }
        match self.fallocate(
            FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE,
            &pages,
        ) {
            Ok(()) => self.add_hole(pages),
            // They still hold old bytes, so they are never used again.
            Err(error) => log::warn!("cannot free {} pages of the store: {error}", pages.len()),
        }
    }

    fn punch_recycled(&mut self) {
        let mut pages = std::mem::take(&mut self.free.recycled);
        pages.sort_unstable();
        for run in pages.chunk_by(|page, next| page + 1 == *next) {
            self.punch(run[0]..run[0] + run.len() as Page);
        }
    }

    /// Gives back every page that is kept only for speed, if this change has freed any.
    pub fn trim(&mut self) {
        if self.free.in_use < self.in_use_before {
            self.punch_recycled();
            let spare = std::mem::take(&mut self.free.spare);
            self.punch(spare);
        }
    }

    /// Counts pages that were found in use when the pool was opened.
    pub fn adopt(&mut self, pages: u64) {
        self.free.in_use += pages;
    }
}

impl Drop for Allocator<'_> {
    fn drop(&mut self) {
        if self.free.recycled.len() > MOST_RECYCLED {
            self.punch_recycled();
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
