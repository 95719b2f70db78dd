//! The requests of a zoned ublk device.

use scsi::{Store, Zone, ZoneAction, ZoneCondition};

use super::abi::{self, Descriptor, SECTOR_SHIFT};
use crate::api::MAX_DIRECT_TRANSFER;
use crate::engine::{Operation, Request};

/// The size of `struct blk_zone`.
const REPORT_LEN: usize = 64;

/// A report touches no data, and leaves its place and count in the descriptor.
#[cold]
pub fn request_in(descriptor: Descriptor, disk_size: u64) -> Option<Request> {
    let start = descriptor.start_sector << SECTOR_SHIFT;
    let (action, all) = match descriptor.op_flags & abi::OP_MASK {
        abi::OP_REPORT_ZONES => return Some(Request::new(Operation::Other, 0, 0, false)),
        abi::OP_ZONE_OPEN => (ZoneAction::Open, false),
        abi::OP_ZONE_CLOSE => (ZoneAction::Close, false),
        abi::OP_ZONE_FINISH => (ZoneAction::Finish, false),
        abi::OP_ZONE_RESET => (ZoneAction::Reset, false),
        abi::OP_ZONE_RESET_ALL => (ZoneAction::Reset, true),
        _ => return None,
    };
    let len = if all { disk_size } else { 1 << SECTOR_SHIFT };
    Some(Request::new(
        Operation::Zone { action, all },
        start,
        len,
        false,
    ))
}

fn describe(zone: Zone, capacity: u64) -> [u8; REPORT_LEN] {
    let pointer = match zone.condition {
        ZoneCondition::Conventional | ZoneCondition::Full => zone.end,
        _ => zone.pointer,
    };
    let (len, mut report) = (zone.end - zone.start, [0; REPORT_LEN]);
    let capacity = if zone.condition == ZoneCondition::Conventional {
        len
    } else {
        capacity.min(len)
    };
    for (at, bytes) in [(0, zone.start), (8, len), (16, pointer), (32, capacity)] {
        report[at..][..8].copy_from_slice(&(bytes >> SECTOR_SHIFT).to_ne_bytes());
    }
    (report[24], report[25]) = (zone.zone_type(), zone.condition as u8);
    report
}

/// The result of a report. The kernel sends the request again until all of its buffer is answered, does not say how
/// long that is, and cuts a longer result down. It has zeroed the rest.
pub const WHOLE_BUFFER: i32 = MAX_DIRECT_TRANSFER as i32;

/// In a request for a report, `sectors` counts zones.
#[cold]
pub fn report(descriptor: Descriptor, capacity: u64, store: &mut impl Store) -> Vec<u8> {
    let first = store.zone(descriptor.start_sector << SECTOR_SHIFT);
    std::iter::successors(first, |zone| store.zone(zone.end))
        .take(descriptor.sectors as usize)
        .flat_map(|zone| describe(zone, capacity))
        .collect()
}
