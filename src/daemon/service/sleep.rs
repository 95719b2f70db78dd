//! Letting the machine suspend. The kernel freezes the daemon, and then flushes each SCSI disk that has a
//! write cache, which nobody would answer. So for that time it is told that they have none.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use zbus::blocking::{Connection, Proxy};
use zbus::zvariant::OwnedFd;

use crate::daemon::state::context::Daemon;
use crate::daemon::state::events::spawn;
use crate::host::lio::Export;
use crate::host::{Helper, Task, entries, read_attribute};

const WRITE_BACK: &str = "write back";

/// Only logind announces a suspend.
pub fn follow(daemon: Arc<Daemon>) -> Result<()> {
    if !Path::new("/run/systemd/seats").exists() {
        return Ok(());
    }
    spawn("sleep", move || {
        if let Err(error) = follow_logind(&daemon) {
            log::warn!("a disk with a write cache will hold up a suspend: {error:#}");
        }
    })
}

fn follow_logind(daemon: &Daemon) -> Result<()> {
    let logind = Proxy::new(
        &Connection::system()?,
        "org.freedesktop.login1",
        "/org/freedesktop/login1",
        "org.freedesktop.login1.Manager",
    )?;
    let delay = ("sleep", "tcmu-mem", "Preparing RAM disks", "delay");
    let inhibit = || logind.call::<_, _, OwnedFd>("Inhibit", &delay);
    let announcements = logind.receive_signal("PrepareForSleep")?;
    let (mut inhibitor, mut hidden) = (Some(inhibit()?), Vec::new());
    for announcement in announcements {
        if announcement.body().deserialize::<bool>()? {
            hidden = write_caches(daemon);
            set_all(&hidden, "temporary write through");
            drop(inhibitor.take());
        } else {
            set_all(&std::mem::take(&mut hidden), WRITE_BACK);
            inhibitor = Some(inhibit()?);
        }
    }
    Ok(())
}

/// The `cache_type` file of each SCSI disk that has one.
fn write_caches(daemon: &Daemon) -> Vec<PathBuf> {
    let (disks, all) = (daemon.registry.all(), Export::all());
    disks
        .iter()
        .flat_map(|entry| entry.scsi_devices(&all))
        .flat_map(|device| entries(device.sysfs().join("device/scsi_disk")))
        .map(|folder| folder.join("cache_type"))
        .filter(|file| read_attribute(file).as_deref() == Some(WRITE_BACK))
        .collect()
}

fn set_all(files: &[PathBuf], value: &str) {
    for file in files {
        Task::Write(vec![(file.clone(), format!("{value}\n"))])
            .run()
            .unwrap_or_else(|error| log::warn!("{error:#}"));
    }
}
