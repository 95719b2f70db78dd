//! What a command would do to the store, found out without running it.

use std::ops::Range;

use crate::command::{Command, UNMAP};
use crate::data::is_zero;
use crate::opcodes::Op;
use crate::{DataOut, Sense, Unit, ZoneAction, mmc};

/// What a command does to its ranges.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// READ and VERIFY.
    Read,
    /// Stores data, from the first block on.
    Write,
    /// Stores all of its data or none.
    WriteAtomic,
    /// WRITE SAME of zeros.
    Zero {
        /// The initiator would like the blocks deallocated.
        unmap: bool,
    },
    /// UNMAP, FORMAT UNIT and SANITIZE.
    Discard,
    /// SYNCHRONIZE CACHE.
    Flush,
    /// Reads blocks and then writes them: COMPARE AND WRITE and ORWRITE.
    Compare,
    /// EXTENDED COPY.
    Copy,
    /// Manages the zone whose first block is its range, or all zones, and then its range is the disk.
    Zone {
        /// What it does.
        action: ZoneAction,
        /// The ALL bit.
        all: bool,
    },
    /// TEST UNIT READY.
    TestReady,
    /// It has no ranges, and only its CDB's reserved bits were checked.
    Other,
}

/// A command that has passed its checks. Ranges are in bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// What it does.
    pub action: Action,
    /// What it does that to, in order.
    pub ranges: Vec<Range<u64>>,
    /// What a copy reads.
    pub sources: Vec<Range<u64>>,
    /// Whether it asks for the medium and not the cache.
    pub fua: bool,
}

impl Unit {
    /// Checks a command and its parameter list as [`Unit::execute`] does, for a caller that decides
    /// whether or when it runs. An error is the command's answer, and may be a unit attention, which
    /// then counts as reported. To run the command, give `execute` its data from the start.
    pub fn plan(&mut self, cdb: &[u8], data: &mut dyn DataOut) -> Result<Plan, Sense> {
        let command = &Command::parse(cdb, &self.config)?;
        self.admit(command.opcode.op)?;
        let access = command.access();
        let whole = self.span(0, self.config.blocks())?;
        let mut sources = Vec::new();
        let (action, spans) = match command.opcode.op {
            Op::Read => (Action::Read, vec![self.transfer_span(access)?]),
            Op::ReadCd => {
                mmc::check_read_cd(command)?;
                (Action::Read, vec![self.transfer_span(access)?])
            }
            Op::Verify => (Action::Read, vec![self.check_verify(command, data)?]),
            Op::Write | Op::WriteAndVerify => {
                (Action::Write, vec![self.check_write(access, data)?])
            }
            Op::WriteAtomic => (
                Action::WriteAtomic,
                vec![self.check_write_atomic(access, data)?],
            ),
            Op::CompareAndWrite => (
                Action::Compare,
                vec![self.check_compare_and_write(access, data)?],
            ),
            Op::OrWrite => (Action::Compare, vec![self.check_write(access, data)?]),
            Op::WriteSame => {
                let (span, block) = self.check_write_same(command, data)?;
                let unmap = command.cdb[1] & UNMAP != 0;
                (
                    if is_zero(&block) {
                        Action::Zero { unmap }
                    } else {
                        Action::Write
                    },
                    vec![span],
                )
            }
            Op::Unmap => (Action::Discard, self.check_unmap(command, data)?),
            Op::FormatUnit => self
                .check_format(command, data)
                .map(|()| (Action::Discard, vec![whole]))?,
            Op::SanitizeOverwrite => self
                .check_overwrite(command, data)
                .map(|_| (Action::Discard, vec![whole]))?,
            Op::SanitizeBlockErase => (Action::Discard, vec![whole]),
            Op::ExtendedCopy => {
                let (segments, _) = self.check_copy(command, data)?;
                sources.extend(segments.iter().map(|segment| segment.from.range()));
                (
                    Action::Copy,
                    segments.iter().map(|segment| segment.to).collect(),
                )
            }
            Op::SynchronizeCache => self
                .span(access.lba, access.blocks)
                .map(|_| (Action::Flush, Vec::new()))?,
            Op::TestUnitReady => (Action::TestReady, Vec::new()),
            op => match op.zone_action() {
                Some(action) => {
                    let zone = self.check_zone_id(command)?;
                    let all = zone.is_none();
                    (Action::Zone { action, all }, vec![zone.unwrap_or(whole)])
                }
                None => (Action::Other, Vec::new()),
            },
        };
        Ok(Plan {
            action,
            ranges: spans.iter().map(|span| span.range()).collect(),
            sources,
            fua: access.fua,
        })
    }
}
