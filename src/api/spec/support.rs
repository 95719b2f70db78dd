//! Whether a transport can present a disk: the options' rows and the transport's abilities decide.

use super::options::Options;
use super::table::ShownBy;
use super::transport::{Abilities, Transport};
use crate::api::error::{Result, refuse};

/// The longest read or write of ublk and of NBD.
pub const MAX_DIRECT_TRANSFER: u64 = 32 << 20;
/// Values that ask nothing of a transport.
const NEUTRAL: [&str; 2] = ["0", "disk"];

impl Abilities {
    fn missing_option(&self, options: &Options) -> Option<String> {
        let (row, value) = options.given().find(|(row, value)| match row.shown_by {
            ShownBy::Any => false,
            ShownBy::Only(some) => {
                !some.contains(&self.interface) && !NEUTRAL.contains(&value.as_str())
            }
        })?;
        // A choice makes no sense without its value.
        let is_choice = value.starts_with(char::is_alphabetic);
        Some(if is_choice {
            format!("{}={value}", row.key)
        } else {
            row.key.to_owned()
        })
    }

    fn missing_value(&self, options: &Options, size: Option<u64>) -> Option<String> {
        let device = &options.device;
        let is_odd =
            |size: Option<u64>| size.is_some_and(|size| size > 0 && !size.is_power_of_two());
        let is_long = |size: Option<u64>| size > Some(u32::MAX.into());
        let most = device.max_transfer.unwrap_or(MAX_DIRECT_TRANSFER);
        let has_short_zone = size
            .zip(device.zoned)
            .is_some_and(|(size, zone)| !size.is_multiple_of(zone));
        let lacks = [
            (
                has_short_zone,
                "zoned with a last zone that is shorter than the others",
            ),
            (
                is_odd(device.io_min),
                "an io-min that is not a power of two",
            ),
            (
                is_odd(device.io_opt),
                "an io-opt that is not a power of two",
            ),
            (is_long(device.io_opt), "an io-opt of 4G or more"),
            (
                most == 0 || most > MAX_DIRECT_TRANSFER,
                "a max-transfer of none or above 32M",
            ),
            (
                !most.is_multiple_of(self.transfer_unit),
                "a max-transfer that is not whole KiB",
            ),
            (device.io_min > Some(most), "an io-min above max-transfer"),
            (
                is_long(device.discard_granularity),
                "a discard-granularity of 4G or more",
            ),
        ];
        let (_, what) = lacks
            .iter()
            .find(|(lacks, _)| *lacks && !self.states_any_size)?;
        Some((*what).to_owned())
    }
}

impl Transport {
    /// Refuses by name an option that this transport would not show.
    pub fn check_support(&self, options: &Options, size: Option<u64>) -> Result<()> {
        let can = self.abilities();
        match can
            .missing_option(options)
            .or_else(|| can.missing_value(options, size))
        {
            Some(option) => refuse!(
                Unsupported,
                "{} cannot show {option}; use `via=loop` or `via=iscsi`, or a disk without it",
                can.name
            ),
            None => Ok(()),
        }
    }

    /// The first release attaches such a disk, so it is not refused.
    pub fn warning(&self, options: &Options, block_size: u32) -> Option<String> {
        let Abilities {
            name,
            shows_physical,
            ..
        } = self.abilities();
        (!shows_physical && options.physical > Some(block_size)).then(|| {
            format!("{name} cannot show physical, and gives {block_size} as the physical block size; use `via=loop` or `via=ublk`")
        })
    }
}
