//! The small commands about the disk as a whole: sense, power, self-test, capacity and defects.

use crate::command::Command;
use crate::data::{send, set_be};
use crate::{Config, DataIn, Sense, Store};

pub(crate) fn request_sense(command: &Command, sense: Option<Sense>) -> Vec<u8> {
    let mut out = [0; 96];
    let len = sense
        .unwrap_or(Sense::NO_SENSE)
        .encode(command.cdb[1] & 1 != 0, &mut out);
    out[..len].to_vec()
}

/// Flushes before a stop or a standby, and then keeps running. The command carries no data, so it
/// passes LIO's reservations: a disk that stayed stopped could be stopped by a fenced initiator.
pub(crate) fn start_stop(
    command: &Command,
    not_ready: Option<Sense>,
    store: &mut impl Store,
) -> Result<(), Sense> {
    const START: u8 = 0x01;
    const EJECT: u8 = 0x02;
    const NO_FLUSH: u8 = 0x04;

    let flags = command.cdb[4];
    let powers_down = match flags >> 4 {
        0x0 if flags & EJECT != 0 => return Err(Sense::bad_cdb(4)),
        0x0 => flags & START == 0,
        // ACTIVE, IDLE, LU_CONTROL and FORCE_IDLE_0.
        0x1 | 0x2 | 0x7 | 0xa => false,
        // STANDBY and FORCE_STANDBY_0.
        0x3 | 0xb => true,
        _ => return Err(Sense::bad_cdb(4)),
    };
    match not_ready {
        Some(sense) if !powers_down => Err(sense),
        None if powers_down && flags & NO_FLUSH == 0 => Ok(store.flush()?),
        _ => Ok(()),
    }
}

/// The default self-test reads the first and the last block.
pub(crate) fn self_test(
    command: &Command,
    config: &Config,
    store: &mut impl Store,
) -> Result<(), Sense> {
    const SELFTEST: u8 = 0x04;
    if command.cdb[1] & SELFTEST != 0 && config.blocks() > 0 {
        let mut block = vec![0; config.block_size as usize];
        for lba in [0, config.blocks() - 1] {
            store
                .read(lba * block.len() as u64, &mut block)
                .map_err(|_| Sense::SELF_TEST_FAILED)?;
        }
    }
    Ok(())
}

pub(crate) fn capacity_10(config: &Config) -> [u8; 8] {
    let mut reply = [0; 8];
    set_be(&mut reply[..4], config.blocks().saturating_sub(1));
    set_be(&mut reply[4..], config.block_size.into());
    reply
}

pub(crate) fn capacity_16(config: &Config) -> Vec<u8> {
    let mut reply = vec![0; 32];
    set_be(&mut reply[..8], config.blocks().saturating_sub(1));
    set_be(&mut reply[8..12], config.block_size.into());
    reply[13] = (config.physical_block_size / config.block_size)
        .max(1)
        .ilog2()
        .min(15) as u8;
    if config.thin {
        reply[14] = 0xc0; // LBPME, LBPRZ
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
