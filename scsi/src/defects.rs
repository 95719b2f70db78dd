//! What has gone wrong with the medium: the grown defect list, and the log of pending defects.

use std::ops::Range;

use crate::command::Command;
use crate::data::{send, set_be};
use crate::log::{BINARY_LIST, Parameter};
use crate::model::Profile;
use crate::{DataIn, Sense};

/// What READ DEFECT DATA(10) has room for.
pub const MAX_DEFECTS: usize = u16::MAX as usize / 8;
/// What fits the 16 KiB that smartctl reads.
const MOST_PENDING_LISTED: usize = 1000;

/// A store's bad blocks. Each list is in order, and needs no more than its first [`MAX_DEFECTS`] runs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Defects {
    /// Blocks that cannot be read.
    pub pending: Vec<Range<u64>>,
    /// Blocks that were bad until they were rewritten.
    pub reassigned: Vec<Range<u64>>,
    /// Reads that ended with a recovered error.
    pub corrected_reads: u64,
    /// Writes that ended with a recovered error.
    pub corrected_writes: u64,
}

/// The primary list is empty.
pub(crate) fn defect_data(
    command: &Command,
    config: &Profile,
    defects: &Defects,
    data: &mut dyn DataIn,
) -> Result<(), Sense> {
    const GROWN: u8 = 0x08;
    const RESERVED_FORMAT: u8 = 7;
    let (request_at, length_at, first, allocation) = match command.opcode.usage().len() {
        10 => (2, 2..4, 0, command.field(7..9)),
        _ => (1, 4..8, command.field(2..6), command.field(6..10)),
    };
    let request = command.cdb[usize::from(request_at)];
    if request & 7 == RESERVED_FORMAT {
        return Err(Sense::bad_cdb(request_at));
    }
    let blocks = defects
        .reassigned
        .iter()
        .filter(|_| request & GROWN != 0)
        .cloned()
        .flatten();
    let list: Vec<u8> = (blocks.take(MAX_DEFECTS).skip(first as usize))
        .flat_map(|lba| descriptor(request & 7, lba, config.block_size))
        .collect();
    let mut reply = vec![0; length_at.end];
    reply[1] = request;
    set_be(&mut reply[length_at], list.len() as u64);
    send(data, &[reply, list].concat(), allocation);
    Ok(())
}

/// For the formats that name a track, each has 2^16 blocks and a cylinder has 256.
fn descriptor(format: u8, lba: u64, block_size: u32) -> Vec<u8> {
    let (track, sector) = (lba >> 16, lba & 0xffff);
    let address = match format {
        0 => lba,
        1 | 4 => track << 32 | (sector * u64::from(block_size)),
        2 | 5 => track << 32 | sector,
        _ => lba,
    };
    let mut bytes = vec![0; if format == 0 { 4 } else { 8 }];
    set_be(&mut bytes, address);
    bytes
}

pub(crate) fn pending_page(defects: &Defects) -> Vec<Parameter> {
    let mut count = vec![0; 4];
    set_be(
        &mut count,
        defects.pending.iter().map(|run| run.end - run.start).sum(),
    );
    // The hour in which each was found is not known.
    let entry = |lba: u64| [&[0xff; 4][..], &lba.to_be_bytes()].concat();
    let listed = defects
        .pending
        .iter()
        .cloned()
        .flatten()
        .take(MOST_PENDING_LISTED)
        .map(entry);
    (0..)
        .zip([count].into_iter().chain(listed))
        .map(|(code, value)| (code, BINARY_LIST, value))
        .collect()
}
