//! Rebuilding a pool's reference counts from its roots, and refusing anything that is not a set of whole trees.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use nix::unistd::{Whence, lseek64};

use super::mapping::{CHUNK_PAGES, Mapping};
use super::pool::{Pool, damaged};
use super::tree::ROOT_LEVEL;
use super::volume::Root;
use super::{HOLE, PAGE_SIZE, Page};

/// It reads no page that is a hole in the file: that would fill the hole, and hide it from the next start.
pub struct Census<'a> {
    map: &'a Mapping,
    end: Page,
    written: Vec<Range<u64>>,
    /// How many more pages in use may be missing from `written`.
    untouched: u64,
    /// The level of each node and anchor seen, and the pages at and beneath it.
    nodes: HashMap<Page, (u32, u64)>,
    pub in_use: u64,
}

/// The runs of pages that the file has data for, in order.
fn written_pages(file: &File) -> io::Result<Vec<Range<u64>>> {
    let (mut runs, mut position) = (Vec::new(), 0);
    loop {
        let start = match lseek64(file, position, Whence::SeekData) {
            Err(Errno::ENXIO) => return Ok(runs),
            found => found?,
        };
        position = lseek64(file, start, Whence::SeekHole)?;
        runs.push((start as u64).div_ceil(PAGE_SIZE)..position as u64 / PAGE_SIZE);
    }
}

impl<'a> Census<'a> {
    /// tmpfs reports a page that is allocated but was never touched as a hole. Unless `all_touched` rules
    /// that out for the pages in use, as many holes are excused as the file has such pages.
    pub fn new(pool: &'a Pool, end: Page, all_touched: bool) -> io::Result<Self> {
        let written = written_pages(&pool.file)?;
        let allocated = pool.file.metadata()?.blocks() * 512 / PAGE_SIZE;
        let untouched = allocated.saturating_sub(
            written
                .iter()
                .map(|run| run.end.saturating_sub(run.start))
                .sum(),
        );
        Ok(Census {
            map: &pool.map,
            end,
            written,
            untouched: if all_touched { 0 } else { untouched },
            nodes: HashMap::new(),
            in_use: 0,
        })
    }

    fn is_written(&self, page: Page) -> bool {
        let index = self.written.partition_point(|run| run.end <= page.into());
        self.written
            .get(index)
            .is_some_and(|run| run.start <= page.into())
    }

    fn child(&self, node: Page, index: usize) -> Page {
        if self.is_written(node) {
            self.map.node(node)[index].load(Relaxed)
        } else {
            HOLE
        }
    }

    /// Counts a reference, and says whether it is the page's first.
    fn refer(&mut self, page: Page) -> io::Result<bool> {
        if page >= self.end || page.is_multiple_of(CHUNK_PAGES) {
            return Err(damaged("a page in use lies outside the file"));
        }
        let first = self.map.references(page).fetch_add(1, Relaxed) == 0;
        if first && !self.is_written(page) {
            self.untouched = self
                .untouched
                .checked_sub(1)
                .ok_or_else(|| damaged("a page in use is missing"))?;
        }
        self.in_use += u64::from(first);
        Ok(first)
    }

    /// Counts a disk's anchor and its two trees. Returns the pages of the live one.
    pub fn enter_anchor(&mut self, anchor: Page) -> io::Result<u64> {
        self.nodes.insert(anchor, (u32::MAX, 0));
        if !self.refer(anchor)? {
            return Err(two_uses());
        }
        for root in [Root::Flushed, Root::LogBase, Root::Log] {
            self.enter(self.child(anchor, root as usize), ROOT_LEVEL)?;
        }
        self.enter(self.child(anchor, Root::Live as usize), ROOT_LEVEL)
    }

    /// Returns the pages at and beneath `page`.
    pub fn enter(&mut self, page: Page, level: u32) -> io::Result<u64> {
        if page == HOLE {
            return Ok(0);
        }
        if !self.refer(page)? {
            let (seen_at, pages) = self.nodes.get(&page).copied().unwrap_or((0, 1));
            return (seen_at == level).then_some(pages).ok_or_else(two_uses);
        }
        let mut pages = 1;
        if level > 0 {
            self.nodes.insert(page, (level, 0));
            if self.is_written(page) {
                for entry in self.map.node(page) {
                    pages += self.enter(entry.load(Relaxed), level - 1)?;
                }
            }
            self.nodes.insert(page, (level, pages));
        }
        Ok(pages)
    }
}

fn two_uses() -> io::Error {
    damaged("a page has two uses")
}
