//! Plugging a disk's paths in and out, and telling them of a new size.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::faults;
use super::port_groups;
use crate::api::{Connection, DeviceOrigin, PathState, Place, Transport, refuse, require};
use crate::daemon::disks::adoption;
use crate::daemon::disks::links;
use crate::daemon::disks::rings;
use crate::daemon::disks::stale::{self, DEVICE_TIMEOUT};
use crate::daemon::state::context::{Daemon, is_root};
use crate::daemon::state::entry::{Entry, Ring};
use crate::host::lio::{self, Export};
use crate::host::{BlockDevice, Uevents, access, kernel_version, load_module, nodes, udev_runs};
use crate::transport::{DRIVERS, Path};

/// Memory has no seek time for a scheduler to save, nor a reason to throttle writes for the sake of reads.
fn queue_settings(device: &BlockDevice) -> [(&'static str, &'static str); 2] {
    // Before Linux 6.10 it is mq-deadline that keeps a zone's writes in order.
    let is_zoned = || {
        device
            .attribute("queue/zoned")
            .is_some_and(|model| model != "none")
    };
    let needs_order = kernel_version() < (6, 10) && is_zoned();
    [
        (
            "scheduler",
            if needs_order { "mq-deadline" } else { "none" },
        ),
        ("wbt_lat_usec", "0"),
    ]
}

enum AnyPath {
    Export(Export),
    Direct(Arc<dyn Path>),
}

impl AnyPath {
    fn export(&self) -> Option<&Export> {
        match self {
            AnyPath::Export(export) => Some(export),
            AnyPath::Direct(_) => None,
        }
    }

    fn address(&self) -> String {
        match self {
            AnyPath::Export(export) => export.address(),
            AnyPath::Direct(path) => path.address(),
        }
    }

    fn device(&self) -> Option<BlockDevice> {
        match self {
            AnyPath::Export(export) => export.device(),
            AnyPath::Direct(path) => path.device(),
        }
    }

    /// Waits until the kernel and udev have finished with its device, if it has one, and tunes that.
    fn await_device(
        &self,
        origin: DeviceOrigin,
        from_kernel: &Uevents,
        when_ready: &Uevents,
    ) -> Result<()> {
        let deadline = Instant::now() + DEVICE_TIMEOUT;
        let device = loop {
            match (self.device(), self) {
                (Some(device), _) => break device,
                // The SCSI disk driver takes a LUN up a moment after the scan.
                (None, AnyPath::Export(export)) if origin == DeviceOrigin::Scanned => {
                    let scanned = export.scsi_device().is_some_and(|folder| folder.exists());
                    ensure!(
                        scanned && Instant::now() < deadline,
                        "no device appeared for the disk; see dmesg"
                    );
                    std::thread::sleep(Duration::from_millis(2));
                }
                (None, _) => return Ok(()),
            }
        };
        if origin == DeviceOrigin::Reused {
            // The kernel looks for its partitions when it is first opened, which is otherwise udev's doing.
            if !udev_runs() {
                device.make_nodes()?;
                BlockDevice::drop_page_caches([device.clone()])?;
            }
            // It existed before it was connected, and udev has seen it then.
            Uevents::announce_change(&device, deadline)?;
        } else {
            // Tuning is slow, and so is udev: they go side by side. Only the second try has to succeed.
            if from_kernel.await_device(&device, deadline) {
                let _ = device.tune(&queue_settings(&device));
            }
            if !when_ready.await_device(&device, deadline) {
                log::warn!(
                    "udev has not finished with {} after {DEVICE_TIMEOUT:?}",
                    device.path()
                );
            }
        }
        device.make_nodes()?;
        if device.attribute("removable").as_deref() == Some("1") {
            // Linux announces the medium after its drive, at the latest when that is first opened.
            BlockDevice::drop_page_caches([device.clone()])?;
            Uevents::announce_change(&device, deadline)?;
        }
        // An earlier disk of this name may have gone without us.
        access::revoke(std::slice::from_ref(&device));
        // udev's rules may have chosen otherwise.
        device.tune(&queue_settings(&device))
    }
}

