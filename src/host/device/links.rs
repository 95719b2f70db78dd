//! `/dev/disk/by-id/tcmu-mem-NAME`, which leads to one of a disk's local devices.

use std::fs;
use std::path::{Path, PathBuf};

use crate::host::labels::Labels;
use crate::host::{BlockDevice, entries, file_name};

const FOLDER: &str = "/dev/disk/by-id";

pub struct Link {
    pub disk: String,
    pub path: PathBuf,
}

fn target_of(link: &Path) -> Option<BlockDevice> {
    Some(BlockDevice(file_name(&fs::read_link(link).ok()?)))
}

fn of_every_instance() -> impl Iterator<Item = PathBuf> {
    entries(FOLDER)
        .into_iter()
        .filter(|path| file_name(path).starts_with("tcmu-mem"))
}

impl Link {
    pub fn new(labels: &Labels, disk: &str) -> Link {
        Link {
            disk: disk.to_owned(),
            path: Path::new(FOLDER).join(labels.link_prefix() + disk),
        }
    }

    /// Those of one instance.
    pub fn all(labels: &Labels) -> Vec<Link> {
        let prefix = labels.link_prefix();
        of_every_instance()
            .filter_map(|path| Some(Link::new(labels, file_name(&path).strip_prefix(&prefix)?)))
            .collect()
    }

    /// Those of any instance whose device is gone, or is an NBD device that is not connected.
    pub fn dangling() -> Vec<PathBuf> {
        of_every_instance()
            .filter(|path| {
                target_of(path)
                    .and_then(|device| device.size())
                    .unwrap_or(0)
                    == 0
            })
            .collect()
    }

    /// Removes any instance's links to these devices.
    pub fn remove_those_to(devices: &[BlockDevice]) {
        for path in of_every_instance()
            .filter(|path| target_of(path).is_some_and(|target| devices.contains(&target)))
        {
            let _ = fs::remove_file(path);
        }
    }

    pub fn target(&self) -> Option<BlockDevice> {
        target_of(&self.path)
    }

    /// Leaves it if it leads to one of the devices. Otherwise it leads to the first, or goes.
    pub fn point_at(&self, devices: &[BlockDevice]) {
        if self
            .target()
            .is_some_and(|target| devices.contains(&target))
        {
            return;
        }
        let _ = fs::remove_file(&self.path);
        let Some(device) = devices.first() else {
            return;
        };
        if let Err(error) = fs::create_dir_all(FOLDER)
            .and_then(|()| std::os::unix::fs::symlink(format!("../../{}", device.0), &self.path))
        {
            log::warn!("cannot make {}: {error}", self.path.display());
        }
    }
}
