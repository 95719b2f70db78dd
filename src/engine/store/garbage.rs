//! Giving pages back to the kernel while I/O goes on.
//!
//! A change only unlinks what it replaces. Walking a large subtree and punching its pages out of the file
//! come later, under no lock that a request needs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::AcqRel;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::unistd::{SysconfVar, sysconf};

use super::mapping::{HUGE_PAGES, Mapping};
use super::pool::{Pool, Punched};
use super::{Budget, HOLE, PAGE_SIZE, Page, lock};

/// Pages that are freed within this time of each other share their system calls, or are used again first.
const DELAY: Duration = Duration::from_millis(100);
/// The longest that a collection keeps a CPU from a queue that wants it.
const TURN: Duration = Duration::from_millis(1);

/// A node that has lost its last reference, and still holds those to its children.
pub struct DeadNode {
    pub page: Page,
    pub level: u32,
}

/// Drops a reference, and returns whether it was the last.
#[inline]
pub fn drop_reference(map: &Mapping, page: Page) -> bool {
    page != HOLE && map.references(page).fetch_sub(1, AcqRel) == 1
}

impl DeadNode {
    /// Frees the node and the data pages that die with it. Nodes that die with it join `dead`.
    pub fn free(self, map: &Mapping, dead: &mut Vec<DeadNode>, mut free: impl FnMut(Page)) {
        let level = self.level - 1;
        let known = dead.len();
        map.for_each_child(self.page, |page| match level {
            _ if !drop_reference(map, page) => {}
            0 => free(page),
            _ => dead.push(DeadNode { page, level }),
        });
        // They are taken from the end, and pages that are freed in order are used again in runs.
        dead[known..].reverse();
        free(self.page);
    }
}

/// What a pool hands over to be collected.
pub struct Garbage {
    /// The budget still counts these and all that dies with them.
    pub nodes: Vec<DeadNode>,
    pub pages: Vec<Page>,
}

/// Pages by the huge page that they lie in. One that is free as a whole then goes without being split.
#[derive(Default)]
struct Groups(BTreeMap<Page, Vec<Page>>);

impl Groups {
    fn add(&mut self, pages: &[Page]) {
        for group in pages.chunk_by(|page, next| page / HUGE_PAGES == next / HUGE_PAGES) {
            self.0
                .entry(group[0] / HUGE_PAGES)
                .or_default()
                .extend(group);
        }
    }
}

fn runs_of(mut pages: Vec<Page>) -> Vec<Range<Page>> {
    pages.sort_unstable();
    let runs = pages.chunk_by(|page, next| page + 1 == *next);
    runs.map(|run| run[0]..run[0] + run.len() as Page).collect()
}

