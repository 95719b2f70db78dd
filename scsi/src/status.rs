//! The small commands about the disk as a whole: sense and capacity.

use crate::Sense;
use crate::command::Command;
use crate::data::set_be;
use crate::model::Profile;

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
