//! `/dev/disk/by-id/tcmu-mem-NAME`, which leads to one of a disk's local devices.

use std::fs;
use std::path::{Path, PathBuf};

use super::{BlockDevice, entries, file_name};

const FOLDER: &str = "/dev/disk/by-id";
const PREFIX: &str = "tcmu-mem-";

/// Holds the disk's name.
pub struct Link(pub String);

impl Link {
    pub fn all() -> Vec<Link> {
        entries(FOLDER)
            .iter()
            .filter_map(|path| Some(Link(file_name(path).strip_prefix(PREFIX)?.to_owned())))
            .collect()
    }

    pub fn path(&self) -> PathBuf {
        Path::new(FOLDER).join(format!("{PREFIX}{}", self.0))
    }

    pub fn target(&self) -> Option<BlockDevice> {
        Some(BlockDevice(file_name(&fs::read_link(self.path()).ok()?)))
    }

    /// Leaves it if it leads to one of the devices. Otherwise it leads to the first, or goes.
    pub fn point_at(&self, devices: &[BlockDevice]) {
        if self
            .target()
            .is_some_and(|target| devices.contains(&target))
        {
            return;
        }
        let _ = fs::remove_file(self.path());
        let Some(device) = devices.first() else {
            return;
        };
        if let Err(error) = fs::create_dir_all(FOLDER)
            .and_then(|()| std::os::unix::fs::symlink(format!("../../{}", device.0), self.path()))
        {
            log::warn!("cannot make {}: {error}", self.path().display());
        }
    }
}
