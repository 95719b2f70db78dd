//! Counting the pages that a disk or a snapshot alone refers to, a little at a time.

use std::sync::atomic::Ordering::Acquire;

use super::mapping::Mapping;
use super::tree::{ROOT_LEVEL, child, is_own, span};
use super::volume::{Root, Volume};
use super::{HOLE, PAGE_SIZE, Page};

/// A call stops once it has been through this many nodes.
const NODES_PER_CALL: u32 = 6;

/// How far a count has come. It holds an offset and no page, so the tree may change between calls.
#[derive(Debug, Default)]
pub struct Survey {
    /// The data page to go on from. Every node that starts before it is counted already.
    next: u64,
    pages: u64,
}

/// One call's part of a survey.
struct Walk<'a> {
    map: &'a Mapping,
    survey: &'a mut Survey,
    nodes_done: u32,
}

impl Walk<'_> {
    /// Whether nothing refers to `page` but its own tree and perhaps the twin.
    fn counts(&self, page: Page, twin: Page) -> bool {
        page != HOLE && self.map.references(page).load(Acquire) <= 1 + u32::from(page == twin)
    }

    /// Counts a node, which starts at data page `base`, and what is beneath it. False if it stops early.
    /// `twin` is the flushed tree's page in the same place, or a hole once a third tree shares that.
    fn visit(&mut self, node: Page, twin: Page, level: u32, base: u64) -> bool {
        if self.nodes_done >= NODES_PER_CALL {
            self.survey.next = base;
            return false;
        }
        let (map, stride) = (self.map, span(level - 1));
        let twin = if is_own(map, twin) && node != twin {
            twin
        } else {
            HOLE
        };
        let first = (self.survey.next.saturating_sub(base) / stride) as usize;
        self.survey.pages += u64::from(base >= self.survey.next);
        for (index, entry) in map.node(node).iter().enumerate().skip(first) {
            let (page, twin) = (entry.load(Acquire), child(map, twin, index));
            if !self.counts(page, twin) {
                continue;
            }
            if level == 1 {
                self.survey.pages += 1;
            } else if !self.visit(page, twin, level - 1, base + index as u64 * stride) {
                return false;
            }
        }
        self.nodes_done += 1;
        true
    }
}

impl Volume {
    /// Goes on counting the memory that the disk, or one of its snapshots, shares with no other. Returns it
    /// in bytes at the end, and leaves `survey` as new. Each call reads at most a dozen nodes.
    ///
    /// The count is exact if nothing changes meanwhile, and never more than the memory referred to.
    /// A snapshot that is gone has none.
    pub fn survey(&self, snapshot_tag: Option<&str>, survey: &mut Survey) -> Option<u64> {
        let (root, twin, most) = match snapshot_tag {
            None => (
                self.tree(Root::Live).root,
                self.tree(Root::Flushed).root,
                self.pages,
            ),
            Some(tag) => self.snapshot(tag).map_or((HOLE, HOLE, 0), |snapshot| {
                (snapshot.root, HOLE, snapshot.pages)
            }),
        };
        let mut walk = Walk {
            map: &self.pool.map,
            survey,
            nodes_done: 0,
        };
        let done = !walk.counts(root, twin) || walk.visit(root, twin, ROOT_LEVEL, 0);
        done.then(|| std::mem::take(survey).pages.min(most) * PAGE_SIZE)
    }
}
