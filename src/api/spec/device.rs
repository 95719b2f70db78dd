//! What kind of device a disk is: its geometry, its provisioning, its medium and its zones.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::options::DeviceOptions;
use crate::api::error::{Result, refuse, require};
use crate::api::limits::{DEFAULT_BLOCK_SIZE, MAX_ZONES};
use crate::api::values::{human_size, parse_revision};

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

    /// None unless it leaves a gap.
    pub fn short_zone_capacity(&self) -> Option<u64> {
        self.zone_capacity
            .filter(|&capacity| Some(capacity) < self.zoned)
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
                self.zone_conventional
                    .or(self.zone_max_open)
                    .or(self.zone_capacity)
                    .is_none(),
                Invalid,
                "zone-capacity, zone-conventional and zone-max-open are for a zoned disk; give zoned as well"
            );
            return Ok(());
        };
        require!(
            zone.is_power_of_two() && ZONE_SIZES.contains(&zone) && zone >= physical,
            Invalid,
            "zoned={zone} is not a zone's size; give a power of two from 64K to 4G, and at least a physical block"
        );
        require!(
            self.zone_capacity.is_none_or(|capacity| capacity == zone
                || capacity.is_multiple_of(physical) && (2 * physical..zone).contains(&capacity)),
            Invalid,
            "zone-capacity does not fit; give a multiple of the physical block, {physical}, from two of them to the zone's size, {zone}"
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
        // Linux takes the last zone to be as long as the others, and then rejects the disk.
        require!(
            self.short_zone_capacity().is_none() || size.is_multiple_of(zone),
            Invalid,
            "a disk with `zone-capacity` is whole zones; give a size that is a multiple of {}",
            human_size(zone)
        );
        require!(
            size.is_multiple_of(physical.into()),
            Invalid,
            "a zoned disk is whole physical blocks; give a size that is a multiple of {physical}"
        );
        Ok(())
    }
}
