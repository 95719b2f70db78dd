//! The fast path to single pages, for a whole batch of requests that the kernel copies.

use std::fs::File;

use super::mapping::{Direction, Node};
use super::tree::{Tree, child, descend, index_at, is_own, span};
use super::{HOLE, PAGE_SIZE};

const REGION_BYTES: u64 = span(2) * PAGE_SIZE;

/// Remembers the top half of its last walk. It borrows the volume, so the tree cannot change meanwhile.
pub struct Cursor<'a> {
    tree: Tree<'a>,
    region: u64,
    /// The region's node, unless that is a hole.
    node: Option<&'a Node>,
    node_is_own: bool,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(tree: Tree<'a>) -> Self {
        Cursor {
            tree,
            region: u64::MAX,
            node: None,
            node_is_own: false,
        }
    }

    #[inline(never)]
    fn enter_region(&mut self, offset: u64) {
        let Tree { map, root } = self.tree;
        let upper = child(map, root, index_at(4, offset));
        let node = child(map, upper, index_at(3, offset));
        self.region = offset / REGION_BYTES;
        self.node = (node != HOLE).then(|| map.node(node));
        self.node_is_own = is_own(map, root) && is_own(map, upper) && is_own(map, node);
    }

    /// Has the kernel copy `len` bytes at `offset` to a file, or with `WRITES` from it. False if that fails,
    /// or the bytes are not all in one page that exists and, for a write, is the tree's own.
    #[inline(always)]
    pub fn exchange<const WRITES: bool>(
        &mut self,
        offset: u64,
        len: u64,
        file: &File,
        position: u64,
    ) -> bool {
        if offset % PAGE_SIZE + len > PAGE_SIZE {
            return false;
        }
        if self.region != offset / REGION_BYTES {
            self.enter_region(offset);
        }
        let Some(node) = self.node.filter(|_| !WRITES || self.node_is_own) else {
            return false;
        };
        let map = self.tree.map;
        let Some(page) = descend(
            map,
            node,
            2,
            0,
            offset,
            #[inline(always)]
            |page| {
                if WRITES {
                    is_own(map, page)
                } else {
                    page != HOLE
                }
            },
        ) else {
            return false;
        };
        let direction = if WRITES {
            Direction::FromFile
        } else {
            Direction::ToFile
        };
        map.exchange_run(
            direction,
            (file, position),
            page,
            offset as usize,
            len as usize,
        )
    }
}
