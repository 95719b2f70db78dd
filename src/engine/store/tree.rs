//! Reading a radix tree of pages, and overwriting the pages that it alone refers to.
//!
//! Level 0 is a data page, level 1 a leaf, and level 4 the root. A page is a tree's own when it and
//! every node above it have one reference.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;

use scsi::Extent;

use super::mapping::{Direction, Mapping, Node, Window};
use super::{HOLE, PAGE_SIZE, Page, step};

pub const ROOT_LEVEL: u32 = 4;
const PAGE: usize = PAGE_SIZE as usize;
const FANOUT_BITS: u32 = 10;
const FANOUT: usize = 1 << FANOUT_BITS;

/// Data pages beneath a page of this level.
#[inline]
pub const fn span(level: u32) -> u64 {
    1 << (FANOUT_BITS * level)
}

/// Which child of a node of this level leads to a byte.
#[inline]
pub const fn index_at(level: u32, offset: u64) -> usize {
    (offset / PAGE_SIZE / span(level - 1)) as usize % FANOUT
}

/// The data pages that a range of bytes touches.
#[inline]
pub fn touched(offset: u64, len: u64) -> Range<u64> {
    if len == 0 {
        0..0
    } else {
        offset / PAGE_SIZE..(offset + len).div_ceil(PAGE_SIZE)
    }
}

/// Splits a range of data pages beneath a node: each child's index, and the part that is beneath it.
pub fn children(level: u32, pages: Range<u64>) -> impl Iterator<Item = (usize, Range<u64>)> {
    let bits = FANOUT_BITS * (level - 1);
    let indexes = if pages.is_empty() {
        0..0
    } else {
        pages.start >> bits..((pages.end - 1) >> bits) + 1
    };
    indexes.map(move |index| {
        let base = index << bits;
        (
            index as usize,
            pages.start.max(base) - base..(pages.end - base).min(1 << bits),
        )
    })
}

#[inline]
pub fn child(map: &Mapping, node: Page, index: usize) -> Page {
    if node == HOLE {
        HOLE
    } else {
        map.node(node)[index].load(Acquire)
    }
}

#[inline(always)]
pub fn is_own(map: &Mapping, page: Page) -> bool {
    page != HOLE && map.references(page).load(Acquire) == 1
}

/// Goes from a node of level `from` towards a byte, down to level `to`, if every page below passes a test.
#[inline(always)]
pub fn descend(
    map: &Mapping,
    node: &Node,
    from: u32,
    to: u32,
    offset: u64,
    passes: impl Fn(Page) -> bool,
) -> Option<Page> {
    let mut page = node[index_at(from, offset)].load(Acquire);
    for level in (to + 1..from).rev() {
        if !passes(page) {
            return None;
        }
        page = map.node(page)[index_at(level, offset)].load(Acquire);
    }
    passes(page).then_some(page)
}

/// What it takes to make a range a tree's own.
#[derive(Debug, Default, PartialEq)]
pub struct Cost {
    /// Pages that fill holes.
    pub added: u64,
    /// Pages that replace shared ones.
    pub copied: u64,
}

impl Cost {
    /// Counts the data pages of a leaf's entries.
    #[inline]
    pub fn add_entries(&mut self, map: &Mapping, entries: &[AtomicU32], leaf_is_own: bool) {
        for entry in entries {
            match entry.load(Acquire) {
                HOLE => self.added += 1,
                page => self.copied += u64::from(!(leaf_is_own && is_own(map, page))),
            }
        }
    }
}

/// A leaf's entries for a range of the data pages beneath it.
#[inline]
pub fn part_of<'a>(leaf: &'a Node, pages: &Range<u64>) -> &'a [AtomicU32] {
    &leaf[pages.start as usize..pages.end as usize]
}

#[derive(Clone, Copy)]
pub struct Tree<'a> {
    pub map: &'a Mapping,
    pub root: Page,
}

