//! What kind of device a disk is: its geometry, its provisioning, its medium and its zones.

use std::fmt;

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::api::error::{Result, error, refuse, require};
use crate::api::limits::{DEFAULT_BLOCK_SIZE, MAX_ZONES};
use crate::api::values::{
    choice_name, exact_size, human_size, parse_choice, parse_identity, parse_size, parse_switch,
    parse_yes_or_no,
};

const CD_BLOCK_SIZE: u32 = 2048;
const PAGE: u64 = 4096;
/// READ CAPACITY(16) has 14 bits for it.
const MOST_LOWEST_ALIGNED: u64 = 0x3fff;
const MOST_WRITE_SAME: u64 = 4 << 30;
const ZONE_SIZES: std::ops::RangeInclusive<u64> = 64 << 10..=4 << 30;

#[derive(Debug, Clone, Copy, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DeviceType {
    /// /dev/sdX
    #[default]
    Disk,
    /// /dev/srN: removable and read-only
    Cdrom,
}

/// The SCSI commands that deallocate blocks.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Discard {
    pub unmap: bool,
    pub write_same_16: bool,
    pub write_same_10: bool,
}

impl Discard {
    pub const ALL: Discard = Discard::every(true);
    pub const NONE: Discard = Discard::every(false);
    const NAMES: [&str; 3] = ["unmap", "write-same-16", "write-same-10"];

    const fn every(on: bool) -> Discard {
        Discard {
            unmap: on,
            write_same_16: on,
            write_same_10: on,
        }
    }

    /// A cfgstring cannot hold a comma, so `+` joins names too.
    pub fn parse(text: &str) -> Result<Discard> {
        let names: Vec<_> = text.split([',', '+']).map(str::trim).collect();
        let [unmap, write_same_16, write_same_10] = Self::NAMES.map(|name| names.contains(&name));
        match names[..] {
            ["none"] => Ok(Discard::NONE),
            ["all"] => Ok(Discard::ALL),
            _ if names.iter().all(|name| Self::NAMES.contains(name)) => Ok(Discard {
                unmap,
                write_same_16,
                write_same_10,
            }),
            _ => refuse!(
                Invalid,
                "write unmap, write-same-16 or write-same-10, several of them joined by '+', all or none"
            ),
        }
    }
}

impl fmt::Display for Discard {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let chosen = [self.unmap, self.write_same_16, self.write_same_10];
        let names = Self::NAMES.into_iter().zip(chosen);
        let names: Vec<_> = names.filter_map(|(name, on)| on.then_some(name)).collect();
        match *self {
            Discard::NONE => out.write_str("none"),
            Discard::ALL => out.write_str("all"),
            _ => out.write_str(&names.join("+")),
        }
    }
}

/// Sizes are in bytes. The default is a plain disk, and None is whatever the transport has by default.
#[derive(Debug, Clone, Default, PartialEq, Args, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[command(about = None, long_about = None)]
pub struct DeviceOptions {
    /// Firmware revision, up to 4 characters
    #[arg(long, value_name = "TEXT", value_parser = parse_revision)]
    pub revision: Option<String>,
    /// The first logical block that starts a physical one [default: 0]
    #[arg(long, value_name = "LBA", value_parser = parse_count)]
    pub lowest_aligned: Option<u64>,
    /// Preferred least size of a transfer [default: the physical block]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub io_min: Option<u64>,
    /// Preferred size of a transfer, or none
    #[arg(long, value_name = "SIZE", value_parser = parse_size_or_none)]
    pub io_opt: Option<u64>,
    /// Longest read or write that the disk accepts, or none
    #[arg(long, value_name = "SIZE", value_parser = parse_size_or_none)]
    pub max_transfer: Option<u64>,
    /// What frees blocks: unmap, write-same-16, write-same-10, several of them, or none [default: all]
    #[arg(long, value_name = "COMMANDS", value_parser = Discard::parse)]
    pub discard: Option<Discard>,
    /// The unit of a discard [default: 4K, or the physical block]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub discard_granularity: Option<u64>,
    /// Where the first such unit starts [default: 0]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub discard_alignment: Option<u64>,
    /// Longest discard that the disk accepts
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub discard_max: Option<u64>,
    /// Whether the disk promises that discarded blocks read as zeros [default: yes]
    #[arg(long, value_name = "yes|no", value_parser = parse_yes_or_no)]
    pub discard_zeroes: Option<bool>,
    /// Longest WRITE SAME, or write of zeros, that the disk accepts
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub write_same_max: Option<u64>,
    /// Have a medium that can be locked, ejected and changed
    #[arg(long)]
    pub removable: bool,
    /// Let commands to eject a fixed disk succeed and do nothing, as scsi_debug does
    #[arg(long)]
    pub ignore_eject: bool,
    /// The kind of SCSI device [default: disk]
    #[arg(long = "type", value_name = "TYPE")]
    #[serde(rename = "type")]
    pub device_type: Option<DeviceType>,
    /// Be a host-managed zoned disk, with zones of this size
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub zoned: Option<u64>,
    /// Conventional zones at the start [default: 0]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    pub zone_conventional: Option<u64>,
    /// Most zones that are open at once [default: no limit]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    pub zone_max_open: Option<u64>,
    /// Give each path a state of its own; reservations then do not span paths
    #[arg(long)]
    pub alua: bool,
    /// Make each SCSI path a logical unit with a serial of its own, as scsi_debug's LUNs are
    #[arg(long)]
    pub multi_lun: bool,
    /// Keep a log of every write, discard, flush and mark, with its data
    #[arg(long)]
    pub record: bool,
}

