//! Plugging a disk's paths in and out, and telling them of a new size.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use uio::Backstore;

use super::supervisor::Supervisor;
use super::{Daemon, spawn};
use crate::control::Way;
use crate::disk::Disk;
use crate::frontend::{self, Path, nbd, ublk};
use crate::host::{BlockDevice, Errand, Link, Uevents};
use crate::lio::{self, Export};

/// How long the kernel and udev get to set a device up.
pub const DEVICE_PATIENCE: Duration = Duration::from_secs(60);
/// Memory has no seek time for a scheduler to save, nor a reason to throttle writes for the sake of reads.
const QUEUE_SETTINGS: [(&str, &str); 2] = [("scheduler", "none"), ("wbt_lat_usec", "0")];

/// A path that the kernel and udev may not have finished with.
enum Plugged {
    Export(Export),
    Direct {
        address: String,
        device: Option<BlockDevice>,
    },
}

fn listen(disk: &Arc<Disk>, address: &nbd::Address) -> Result<nbd::Listener> {
    let mut listener = nbd::Listener::start(disk, address)?;
    let recorded = disk.edit(|record| {
        record.nbd_listeners.push(listener.address.clone());
        Ok(())
    });
    recorded
        .inspect_err(|_| drop(listener.remove()))
        .map(|()| listener)
}

/// A ublk device whose server was killed while it started can hold its removal up for good.
fn remove_in_background(device: Box<dyn frontend::Abandoned>) {
    let _ = spawn("removal", move || {
        device
            .remove()
            .unwrap_or_else(|error| log::error!("{error:#}"))
    });
}

impl Supervisor {
    fn backstore_of(&mut self, name: &str) -> Result<Backstore> {
        if let Some(backstore) = &self.entry(name)?.backstore {
            return Ok(backstore.clone());
        }
        self.follow_tcmu()?;
        ensure!(
            !lio::backstore::is_taken(name),
            "another backstore is named {name:?}; delete it with targetcli first"
        );
        let disk = self.disk(name)?;
        let record = disk.state().record.clone();
        let backstore = lio::backstore::create(&disk.id, &record)?;
        self.serve_backstore(name, backstore.clone())
            .map(|()| backstore)
    }

    fn plug(&mut self, disk: &Arc<Disk>, way: &Way) -> Result<Plugged> {
        let name = self
            .name_of(&disk.id)
            .context("the disk has been deleted")?;
        disk.state().require_data()?;
        let path: Box<dyn Path> = match way {
            Way::Loop => {
                return lio::loopback::export(&self.backstore_of(&name)?.folder())
                    .map(Plugged::Export);
            }
            Way::Iscsi(admission) => {
                return lio::iscsi::export(
                    &self.backstore_of(&name)?.folder(),
                    &name,
                    &disk.id,
                    admission,
                )
                .map(Plugged::Export);
            }
            Way::Ublk => Box::new(ublk::Device::create(disk)?),
            Way::NbdDevice { sockets } => Box::new(nbd::Device::create(disk, *sockets)?),
            Way::NbdListener(address) => Box::new(listen(disk, address)?),
        };
        let plugged = Plugged::Direct {
            address: path.address(),
            device: path.device(),
        };
        self.entry_mut(&name)?.direct.push(path);
        Ok(plugged)
    }

    fn unplug(&mut self, disk: &Disk, path: &Plugged) -> Result<()> {
        match path {
            Plugged::Export(export) if Export::all().contains(export) => export.remove(),
            Plugged::Export(_) => Ok(()),
            Plugged::Direct { address, .. } => {
                let Some(name) = self.name_of(&disk.id) else {
                    return Ok(());
                };
                let direct = &mut self.entry_mut(&name)?.direct;
                let Some(index) = direct.iter().rposition(|path| path.address() == *address) else {
                    return Ok(());
                };
                direct[index].remove().map(|()| drop(direct.remove(index)))
            }
        }
    }

    /// Takes over the ublk and NBD paths that an earlier daemon has left: those of one disk, or all.
    pub fn resume_direct_paths(&mut self, only: Option<&str>) {
        let mut devices = frontend::abandoned();
        for (name, entry) in self
            .entries
            .iter_mut()
            .filter(|(name, _)| only.is_none_or(|only| only == *name))
        {
            let disk = entry.disk.clone();
            let lost = |error: anyhow::Error| log::error!("{name}: a path is lost: {error:#}");
            for device in devices.extract_if(.., |device| device.leads_to(&disk)) {
                match device.resume(&disk) {
                    Ok(path) => entry.direct.push(path),
                    Err(error) => {
                        lost(error);
                        remove_in_background(device);
                    }
                }
            }
            let addresses = disk.state().record.nbd_listeners.clone();
            for address in addresses {
                match nbd::Listener::start(&disk, &address) {
                    Ok(listener) => entry.direct.push(Box::new(listener)),
                    Err(error) => {
                        lost(error);
                        // Nobody could detach it, and a later restart would open its port unannounced.
                        nbd::Listener::forget(&disk, &address).unwrap_or_else(lost);
                    }
                }
            }
            entry.follow_faults();
        }
        for device in devices.into_iter().filter(|_| only.is_none()) {
            log::warn!("removing a ublk or NBD device whose disk is gone");
            remove_in_background(device);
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
            let entry = self.entries.get(&link.0);
            link.point_at(&entry.map(|entry| entry.devices(&all)).unwrap_or_default());
        }
    }

