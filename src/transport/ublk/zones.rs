//! The requests of a zoned ublk device.

use scsi::{Store, Zone, ZoneAction, ZoneCondition};

use super::abi::{self, Descriptor, SECTOR_SHIFT};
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

fn describe(zone: Zone) -> [u8; REPORT_LEN] {
    let pointer = match zone.condition {
        ZoneCondition::Conventional | ZoneCondition::Full => zone.end,
        _ => zone.pointer,
    };
    let (len, mut report) = (zone.end - zone.start, [0; REPORT_LEN]);
    for (at, bytes) in [(0, zone.start), (8, len), (16, pointer), (32, len)] {
        report[at..][..8].copy_from_slice(&(bytes >> SECTOR_SHIFT).to_ne_bytes());
    }
    (report[24], report[25]) = (zone.zone_type(), zone.condition as u8);
    report
}

/// In a request for a report, `sectors` counts zones. The kernel has zeroed the room for those past the end.
pub fn report_len(descriptor: Descriptor) -> i32 {
    descriptor.sectors as i32 * REPORT_LEN as i32
}

#[cold]
pub fn report(descriptor: Descriptor, store: &mut impl Store) -> Vec<u8> {
    let first = store.zone(descriptor.start_sector << SECTOR_SHIFT);
    std::iter::successors(first, |zone| store.zone(zone.end))
        .take(descriptor.sectors as usize)
        .flat_map(describe)
        .collect()
}
