//! INQUIRY and its vital product data pages.

use crate::command::Command;
use crate::data::{framed, set_be};
use crate::limits::{MAX_UNMAP_DESCRIPTORS, THRESHOLD_SET_BYTES};
use crate::model::Profile;
use crate::opcodes::Op;
use crate::{DeviceType, Sense, xcopy, zones};

/// What fits a designator after the vendor's name.
const MAX_SERIAL_LEN: usize = 247;

pub(crate) fn inquiry(command: &Command, config: &Profile) -> Result<Vec<u8>, Sense> {
    let vital = command.cdb[1] & 1 != 0;
    match command.cdb[2] {
        0 if !vital => Some(standard(config)),
        code if vital => {
            page(code, config).map(|body| framed([config.peripheral_type(), code], &body))
        }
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

fn standard(config: &Profile) -> Vec<u8> {
    let mut reply = vec![0; 96];
    reply[0] = config.peripheral_type();
    reply[1] = u8::from(config.model.removable) << 7;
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
    match config.model.device_type {
        DeviceType::Disk => {}
        DeviceType::Cdrom => set_be(&mut reply[62..64], 0x02a0), // MMC-3 in place of SBC-3
        DeviceType::Zoned { .. } => set_be(&mut reply[64..66], 0x0620), // ZBC
    }
    reply
}

/// A page without its four-byte header.
fn page(code: u8, config: &Profile) -> Option<Vec<u8>> {
    Some(match code {
        0x00 => (0..=u8::MAX)
            .filter(|&code| code == 0 || page(code, config).is_some())
            .collect(),
        0x80 => serial(
            config
                .model
                .shown_serial
                .as_ref()
                .unwrap_or(&config.identity.serial),
        ),
        0x83 => identification(config),
        0x86 => extended(config),
        0x8f if Op::ExtendedCopy.is_offered(config) => xcopy::vital_product_data(config),
        0xb0.. if config.is_cdrom() => return None,
        0xb0 => block_limits(config),
        0xb1 => characteristics(config),
        0xb2 => provisioning(config),
        0xb6 => match config.model.device_type {
            DeviceType::Zoned { max_open } => {
                zones::vital_product_data(max_open, config.model.zone_capacity_and_size_blocks)
            }
            _ => return None,
        },
        _ => return None,
    })
}

fn serial(serial: &str) -> Vec<u8> {
    ascii(serial, serial.len().clamp(1, MAX_SERIAL_LEN))
}

fn identification(config: &Profile) -> Vec<u8> {
    let vendor_and_serial = [
        ascii(&config.identity.vendor, 8),
        serial(&config.identity.serial),
    ]
    .concat();
    [
        framed([0x01, 0x03], &config.identity.naa()),
        framed([0x02, 0x01], &vendor_and_serial),
        config.ports.designators(),
    ]
    .concat()
}

fn extended(config: &Profile) -> Vec<u8> {
    let mut page = [0; 64];
    page[5] = 0x01; // SIMPSUP
    page[6] = config.write_cache.into(); // V_SUP
    page[4..].to_vec()
}

fn block_limits(config: &Profile) -> Vec<u8> {
    let (mut page, model) = ([0; 64], &config.model);
    let physical = config.blocks_in(config.physical_block_size.into());
    let optimal = config
        .optimal_transfer_blocks
        .min(config.max_transfer_blocks);
    set_be(
        &mut page[6..8],
        model.least_transfer_blocks.map_or(physical, u64::from),
    );
    if !model.unlimited_transfer {
        set_be(&mut page[8..12], config.max_transfer_blocks.into());
    }
    set_be(
        &mut page[12..16],
        model.optimal_transfer_blocks.unwrap_or(optimal).into(),
    );
    set_be(&mut page[36..44], config.max_write_same_blocks());
    if Op::Unmap.is_offered(config) {
        set_be(
            &mut page[20..24],
            model.max_unmap_blocks.unwrap_or(u32::MAX).into(),
        );
        set_be(&mut page[24..28], MAX_UNMAP_DESCRIPTORS as u64);
    }
    if config.thin {
        set_be(&mut page[28..32], config.unmap_granularity_blocks());
        set_be(&mut page[32..36], model.unmap_alignment_blocks.into());
        page[32] |= 0x80; // UGAVALID
    }
    if config.atomic {
        page[5] = config.max_compare_blocks();
        set_be(&mut page[44..48], config.max_atomic_blocks().into());
        // Any length is atomic. For 0 Linux takes the physical block, and warns if READ CAPACITY has failed.
        set_be(&mut page[52..56], 1);
    }
    page[4..].to_vec()
}

fn characteristics(config: &Profile) -> Vec<u8> {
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

fn provisioning(config: &Profile) -> Vec<u8> {
    if !config.thin {
        return vec![0; 4];
    }
    let threshold_exponent = config.blocks_in(THRESHOLD_SET_BYTES).ilog2() as u8;
    let model = &config.model;
    // LBPU, LBPWS, LBPWS10 and LBPRZ.
    let flags = u8::from(model.unmap) << 7
        | u8::from(model.write_same_16) << 6
        | u8::from(model.write_same_10) << 5
        | u8::from(model.unmapped_zeros) << 2;
    vec![threshold_exponent, flags, 0x02, 0] // thin
}
