//! A block device of this machine, as sysfs shows it.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::stat::{Mode, SFlag, mknod};

use super::{entries, file_name, read_attribute, sys, write_attribute};

/// Holds the kernel's name for it, such as `sda`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct BlockDevice(pub String);

impl BlockDevice {
    pub fn path(&self) -> String {
        format!("/dev/{}", self.0)
    }

    pub fn sysfs(&self) -> PathBuf {
        Path::new("/sys/class/block").join(&self.0)
    }

    pub fn attribute(&self, file: &str) -> Option<String> {
        read_attribute(self.sysfs().join(file))
    }

    pub fn set(&self, file: &str, value: &str) -> Result<()> {
        write_attribute(self.sysfs().join(file), value)
    }

    /// Major and minor.
    pub fn number(&self) -> Option<u64> {
        let text = self.attribute("dev")?;
        let (major, minor) = text.split_once(':')?;
        Some(nix::sys::stat::makedev(
            major.parse().ok()?,
            minor.parse().ok()?,
        ))
    }

    pub fn size(&self) -> Option<u64> {
        Some(self.attribute("size")?.parse::<u64>().ok()? * 512)
    }

    /// The name that an administrator knows it by.
    pub fn label(&self) -> String {
        self.attribute("dm/name")
            .map_or_else(|| self.path(), |name| format!("/dev/mapper/{name}"))
    }

    fn named_in(&self, folder: &str) -> Vec<BlockDevice> {
        entries(self.sysfs().join(folder))
            .iter()
            .map(|path| BlockDevice(file_name(path)))
            .collect()
    }

    pub fn partitions(&self) -> Vec<BlockDevice> {
        let mut children = self.named_in("");
        children.retain(|child| {
            child.0.starts_with(&self.0) && child.sysfs().join("partition").exists()
        });
        children
    }

    /// Device-mapper and md devices that are built on it.
    pub fn holders(&self) -> Vec<BlockDevice> {
        self.named_in("holders")
    }

    /// The devices that it is built on.
    pub fn members(&self) -> Vec<BlockDevice> {
        self.named_in("slaves")
    }

    /// Itself, its partitions and all that is built on them, each before what it is built on.
    pub fn stack(&self) -> Vec<BlockDevice> {
        let mut stack: Vec<_> = self
            .partitions()
            .iter()
            .chain(&self.holders())
            .flat_map(BlockDevice::stack)
            .collect();
        stack.push(self.clone());
        stack
    }

    fn open(&self) -> Result<File> {
        File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(self.path())
            .with_context(|| format!("cannot open {}", self.path()))
    }

    /// Writes out and forgets its cached pages.
    pub fn drop_page_cache(&self) -> Result<()> {
        let dropped = self.open().and_then(|file| {
            sys::drop_page_cache(&file).with_context(|| format!("cannot flush {}", self.path()))
        });
        // A partition may go at any time, and its cache goes with it.
        if self.sysfs().exists() {
            dropped
        } else {
            Ok(())
        }
    }

    pub fn drop_page_caches(&self) -> Result<()> {
        self.stack()
            .iter()
            .try_for_each(BlockDevice::drop_page_cache)
    }

    /// A container's `/dev` is often a copy that new devices do not appear in.
    pub fn make_node(&self) -> Result<()> {
        let number = self
            .number()
            .with_context(|| format!("{} has gone", self.path()))?;
        match mknod(
            self.path().as_str(),
            SFlag::S_IFBLK,
            Mode::from_bits_truncate(0o660),
            number,
        ) {
            Err(Errno::EEXIST) => Ok(()),
            made => made.with_context(|| format!("cannot make {}", self.path())),
        }
    }

    /// Makes the kernel see a disk whose bytes have changed behind its back.
    pub fn revalidate(&self) -> Result<()> {
        self.drop_page_caches()?;
        // The kernel keeps the old table while a partition is open, and some devices have none.
        let _ = sys::reread_partitions(&self.open()?);
        Ok(())
    }
}