fn plug(
    daemon: &Daemon,
    entry: &Entry,
    transport: &Transport,
    place: Place,
    previous: Option<&AnyPath>,
) -> Result<AnyPath> {
    let disk = &entry.disk;
    disk.state().require_data()?;
    let backstore = || port_groups::backstore_for(daemon, entry, place);
    let path: Arc<dyn Path> = match transport {
        Transport::Loop => {
            if disk.config().options.device.is_cdrom() {
                load_module("sr_mod", "SCSI CD-ROM driver")?;
            }
            return lio::loopback::export(
                &daemon.labels,
                &backstore()?,
                place,
                previous.and_then(AnyPath::export),
            )
            .map(AnyPath::Export);
        }
        Transport::Iscsi(access) => {
            return lio::iscsi::export(
                &daemon.labels,
                &backstore()?,
                &disk.name(),
                &disk.id,
                access,
            )
            .map(AnyPath::Export);
        }
        _ => DRIVERS
            .iter()
            .find_map(|driver| driver.plug(transport, &daemon.labels, disk))
            .context("no driver serves that transport")??,
    };
    entry.add_direct_path(path.clone());
    path.device()
        .inspect(|device| links::mend_those_to(daemon, device));
    faults::tell_paths(entry);
    Ok(AnyPath::Direct(path))
}

/// What rules hold on the path fails, and what they hold on another goes on waiting.
fn unplug(entry: &Entry, path: &AnyPath) -> Result<()> {
    access::revoke(path.device().as_slice());
    let is_its = |ring: &Ring| {
        path.export()
            .is_some_and(|export| export.backstore == ring.backstore.folder())
    };
    match (path, entry.rings().into_iter().find(is_its)) {
        (AnyPath::Direct(path), _) => entry.remove_direct_path(path),
        (AnyPath::Export(export), _) if !Export::all().contains(export) => Ok(()),
        (
            AnyPath::Export(export),
            Some(Ring {
                worker: Ok(worker), ..
            }),
        ) => {
            if entry.disk.state().metadata().faults.can_hold() {
                export.take_offline();
            }
            worker.while_returning_held(|| export.remove())
        }
        (AnyPath::Export(export), _) => export.remove(),
    }
}

/// Returns what users reach each new path by. On failure the disk is as it was.
pub fn attach(
    daemon: &Daemon,
    connection: &mut Connection,
    entry: &Entry,
    transport: &Transport,
    places: &[Place],
) -> Result<Vec<String>> {
    require!(
        is_root() || places.is_empty() || !transport.abilities().needs_root,
        PermissionDenied,
        "a block device or an iSCSI target needs root; run it with sudo, or use `via=nbd` `listen=SOCKET`"
    );
    // targetcli may have deleted its backstore a moment ago, with the announcement still on its way.
    adoption::settle_if_deleted(daemon, entry);
    let _lock = entry.lock()?;
    if !places.is_empty() {
        let config = entry.disk.config();
        transport.check_support(&config.options, Some(config.size))?;
        if let Some(warning) = transport.warning(&config.options, config.block_size) {
            connection.warn(warning);
        }
    }
    let earlier = entry.backstores();
    let mut plugged = Vec::new();
    let attached = places.iter().try_for_each(|&place| {
        let origin = transport.abilities().device;
        if origin == DeviceOrigin::None {
            return plug(daemon, entry, transport, place, plugged.last())
                .map(|path| plugged.push(path));
        }
        let (from_kernel, when_ready) = (Uevents::from_kernel()?, Uevents::when_ready()?);
        let path = plug(daemon, entry, transport, place, plugged.last())?;
        let ready = path.await_device(origin, &from_kernel, &when_ready);
        plugged.push(path);
        ready
    });
    if attached.is_err() {
        plugged.iter().for_each(|path| drop(unplug(entry, path)));
        if let Err(error) = rings::delete_all_but(daemon, entry, &earlier) {
            log::warn!("{}: {error:#}", entry.disk.name());
        }
    } else if plugged.iter().any(|path| path.device().is_some()) {
        entry.mend_link(Export::all);
        faults::tell_paths(entry);
    }
    attached.map(|()| plugged.iter().map(AnyPath::address).collect())
}

