//! The calls on block devices and mounts that are made in a helper process.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::host::files::write_attribute;
use crate::host::mount::namespaces;
use crate::host::process::helper::Helper;
use crate::host::sys;

#[derive(Serialize, Deserialize)]
pub enum Task {
    Write(Vec<(PathBuf, String)>),
    DropPageCaches(Vec<PathBuf>),
    RereadPartitions(PathBuf),
    TestUnitReady(PathBuf),
    /// Fails if something has one of the devices to itself,  and gives the name that is beside it.
    RequireUnclaimed(Vec<(PathBuf, String)>),
    /// As bytes, since a mount point need not be UTF-8.
    Unmount(Vec<u8>),
    UnmountIn {
        namespace: PathBuf,
        devices: Vec<namespaces::Names>,
    },
    SwapOff(String),
    /// Fails while a running md array is open. On some kernels, `array_state` frees a read-only one under its reader.
    StopArray(PathBuf),
}

fn open_device(path: &Path, flags: i32) -> std::io::Result<File> {
    File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | flags)
        .open(path)
}

fn with_device(path: &Path, doing: &str, call: fn(&File) -> nix::Result<()>) -> Result<()> {
    let device = open_device(path, 0).with_context(|| format!("cannot open {}", path.display()))?;
    call(&device).with_context(|| format!("cannot {doing} {}", path.display()))
}

impl Helper for Task {
    const NAME: &str = "host";

    fn perform(self) -> Result<()> {
        match self {
            Task::Write(writes) => writes
                .iter()
                .try_for_each(|(file, value)| write_attribute(file, value)),
            Task::DropPageCaches(devices) => devices.iter().try_for_each(|path| {
                let dropped = with_device(path, "flush", sys::drop_page_cache);
                // A partition may go at any time, and its cache goes with it.
                if path.exists() { dropped } else { Ok(()) }
            }),
            Task::RereadPartitions(path) => {
                with_device(&path, "reread the partitions of", sys::reread_partitions)
            }
            Task::TestUnitReady(path) => {
                with_device(&path, "send a command to", sys::test_unit_ready)
            }
            Task::RequireUnclaimed(devices) => devices.iter().try_for_each(|(path, label)| {
                let is_busy = |error: std::io::Error| error.raw_os_error() == Some(libc::EBUSY);
                anyhow::ensure!(
                    !open_device(path, libc::O_EXCL).is_err_and(is_busy),
                    "{label} is mounted in another namespace, or open exclusively"
                );
                Ok(())
            }),
            Task::Unmount(point) => Ok(namespaces::unmount(Path::new(OsStr::from_bytes(&point)))?),
            Task::UnmountIn { namespace, devices } => namespaces::unmount_in(&namespace, &devices),
            Task::StopArray(path) => with_device(&path, "stop", sys::stop_array),
            Task::SwapOff(path) => Ok(sys::swapoff(&CString::new(path)?)?),
        }
    }
}
