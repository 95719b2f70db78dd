//! A mount namespace for this process and those that it starts.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount, umount};
use nix::sched::{CloneFlags, unshare};

use crate::host::device::block::BlockDevice;
use crate::host::device::usage::Usage;

static HAS_ENTERED: AtomicBool = AtomicBool::new(false);

/// What it mounts from now on shows nowhere else. This process has one thread.
pub fn enter() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    let flags = MsFlags::MS_REC | MsFlags::MS_SLAVE;
    mount(None::<&str>, "/", None::<&str>, flags, None::<&str>)?;
    HAS_ENTERED.store(true, Relaxed);
    Ok(())
}

/// Whether it is on another filesystem than its parent, or on one that no longer answers.
pub fn is_mount_point(folder: &Path) -> bool {
    let device = |path: &Path| fs::metadata(path).ok().map(|folder| folder.dev());
    device(folder) != folder.parent().and_then(device)
}

/// Unmounts what is at or under these folders, and what is mounted from these devices, in the namespace that this
/// process has made. It waits for a mount that a dying process still holds.
pub fn unmount(folders: &[PathBuf], devices: &[BlockDevice], timeout: Duration) -> Result<()> {
    if !HAS_ENTERED.load(Relaxed) {
        return Ok(());
    }
    let (usage, began) = (Usage::now(), Instant::now());
    let layers: Vec<_> = devices.iter().flat_map(BlockDevice::stack).collect();
    for point in usage.mount_points_of(&layers, folders) {
        loop {
            match umount(point) {
                Err(Errno::EBUSY) if began.elapsed() < timeout => {
                    std::thread::sleep(Duration::from_millis(20))
                }
                outcome => {
                    break outcome
                        .with_context(|| format!("cannot unmount {}", point.display()))?;
                }
            }
        }
    }
    Ok(())
}
