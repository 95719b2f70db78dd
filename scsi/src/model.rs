//! What kind of device a unit is, beyond the plain disk that a `Config` describes.

use std::ops::Deref;

use crate::Config;
use crate::limits::{GRANULE, MAX_FILL_BYTES};
use crate::ports::Ports;

/// The command set that a unit speaks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceType {
    /// SBC.
    #[default]
    Disk,
    /// MMC: a removable, read-only disc with one data track.
    Cdrom,
    /// ZBC, host-managed. The store implements [`Store::zone`] and [`Store::manage_zones`], and the
    /// caller holds each [`Plan`] to the write pointers and moves them.
    ///
    /// [`Store::zone`]: crate::Store::zone
    /// [`Store::manage_zones`]: crate::Store::manage_zones
    /// [`Plan`]: crate::Plan
    Zoned {
        /// The most zones that can be open, if there is a limit.
        max_open: Option<u32>,
    },
}

/// The rest of a unit's description, for [`Unit::with_model`]. The default changes nothing.
///
/// [`Unit::with_model`]: crate::Unit::with_model
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Model {
    /// The command set.
    pub device_type: DeviceType,
    /// The medium can be locked, ejected and loaded.
    pub removable: bool,
    /// On a fixed disk, take the commands that lock, load and eject a medium, and do nothing.
    pub ignores_eject: bool,
    /// Report [`Health`](crate::Health), and run and log self-tests.
    pub smart: bool,
    /// What the serial number page shows, if not the serial that the identifiers are made from.
    pub shown_serial: Option<String>,
    /// The first logical block that starts a physical one, below 2^14.
    pub lowest_aligned: u16,
    /// The preferred least transfer, if not a physical block.
    pub least_transfer_blocks: Option<u16>,
    /// Stated as it is, in place of [`Config::optimal_transfer_blocks`].
    pub optimal_transfer_blocks: Option<u32>,
    /// State no maximum transfer length, and refuse no transfer for its length.
    pub unlimited_transfer: bool,
    /// A thin disk offers UNMAP.
    pub unmap: bool,
    /// A thin disk accepts the UNMAP bit of WRITE SAME(16).
    pub write_same_16: bool,
    /// A thin disk accepts the UNMAP bit of WRITE SAME(10).
    pub write_same_10: bool,
    /// A thin disk promises zeros from unmapped blocks.
    pub unmapped_zeros: bool,
    /// The unit of an unmap, if not the store's.
    pub unmap_granularity_blocks: Option<u32>,
    /// Where the first such unit starts, below 2^31.
    pub unmap_alignment_blocks: u32,
    /// The most blocks in one UNMAP.
    pub max_unmap_blocks: Option<u32>,
    /// The most blocks in one WRITE SAME. It counts up to 4 GiB.
    pub max_write_same_blocks: Option<u32>,
    /// On a zoned disk, the blocks at the start of each sequential zone that can be written, and the blocks from one
    /// zone's start to the next. The rest is reported as a gap zone.
    pub zone_capacity_and_size_blocks: Option<(u64, u64)>,
}

impl Default for Model {
    fn default() -> Model {
        Model {
            device_type: DeviceType::Disk,
            removable: false,
            ignores_eject: false,
            smart: false,
            shown_serial: None,
            lowest_aligned: 0,
            least_transfer_blocks: None,
            optimal_transfer_blocks: None,
            unlimited_transfer: false,
            unmap: true,
            write_same_16: true,
            write_same_10: true,
            unmapped_zeros: true,
            unmap_granularity_blocks: None,
            unmap_alignment_blocks: 0,
            max_unmap_blocks: None,
            max_write_same_blocks: None,
            zone_capacity_and_size_blocks: None,
        }
    }
}

/// A configuration and a model that agree with each other.
#[derive(Debug)]
pub(crate) struct Profile {
    pub base: Config,
    pub model: Model,
    pub ports: Ports,
}

impl Deref for Profile {
    type Target = Config;

    #[inline(always)]
    fn deref(&self) -> &Config {
        &self.base
    }
}

impl Profile {
    /// Turns off what the model rules out.
    pub fn new(mut base: Config, mut model: Model) -> Profile {
        if model.device_type != DeviceType::Disk {
            (base.thin, base.atomic, base.allow_erase) = (false, false, false);
        }
        if model.device_type == DeviceType::Cdrom {
            (base.read_only, base.write_cache) = (true, false);
            (model.removable, model.smart) = (true, false);
        }
        if model.unlimited_transfer {
            base.max_transfer_blocks = u32::MAX;
        }
        base.thin &= model.unmap || model.write_same_16 || model.write_same_10;
        Profile {
            base,
            model,
            ports: Ports::default(),
        }
    }

    pub fn is_cdrom(&self) -> bool {
        self.model.device_type == DeviceType::Cdrom
    }

    pub fn is_zoned(&self) -> bool {
        matches!(self.model.device_type, DeviceType::Zoned { .. })
    }

    pub fn peripheral_type(&self) -> u8 {
        match self.model.device_type {
            DeviceType::Disk => 0x00,
            DeviceType::Cdrom => 0x05,
            DeviceType::Zoned { .. } => 0x14,
        }
    }

    /// Whether the WRITE SAME with a CDB of this length may have the UNMAP bit.
    pub fn write_same_unmaps(&self, cdb_len: usize) -> bool {
        self.thin
            && match cdb_len {
                16 => self.model.write_same_16,
                _ => self.model.write_same_10,
            }
    }

    pub fn max_write_same_blocks(&self) -> u64 {
        let stated = self.model.max_write_same_blocks.map_or(u64::MAX, u64::from);
        stated.min(self.blocks_in(MAX_FILL_BYTES))
    }

    pub fn unmap_granularity_blocks(&self) -> u64 {
        let natural = self.blocks_in(GRANULE.max(self.physical_block_size.into()));
        self.model
            .unmap_granularity_blocks
            .map_or(natural, u64::from)
    }
}
