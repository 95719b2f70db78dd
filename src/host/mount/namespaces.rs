//! Mounts in other mount namespaces, which hold a device as those in ours do.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::fcntl::{OFlag, openat};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, setns};
use nix::sys::stat::Mode;

use super::table::{Mount, mounts};
use crate::host::files::{entries, file_name};

/// A device's `MAJOR:MINOR` and its path. btrfs gives its mounts numbers of their own, so the path counts there.
pub type Names = (String, String);

/// Keeps this process's mount namespace alive through a descriptor.
///
/// The last process to leave a namespace unmounts its filesystems, and does so before the kernel releases
/// its files. A killed container's daemon would then wait for I/O on its own disks while it still has them
/// open, where not even `prune` could end that. With the descriptor the unmounts come after the releases.
pub fn hold_mount_namespace() -> Option<File> {
    File::open("/proc/self/ns/mnt").ok()
}

impl Mount {
    pub fn is_on(&self, devices: &[Names]) -> bool {
        devices.iter().any(|(number, path)| {
            self.number == *number || (self.kind == "btrfs" && self.source == Path::new(path))
        })
    }
}

fn mounts_of(process: &Path) -> Vec<Mount> {
    mounts(&fs::read(process.join("mountinfo")).unwrap_or_default())
}

/// Whether the process sees one of these devices at that place.
pub fn has_mounted(process: &Path, point: &Path, devices: &[Names]) -> bool {
    mounts_of(process)
        .iter()
        .rfind(|mount| mount.point == point)
        .is_some_and(|mount| mount.is_on(devices))
}

fn id(file: &Path) -> Option<u64> {
    Some(fs::metadata(file).ok()?.ino())
}

/// A process of each namespace that has one.
fn inhabitants() -> BTreeMap<u64, PathBuf> {
    let mut processes = BTreeMap::new();
    for process in entries("/proc") {
        if file_name(&process).parse::<u32>().is_ok()
            && let Some(id) = id(&process.join("ns/mnt"))
        {
            processes.entry(id).or_insert(process);
        }
    }
    processes
}

/// Where these devices are mounted, in any namespace that has a process.
pub fn points_of(devices: &[Names]) -> Vec<PathBuf> {
    let all = inhabitants()
        .into_values()
        .flat_map(|process| mounts_of(&process));
    all.filter_map(|mount| mount.is_on(devices).then_some(mount.point))
        .collect()
}

/// The file of each other namespace that may have one of these devices mounted.
pub fn holding(devices: &[Names]) -> Vec<PathBuf> {
    let processes = inhabitants();
    let ours = id(Path::new("/proc/self/ns/mnt"));
    let inhabited = processes
        .iter()
        .filter(|(id, _)| Some(**id) != ours)
        .filter(|(_, process)| mounts_of(process).iter().any(|mount| mount.is_on(devices)))
        .map(|(_, process)| process.join("ns/mnt"));
    // A bind mount keeps a namespace with no process, and only entering that one shows its mounts.
    let pinned = mounts_of(Path::new("/proc/self"))
        .into_iter()
        .filter(|mount| mount.kind == "nsfs")
        .filter(|mount| mount.root.to_string_lossy().starts_with("mnt:"))
        .map(|mount| mount.point);
    inhabited.chain(pinned).collect()
}

/// Detaches a mount with all that is mounted beneath it. Those may be shared copies of the machine's own,
/// as after `mount --rbind /dev`, and would take their originals with them.
pub fn unmount(point: &Path) -> nix::Result<()> {
    let none = None::<&str>;
    let _ = mount(none, point, none, MsFlags::MS_REC | MsFlags::MS_SLAVE, none);
    umount2(point, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW)
}

/// For a helper process, which stays in that namespace.
pub fn unmount_in(namespace: &Path, devices: &[Names]) -> Result<()> {
    // That namespace may have no /proc, or another's.
    let us = File::open("/proc/self")?;
    setns(File::open(namespace)?, CloneFlags::CLONE_NEWNS).context("cannot enter it")?;
    loop {
        let mut text = Vec::new();
        File::from(openat(&us, "mountinfo", OFlag::O_RDONLY, Mode::empty())?)
            .read_to_end(&mut text)?;
        let all = mounts(&text);
        // A filesystem that is mounted over ours is not ours to take.
        let covered = |index: usize| {
            let point = &all[index].point;
            all[index + 1..]
                .iter()
                .any(|later| point.starts_with(&later.point))
        };
        let Some(index) =
            (0..all.len()).rfind(|&index| all[index].is_on(devices) && !covered(index))
        else {
            return Ok(());
        };
        let point = &all[index].point;
        unmount(point).with_context(|| format!("cannot unmount {point:?}"))?;
    }
}
