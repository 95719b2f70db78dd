//! Ejecting and inserting a removable medium, such that this machine's kernel and udev see it at once.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::paths::DEVICE_TIMEOUT;
use crate::api::{Connection, refuse};
use crate::daemon::disks::loading;
use crate::daemon::state::context::Daemon;
use crate::daemon::state::entry::Entry;
use crate::engine::{Disk, new_id};
use crate::host::lio::Export;
use crate::host::{BlockDevice, Process, Uevents, Usage, nodes};

/// Linux locks the medium for as long as anyone has the device open, as udev does for a moment.
const UNLOCK_TIMEOUT: Duration = Duration::from_secs(3);

/// Linux looks for a change of medium whenever a device is opened.
fn poll(devices: &[BlockDevice]) -> Result<()> {
    BlockDevice::drop_page_caches(devices.iter().cloned())
}

fn await_udev(devices: &[BlockDevice]) -> Result<()> {
    let deadline = Instant::now() + DEVICE_TIMEOUT;
    // Partitions are read when a device is opened, and each has an event of its own.
    let mut all = devices.iter().flat_map(BlockDevice::with_partitions);
    all.try_for_each(|device| match Uevents::announce_change(&device, deadline) {
        Err(_) if !device.sysfs().exists() => Ok(()),
        announced => announced,
    })
}

fn announce(devices: &[BlockDevice]) -> Result<()> {
    poll(devices)?;
    nodes::refresh();
    devices.iter().try_for_each(BlockDevice::make_nodes)?;
    await_udev(devices)
}

pub fn eject(entry: &Entry, force: bool) -> Result<()> {
    let _lock = entry.lock()?;
    let (disk, devices) = (&entry.disk, entry.local_devices(&Export::all()));
    let is_held = || disk.tray().map(|tray| tray.locked && !tray.ejected);
    if !disk.tray()?.ejected && !force {
        if let Some(user) = (Usage::now().mounted(&devices)).or_else(|| Usage::built_on(&devices)) {
            refuse!(
                InUse,
                "cannot eject {:?}: {user}; end that first, or add --force",
                disk.name()
            );
        }
        BlockDevice::drop_page_caches(devices.iter().flat_map(BlockDevice::stack))?;
        // udev locks every disc in, and ejects it when it hears of the button.
        if is_held()? && disk.config().options.model.is_cdrom() {
            disk.request_eject();
            poll(&devices)?;
        }
        if is_held()? {
            await_udev(&devices)?;
        }
        let deadline = Instant::now() + UNLOCK_TIMEOUT;
        while is_held()? && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(20));
        }
    }
    disk.eject(force)?;
    announce(&devices)
}

/// With `loader`, the client that sends another medium's image.
pub fn insert(
    daemon: &Daemon,
    connection: &mut Connection,
    entry: &Entry,
    loader: Option<Process>,
) -> Result<()> {
    let Some(loader) = loader else {
        let _lock = entry.lock()?;
        entry.disk.insert()?;
        return announce(&entry.local_devices(&Export::all()));
    };
    let next = entry.disk.make_next_medium(new_id(), loader)?;
    // The lock comes after the image, which may be a pipe that takes its time.
    let loaded = (connection.reply(Ok(())))
        .and_then(|()| loading::receive_image(connection, &next))
        .and_then(|len| next.finish_loading(len));
    let changed = loaded
        .map_err(Into::into)
        .and_then(|()| change_medium(entry, &next));
    let erased = daemon.storage.erase(&next);
    changed.and(erased.map_err(Into::into))
}

fn change_medium(entry: &Entry, next: &Disk) -> Result<()> {
    let _lock = entry.lock()?;
    let (disk, devices) = (&entry.disk, entry.local_devices(&Export::all()));
    // Pages that were dirty at a forced eject fail now, and do not land on the new medium.
    BlockDevice::drop_page_caches(devices.iter().flat_map(BlockDevice::stack))?;
    disk.insert_other(next)?;
    entry.write_size()?;
    announce(&devices)
}