/// The kernel's pages at the ends of a punched run that it has not freed, and that lie wholly in this hole.
pub fn split_kernel_pages(run: &Range<Page>, hole: &Range<Page>) -> Vec<Range<Page>> {
    let bytes = sysconf(SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(0);
    ends_within(run, hole, (bytes as u64 / PAGE_SIZE).max(1) as Page)
}

fn ends_within(run: &Range<Page>, hole: &Range<Page>, len: Page) -> Vec<Range<Page>> {
    let mut ends: Vec<_> = [run.start, run.end]
        .into_iter()
        .filter(|edge| edge % len != 0)
        .map(|edge| edge - edge % len..edge.next_multiple_of(len))
        .filter(|page| hole.start <= page.start && page.end <= hole.end)
        .collect();
    ends.dedup();
    ends
}

fn collect_from(pool: &Arc<Pool>) {
    let mut turn_began = Instant::now();
    let mut take_turns = || {
        if turn_began.elapsed() >= TURN {
            std::thread::yield_now();
            turn_began = Instant::now();
        }
    };
    let Garbage {
        mut nodes,
        mut pages,
    } = pool.allocator().take_garbage();
    let (mut groups, mut counted) = (Groups::default(), 0);
    groups.add(&pages);
    while let Some(node) = nodes.pop() {
        pages.clear();
        node.free(&pool.map, &mut nodes, |page| pages.push(page));
        groups.add(&pages);
        counted += pages.len() as u64;
        take_turns();
    }
    for group in groups.0.into_values() {
        let refund = counted.min(group.len() as u64);
        counted -= refund;
        let (mut holes, mut kept) = (Vec::new(), Vec::new());
        for run in runs_of(group) {
            take_turns();
            // What has kept this huge page whole is not likely to be gone by the next run.
            match kept.is_empty().then(|| pool.punch(&run)) {
                Some(Punched::Freed) => holes.push(run),
                Some(Punched::Zeroed) | None => kept.extend(run),
                Some(Punched::Failed) => {}
            }
        }
        pool.allocator().take_back(holes, kept, refund);
    }
}

#[derive(Debug, Default)]
struct Waiting {
    pools: Vec<Weak<Pool>>,
    stopping: bool,
}

/// The pools that have garbage.
#[derive(Debug, Default)]
pub struct Collector {
    waiting: Mutex<Waiting>,
    changed: Condvar,
    /// Held from taking the pools until their garbage is gone.
    collecting: Mutex<()>,
}

impl Collector {
    pub fn schedule(&self, pool: &Arc<Pool>) {
        lock(&self.waiting).pools.push(Arc::downgrade(pool));
        self.changed.notify_one();
    }

    /// The caller holds no pool's allocator.
    pub fn collect(&self) {
        let _collecting = lock(&self.collecting);
        let pools = std::mem::take(&mut lock(&self.waiting).pools);
        for pool in pools.iter().filter_map(Weak::upgrade) {
            collect_from(&pool);
        }
    }

    /// False once it is told to stop.
    fn await_garbage(&self) -> bool {
        let is_idle = |waiting: &mut Waiting| waiting.pools.is_empty() && !waiting.stopping;
        let waiting = self.changed.wait_while(lock(&self.waiting), is_idle);
        let waiting = waiting.unwrap_or_else(PoisonError::into_inner);
        self.changed
            .wait_timeout_while(waiting, DELAY, |waiting| !waiting.stopping)
            .is_ok_and(|(_, delay)| delay.timed_out())
    }
}

/// Collects what nobody waits for, until it is dropped.
pub struct CollectorThread {
    budget: Arc<Budget>,
    thread: Option<JoinHandle<()>>,
}

impl CollectorThread {
    pub fn start(budget: Arc<Budget>) -> CollectorThread {
        let shared = budget.clone();
        let thread = std::thread::Builder::new()
            .name("collector".to_owned())
            .spawn(move || {
                while shared.collector.await_garbage() {
                    shared.collector.collect();
                }
            })
            .inspect_err(|error| {
                log::warn!("cannot start a thread ({error}), so discarded memory comes back only at the limit or with 'tcmu-mem list'")
            })
            .ok();
        CollectorThread { budget, thread }
    }
}

impl Drop for CollectorThread {
    fn drop(&mut self) {
        lock(&self.budget.collector.waiting).stopping = true;
        self.budget.collector.changed.notify_one();
        self.thread.take().map(JoinHandle::join);
    }
}

#[cfg(test)]
mod tests {
    use super::ends_within;

    #[test]
    fn a_larger_page_is_freed_only_when_all_of_it_is_a_hole() {
        assert_eq!(ends_within(&(5..11), &(4..12), 4), [4..8, 8..12]);
        assert_eq!(ends_within(&(17..18), &(1..40), 16), vec![16..32; 1]);
        assert_eq!(ends_within(&(5..11), &(5..12), 4), vec![8..12; 1]);
        assert!(ends_within(&(5..6), &(4..7), 4).is_empty());
        assert!(ends_within(&(4..8), &(1..20), 4).is_empty());
        assert!(ends_within(&(5..6), &(1..20), 1).is_empty());
    }
}
