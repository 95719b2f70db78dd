//! The pipeline of a plain disk, unrolled for a batch of reads and overwrites of single pages that the
//! kernel copies.

use std::fs::File;

use scsi::Kind;

use crate::engine::disk::{Bounds, Session};
use crate::engine::store::Cursor;

pub struct SinglePages<'a> {
    cursor: Cursor<'a>,
    bounds: Bounds,
    /// The requests and their bytes, for reads and then for writes.
    done: [(u64, u64); 2],
}

impl SinglePages<'_> {
    /// False if the request has to go through `Pipeline::submit`.
    #[inline(always)]
    pub fn run<const WRITES: bool>(
        &mut self,
        offset: u64,
        len: u64,
        file: &File,
        position: u64,
    ) -> bool {
        let ran = self
            .bounds
            .check(&(offset..offset.saturating_add(len)), WRITES)
            .is_ok()
            && self.cursor.exchange::<WRITES>(offset, len, file, position);
        if ran {
            let (requests, bytes) = &mut self.done[usize::from(WRITES)];
            (*requests, *bytes) = (*requests + 1, *bytes + len);
        }
        ran
    }
}

impl Session<'_> {
    /// Calls `work` only on a plain disk.
    #[inline(always)]
    pub fn with_single_pages(&mut self, work: impl FnOnce(&mut SinglePages)) {
        let state = self.state();
        if !state.is_plain() {
            return;
        }
        let mut pages = SinglePages {
            cursor: state.volume.cursor(),
            bounds: state.bounds(),
            done: [(0, 0); 2],
        };
        work(&mut pages);
        let ([reads, writes], shift) = (pages.done, state.config().block_size.trailing_zeros());
        self.count(Kind::Read, reads.0, reads.1 >> shift);
        self.count(Kind::Write, writes.0, writes.1 >> shift);
    }
}
