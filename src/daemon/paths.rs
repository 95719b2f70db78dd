//! Plugging a disk's paths in and out, and telling them of a new size.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use uio::Backstore;

use super::Daemon;
use super::supervisor::{Entry, Supervisor};
use crate::control::{Via, Way};
use crate::disk::Disk;
use crate::host::{BlockDevice, Link, Uevents};
use crate::lio::{self, Export};

/// How long the kernel and udev get to set a device up.
pub const DEVICE_PATIENCE: Duration = Duration::from_secs(60);

impl Entry {
    /// Those of `all` that lead to it.
    pub fn exports(&self, all: &[Export]) -> Vec<Export> {
        let folder = self.backstore.as_ref().map(Backstore::folder);
        all.iter()
            .filter(|export| Some(&export.backstore) == folder.as_ref())
            .cloned()
            .collect()
    }

    /// The block devices that exist only because of it.
    pub fn devices(&self, all: &[Export]) -> Vec<BlockDevice> {
        let mut devices: Vec<_> = self
            .exports(all)
            .iter()
            .filter_map(Export::device)
            .collect();
        devices.sort_by_key(|device| (device.0.len(), device.clone()));
        devices
    }

    /// Every block device of this machine that shows its bytes.
    pub fn local_devices(&self, all: &[Export]) -> Vec<BlockDevice> {
        self.exports(all)
            .iter()
            .flat_map(Export::local_devices)
            .collect()
    }
}

impl Supervisor {
    fn backstore_of(&mut self, name: &str) -> Result<Backstore> {
        if let Some(backstore) = &self.entry(name)?.backstore {
            return Ok(backstore.clone());
        }
        self.follow_tcmu()?;
        let disk = self.disk(name)?;
        let record = disk.state().record.clone();
        let backstore = lio::backstore::create(&disk.id, &record)?;
        self.serve_backstore(name, backstore.clone())
            .map(|()| backstore)
    }

    fn plug(&mut self, disk: &Disk, way: &Way) -> Result<Export> {
        let name = self
            .name_of(&disk.id)
            .context("the disk has been deleted")?;
        disk.state().require_data()?;
        let backstore = self.backstore_of(&name)?.folder();
        match way.via {
            Via::Loop => lio::loopback::export(&backstore),
            Via::Iscsi => lio::iscsi::export(&backstore, &name, &disk.id, &way.admission),
        }
    }

    /// Puts right the links that led to a device which is gone, or with None all of them.
    pub fn mend_links(&self, gone: Option<&BlockDevice>) {
        let mut links = Link::all();
        links.retain(|link| gone.is_none() || link.target().as_ref() == gone);
        let all = if links.is_empty() {
            Vec::new()
        } else {
            Export::all()
        };
        for link in links {
            link.point_at(
                &self
                    .entries
                    .get(&link.0)
                    .map(|entry| entry.devices(&all))
                    .unwrap_or_default(),
            );
        }
    }

    /// With `device`, the one path that it names.
    fn chosen_exports(&self, name: &str, device: Option<&str>) -> Result<Vec<Export>> {
        let mut exports = self.entry(name)?.exports(&Export::all());
        let Some(device) = device else {
            return Ok(exports);
        };
        let addresses: Vec<_> = exports.iter().map(Export::address).collect();
        let resolved = std::fs::canonicalize(Path::new("/dev").join(device)).ok();
        match addresses.iter().position(|address| {
            address == device || resolved.as_deref() == Some(Path::new(address))
        }) {
            Some(index) => Ok(vec![exports.swap_remove(index)]),
            None if addresses.is_empty() => {
                bail!("{device:?} is not a path to {name:?}, which has none")
            }
            None => bail!(
                "{device:?} is not a path to {name:?}; give one of {}",
                addresses.join(", ")
            ),
        }
    }
}

/// Waits until the kernel and udev have finished with a tcm_loop LUN, and tunes it.
fn await_loop_device(export: &Export, uevents: &Uevents, deadline: Instant) -> Result<BlockDevice> {
    let device = loop {
        ensure!(
            Instant::now() < deadline && export.scsi_device().is_some_and(|folder| folder.exists()),
            "no device appeared for the disk; see dmesg"
        );
        match export.device() {
            Some(device) => break device,
            None => std::thread::sleep(Duration::from_millis(2)),
        }
    };
    if !uevents.await_device(&device, deadline) {
        log::warn!(
            "udev has not finished with {} after {DEVICE_PATIENCE:?}",
            device.path()
        );
    }
    device.make_node()?;
    // Memory has no seek time for a scheduler to save. udev's rules may have chosen one, so this comes last.
    device.set("queue/scheduler", "none")?;
    Ok(device)
}

impl Daemon {
    /// Returns what users reach each new path by. On failure none of them is left.
    pub(super) fn attach(&self, disk: &Arc<Disk>, way: &Way, paths: u8) -> Result<Vec<String>> {
        let mut exports = Vec::new();
        let mut plug_one = || {
            let uevents = Uevents::when_ready()?;
            let export = self.supervisor().plug(disk, way)?;
            exports.push(export.clone());
            if way.via == Via::Loop {
                let device =
                    await_loop_device(&export, &uevents, Instant::now() + DEVICE_PATIENCE)?;
                let link = Link(disk.name());
                // Held so that a deletion cannot come between the look and the link.
                let _supervisor = self.supervisor();
                if link.target().is_none() && export.device().is_some() {
                    link.point_at(&[device]);
                }
            }
            Ok(export.address())
        };
        let addresses: Result<Vec<_>> = (0..paths).map(|_| plug_one()).collect();
        addresses.inspect_err(|_| exports.iter().for_each(|export| drop(export.remove())))
    }

    /// A hot unplug: it does not ask who is using the path.
    pub(super) fn detach(&self, name: &str, device: Option<&str>) -> Result<()> {
        let (disk, exports) = {
            let supervisor = self.supervisor();
            (
                supervisor.disk(name)?,
                supervisor.chosen_exports(name, device)?,
            )
        };
        if disk.state().record.faults.is_empty() {
            // What was written through the page cache should be there after a replug.
            let devices = exports.iter().filter_map(Export::device);
            devices
                .flat_map(|device| device.partitions().into_iter().chain([device]))
                .for_each(|part| drop(part.drop_page_cache()));
        } else {
            exports.iter().for_each(Export::take_offline);
            disk.drop_held_commands();
        }
        let supervisor = self.supervisor();
        let current = Export::all();
        let removed = exports
            .iter()
            .filter(|export| current.contains(export))
            .try_for_each(Export::remove);
        supervisor.mend_links(None);
        removed
    }

    pub(super) fn resize(&self, name: &str, size: u64) -> Result<()> {
        let (disk, devices) = {
            let supervisor = self.supervisor();
            let entry = supervisor.entry(name)?;
            entry.disk.state().require_data()?;
            entry.disk.grow(size)?;
            let size = entry.disk.state().record.size;
            entry
                .backstore
                .iter()
                .try_for_each(|backstore| backstore.write("attrib/dev_size", &size.to_string()))?;
            (entry.disk.clone(), entry.local_devices(&Export::all()))
        };
        let size = disk.state().record.size;
        for device in devices {
            device.set("device/rescan", "1")?;
            ensure!(
                device.size() >= Some(size),
                "the disk has grown, but {} does not show it; see dmesg, and run resize again",
                device.path()
            );
        }
        Ok(())
    }
}
