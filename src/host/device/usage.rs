//! Who is using a block device.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::host::mount::table;
use crate::host::{BlockDevice, Helper, Process, Task, entries, file_name};

/// The machine's mounts and swap devices at one moment.
pub struct Usage {
    /// The device and the mount point of each, in the order of mounting.
    mounts: Vec<(Option<u64>, PathBuf)>,
    swaps: Vec<u64>,
}

fn device_number(path: &Path) -> Option<u64> {
    // Looking at any other path could wait on a dead filesystem.
    let metadata = path.starts_with("/dev").then(|| fs::metadata(path))?.ok()?;
    metadata
        .file_type()
        .is_block_device()
        .then(|| metadata.rdev())
}

impl Usage {
    pub fn now() -> Usage {
        // The source, not the mount's device number: btrfs gives its mounts numbers of their own.
        let mounts = table::mounts(&fs::read("/proc/thread-self/mountinfo").unwrap_or_default());
        Usage {
            mounts: mounts
                .into_iter()
                .map(|mount| (device_number(&mount.source), mount.point))
                .collect(),
            swaps: table::swaps()
                .iter()
                .filter_map(|path| device_number(path))
                .collect(),
        }
    }

    /// The latest first.
    pub fn mount_points(&self, devices: &[BlockDevice]) -> Vec<&Path> {
        self.mount_points_of(devices, &[])
    }

    /// Also those at or under these folders, whatever is mounted there.
    pub fn mount_points_of(&self, devices: &[BlockDevice], folders: &[PathBuf]) -> Vec<&Path> {
        let numbers: Vec<_> = devices.iter().filter_map(BlockDevice::number).collect();
        let ours = self.mounts.iter().rev().filter(|(number, point)| {
            number.is_some_and(|number| numbers.contains(&number))
                || folders.iter().any(|folder| point.starts_with(folder))
        });
        ours.map(|(_, point)| point.as_path()).collect()
    }

    /// Whether the filesystem that shows at a mount point is on one of these devices.
    pub(super) fn is_on_top(&self, point: &Path, devices: &[BlockDevice]) -> bool {
        let top = self
            .mounts
            .iter()
            .rev()
            .find(|(_, other)| other == point)
            .and_then(|(number, _)| *number);
        top.is_some() && devices.iter().any(|device| device.number() == top)
    }

    pub fn is_swap(&self, device: &BlockDevice) -> bool {
        device
            .number()
            .is_some_and(|number| self.swaps.contains(&number))
    }

    /// A device that is built on these and keeps state of its own about their bytes, as LVM, LUKS and md
    /// do. A multipath map only passes requests on.
    pub fn built_on(devices: &[BlockDevice]) -> Option<String> {
        let passes_on = |layer: &BlockDevice| {
            layer
                .attribute("dm/uuid")
                .is_some_and(|uuid| uuid.starts_with("mpath-"))
        };
        let layers: Vec<_> = devices.iter().flat_map(BlockDevice::stack).collect();
        built_on(&layers, |holder| !passes_on(holder))
    }

    /// A filesystem or swap on these devices, or on one above them.
    pub fn mounted(&self, devices: &[BlockDevice]) -> Option<String> {
        let layers: Vec<_> = devices.iter().flat_map(BlockDevice::stack).collect();
        let here = layers.iter().find_map(|layer| {
            match self.mount_points(std::slice::from_ref(layer)).first() {
                Some(point) => Some(format!("{} is mounted on {point:?}", layer.known_as())),
                None => self
                    .is_swap(layer)
                    .then(|| format!("{} is in use as swap", layer.known_as())),
            }
        });
        here.or_else(|| claimed(&layers))
    }

    /// Any use at all.
    pub fn any(&self, devices: &[BlockDevice]) -> Option<String> {
        self.mounted(devices)
            .or_else(|| Usage::beside_mounts(devices))
    }

    /// A use that no unmount would end.
    pub fn beside_mounts(devices: &[BlockDevice]) -> Option<String> {
        let own: Vec<_> = devices
            .iter()
            .flat_map(BlockDevice::with_partitions)
            .collect();
        built_on(&own, |_| true).or_else(|| opener(&own))
    }
}

fn built_on(devices: &[BlockDevice], counts: impl Fn(&BlockDevice) -> bool) -> Option<String> {
    devices.iter().find_map(|device| {
        let held = device
            .holders()
            .into_iter()
            .find(&counts)
            .map(|holder| format!("part of {}", holder.known_as()));
        let looped = || {
            Some(format!(
                "behind {}",
                loop_devices_on(device).first()?.path()
            ))
        };
        Some(format!(
            "{} is {}",
            device.known_as(),
            held.or_else(looped)?
        ))
    })
}

/// Whether something other than a device above it has one of these to itself. Only an open can tell, and
/// that may wait for the disk.
fn claimed(devices: &[BlockDevice]) -> Option<String> {
    let tops = devices.iter().filter(|device| {
        device
            .stack()
            .iter()
            .all(|layer| layer.holders().is_empty())
    });
    let tops: Vec<_> = tops
        .map(|device| (device.path().into(), device.known_as()))
        .collect();
    (!tops.is_empty())
        .then(|| Task::RequireUnclaimed(tops).run().err())
        .flatten()
        .map(|error| error.to_string())
}

pub(super) fn loop_devices_on(device: &BlockDevice) -> Vec<BlockDevice> {
    BlockDevice::all()
        .filter(|other| {
            other.0.starts_with("loop")
                && other.attribute("loop/backing_file") == Some(device.path())
        })
        .collect()
}

/// udev and the programs of its rules look at a device for a moment after every write to it.
fn works_for_udev(process: Process) -> bool {
    process.lineage().any(|process| {
        matches!(
            process.name().as_deref(),
            Some("systemd-udevd" | "udevd" | "(udev-worker)")
        )
    })
}

fn opener(devices: &[BlockDevice]) -> Option<String> {
    let paths: Vec<PathBuf> = devices.iter().map(|device| device.path().into()).collect();
    entries("/proc").iter().find_map(|process| {
        let pid: i32 = file_name(process)
            .parse()
            .ok()
            .filter(|&pid| pid != std::process::id() as i32)?;
        let path = entries(process.join("fd"))
            .iter()
            .filter_map(|link| fs::read_link(link).ok())
            .find(|path| paths.contains(path))?;
        let opener = Process::with_pid(pid)?;
        let name = opener.name().filter(|_| !works_for_udev(opener))?;
        // If it has ended meanwhile, its ancestors could not be read.
        Process::with_pid(pid)?;
        Some(format!(
            "{} is open in {name:?} (pid {pid})",
            path.display()
        ))
    })
}
