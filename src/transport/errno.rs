//! A failure as ublk and NBD can tell it.

use nix::errno::Errno;
use scsi::Sense;

use crate::engine::Failure;

/// A rule's sense gives the class of error that Linux would make of it on a SCSI disk.
pub fn errno_of(failure: Failure) -> Errno {
    match failure {
        Failure::OutOfRange => Errno::EINVAL,
        Failure::ReadOnly => Errno::EPERM,
        Failure::NoSpace | Failure::Sense(Sense::SPACE_ALLOCATION_FAILED) => Errno::ENOSPC,
        Failure::TooManyOpenZones | Failure::Sense(Sense::INSUFFICIENT_ZONE_RESOURCES) => {
            Errno::ETOOMANYREFS
        }
        Failure::BadBlock { .. } => Errno::ENODATA,
        Failure::Sense(sense) if sense.key() == Sense::WRITE_ERROR.key() => Errno::ENODATA,
        Failure::Sense(sense) if sense.key() == Sense::WRITE_PROTECTED.key() => Errno::EPERM,
        _ => Errno::EIO,
    }
}