impl<'a> Tree<'a> {
    /// The leaf above a byte, if every node down to it passes a test.
    #[inline(always)]
    fn leaf(self, offset: u64, passes: impl Fn(Page) -> bool + Copy) -> Option<&'a Node> {
        let leaf = self.page_at(1, offset, passes)?;
        Some(self.map.node(leaf))
    }

    #[inline(always)]
    fn data_page(self, offset: u64, passes: impl Fn(Page) -> bool + Copy) -> Option<Page> {
        self.page_at(0, offset, passes)
    }

    /// The page of some level that holds a byte, if it and every node above it pass a test.
    #[inline(always)]
    fn page_at(
        self,
        level: u32,
        offset: u64,
        passes: impl Fn(Page) -> bool + Copy,
    ) -> Option<Page> {
        let root = passes(self.root).then(|| self.map.node(self.root))?;
        descend(self.map, root, ROOT_LEVEL, level, offset, passes)
    }

    /// The data page with this index, or a hole.
    #[inline]
    pub fn page(self, index: u64) -> Page {
        self.data_page(index * PAGE_SIZE, |page| page != HOLE)
            .unwrap_or(HOLE)
    }

    /// Calls `visit` with the first page and the bytes of each run of neighbouring pages, or of holes.
    pub fn runs(self, offset: u64, len: usize, mut visit: impl FnMut(Page, usize, Range<usize>)) {
        let mut done = 0;
        while done < len {
            let at = offset + done as u64;
            let (index, skipped) = (index_at(1, at), at as usize % PAGE);
            let wanted = (skipped + len - done).div_ceil(PAGE).min(FANOUT - index);
            let (first, pages) = match self.leaf(at, |page| page != HOLE) {
                Some(leaf) => {
                    let first = leaf[index].load(Acquire);
                    let expected = |distance: usize| {
                        if first == HOLE {
                            HOLE
                        } else {
                            first + distance as Page
                        }
                    };
                    let entries = leaf[index..index + wanted].iter().enumerate();
                    (
                        first,
                        entries
                            .take_while(|(distance, entry)| {
                                entry.load(Acquire) == expected(*distance)
                            })
                            .count(),
                    )
                }
                None => (HOLE, wanted),
            };
            let end = len.min(done + pages * PAGE - skipped);
            visit(first, skipped, done..end);
            done = end;
        }
    }

    #[inline(always)]
    pub fn read(self, offset: u64, buffer: &mut [u8]) {
        if offset as usize % PAGE + buffer.len() > PAGE {
            return self.read_runs(offset, buffer);
        }
        match self.data_page(offset, |page| page != HOLE) {
            Some(page) => self.map.read(page, offset as usize, buffer),
            None => buffer.fill(0),
        }
    }

    #[inline(never)]
    fn read_runs(self, offset: u64, buffer: &mut [u8]) {
        self.runs(offset, buffer.len(), |page, skipped, bytes| match page {
            HOLE => buffer[bytes].fill(0),
            _ => self.map.read(page, skipped, &mut buffer[bytes]),
        });
    }

    /// Writes in place if the whole range is the tree's own, and otherwise not at all.
    #[inline(always)]
    pub fn overwrite<const STREAM: bool>(self, offset: u64, data: &[u8]) -> bool {
        if offset as usize % PAGE + data.len() > PAGE {
            return self.overwrite_runs::<STREAM>(offset, data);
        }
        let Some(page) = self.data_page(
            offset,
            #[inline(always)]
            |page| is_own(self.map, page),
        ) else {
            return data.is_empty();
        };
        self.map.write::<STREAM>(page, offset as usize, data);
        step();
        true
    }

    #[inline(never)]
    fn overwrite_runs<const STREAM: bool>(self, offset: u64, data: &[u8]) -> bool {
        let owned = self.owns(offset, data.len() as u64);
        if owned {
            self.runs(offset, data.len(), |page, skipped, bytes| {
                self.map.write::<STREAM>(page, skipped, &data[bytes]);
                step();
            });
        }
        owned
    }

    /// Has the kernel copy between the tree and a file. None for a write to a range that is not the tree's own.
    pub fn exchange(self, direction: Direction, offset: u64, window: &mut Window) -> Option<bool> {
        let (len, writes) = (window.len, direction == Direction::FromFile);
        let list = |add: &mut dyn FnMut(Page, usize, usize)| {
            self.runs(offset, len, |page, skipped, bytes| {
                add(page, skipped, bytes.len())
            })
        };
        (!writes || self.owns(offset, len as u64))
            .then(|| self.map.exchange(direction, window, list))
    }

    pub fn owns(self, offset: u64, len: u64) -> bool {
        let Range { mut start, end } = touched(offset, len);
        while start < end {
            let Some(leaf) = self.leaf(start * PAGE_SIZE, |page| is_own(self.map, page)) else {
                return false;
            };
            let index = index_at(1, start * PAGE_SIZE);
            let count = (end - start).min((FANOUT - index) as u64);
            if !leaf[index..][..count as usize]
                .iter()
                .all(|entry| is_own(self.map, entry.load(Acquire)))
            {
                return false;
            }
            start += count;
        }
        true
    }

    /// The entries of a range that lies beneath one leaf, if that is the tree's own. Most changes need no more.
    #[inline(always)]
    pub fn own_entries(self, pages: &Range<u64>) -> Option<&'a [AtomicU32]> {
        let offset = pages.start * PAGE_SIZE;
        let leaf = self.leaf(
            offset,
            #[inline(always)]
            |page| is_own(self.map, page),
        )?;
        leaf[index_at(1, offset)..].get(..(pages.end - pages.start) as usize)
    }

    /// The pages that it takes to own the nodes above a data page.
    pub fn cost_to_own_nodes(self, index: u64) -> u64 {
        let mut page = self.root;
        for level in (1..=ROOT_LEVEL).rev() {
            if !is_own(self.map, page) {
                return level.into();
            }
            page = child(self.map, page, index_at(level, index * PAGE_SIZE));
        }
        0
    }

    pub fn cost_to_own(self, pages: Range<u64>) -> Cost {
        fn add(
            map: &Mapping,
            page: Page,
            level: u32,
            pages: Range<u64>,
            own_above: bool,
            cost: &mut Cost,
        ) {
            let own = own_above && is_own(map, page);
            cost.added += u64::from(page == HOLE);
            cost.copied += u64::from(page != HOLE && !own);
            if level == 1 && page == HOLE {
                cost.added += pages.end - pages.start;
            } else if level == 1 {
                cost.add_entries(map, part_of(map.node(page), &pages), own);
            } else {
                children(level, pages).for_each(|(index, part)| {
                    add(map, child(map, page, index), level - 1, part, own, cost)
                });
            }
        }
        let mut cost = Cost::default();
        add(self.map, self.root, ROOT_LEVEL, pages, true, &mut cost);
        cost
    }

    /// The run of data or of holes that starts at `offset`.
    pub fn extent(self, offset: u64, max_len: u64) -> Extent {
        let mapped = self.data_page(offset, |page| page != HOLE).is_some();
        let change = find(
            self.map,
            self.root,
            ROOT_LEVEL,
            touched(offset, max_len),
            !mapped,
        );
        Extent {
            mapped,
            len: change.map_or(max_len, |page| page * PAGE_SIZE - offset),
        }
    }

    /// Pages, nodes included, that no other tree refers to.
    pub fn own_pages(self) -> u64 {
        count(self.map, self.root, ROOT_LEVEL, &|page| {
            is_own(self.map, page)
        })
    }

    /// Pages, nodes included.
    pub fn pages(self) -> u64 {
        count(self.map, self.root, ROOT_LEVEL, &|page| page != HOLE)
    }

    /// The data pages that two trees of one pool do not share, in order.
    pub fn differences(self, other: Page) -> Vec<u64> {
        /// Most entries are equal, and are passed over so many at a time.
        const GROUP: usize = 16;

        fn add(map: &Mapping, pair: [Page; 2], level: u32, base: u64, found: &mut Vec<u64>) {
            match level {
                _ if pair[0] == pair[1] => {}
                0 => found.push(base),
                _ => {
                    let [ours, theirs] = pair.map(|node| match node {
                        HOLE => [HOLE; FANOUT],
                        _ => map.entries(node),
                    });
                    let groups = ours
                        .as_chunks::<GROUP>()
                        .0
                        .iter()
                        .zip(theirs.as_chunks::<GROUP>().0);
                    let differing = (0..)
                        .step_by(GROUP)
                        .zip(groups)
                        .filter(|(_, (ours, theirs))| ours != theirs);
                    for index in differing.flat_map(|(first, _)| first..first + GROUP) {
                        let base = base + index as u64 * span(level - 1);
                        add(map, [ours[index], theirs[index]], level - 1, base, found);
                    }
                }
            }
        }
        let mut found = Vec::new();
        add(self.map, [self.root, other], ROOT_LEVEL, 0, &mut found);
        found
    }
}

/// The first data page of a range that is mapped, or that is not.
pub fn find(map: &Mapping, page: Page, level: u32, pages: Range<u64>, mapped: bool) -> Option<u64> {
    if page == HOLE || level == 0 {
        return (!pages.is_empty() && mapped == (page != HOLE)).then_some(pages.start);
    }
    children(level, pages).find_map(|(index, part)| {
        Some(
            index as u64 * span(level - 1)
                + find(map, child(map, page, index), level - 1, part, mapped)?,
        )
    })
}

/// Pages at and beneath `page`, going down only through those that pass a test.
pub fn count(map: &Mapping, page: Page, level: u32, passes: &impl Fn(Page) -> bool) -> u64 {
    match level {
        _ if !passes(page) => 0,
        0 => 1,
        1 => {
            1 + map
                .entries(page)
                .iter()
                .map(|&page| u32::from(passes(page)))
                .sum::<u32>() as u64
        }
        _ => {
            let mut pages = 1;
            map.for_each_child(page, |child| pages += count(map, child, level - 1, passes));
            pages
        }
    }
}
