//! Ejecting and inserting a removable medium, such that this machine's kernel and udev see it at once.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::api::{Connection, refuse};
use crate::daemon::disks::loading;
use crate::daemon::disks::stale::{self, DEVICE_TIMEOUT, Reach};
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

fn present_devices(entry: &Entry) -> Vec<BlockDevice> {
    let devices = stale::reach_of(entry).into_iter();
    devices
        .filter_map(|(device, reach)| (reach == Reach::Everything).then_some(device))
        .collect()
}

/// A path that is away sees the change when its device is next opened.
fn announce(connection: &mut Connection, entry: &Entry) {
    let devices = present_devices(entry);
    let announced = poll(&devices).and_then(|()| {
        nodes::refresh();
        devices.iter().try_for_each(BlockDevice::make_nodes)?;
        await_udev(&devices)
    });
    if let Err(error) = announced {
        connection.warn(format!(
            "Linux will see the change when the device is next opened: {error:#}"
        ));
    }
}

pub fn eject(connection: &mut Connection, entry: &Entry, force: bool) -> Result<()> {
    let _lock = entry.lock()?;
    let (disk, devices) = (&entry.disk, entry.local_devices(&Export::all()));
    let is_held = || disk.tray().map(|tray| tray.locked && !tray.ejected);
    if !disk.tray()?.ejected && !force {
        if let Some(user) = (Usage::now().mounted(&devices)).or_else(|| Usage::built_on(&devices)) {
            refuse!(
                InUse,
                "cannot eject {:?}: {user}; end that first, or add `force`",
                disk.name()
            );
        }
        let devices = present_devices(entry);
        BlockDevice::drop_page_caches(devices.iter().flat_map(BlockDevice::stack))?;
        // udev locks every disc in, and ejects it when it hears of the button.
        if is_held()? && disk.config().options.device.is_cdrom() {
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
    announce(connection, entry);
    Ok(())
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
        announce(connection, entry);
        return Ok(());
    };
    let next = entry.disk.make_next_medium(new_id(), loader)?;
    // The lock comes after the image, which may be a pipe that takes its time.
    let loaded = (connection.reply(Ok(())))
        .and_then(|()| loading::receive_image(connection, &next, &entry.disk))
        .and_then(|len| next.finish_loading(len).map(drop));
    let changed = loaded
        .map_err(Into::into)
        .and_then(|()| change_medium(connection, entry, &next));
    if let Err(error) = daemon.storage.erase(&next) {
        connection.warn(format!(
            "a copy of the medium stays until the daemon restarts: {error}"
        ));
    }
    changed
}

fn change_medium(connection: &mut Connection, entry: &Entry, next: &Disk) -> Result<()> {
    let _lock = entry.lock()?;
    let (disk, devices) = (&entry.disk, present_devices(entry));
    disk.check_insert(next)?;
    // Pages that were dirty at a forced eject fail now, and do not land on the new medium.
    BlockDevice::drop_page_caches(devices.iter().flat_map(BlockDevice::stack))?;
    disk.insert_other(next)?;
    entry.write_size(&mut |warning| connection.warn(warning));
    announce(connection, entry);
    Ok(())
}
