//! The one set of disk options: flags of `create` and keys of a cfgstring.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use super::device::DeviceOptions;
use super::format::ImageOptions;
use crate::api::error::{Result, require};
use crate::api::values::{check_size, human_size, parse_identity, parse_size};

/// The first page written takes four more for the tree above it.
const LEAST_LIMIT: u64 = 64 << 10;
const MOST_PHYSICAL: u64 = 1 << 20;

#[derive(Debug, Clone, Copy, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cache {
    /// Every write is durable at once
    #[default]
    None,
    /// Writes that were not flushed can be lost to `power-cut`
    Volatile,
}

/// Why a disk that a saved targetcli configuration brings back must not simply start empty.
#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    Clone,
    /// An image that cannot be named in a cfgstring, such as standard input.
    Image,
    Run,
}

#[derive(Debug, Clone, Default, PartialEq, Args, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[command(about = None, long_about = None)]
pub struct Options {
    /// Physical block size [default: the logical size]
    #[arg(long, value_name = "SIZE", value_parser = parse_physical)]
    pub physical: Option<u32>,
    /// Most memory that the disk may hold [default: the daemon's limit]
    #[arg(long, value_name = "SIZE", value_parser = parse_limit)]
    pub limit: Option<u64>,
    /// Serial number, which also decides the WWID [default: a unique one]
    #[arg(long, value_name = "TEXT", value_parser = parse_serial)]
    pub serial: Option<String>,
    /// Vendor, up to 8 characters
    #[arg(long, value_name = "TEXT", value_parser = parse_vendor)]
    pub vendor: Option<String>,
    /// Product, up to 16 characters
    #[arg(long, value_name = "TEXT", value_parser = parse_product)]
    pub product: Option<String>,
    /// Refuse writes
    #[arg(long)]
    pub read_only: bool,
    /// Claim to be a spinning disk
    #[arg(long)]
    pub rotational: bool,
    /// Accept FORMAT UNIT, SANITIZE and WRITE SAME with NDOB, which reservations do not fence
    #[arg(long)]
    pub allow_erase: bool,
    /// Image to load: raw, qcow2, VMDK, VHD and others, also compressed or in a tar; - is standard input
    #[arg(long, value_name = "FILE")]
    pub from: Option<PathBuf>,
    #[command(flatten)]
    #[serde(skip_serializing_if = "ImageOptions::is_default")]
    pub image: ImageOptions,
    /// Write cache [default: none]
    #[arg(long, value_name = "MODE")]
    pub cache: Option<Cache>,
    /// Keep the data, unplugged, when the backstore is deleted from outside
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub persist: bool,
    #[command(flatten)]
    #[serde(skip_serializing_if = "DeviceOptions::is_default")]
    pub model: DeviceOptions,
    #[arg(skip)]
    pub origin: Option<Origin>,
}

impl Options {
    pub fn is_volatile(&self) -> bool {
        // Without a write cache Linux would send neither flushes nor FUA.
        self.cache == Some(Cache::Volatile) || self.model.record
    }

    pub fn forget_image(&mut self) {
        (self.from, self.image) = Default::default();
    }

    pub fn validate(&self, block_size: u32) -> Result<()> {
        require!(
            self.from.is_some() || self.image.is_default(),
            Invalid,
            "format and allow-backing say how to read an image; add from, or leave them out"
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
            !self.allow_erase || self.model.zoned.is_none() && !self.model.is_cdrom(),
            Invalid,
            "a CD-ROM or a zoned disk has no command for allow-erase to allow; leave it out"
        );
        require!(
            !self.model.record || self.cache != Some(Cache::None),
            Invalid,
            "a disk that records has a write cache; leave cache out"
        );
        require!(
            !self.model.multi_lun || self.serial.is_none(),
            Invalid,
            "each of several LUNs has a serial of its own; leave serial out"
        );
        require!(
            !self.model.record || !self.allow_erase,
            Invalid,
            "a log cannot hold what SANITIZE writes; leave record or allow-erase out"
        );
        self.model.validate(block_size, physical)
    }

    /// The capacity that a disk with these options has for `size`. They are valid.
    pub fn capacity(&self, size: u64, block_size: u32) -> Result<u64> {
        let (size, physical) = (
            check_size(size, block_size)?,
            self.physical.unwrap_or(block_size),
        );
        self.model
            .check_capacity(size, block_size, physical)
            .map(|()| size)
    }

    pub fn is_read_only(&self) -> bool {
        self.read_only || self.model.is_cdrom()
    }

    /// Whether a name is blank or has a space at an end, which the first release refuses.
    pub fn has_padded_identity(&self) -> bool {
        [&self.serial, &self.vendor, &self.product]
            .into_iter()
            .flatten()
            .any(|text| text.is_empty() || text.trim() != text)
    }
}

pub fn parse_physical(text: &str) -> Result<u32> {
    check_physical(parse_size(text)?)
}

fn check_physical(size: u64) -> Result<u32> {
    require!(
        size.is_power_of_two() && (512..=MOST_PHYSICAL).contains(&size),
        Invalid,
        "a physical block is a power of two from 512 to 1M"
    );
    Ok(size as u32)
}

pub fn parse_limit(text: &str) -> Result<u64> {
    check_limit(parse_size(text)?)
}

fn check_limit(limit: u64) -> Result<u64> {
    require!(
        limit >= LEAST_LIMIT,
        Invalid,
        "a limit is at least {}",
        human_size(LEAST_LIMIT)
    );
    Ok(limit)
}

pub fn parse_serial(text: &str) -> Result<String> {
    parse_identity(text, 64)
}

pub fn parse_vendor(text: &str) -> Result<String> {
    parse_identity(text, 8)
}

pub fn parse_product(text: &str) -> Result<String> {
    parse_identity(text, 16)
}
