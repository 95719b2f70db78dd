//! A filesystem on a disk, and the folder that it is mounted at.

use std::path::PathBuf;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::options::Cache;
use super::transport::DeviceOrigin;
use super::{DiskSpec, Source};
use crate::api::error::{Result, require};

/// Linux's filesystems count on whole pages, and a power cut tears writes at logical blocks.
const BLOCK_SIZE: u32 = 4096;

/// A filesystem.
#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Fs {
    /// Needs mkfs.ext4
    Ext4,
    /// Needs mkfs.xfs, and 300M
    Xfs,
    /// Needs mkfs.btrfs, and 128M
    Btrfs,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Folder {
    pub fs: Option<Fs>,
    /// As mount(8) takes them.
    pub options: Option<String>,
    pub at: Option<PathBuf>,
    /// The user and the group that get its top folder.
    pub owner: Option<(u32, u32)>,
}

impl Folder {
    pub fn is_absent(&self) -> bool {
        *self == Folder::default()
    }

    /// Where the disk with this id is mounted.
    pub fn point(&self, id: &str) -> Option<PathBuf> {
        self.fs?;
        Some(
            self.at
                .clone()
                .unwrap_or_else(|| format!("/run/tcmu-mem-{id:.12}").into()),
        )
    }
}

impl DiskSpec {
    /// A disk that starts with data keeps it, and only has its filesystem mounted.
    #[doc(hidden)]
    pub fn starts_empty(&self) -> bool {
        self.source == Source::Empty && self.options.from.is_none()
    }

    pub(super) fn validate_folder(&self) -> Result<()> {
        if self.folder.is_absent() {
            return Ok(());
        }
        require!(
            self.folder.fs.is_some(),
            Invalid,
            "`mount-options` and `mount-at` are for a filesystem; add `fs=ext4`"
        );
        require!(
            self.paths > 0 && self.transport.abilities().device != DeviceOrigin::None,
            Invalid,
            "a filesystem needs a block device of this machine; use `via=loop`, `via=ublk` or `via=nbd` with no `listen`, and at least one path"
        );
        require!(
            !self.options.is_read_only() || !self.starts_empty(),
            Invalid,
            "no filesystem can be made on a read-only disk; clone a disk that has one, or use `from`"
        );
        require!(
            self.folder.at.as_ref().is_none_or(|at| at.is_absolute()),
            Invalid,
            "give the folder's absolute path"
        );
        Ok(())
    }

    /// Fills in the defaults that a filesystem changes.
    #[doc(hidden)]
    pub fn suit_folder(&mut self) {
        if self.folder.fs.is_some() && !self.turned_off.has("cache") {
            self.options.cache.get_or_insert(Cache::Volatile);
        }
        if self.folder.fs.is_some()
            && self.starts_empty()
            && self.options.physical.is_none()
            && self.options.device.lowest_aligned.is_none()
        {
            self.block_size.get_or_insert(BLOCK_SIZE);
        }
    }
}