fn parse_revision(text: &str) -> Result<String> {
    parse_identity(text, 4)
}

fn parse_count(text: &str) -> Result<u64> {
    let count = text.trim().parse::<u32>().map(u64::from);
    count.map_err(|_| error!(Invalid, "write a whole number below 2^32"))
}

/// `none` is 0, as in SCSI's own fields.
fn parse_size_or_none(text: &str) -> Result<u64> {
    if text.eq_ignore_ascii_case("none") {
        Ok(0)
    } else {
        parse_size(text)
    }
}

/// The one table of the keys. Each row has a field, its key, the key for a cfgstring that would not fit
/// otherwise, and how its value is read and written.
macro_rules! keys {
    (
        values { $($field:ident: $key:literal, $short:literal, $parse:expr, $show:expr;)+ }
        switches { $($switch:ident: $name:literal, $brief:literal;)+ }
    ) => {
        impl DeviceOptions {
            pub const KEYS: &[&str] = &[$($key,)+ $($name,)+];

            pub(super) fn short_key(key: &str) -> &str {
                match key {
                    $($key => $short,)+
                    $($name => $brief,)+
                    _ => key,
                }
            }

            /// Returns whether the key is known.
            pub fn set(&mut self, key: &str, value: Option<&str>) -> Result<bool> {
                let text = || value.ok_or_else(|| error!(Invalid, "write {key}=VALUE"));
                match key {
                    $($key | $short => self.$field = Some($parse(text()?)?),)+
                    $($name | $brief => self.$switch = parse_switch(value)?,)+
                    _ => return Ok(false),
                }
                Ok(true)
            }

            /// The keys that are set, with the values that `set` takes.
            pub fn items(&self) -> Vec<(&'static str, String)> {
                let all = [
                    $(($key, self.$field.clone().map($show)),)+
                    $(($name, self.$switch.then(|| "1".to_owned())),)+
                ];
                all.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
            }

            /// What is not set here is as in `other`.
            pub fn or(self, other: &DeviceOptions) -> DeviceOptions {
                DeviceOptions {
                    $($field: self.$field.or_else(|| other.$field.clone()),)+
                    $($switch: self.$switch || other.$switch,)+
                }
            }
        }
    };
}

fn text(value: impl ToString) -> String {
    value.to_string()
}

keys! {
    values {
        revision: "revision", "rev", parse_revision, text;
        lowest_aligned: "lowest-aligned", "la", parse_count, text;
        io_min: "io-min", "im", parse_size, exact_size;
        io_opt: "io-opt", "io", parse_size_or_none, exact_size;
        max_transfer: "max-transfer", "mt", parse_size_or_none, exact_size;
        discard: "discard", "d", Discard::parse, text;
        discard_granularity: "discard-granularity", "dg", parse_size, exact_size;
        discard_alignment: "discard-alignment", "da", parse_size, exact_size;
        discard_max: "discard-max", "dm", parse_size, exact_size;
        discard_zeroes: "discard-zeroes", "dz", parse_yes_or_no, |on| text(u8::from(on));
        write_same_max: "write-same-max", "wm", parse_size, exact_size;
        device_type: "type", "t", parse_choice, |choice| choice_name(&choice);
        zoned: "zoned", "z", parse_size, exact_size;
        zone_conventional: "zone-conventional", "zc", parse_count, text;
        zone_max_open: "zone-max-open", "zo", parse_count, text;
    }
    switches {
        removable: "removable", "rm";
        ignore_eject: "ignore-eject", "ie";
        alua: "alua", "al";
        multi_lun: "multi-lun", "ml";
        record: "record", "rc";
    }
}

impl DeviceOptions {
    pub fn is_default(&self) -> bool {
        *self == DeviceOptions::default()
    }

    pub fn is_cdrom(&self) -> bool {
        self.device_type == Some(DeviceType::Cdrom)
    }

    pub fn is_removable(&self) -> bool {
        self.removable || self.is_cdrom()
    }

    pub fn has_backstore_per_path(&self) -> bool {
        self.alua || self.multi_lun
    }

    pub fn default_block_size(&self) -> u32 {
        if self.is_cdrom() {
            CD_BLOCK_SIZE
        } else {
            DEFAULT_BLOCK_SIZE
        }
    }

