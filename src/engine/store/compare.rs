//! Where two instants differ.

use std::ops::Range;
use std::sync::Arc;

use twox_hash::XxHash3_128;

use super::PAGE_SIZE;
use super::mapping::ZEROS;
use super::snapshot::Frozen;
use super::tree::touched;

const SECTOR: usize = 512;

impl Frozen {
    pub fn shares_pool_with(&self, other: &Frozen) -> bool {
        Arc::ptr_eq(&self.pool, &other.pool)
    }

    fn mapped_pages(&self) -> Vec<u64> {
        let (mut pages, mut offset) = (Vec::new(), 0);
        while offset < self.size {
            let extent = self.extent(offset, self.size - offset);
            pages.extend(touched(offset, if extent.mapped { extent.len } else { 0 }));
            offset += extent.len;
        }
        pages
    }

    /// Calls `visit` in order with the offset and both contents of each page that differs, below both sizes.
    fn for_each_difference(&self, other: &Frozen, mut visit: impl FnMut(u64, &[u8], &[u8])) {
        let mut pages = if self.shares_pool_with(other) {
            self.tree().differences(other.root)
        } else {
            [self.mapped_pages(), other.mapped_pages()].concat()
        };
        pages.sort_unstable();
        pages.dedup();
        let (size, mut ours, mut theirs) = (self.size.min(other.size), ZEROS, ZEROS);
        for offset in pages
            .into_iter()
            .map(|page| page * PAGE_SIZE)
            .take_while(|&offset| offset < size)
        {
            let len = PAGE_SIZE.min(size - offset) as usize;
            self.read(offset, &mut ours[..len]);
            other.read(offset, &mut theirs[..len]);
            if ours[..len] != theirs[..len] {
                visit(offset, &ours[..len], &theirs[..len]);
            }
        }
    }

    /// In whole sectors. What only the larger has differs too.
    pub fn differing_ranges(&self, other: &Frozen) -> Vec<Range<u64>> {
        let mut ranges: Vec<Range<u64>> = Vec::new();
        let mut add = |bytes: Range<u64>| match ranges.last_mut() {
            _ if bytes.is_empty() => {}
            Some(last) if last.end == bytes.start => last.end = bytes.end,
            _ => ranges.push(bytes),
        };
        self.for_each_difference(other, |offset, ours, theirs| {
            let sectors = ours.chunks(SECTOR).zip(theirs.chunks(SECTOR));
            for (start, (ours, theirs)) in (offset..).step_by(SECTOR).zip(sectors) {
                if ours != theirs {
                    add(start..start + ours.len() as u64);
                }
            }
        });
        add(self.size.min(other.size)..self.size.max(other.size));
        ranges
    }

    /// Equal for instants with equal bytes, if they are measured against one base.
    pub fn digest(&self, base: &Frozen) -> u128 {
        let mut hash = XxHash3_128::new();
        self.for_each_difference(base, |offset, ours, _| {
            // Whole pages are hashed fastest at one go.
            hash.write(&offset.to_le_bytes());
            hash.write(&XxHash3_128::oneshot(ours).to_le_bytes());
        });
        hash.finish_128()
    }
}
