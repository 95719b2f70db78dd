//! Which of a disk's options each transport can show. SCSI can show them all.

use super::options::Options;
use super::transport::Transport;
use crate::api::error::{Result, refuse};

/// The longest read or write of ublk and of NBD.
pub const MAX_DIRECT_TRANSFER: u64 = 32 << 20;

impl Transport {
    /// Refuses by name an option that this transport would not show.
    pub fn check_support(&self, options: &Options, size: Option<u64>) -> Result<()> {
        let model = &options.model;
        let (name, is_ublk) = match self {
            Transport::Loop | Transport::Iscsi(_) => return Ok(()),
            Transport::Ublk => ("ublk", true),
            Transport::NbdDevice { .. } => ("/dev/nbdN", false),
            Transport::NbdListener(_) => ("NBD", false),
        };
        let is_device = matches!(self, Transport::NbdDevice { .. });
        let given = |size: Option<u64>| size.is_some_and(|size| size > 0);
        let is_odd =
            |size: Option<u64>| size.is_some_and(|size| size > 0 && !size.is_power_of_two());
        let is_long = |size: Option<u64>| size > Some(u32::MAX.into());
        let most = model.max_transfer.unwrap_or(MAX_DIRECT_TRANSFER);
        let has_short_zone = size
            .zip(model.zoned)
            .is_some_and(|(size, zone)| !size.is_multiple_of(zone));
        let lacks = [
            (model.is_cdrom(), "type=cdrom"),
            (model.removable, "removable"),
            (model.alua, "alua"),
            (given(model.lowest_aligned), "lowest-aligned"),
            (!is_ublk && given(model.zoned), "zoned"),
            (
                has_short_zone,
                "zoned with a last zone that is shorter than the others",
            ),
            (is_device && given(model.io_min), "io-min"),
            (is_odd(model.io_min), "an io-min that is not a power of two"),
            (!is_ublk && given(model.io_opt), "io-opt"),
            (is_odd(model.io_opt), "an io-opt that is not a power of two"),
            (is_long(model.io_opt), "an io-opt of 4G or more"),
            (
                most == 0 || most > MAX_DIRECT_TRANSFER,
                "a max-transfer of none or above 32M",
            ),
            (
                is_device && !most.is_multiple_of(1024),
                "a max-transfer that is not whole KiB",
            ),
            (model.io_min > Some(most), "an io-min above max-transfer"),
            (
                !is_ublk && given(model.discard_granularity),
                "discard-granularity",
            ),
            (
                is_long(model.discard_granularity),
                "a discard-granularity of 4G or more",
            ),
            (
                !is_ublk && given(model.discard_alignment),
                "discard-alignment",
            ),
            (!is_ublk && given(model.discard_max), "discard-max"),
            (!is_ublk && given(model.write_same_max), "write-same-max"),
        ];
        match lacks.iter().find(|(lacks, _)| *lacks) {
            Some((_, option)) => refuse!(
                Unsupported,
                "{name} cannot show {option}; use --via loop or --via iscsi, or a disk without it"
            ),
            None => Ok(()),
        }
    }

    /// The first release attaches such a disk, so it is not refused.
    pub fn warning(&self, options: &Options, block_size: u32) -> Option<String> {
        let is_lost =
            matches!(self, Transport::NbdDevice { .. }) && options.physical > Some(block_size);
        is_lost.then(|| {
            format!("/dev/nbdN cannot show physical, and gives {block_size} as the physical block size; use --via loop or --via ublk")
        })
    }
}
