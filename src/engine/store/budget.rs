//! The daemon's memory limit, over all pools.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use scsi::StoreError;

use super::garbage::Collector;
use super::{PAGE_SIZE, Shortage};

/// How far past the limit a step may go that gives memory back in the end: a discard in a shared tree,
/// or the copies that make an overwrite atomic.
const OVERDRAFT_PAGES: u64 = (16 << 20) / PAGE_SIZE;

#[derive(Debug)]
pub struct Budget {
    limit: u64,
    used: AtomicU64,
    pub(super) collector: Collector,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Terms {
    Strict,
    /// For a step whose pages come back as it ends.
    Overdraft,
    /// For one whose pages may stay. Its volume has so many past the limit already, and gets no more than it leaves.
    Share(u64),
}

/// Keeps other disks from spending pages that a change is about to allocate.
pub struct Hold<'a>(&'a Budget, u64);

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.0.refund(self.1);
    }
}

impl Budget {
    pub fn new(bytes: u64) -> Budget {
        Budget {
            limit: bytes / PAGE_SIZE,
            used: AtomicU64::new(0),
            collector: Collector::default(),
        }
    }

    pub fn limit_bytes(&self) -> u64 {
        self.limit * PAGE_SIZE
    }

    pub fn used_bytes(&self) -> u64 {
        self.used.load(Relaxed) * PAGE_SIZE
    }

    /// Returns once every page that changes have let go of so far is back with the kernel.
    pub fn collect_garbage(&self) {
        self.collector.collect();
    }

    /// It may collect garbage to make room, so the caller holds no allocator.
    pub(super) fn hold(&self, pages: u64, terms: Terms) -> Result<Hold<'_>, StoreError> {
        let limit = self.limit
            + match terms {
                Terms::Strict => 0,
                Terms::Overdraft => OVERDRAFT_PAGES,
                Terms::Share(debt) => OVERDRAFT_PAGES.saturating_sub(debt + pages),
            };
        let spend = |used| (pages == 0 || used + pages <= limit).then_some(used + pages);
        let try_to_spend = || self.used.fetch_update(Relaxed, Relaxed, spend);
        try_to_spend()
            .or_else(|_| {
                self.collect_garbage();
                try_to_spend()
            })
            .map(|_| Hold(self, pages))
            .map_err(|_| Shortage::DaemonLimit.into())
    }

    /// Pages in use beyond the limit. As in `hold`, garbage does not count.
    pub(super) fn overdrawn(&self) -> u64 {
        if self.used.load(Relaxed) > self.limit {
            self.collect_garbage();
        }
        self.used.load(Relaxed).saturating_sub(self.limit)
    }

    /// Pages beyond the limit, garbage included.
    pub(super) fn excess(&self) -> u64 {
        self.used.load(Relaxed).saturating_sub(self.limit)
    }

    pub(super) fn charge(&self, pages: u64) {
        self.used.fetch_add(pages, Relaxed);
    }

    pub(super) fn refund(&self, pages: u64) {
        self.used.fetch_sub(pages, Relaxed);
    }
}