    /// With `device`, the one path that it names.
    fn chosen_paths(&self, name: &str, device: Option<&str>) -> Result<Vec<Plugged>> {
        let entry = self.entry(name)?;
        let direct = entry.direct_paths().map(|path| Plugged::Direct {
            address: path.address(),
            device: path.device(),
        });
        let mut paths: Vec<_> = entry
            .exports(&Export::all())
            .into_iter()
            .map(Plugged::Export)
            .chain(direct)
            .collect();
        let Some(device) = device else {
            return Ok(paths);
        };
        let addresses: Vec<_> = paths.iter().map(Plugged::address).collect();
        let resolved = std::fs::canonicalize(std::path::Path::new("/dev").join(device)).ok();
        match addresses
            .iter()
            .position(|address| address == device || resolved.as_deref() == Some(address.as_ref()))
        {
            Some(index) => Ok(vec![paths.swap_remove(index)]),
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

impl Plugged {
    fn address(&self) -> String {
        match self {
            Plugged::Export(export) => export.address(),
            Plugged::Direct { address, .. } => address.clone(),
        }
    }

    fn device(&self) -> Option<BlockDevice> {
        match self {
            Plugged::Export(export) => export.device(),
            Plugged::Direct { device, .. } => device.clone(),
        }
    }

    /// Waits until the kernel and udev have finished with its device, if it has one, and tunes that.
    fn await_device(
        &self,
        way: &Way,
        from_kernel: &Uevents,
        when_ready: &Uevents,
    ) -> Result<Option<BlockDevice>> {
        let deadline = Instant::now() + DEVICE_PATIENCE;
        let device = loop {
            match (self.device(), self) {
                (Some(device), _) => break device,
                // The SCSI disk driver takes a LUN up a moment after the scan.
                (None, Plugged::Export(export)) if matches!(way, Way::Loop) => {
                    let scanned = export.scsi_device().is_some_and(|folder| folder.exists());
                    ensure!(
                        scanned && Instant::now() < deadline,
                        "no device appeared for the disk; see dmesg"
                    );
                    std::thread::sleep(Duration::from_millis(2));
                }
                (None, _) => return Ok(None),
            }
        };
        if matches!(way, Way::NbdDevice { .. }) {
            // It existed before it was connected, and udev has seen it then.
            Uevents::announce_change(&device, deadline)?;
        } else {
            // Tuning is slow, and so is udev: they go side by side. Only the second try has to succeed.
            if from_kernel.await_device(&device, deadline) {
                let _ = device.tune(&QUEUE_SETTINGS);
            }
            if !when_ready.await_device(&device, deadline) {
                log::warn!(
                    "udev has not finished with {} after {DEVICE_PATIENCE:?}",
                    device.path()
                );
            }
        }
        device.make_node()?;
        // udev's rules may have chosen otherwise.
        device.tune(&QUEUE_SETTINGS)?;
        Ok(Some(device))
    }
}

impl Daemon {
    /// Returns what users reach each new path by. On failure none of them is left.
    pub(super) fn attach(&self, disk: &Arc<Disk>, way: &Way, paths: u8) -> Result<Vec<String>> {
        let mut plugged = Vec::new();
        let mut plug_one = || {
            let (from_kernel, when_ready) = (Uevents::from_kernel()?, Uevents::when_ready()?);
            let path = self.supervisor().plug(disk, way)?;
            self.join_bus();
            let device = path.await_device(way, &from_kernel, &when_ready);
            let address = path.address();
            plugged.push(path);
            let (device, link) = (device?, Link(disk.name()));
            let supervisor = self.supervisor();
            supervisor
                .name_of(&disk.id)
                .context("the disk has been deleted")?;
            if link.target().is_none() {
                link.point_at(device.as_slice());
            }
            Ok(address)
        };
        let addresses: Result<Vec<_>> = (0..paths).map(|_| plug_one()).collect();
        addresses.inspect_err(|_| {
            plugged
                .iter()
                .for_each(|path| drop(self.supervisor().unplug(disk, path)))
        })
    }

    /// A hot unplug: it does not ask who is using the path.
    pub(super) fn detach(&self, name: &str, device: Option<&str>) -> Result<()> {
        let (disk, paths) = {
            let supervisor = self.supervisor();
            (
                supervisor.disk(name)?,
                supervisor.chosen_paths(name, device)?,
            )
        };
        if disk.state().record.faults.can_hold() {
            for path in &paths {
                if let Plugged::Export(export) = path {
                    export.take_offline();
                }
            }
            disk.drop_held_commands();
        } else {
            // What was written through the page cache should be there after a replug.
            let devices = paths.iter().filter_map(Plugged::device);
            let parts = devices.flat_map(|device| device.partitions().into_iter().chain([device]));
            let _ = BlockDevice::drop_page_caches(parts);
        }
        let mut supervisor = self.supervisor();
        let removed = paths
            .iter()
            .try_for_each(|path| supervisor.unplug(&disk, path));
        supervisor.mend_links(None);
        removed
    }

    pub(super) fn resize(&self, name: &str, size: u64) -> Result<()> {
        let supervisor = self.supervisor();
        let entry = supervisor.entry(name)?;
        entry.disk.state().require_data()?;
        entry.direct_paths().try_for_each(Path::check_can_grow)?;
        entry.disk.grow(size)?;
        let size = entry.disk.state().record.size;
        entry
            .backstore
            .iter()
            .try_for_each(|backstore| backstore.write("attrib/dev_size", &size.to_string()))?;
        entry.direct_paths().try_for_each(|path| path.grow(size))?;
        let devices = entry.scsi_devices(&Export::all());
        drop(supervisor);
        for device in devices {
            Errand::Write(vec![(device.sysfs().join("device/rescan"), "1".to_owned())]).run()?;
            ensure!(
                device.size() >= Some(size),
                "the disk has grown, but {} does not show it; see dmesg, and run resize again",
                device.path()
            );
        }
        Ok(())
    }
}
