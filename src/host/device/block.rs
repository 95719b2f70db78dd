//! A block device of this machine, as sysfs shows it.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::host::{Helper, Task, entries, file_name, nodes, read_attribute, sys, write_attribute};

/// Holds the kernel's name for it, such as `sda`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct BlockDevice(pub String);

impl BlockDevice {
    /// None for the address of a path that has no device.
    pub fn at(address: &str) -> Option<BlockDevice> {
        Some(BlockDevice(address.strip_prefix("/dev/")?.to_owned()))
    }

    /// The machine's whole devices, without their partitions.
    pub fn all() -> impl Iterator<Item = BlockDevice> {
        let folders = entries("/sys/block").into_iter();
        folders.map(|folder| BlockDevice(file_name(&folder)))
    }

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

    /// Changes those files of its `queue` folder that this kernel has and that differ. Each change waits
    /// for the I/O in flight.
    pub fn tune(&self, settings: &[(&str, &str)]) -> Result<()> {
        let has = |now: &str, value: &str| now == value || now.contains(&format!("[{value}]"));
        let differs = |(file, value): &&(&str, &str)| {
            self.attribute(&format!("queue/{file}"))
                .is_some_and(|now| !has(&now, value))
        };
        let writes: Vec<_> = settings
            .iter()
            .filter(differs)
            .map(|(file, value)| (self.sysfs().join("queue").join(file), value.to_string()))
            .collect();
        if writes.is_empty() {
            Ok(())
        } else {
            Task::Write(writes).run()
        }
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

    /// Whether a SCSI device takes commands, and is neither blocked nor offline.
    pub fn is_running(&self) -> bool {
        self.attribute("device/state").as_deref() == Some("running")
    }

    /// The name that an administrator knows it by.
    pub fn known_as(&self) -> String {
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

    pub fn with_partitions(&self) -> Vec<BlockDevice> {
        [self.partitions(), vec![self.clone()]].concat()
    }

    /// Device-mapper and md devices that are built on it.
    pub fn holders(&self) -> Vec<BlockDevice> {
        self.named_in("holders")
    }

    /// The devices that it is built on, without those that have been unplugged.
    pub fn members(&self) -> Vec<BlockDevice> {
        let mut members = self.named_in("slaves");
        members.retain(|member| self.sysfs().join("slaves").join(&member.0).exists());
        members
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

    /// Writes out and forgets their cached pages.
    pub fn drop_page_caches(devices: impl IntoIterator<Item = BlockDevice>) -> Result<()> {
        let paths: Vec<PathBuf> = devices
            .into_iter()
            .map(|device| device.path().into())
            .collect();
        if paths.is_empty() {
            Ok(())
        } else {
            Task::DropPageCaches(paths).run()
        }
    }

    /// Fails while it is mounted or built on.
    pub fn claim(&self) -> Result<File> {
        let mut options = File::options();
        let opened = options
            .read(true)
            .custom_flags(libc::O_EXCL)
            .open(self.path());
        opened.with_context(|| {
            format!(
                "cannot have {} to itself; something still uses it",
                self.path()
            )
        })
    }

    /// Runs a change to the bytes beneath it, such that its page cache neither writes old ones back nor keeps
    /// them. It waits in this process, so it is not for the daemon.
    pub fn while_uncached<T>(&self, change: impl FnOnce() -> Result<T>) -> Result<T> {
        let device = self.claim()?;

        // udev leaves a locked device alone.
        device.lock()?;
        sys::drop_page_cache(&device)?;
        let outcome = change()?;
        sys::drop_page_cache(&device)?;
        Ok(outcome)
    }

    /// Its own and its partitions'.
    pub fn make_nodes(&self) -> Result<()> {
        self.with_partitions()
            .iter()
            .try_for_each(|device| nodes::provide(&device.0))
    }

    /// The kernel refuses while a partition is open.
    pub fn reread_partitions(&self) -> Result<()> {
        Task::RereadPartitions(self.path().into()).run()?;
        nodes::refresh();
        self.make_nodes()
    }
}
