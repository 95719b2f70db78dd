//! The pipeline, unrolled for a batch of reads and overwrites of single pages that the kernel copies and
//! that no rule is concerned with.

use std::fs::File;

use scsi::Kind;

use crate::engine::disk::{Bounds, Session};
use crate::engine::fault::Faults;
use crate::engine::request::Operation;
use crate::engine::store::Cursor;

pub struct SinglePages<'a> {
    cursor: Cursor<'a>,
    bounds: Bounds,
    /// None on a plain disk.
    faults: Option<&'a Faults>,
    /// The logarithm of the block size.
    shift: u32,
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
        let bytes = offset..offset.saturating_add(len);
        let operation = if WRITES {
            Operation::Write
        } else {
            Operation::Read
        };
        let ran = self.bounds.check(&bytes, WRITES).is_ok()
            && self
                .faults
                .is_none_or(|faults| faults.ignores(operation, &bytes, self.shift))
            && self.cursor.exchange::<WRITES>(offset, len, file, position);
        if ran {
            let (requests, bytes) = &mut self.done[usize::from(WRITES)];
            (*requests, *bytes) = (*requests + 1, *bytes + len);
        }
        ran
    }
}

impl Session<'_> {
    /// Calls `work` unless the disk has an outage or zones, records, or is being traced or throttled.
    #[inline(always)]
    pub fn with_single_pages(&mut self, work: impl FnOnce(&mut SinglePages)) {
        let state = self.state();
        let faults = (!state.is_plain()).then(|| &state.metadata().faults);
        if faults.is_some()
            && (state.outage().is_some()
                || state.is_throttled()
                || state.runtime.trace.is_some()
                || state.zones.is_some()
                || state.config().options.device.record)
        {
            return;
        }
        let mut pages = SinglePages {
            cursor: state.volume.cursor(),
            bounds: state.bounds(),
            faults,
            shift: state.config().block_size.trailing_zeros(),
            done: [(0, 0); 2],
        };
        work(&mut pages);
        let ([reads, writes], shift) = (pages.done, pages.shift);
        self.count(Kind::Read, reads.0, reads.1 >> shift);
        self.count(Kind::Write, writes.0, writes.1 >> shift);
    }
}
