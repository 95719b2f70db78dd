//! What goes into the pipeline, and what comes out. Both are the same for every transport.

use std::ops::Range;

use scsi::{Access, Kind, Sense, StoreError, ZoneAction};

use crate::api::Blocks;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Operation {
    Read,
    Write,
    /// A write that stores all of its data or none.
    WriteAtomic,
    /// A write of zeros. With `unmap` the client would like the memory freed.
    Zero {
        unmap: bool,
    },
    Discard,
    Flush,
    /// Reads its range and then writes it, as one step.
    Compare,
    /// Writes its ranges with what it reads from its sources.
    Copy,
    /// A write at the pointer of the zone that its range starts in. The pipeline moves the range there.
    Append,
    /// Manages the zone that starts where its range does, or all zones.
    Zone {
        action: ZoneAction,
        all: bool,
    },
    /// Asks whether the disk is ready.
    TestReady,
    /// It touches no data.
    Other,
}

impl Operation {
    /// Whether it stores data, which a discard does not.
    #[inline]
    pub fn is_write(self) -> bool {
        use Operation::*;
        matches!(
            self,
            Write | WriteAtomic | Zero { .. } | Compare | Copy | Append
        )
    }

    #[inline]
    pub fn changes_data(self) -> bool {
        self.is_write() || matches!(self, Operation::Discard | Operation::Zone { .. })
    }

    /// Whether it may stop at a bad block with the blocks before that one done.
    pub fn can_be_partial(self) -> bool {
        matches!(
            self,
            Operation::Read | Operation::Write | Operation::Append | Operation::Zero { .. }
        )
    }
}

/// Ranges are in bytes.
#[derive(Debug, Clone, PartialEq)]
pub struct Request {
    pub operation: Operation,
    pub range: Range<u64>,
    /// A discard or a copy may have more than one.
    pub more_ranges: Vec<Range<u64>>,
    /// What a copy reads.
    pub sources: Vec<Range<u64>>,
    pub fua: bool,
}

impl Request {
    #[inline]
    pub fn new(operation: Operation, offset: u64, len: u64, fua: bool) -> Request {
        Request {
            operation,
            range: offset..offset.saturating_add(len),
            more_ranges: Vec::new(),
            sources: Vec::new(),
            fua,
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    #[inline]
    pub fn ranges(&self) -> impl Iterator<Item = &Range<u64>> {
        std::iter::once(&self.range).chain(&self.more_ranges)
    }

    /// What it reads in order to write.
    pub fn inputs(&self) -> &[Range<u64>] {
        match self.operation {
            Operation::Compare => std::slice::from_ref(&self.range),
            _ => &self.sources,
        }
    }

    /// As statistics and traces show it.
    #[inline]
    pub(super) fn access(&self, block_size: u32) -> Access {
        let kind = match self.operation {
            Operation::Read => Kind::Read,
            Operation::Discard
            | Operation::Zero { unmap: true }
            | Operation::Zone {
                action: ZoneAction::Reset,
                ..
            } => Kind::Discard,
            Operation::Flush => Kind::Flush,
            Operation::TestReady | Operation::Other | Operation::Zone { .. } => Kind::Other,
            _ => Kind::Write,
        };
        let shift = block_size.trailing_zeros();
        let blocks = |bytes| {
            Blocks::holding(bytes, shift).map_or(0, |blocks| blocks.last - blocks.first + 1)
        };
        Access {
            kind,
            lba: self.range.start >> shift,
            blocks: self.ranges().map(blocks).sum(),
            fua: self.fua,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Failure {
    OutOfRange,
    ReadOnly,
    NoSpace,
    BadBlock {
        lba: u64,
        writing: bool,
    },
    /// An image is still loading.
    BecomingReady,
    /// The power is off, or the disk has no data.
    Unavailable,
    /// The medium has been ejected.
    NoMedium,
    /// A rule has taken it offline.
    Offline,
    /// It is not at its zone's write pointer, which is at this block, or it ends within a physical block.
    UnalignedWrite {
        pointer: Option<u64>,
    },
    /// It goes past the end of its zone, or of the conventional ones.
    WriteAcrossZones {
        pointer: Option<u64>,
    },
    ReadAcrossZones,
    /// It writes past a zone's capacity, before the next zone.
    GapZone,
    TooManyOpenZones,
    /// The zone is full or conventional, or does not start there.
    InvalidZone,
    /// This kind of disk has no such operation.
    Unsupported,
    /// It did not run, and may be sent again.
    Busy,
    /// The same, and the client should send fewer at once.
    QueueFull,
    /// It was held for as long as it may be.
    TimedOut,
    /// It was held, and its client has given it up or its path is going.
    Aborted,
    /// It was held across a rollback or a power cut, and must not be sent again.
    Stale,
    /// Its data could not be copied.
    Transfer,
    /// What a rule or a SCSI command has named.
    Sense(Sense),
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Failure {
        match error {
            StoreError::NoSpace => Failure::NoSpace,
            StoreError::Failed => Failure::Transfer,
        }
    }
}

impl From<Sense> for Failure {
    fn from(sense: Sense) -> Failure {
        Failure::Sense(sense)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Outcome {
    Done,
    /// Done, with something to report where the transport can.
    Recovered(Sense),
    /// A read has succeeded, and where the transport can say so, only this many of its bytes count.
    Short(u64),
    /// The first `done` bytes were transferred, and no others.
    Failed {
        done: u64,
        failure: Failure,
    },
}

impl From<Failure> for Outcome {
    fn from(failure: Failure) -> Outcome {
        Outcome::Failed { done: 0, failure }
    }
}

impl From<Result<(), Failure>> for Outcome {
    #[inline]
    fn from(result: Result<(), Failure>) -> Outcome {
        result.map_or_else(Outcome::from, |()| Outcome::Done)
    }
}

impl Outcome {
    #[inline]
    pub fn failure(self) -> Option<Failure> {
        match self {
            Outcome::Failed { failure, .. } => Some(failure),
            _ => None,
        }
    }
}