    /// None for no limit, which users may write as 0.
    pub fn max_open_zones(&self) -> Option<u32> {
        self.zone_max_open
            .filter(|&most| most > 0)
            .map(|most| most as u32)
    }

    /// With the default filled in.
    pub fn discard_commands(&self) -> Discard {
        self.discard
            .unwrap_or(Discard::every(!self.is_cdrom() && self.zoned.is_none()))
    }

    pub(super) fn validate(&self, block_size: u32, physical: u32) -> Result<()> {
        self.revision.as_deref().map(parse_revision).transpose()?;
        self.validate_sizes(block_size.into())?;
        self.validate_zones(physical.into())?;
        require!(
            !self.record || self.zoned.is_none() && !self.is_removable(),
            Invalid,
            "a zoned or removable disk cannot record; leave zoned, removable or type out"
        );
        require!(
            !self.is_cdrom() || matches!(block_size, 512 | CD_BLOCK_SIZE),
            Invalid,
            "Linux reads a CD-ROM in blocks of 2048 or 512 bytes; leave the block size out"
        );
        require!(
            self.discard_commands() == Discard::NONE || !self.is_cdrom() && self.zoned.is_none(),
            Invalid,
            "a CD-ROM or a zoned disk cannot discard; leave discard out"
        );
        Ok(())
    }

    /// Each must be whole blocks, and fit its field of the block limits page.
    fn validate_sizes(&self, block: u64) -> Result<()> {
        let (short, long) = (block * u64::from(u16::MAX), block * u64::from(u32::MAX));
        let max_transfer = self.max_transfer.filter(|&size| size > 0);
        let granule = self.discard_granularity.unwrap_or(PAGE);
        for (key, size, least, most) in [
            ("io-min", self.io_min, block, short),
            ("io-opt", self.io_opt, 0, long),
            // Linux sends a whole page whatever the disk says.
            ("max-transfer", max_transfer, PAGE, long),
            ("discard-granularity", self.discard_granularity, block, long),
            ("discard-alignment", self.discard_alignment, 0, long / 2),
            ("discard-max", self.discard_max, block, long),
            (
                "write-same-max",
                self.write_same_max,
                block,
                MOST_WRITE_SAME,
            ),
        ] {
            let Some(size) = size else { continue };
            require!(
                size.is_multiple_of(block) && (least..=most).contains(&size),
                Invalid,
                "{key}={size} does not fit; give a multiple of the block size, {block}, from {least} to {most}"
            );
        }
        require!(
            self.discard_alignment < Some(granule),
            Invalid,
            "discard-alignment is an offset within a granule; give less than discard-granularity, {granule}"
        );
        require!(
            self.lowest_aligned <= Some(MOST_LOWEST_ALIGNED),
            Invalid,
            "lowest-aligned is at most {MOST_LOWEST_ALIGNED}"
        );
        Ok(())
    }

    fn validate_zones(&self, physical: u64) -> Result<()> {
        let Some(zone) = self.zoned else {
            require!(
                self.zone_conventional.is_none() && self.zone_max_open.is_none(),
                Invalid,
                "zone-conventional and zone-max-open are for a zoned disk; give zoned as well"
            );
            return Ok(());
        };
        require!(
            zone.is_power_of_two() && ZONE_SIZES.contains(&zone) && zone >= physical,
            Invalid,
            "zoned={zone} is not a zone's size; give a power of two from 64K to 4G, and at least a physical block"
        );
        require!(
            self.zone_conventional.max(self.zone_max_open) <= Some(MAX_ZONES),
            Invalid,
            "zone-conventional and zone-max-open are at most {MAX_ZONES}"
        );
        require!(
            !self.is_removable() && self.lowest_aligned.unwrap_or(0) == 0,
            Invalid,
            "zoned does not go with removable, type=cdrom or lowest-aligned; leave one out"
        );
        Ok(())
    }

    /// Refuses a capacity that this kind of device cannot have.
    pub(super) fn check_capacity(&self, size: u64, block_size: u32, physical: u32) -> Result<()> {
        require!(
            !self.is_cdrom() || size / u64::from(block_size) <= u32::MAX.into(),
            Invalid,
            "a CD-ROM has fewer than 2^32 blocks; give a smaller size"
        );
        let Some(zone) = self.zoned else {
            return Ok(());
        };
        let zones = size.div_ceil(zone);
        require!(
            size >= zone && zones > self.zone_conventional.unwrap_or(0),
            Invalid,
            "{} is too small for a whole zone and a sequential one; give a larger size, smaller zones or fewer conventional ones",
            human_size(size)
        );
        require!(
            zones <= MAX_ZONES,
            Invalid,
            "that makes {zones} zones, and the most is {MAX_ZONES}; give larger zones"
        );
        require!(
            size.is_multiple_of(physical.into()),
            Invalid,
            "a zoned disk is whole physical blocks; give a size that is a multiple of {physical}"
        );
        Ok(())
    }
}