/// All of them, or the one that `device` names.
fn chosen_paths(entry: &Entry, device: Option<&str>) -> Result<Vec<AnyPath>> {
    let exports = entry
        .exports(&Export::all())
        .into_iter()
        .map(AnyPath::Export);
    let mut paths: Vec<_> = exports
        .chain(entry.direct_paths().into_iter().map(AnyPath::Direct))
        .collect();
    let Some(device) = device else {
        return Ok(paths);
    };
    let (name, addresses): (_, Vec<_>) = (
        entry.disk.name(),
        paths.iter().map(AnyPath::address).collect(),
    );
    let resolved = std::fs::canonicalize(std::path::Path::new("/dev").join(device)).ok();
    match addresses
        .iter()
        .position(|address| address == device || resolved.as_deref() == Some(address.as_ref()))
    {
        Some(index) => Ok(vec![paths.swap_remove(index)]),
        None if addresses.is_empty() => refuse!(
            NotFound,
            "{device:?} is not a path to {name:?}, which has none"
        ),
        None => refuse!(
            NotFound,
            "{device:?} is not a path to {name:?}; give one of {}",
            addresses.join(", ")
        ),
    }
}

/// A hot unplug: it does not ask who is using the path.
pub fn detach(entry: &Entry, device: Option<&str>) -> Result<()> {
    let _lock = entry.lock()?;
    let paths = chosen_paths(entry, device)?;
    // A socket whose file is gone may still have clients.
    for path in entry
        .known_direct_paths()
        .iter()
        .filter(|path| device.is_none() && path.is_gone())
    {
        entry.remove_direct_path(path)?;
    }
    for export in paths.iter().filter_map(AnyPath::export) {
        lio::alua::end_transition(&export.backstore, PathState::Unavailable);
    }
    if !entry.disk.state().metadata().faults.can_hold() {
        // What was written through the page cache should be there after a replug.
        let devices = paths.iter().filter_map(AnyPath::device);
        let _ = BlockDevice::drop_page_caches(devices.flat_map(|device| device.with_partitions()));
    }
    let removed = paths.iter().try_for_each(|path| unplug(entry, path));
    // A lock ends with its initiator's connection, and the ring does not say whose it is.
    if entry.disk.metadata().tray.locked && entry.exports(&Export::all()).is_empty() {
        entry
            .disk
            .edit_regardless(|metadata| metadata.tray.locked = false);
    }
    nodes::refresh();
    entry.mend_link(Export::all);
    removed
}

/// It takes no lock: whoever has that may be waiting for this very path.
pub fn set_state(
    connection: &mut Connection,
    entry: &Arc<Entry>,
    device: &str,
    state: PathState,
) -> Result<()> {
    chosen_paths(entry, Some(device))?
        .iter()
        .try_for_each(|path| match path.export() {
            Some(export) => port_groups::set_state(entry, export, state).map(|()| {
                port_groups::tell(entry, export, &mut |warning| connection.warn(warning))
            }),
            None => refuse!(
                Unsupported,
                "only a SCSI path has a state; to pull {}, use detach",
                path.address()
            ),
        })
}

pub fn resize(connection: &mut Connection, entry: &Arc<Entry>, size: u64) -> Result<()> {
    let _lock = entry.lock()?;
    entry.disk.state().require_data()?;
    let direct = entry.direct_paths();
    direct.iter().try_for_each(|path| path.check_can_grow())?;
    stale::commit(entry, [], || entry.disk.grow(size))?;
    let warn = &mut |warning| connection.warn(warning);
    entry.write_size(warn);
    stale::tell(entry, None, warn);
    Ok(())
}
