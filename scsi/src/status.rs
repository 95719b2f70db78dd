//! The small commands about the disk as a whole: sense, capacity and defects.

use crate::command::Command;
use crate::data::{send, set_be};
use crate::model::Profile;
use crate::{DataIn, Sense};

pub(crate) fn request_sense(command: &Command, sense: Option<Sense>) -> Vec<u8> {
    let mut out = [0; 96];
    let len = sense
        .unwrap_or(Sense::NO_SENSE)
        .encode(command.cdb[1] & 1 != 0, &mut out);
    out[..len].to_vec()
}

pub(crate) fn capacity_10(config: &Profile) -> [u8; 8] {
    let mut reply = [0; 8];
    set_be(&mut reply[..4], config.blocks().saturating_sub(1));
    set_be(&mut reply[4..], config.block_size.into());
    reply
}

pub(crate) fn capacity_16(config: &Profile) -> Vec<u8> {
    let mut reply = vec![0; 32];
    set_be(&mut reply[..8], config.blocks().saturating_sub(1));
    set_be(&mut reply[8..12], config.block_size.into());
    reply[13] = (config.physical_block_size / config.block_size)
        .max(1)
        .ilog2()
        .min(15) as u8;
    reply[12] = u8::from(config.is_zoned()) << 4; // RC BASIS: the last block of all zones
    set_be(
        &mut reply[14..16],
        (config.model.lowest_aligned & 0x3fff).into(),
    );
    if config.thin {
        reply[14] |= 0x80 | u8::from(config.model.unmapped_zeros) << 6; // LBPME, LBPRZ
    }
    reply
}

/// Both defect lists are empty, in whichever format is asked for.
pub(crate) fn defect_data(command: &Command, data: &mut dyn DataIn) -> Result<(), Sense> {
    const RESERVED_FORMAT: u8 = 7;
    let (request_at, header_len, allocation) = match command.opcode.usage().len() {
        10 => (2, 4, command.field(7..9)),
        _ => (1, 8, command.field(6..10)),
    };
    let request = command.cdb[usize::from(request_at)];
    if request & 7 == RESERVED_FORMAT {
        return Err(Sense::bad_cdb(request_at));
    }
    send(
        data,
        &[0, request, 0, 0, 0, 0, 0, 0][..header_len],
        allocation,
    );
    Ok(())
}
