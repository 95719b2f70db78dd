//! A mount namespace for one thread and the processes that it starts.

use std::cell::Cell;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount, umount};
use nix::sched::{CloneFlags, unshare};

use crate::host::device::block::BlockDevice;
use crate::host::device::usage::Usage;
use crate::host::files::{entries, file_name};
use crate::host::process::{Process, Role};

const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// Each may have started another while it was being killed.
const MOST_ROUNDS: usize = 100;

thread_local! {
    static HAS_ENTERED: Cell<bool> = const { Cell::new(false) };
}

/// What the thread mounts or opens from now on shows nowhere else, so it must hand no open file to another thread.
pub fn enter() -> Result<()> {
    // With shared descriptors, another thread's child would keep our claim on a device until it had run exec.
    // This needs no privilege, so it holds even where the namespace is refused.
    unshare(CloneFlags::CLONE_FILES)?;
    unshare(CloneFlags::CLONE_NEWNS)?;
    HAS_ENTERED.set(true);
    Ok(mount(
        None::<&str>,
        "/",
        None::<&str>,
        MsFlags::MS_REC | MsFlags::MS_SLAVE,
        None::<&str>,
    )?)
}

/// Unmounts a device and its partitions in the namespace that this thread has made.
pub fn unmount(device: &BlockDevice) -> Result<()> {
    if HAS_ENTERED.get() {
        for point in Usage::now().mount_points(&device.with_partitions()) {
            umount(point).with_context(|| format!("cannot unmount {}", point.display()))?;
        }
    }
    Ok(())
}

/// Ends the processes in the namespace that this thread has made. It spares a daemon, which serves others too.
pub fn kill_others() {
    let Some(ours) = fs::read_link("/proc/thread-self/ns/mnt")
        .ok()
        .filter(|_| HAS_ENTERED.get())
    else {
        return;
    };
    for _ in 0..MOST_ROUNDS {
        let members = entries("/proc").into_iter().filter_map(|folder| {
            let pid = file_name(&folder)
                .parse()
                .ok()
                .filter(|&pid| pid != std::process::id() as i32)?;
            let is_member =
                || fs::read_link(folder.join("ns/mnt")).is_ok_and(|theirs| theirs == ours);
            // The second look makes sure that the pid has not passed to another process.
            is_member()
                .then(|| Process::with_pid(pid))?
                .filter(|_| is_member())
        });
        let killed: Vec<_> = members
            .filter(|process| process.role() != Some(Role::Daemon) && process.kill())
            .collect();
        if killed.is_empty()
            || !killed
                .iter()
                .all(|process| process.ends_within(EXIT_TIMEOUT))
        {
            return;
        }
    }
}
