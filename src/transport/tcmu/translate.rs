//! From a SCSI command to a request, and from a failure to sense data.

use scsi::{Action, Plan, Sense};

use crate::engine::{Failure, Operation, Request};

pub fn request_of(plan: Plan) -> Request {
    let operation = match plan.action {
        Action::Read => Operation::Read,
        Action::Write => Operation::Write,
        Action::WriteAtomic => Operation::WriteAtomic,
        Action::Zero { unmap } => Operation::Zero { unmap },
        Action::Discard => Operation::Discard,
        Action::Flush => Operation::Flush,
        Action::Compare => Operation::Compare,
        Action::Copy => Operation::Copy,
        Action::Zone { action, all } => Operation::Zone { action, all },
        Action::TestReady => Operation::TestReady,
        _ => Operation::Other,
    };
    let mut ranges = plan.ranges.into_iter();
    Request {
        operation,
        range: ranges.next().unwrap_or(0..0),
        more_ranges: ranges.collect(),
        sources: plan.sources,
        fua: plan.fua,
    }
}

/// None for BUSY and TASK SET FULL, which have no sense data.
pub fn sense_of(failure: Failure, operation: Operation) -> Option<Sense> {
    let at = |sense: Sense, pointer: Option<u64>| {
        pointer.map_or(sense, |lba| sense.with_information(lba))
    };
    Some(match failure {
        Failure::Busy | Failure::QueueFull => return None,
        Failure::OutOfRange => Sense::LBA_OUT_OF_RANGE,
        Failure::ReadOnly => Sense::WRITE_PROTECTED,
        Failure::NoSpace => Sense::SPACE_ALLOCATION_FAILED,
        // Linux takes the blocks before the one that is named as written, and here none was.
        Failure::BadBlock { .. } if operation == Operation::WriteAtomic => Sense::WRITE_ERROR,
        Failure::BadBlock { lba, writing: true } => Sense::WRITE_ERROR.with_information(lba),
        Failure::BadBlock {
            lba,
            writing: false,
        } => Sense::UNRECOVERED_READ_ERROR.with_information(lba),
        Failure::BecomingReady => Sense::BECOMING_READY,
        Failure::Unavailable => Sense::MANUAL_INTERVENTION_REQUIRED,
        Failure::NoMedium => Sense::MEDIUM_NOT_PRESENT,
        Failure::Offline => Sense::OFFLINE,
        Failure::UnalignedWrite { pointer } => at(Sense::UNALIGNED_WRITE, pointer),
        Failure::WriteAcrossZones { pointer } => at(Sense::WRITE_BOUNDARY_VIOLATION, pointer),
        Failure::ReadAcrossZones => Sense::READ_INVALID_DATA,
        Failure::GapZone => Sense::ACCESS_TO_GAP_ZONE,
        Failure::TooManyOpenZones => Sense::INSUFFICIENT_ZONE_RESOURCES,
        Failure::InvalidZone => Sense::INVALID_FIELD_IN_CDB,
        Failure::Unsupported => Sense::INVALID_OPCODE,
        Failure::TimedOut => Sense::TIMEOUT_DURING_PROCESSING,
        Failure::Aborted => Sense::COMMAND_ABORTED,
        // Linux sends a command again after ABORTED COMMAND, and not after a hardware error.
        Failure::Stale | Failure::Transfer => Sense::INTERNAL_TARGET_FAILURE,
        Failure::Sense(sense) => sense,
    })
}
