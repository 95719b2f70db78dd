//! System calls that wait for I/O on our own disks, made in a process of their own.
//!
//! Such a wait cannot be interrupted. In a thread of a killed daemon it would keep the whole process,
//! and with it the lock and every ring, from the successor that has to answer that very I/O.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::mount::{MntFlags, umount2};
use serde::{Deserialize, Serialize};

use super::{sys, write_attribute};
use crate::frontend::{nbd, ublk};

/// The first argument of a process that runs an errand.
pub const ERRAND_ARGUMENT: &str = "--errand";

#[derive(Serialize, Deserialize)]
pub enum Errand {
    Link {
        original: PathBuf,
        link: PathBuf,
    },
    Unlink(PathBuf),
    Write(Vec<(PathBuf, String)>),
    DropPageCaches(Vec<PathBuf>),
    RereadPartitions(PathBuf),
    /// As bytes, since a mount point need not be UTF-8.
    Unmount(Vec<u8>),
    SwapOff(String),
    StartUblk {
        number: u32,
        pid: u32,
    },
    StopUblk {
        number: u32,
    },
    ResizeNbd {
        index: u32,
        mark: String,
        size: u64,
    },
}

fn open_device(path: &Path) -> Result<File> {
    File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
        .with_context(|| format!("cannot open {}", path.display()))
}

impl Errand {
    pub fn run(&self) -> Result<()> {
        // This path works even when an upgrade has replaced the program's file.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("tcmu-mem")
            .args([ERRAND_ARGUMENT, &serde_json::to_string(self)?])
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        if matches!(self, Errand::StartUblk { .. }) {
            // The kernel does not check that a device's queues are alive before it reads from them.
            sys::tie_to_this_thread(&mut command);
        }
        let output = command
            .stderr(Stdio::piped())
            .output()
            .context("cannot start a helper process")?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "{}",
            complaint
                .trim()
                .strip_prefix("tcmu-mem: ")
                .unwrap_or("a helper process was killed")
        );
        Ok(())
    }

    /// The other end of `run`.
    pub fn perform(description: &OsStr) -> Result<()> {
        match serde_json::from_slice(description.as_bytes())? {
            Errand::Link { original, link } => std::os::unix::fs::symlink(original, &link)
                .with_context(|| format!("cannot make {}", link.display())),
            Errand::Unlink(link) => std::fs::remove_file(&link)
                .with_context(|| format!("cannot remove {}", link.display())),
            Errand::Write(writes) => writes
                .iter()
                .try_for_each(|(file, value)| write_attribute(file, value)),
            Errand::DropPageCaches(devices) => devices.iter().try_for_each(|path| {
                let dropped = open_device(path).and_then(|device| {
                    sys::drop_page_cache(&device)
                        .with_context(|| format!("cannot flush {}", path.display()))
                });
                // A partition may go at any time, and its cache goes with it.
                if path.exists() { dropped } else { Ok(()) }
            }),
            Errand::RereadPartitions(path) => Ok(sys::reread_partitions(&open_device(&path)?)?),
            Errand::Unmount(point) => Ok(umount2(&point[..], MntFlags::MNT_DETACH)?),
            Errand::SwapOff(path) => Ok(sys::swapoff(&CString::new(path)?)?),
            Errand::StartUblk { number, pid } => ublk::Control::open()?.start(number, pid),
            Errand::StopUblk { number } => ublk::Control::open()?.stop(number),
            Errand::ResizeNbd { index, mark, size } => nbd::resize(index, &mark, size),
        }
    }
}
