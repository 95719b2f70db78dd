//! What a disk's options mean together, and which of them contradict each other.

use super::options::{Cache, Options};
use crate::api::error::{Result, require};
use crate::api::values::{
    check_limit, check_physical, check_size, parse_product, parse_serial, parse_vendor,
};

impl Options {
    pub fn is_volatile(&self) -> bool {
        // Without a write cache Linux would send neither flushes nor FUA.
        self.cache == Some(Cache::Volatile) || self.device.record
    }

    pub fn forget_image(&mut self) {
        (self.from, self.image) = Default::default();
    }

    pub fn validate(&self, block_size: u32) -> Result<()> {
        require!(
            self.from.is_some() || self.image.is_default(),
            Invalid,
            "format, member and allow-backing say how to read an image; add from, or leave them out"
        );
        self.limit.map(check_limit).transpose()?;
        self.serial.as_deref().map(parse_serial).transpose()?;
        self.vendor.as_deref().map(parse_vendor).transpose()?;
        self.product.as_deref().map(parse_product).transpose()?;
        let physical = check_physical(self.physical.unwrap_or(block_size).into())?;
        require!(
            physical >= block_size,
            Invalid,
            "physical={physical} is less than the logical block size; give at least {block_size}"
        );
        require!(
            !self.allow_erase || self.device.zoned.is_none() && !self.device.is_cdrom(),
            Invalid,
            "a CD-ROM or a zoned disk has no command for allow-erase to allow; leave it out"
        );
        require!(
            !self.device.record || self.cache != Some(Cache::None),
            Invalid,
            "a disk that records has a write cache; leave cache out"
        );
        require!(
            !self.device.multi_lun || self.serial.is_none(),
            Invalid,
            "each of several LUNs has a serial of its own; leave serial out"
        );
        require!(
            !self.device.record || !self.allow_erase,
            Invalid,
            "a log cannot hold what SANITIZE writes; leave record or allow-erase out"
        );
        self.throttle.validate()?;
        self.device.validate(block_size, physical)
    }

    /// The capacity that a disk with these options has for `size`. They are valid.
    pub fn capacity(&self, size: u64, block_size: u32) -> Result<u64> {
        let (size, physical) = (
            check_size(size, block_size)?,
            self.physical.unwrap_or(block_size),
        );
        self.device
            .check_capacity(size, block_size, physical)
            .map(|()| size)
    }

    pub fn is_read_only(&self) -> bool {
        self.read_only || self.device.is_cdrom()
    }

    /// Whether a name is blank or has a space at an end, which the first release refuses.
    pub fn has_padded_identity(&self) -> bool {
        [&self.serial, &self.vendor, &self.product]
            .into_iter()
            .flatten()
            .any(|text| text.is_empty() || text.trim() != text)
    }
}
