//! INQUIRY and its vital product data pages.

use crate::command::Command;
use crate::data::{framed, set_be};
use crate::limits::{GRANULE, MAX_UNMAP_DESCRIPTORS, THRESHOLD_SET_BYTES};
use crate::opcodes::Op;
use crate::{Config, Sense, xcopy};

/// What fits a designator after the vendor's name.
const MAX_SERIAL_LEN: usize = 247;

pub(crate) fn inquiry(command: &Command, config: &Config) -> Result<Vec<u8>, Sense> {
    let vital = command.cdb[1] & 1 != 0;
    match command.cdb[2] {
        0 if !vital => Some(standard(config)),
        code if vital => page(code, config).map(|body| framed([0, code], &body)),
        _ => None,
    }
    .ok_or(Sense::bad_cdb(2))
}

/// Printable ASCII, cut or padded with spaces to `len`.
fn ascii(text: &str, len: usize) -> Vec<u8> {
    let printable = |byte| {
        if matches!(byte, b' '..=b'~') {
            byte
        } else {
            b'?'
        }
    };
    text.bytes()
        .map(printable)
        .chain(std::iter::repeat(b' '))
        .take(len)
        .collect()
}

fn standard(config: &Config) -> Vec<u8> {
    let mut reply = vec![0; 96];
    reply[2] = 0x06; // SPC-4
    reply[3] = 0x12; // HISUP, and the only response format
    reply[4] = 96 - 5;
    reply[5] = 0x10; // implicit TPGS
    if Op::ExtendedCopy.is_offered(config) {
        reply[5] |= 0x08; // 3PC
    }
    reply[6] = 0x10; // MULTIP
    reply[7] = 0x02; // CMDQUE
    reply[8..16].copy_from_slice(&ascii(&config.identity.vendor, 8));
    reply[16..32].copy_from_slice(&ascii(&config.identity.product, 16));
    reply[32..36].copy_from_slice(&ascii(&config.identity.revision, 4));
    reply[58..64].copy_from_slice(&[0x00, 0xa0, 0x04, 0x60, 0x04, 0xc0]); // SAM-5, SPC-4, SBC-3
    reply
}

/// A page without its four-byte header.
fn page(code: u8, config: &Config) -> Option<Vec<u8>> {
    Some(match code {
        0x00 => (0..=u8::MAX)
            .filter(|&code| code == 0 || page(code, config).is_some())
            .collect(),
        0x80 => serial(config),
        0x83 => identification(config),
        0x86 => extended(config),
        0x8f if Op::ExtendedCopy.is_offered(config) => xcopy::vital_product_data(config),
        0xb0 => block_limits(config),
        0xb1 => characteristics(config),
        0xb2 => provisioning(config),
        _ => return None,
    })
}

fn serial(config: &Config) -> Vec<u8> {
    let serial = &config.identity.serial;
    ascii(serial, serial.len().clamp(1, MAX_SERIAL_LEN))
}

fn identification(config: &Config) -> Vec<u8> {
    let vendor_and_serial = [ascii(&config.identity.vendor, 8), serial(config)].concat();
    [
        framed([0x01, 0x03], &config.identity.naa()),
        framed([0x02, 0x01], &vendor_and_serial),
        // The port's target port group: LIO's default one.
        framed([0x01, 0x15], &[0; 4]),
    ]
    .concat()
}

fn extended(config: &Config) -> Vec<u8> {
    let mut page = [0; 64];
    page[5] = 0x01; // SIMPSUP
    page[6] = config.write_cache.into(); // V_SUP
    page[4..].to_vec()
}

fn block_limits(config: &Config) -> Vec<u8> {
    let mut page = [0; 64];
    set_be(
        &mut page[6..8],
        config.blocks_in(config.physical_block_size.into()),
    );
    set_be(&mut page[8..12], config.max_transfer_blocks.into());
    set_be(
        &mut page[12..16],
        config
            .optimal_transfer_blocks
            .min(config.max_transfer_blocks)
            .into(),
    );
    set_be(&mut page[36..44], config.max_write_same_blocks());
    if config.thin {
        page[20..24].fill(0xff); // any number of blocks in an UNMAP
        set_be(&mut page[24..28], MAX_UNMAP_DESCRIPTORS as u64);
        set_be(
            &mut page[28..32],
            config.blocks_in(GRANULE.max(config.physical_block_size.into())),
        );
        page[32] = 0x80; // UGAVALID: granules start at block 0
    }
    if config.atomic {
        page[5] = config.max_compare_blocks();
        set_be(&mut page[44..48], config.max_atomic_blocks().into());
    }
    page[4..].to_vec()
}

fn characteristics(config: &Config) -> Vec<u8> {
    const NON_ROTATING: u64 = 1;
    let mut page = [0; 64];
    set_be(
        &mut page[4..6],
        if config.rotational {
            7200
        } else {
            NON_ROTATING
        },
    );
    if Op::SanitizeBlockErase.is_offered(config) {
        page[7] = 0x40; // WABEREQ: erased blocks can be read
    }
    page[8] = 0x02; // FUAB: FUA and SYNCHRONIZE CACHE follow SBC-3
    page[4..].to_vec()
}

fn provisioning(config: &Config) -> Vec<u8> {
    if !config.thin {
        return vec![0; 4];
    }
    let threshold_exponent = config.blocks_in(THRESHOLD_SET_BYTES).ilog2() as u8;
    // LBPU, LBPWS, LBPWS10 and LBPRZ; thin.
    vec![threshold_exponent, 0xe4, 0x02, 0]
}
