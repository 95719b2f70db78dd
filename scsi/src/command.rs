//! Turns CDB bytes into a checked command before anything runs.

use std::ops::Range;

use crate::Sense;
use crate::data::be;
use crate::model::Profile;
use crate::opcodes::{Layout, Op, Opcode, first_with, opcodes};

const FUA: u8 = 0x08;
/// The bits of WRITE SAME's second byte.
pub(crate) const UNMAP: u8 = 0x08;
pub(crate) const NDOB: u8 = 0x01;

/// The class of a command, for counters, traces and fault rules.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// READ and VERIFY.
    Read,
    /// Every command that stores data.
    Write,
    /// UNMAP, WRITE SAME with the UNMAP bit, FORMAT UNIT, SANITIZE and RESET WRITE POINTER.
    Discard,
    /// SYNCHRONIZE CACHE.
    Flush,
    /// The rest.
    Other,
}

/// What a command touches.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Access {
    /// Its class.
    pub kind: Kind,
    /// Its first block.
    pub lba: u64,
    /// How many blocks.
    pub blocks: u64,
    /// Whether it asks for the medium and not the cache.
    pub fua: bool,
}

impl Access {
    const NOTHING: Access = Access {
        kind: Kind::Other,
        lba: 0,
        blocks: 0,
        fua: false,
    };
}

/// The length of the CDB that starts with these bytes. Eight of them are always enough to tell.
pub const fn cdb_len(first_bytes: &[u8]) -> usize {
    match *first_bytes {
        [0x7f, _, _, _, _, _, _, additional, ..] => 8 + additional as usize,
        [] | [0x00..=0x1f, ..] => 6,
        [0x60..=0x7f | 0xa0..=0xbf, ..] => 12,
        [0x80..=0x9f, ..] => 16,
        // Linux also gives vendor-specific commands ten bytes.
        _ => 10,
    }
}

/// What a command would touch, from its CDB alone and unchecked. UNMAP, EXTENDED COPY and the erase
/// commands have no range there, and show 0 blocks.
pub fn access(cdb: &[u8]) -> Access {
    Command::identify(cdb).map_or(Access::NOTHING, |command| command.access())
}

#[derive(Clone, Copy)]
pub(crate) struct Command {
    pub opcode: &'static Opcode,
    /// Bytes past the CDB's length may hold anything.
    pub cdb: [u8; 16],
}

impl Command {
    /// Finds the row for the operation code and service action.
    #[inline]
    pub fn identify(bytes: &[u8]) -> Option<Command> {
        let cdb = match bytes.first_chunk() {
            Some(cdb) => *cdb,
            None => padded(bytes)?,
        };
        let mut opcode = first_with(cdb[0])?;
        if opcode.service_action().is_some() {
            opcode = with_action(cdb[0], cdb[1] & 0x1f)?;
        }
        Some(Command { opcode, cdb })
    }

    /// Accepts only a command that this disk offers, with no reserved bit set.
    pub fn parse(bytes: &[u8], config: &Profile) -> Result<Command, Sense> {
        let offered = |opcode: &Opcode| opcode.op != Op::Lio && opcode.op.is_offered(config);
        let Some(command) = Command::identify(bytes).filter(|command| offered(command.opcode))
        else {
            let code = bytes.first().copied();
            let known = opcodes()
                .iter()
                .any(|row| Some(row.code()) == code && offered(row));
            return Err(if known {
                Sense::bad_cdb(1)
            } else {
                Sense::INVALID_OPCODE
            });
        };
        match command.reserved_bits() {
            0 => Ok(command),
            bits => Err(Sense::bad_cdb(bits.trailing_zeros() as u8 / 8)),
        }
    }

    #[inline]
    pub fn reserved_bits(&self) -> u128 {
        u128::from_le_bytes(self.cdb) & self.opcode.reserved
    }

    #[inline]
    pub fn field(&self, bytes: Range<usize>) -> u64 {
        be(&self.cdb[bytes])
    }

    /// Whether this is the six-byte form of its command.
    pub fn is_short(&self) -> bool {
        self.opcode.usage().len() == 6
    }

    /// The first block and the count.
    #[inline(always)]
    pub fn range(&self) -> (u64, u64) {
        match self.opcode.layout {
            Layout::NoBlocks => (0, 0),
            Layout::Six if self.cdb[4] == 0 => (self.field(1..4), 256),
            Layout::Six => (self.field(1..4), self.field(4..5)),
            Layout::Ten => (self.field(2..6), self.field(7..9)),
            Layout::Twelve => (self.field(2..6), self.field(6..10)),
            Layout::Sixteen => (self.field(2..10), self.field(10..14)),
        }
    }

    /// The access of a command that has a FUA bit in all but its six-byte form.
    #[inline(always)]
    pub fn transfer(&self, kind: Kind) -> Access {
        let (lba, blocks) = self.range();
        let fua = self.cdb[1] & FUA != 0 && self.opcode.layout != Layout::Six;
        Access {
            kind,
            lba,
            blocks,
            fua,
        }
    }

    pub fn access(&self) -> Access {
        use Op::*;
        let (kind, fua) = match self.opcode.op {
            Read => return self.transfer(Kind::Read),
            Write | WriteAtomic | CompareAndWrite | OrWrite => return self.transfer(Kind::Write),
            // Both verify the medium, which implies FUA.
            Verify => (Kind::Read, true),
            WriteAndVerify => (Kind::Write, true),
            ReadCd => (Kind::Read, false),
            ResetZone => (Kind::Discard, false),
            WriteSame if self.cdb[1] & UNMAP != 0 => (Kind::Discard, false),
            WriteSame | ExtendedCopy => (Kind::Write, false),
            Unmap | FormatUnit | SanitizeOverwrite | SanitizeBlockErase => (Kind::Discard, false),
            SynchronizeCache => (Kind::Flush, false),
            _ => (Kind::Other, false),
        };
        let (lba, blocks) = match self.opcode.op {
            ReadCd => (self.field(2..6), self.field(6..9)),
            _ => self.range(),
        };
        Access {
            kind,
            lba,
            blocks,
            fua,
        }
    }
}

#[cold]
fn padded(bytes: &[u8]) -> Option<[u8; 16]> {
    let mut cdb = [0; 16];
    cdb[..bytes.len()].copy_from_slice(bytes);
    (bytes.len() >= cdb_len(bytes)).then_some(cdb)
}

#[cold]
fn with_action(code: u8, action: u8) -> Option<&'static Opcode> {
    opcodes()
        .iter()
        .find(|row| row.code() == code && row.service_action() == Some(action))
}
