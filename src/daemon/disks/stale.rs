//! A command's last step: telling this machine's kernel of a disk's new size or bytes.
//!
//! The command has happened by then, so a failure is a warning. A path that is away is told when it returns.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use scsi::Attention;

use crate::api::PathState;
use crate::daemon::state::entry::Entry;
use crate::daemon::state::events::spawn;
use crate::host::lio::Export;
use crate::host::{BlockDevice, ForgetPointers, Helper, Task, Uevents};

/// How long the kernel and udev get to set a device up.
pub const DEVICE_TIMEOUT: Duration = Duration::from_secs(60);
/// targetcli or an initiator can bring a path back too, and nothing announces that.
const POLL: Duration = Duration::from_secs(1);

pub type Warn<'a> = &'a mut dyn FnMut(String);

/// What a device answers.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub enum Reach {
    Nothing,
    Capacity,
    Everything,
}

/// Each of a disk's devices on this machine.
pub fn reach_of(entry: &Entry) -> Vec<(BlockDevice, Reach)> {
    let mut found = Vec::new();
    for export in entry.exports(&Export::all()) {
        let reach = match export.state() {
            Some(PathState::Down | PathState::Unavailable | PathState::Transitioning) => {
                Reach::Nothing
            }
            Some(PathState::Standby) => Reach::Capacity,
            _ => Reach::Everything,
        };
        for device in export.local_devices() {
            let runs = device.is_running();
            found.push((device, if runs { reach } else { Reach::Nothing }));
        }
    }
    found.extend(
        entry
            .direct_devices()
            .map(|device| (device, Reach::Everything)),
    );
    found
}

/// Runs the step that commits a change, after which these devices hold old bytes. If the daemon is killed
/// before they are told, the next one tells them.
pub fn commit<T>(
    entry: &Entry,
    devices: impl IntoIterator<Item = BlockDevice>,
    step: impl FnOnce() -> T,
) -> T {
    let mut stale = entry.stale.lock();
    stale.extend(devices);
    entry.disk.state().set_stale_devices(true);
    step()
}

fn rescan(entry: &Entry, device: &BlockDevice, size: u64) -> Result<()> {
    match entry
        .direct_paths()
        .iter()
        .find(|path| path.device().as_ref() == Some(device))
    {
        Some(path) => path.grow(size),
        None => {
            Task::Write(vec![(device.sysfs().join("device/rescan"), "1".to_owned())]).run()?;
            ensure!(
                device.size() >= Some(size),
                "it does not show the disk's size; see dmesg"
            );
            Ok(())
        }
    }
}

fn reread(device: &BlockDevice, warn: Warn) -> Result<()> {
    BlockDevice::drop_page_caches(device.stack())?;
    // Some devices can have no partitions, and refuse to look for any.
    if device.reread_partitions().is_err() && !device.partitions().is_empty() {
        let path = device.path();
        warn(format!(
            "the kernel keeps the partitions that {path} had, since one is in use; end that, and run 'blockdev --rereadpt {path}'"
        ));
    }
    Uevents::announce_change(device, Instant::now() + DEVICE_TIMEOUT)
}

fn forget_pointers(entry: &Entry, device: &BlockDevice) -> Result<()> {
    let config = entry.disk.config();
    if config.options.device.zoned.is_none() {
        return Ok(());
    }
    let forgotten = entry.disk.with_moved_zones(|starts| {
        ForgetPointers {
            device: device.path().into(),
            block_size: config.block_size as usize,
            starts: starts
                .iter()
                .copied()
                .filter(|_| !config.options.read_only)
                .collect(),
        }
        .run()
    });
    forgotten.context("it keeps the old write pointers")?;
    Uevents::announce_change(device, Instant::now() + DEVICE_TIMEOUT)
}

/// Returns whether a device that is away has yet to be told.
fn tell_now(
    entry: &Entry,
    devices: &[(BlockDevice, Reach)],
    attention: Option<Attention>,
    warn: Warn,
) -> bool {
    let (mut stale, disk) = (entry.stale.lock(), &entry.disk);
    // Linux would take the size for 0. Power or a medium brings us here again.
    if disk.state().outage().is_some() {
        return false;
    }
    stale.retain(|stale| devices.iter().any(|(device, _)| device == stale));
    let config = disk.config();
    let lacks_size = |device: &BlockDevice| {
        !config.options.device.is_cdrom() && device.size() < Some(config.size)
    };
    let (mut failures, mut told) = (Vec::new(), BTreeSet::new());
    for (device, reach) in devices.iter().filter(|(_, reach)| *reach > Reach::Nothing) {
        // With its size it has lost its partitions.
        if device.size() == Some(0) {
            stale.insert(device.clone());
        }
        let sized = if lacks_size(device) {
            rescan(entry, device, config.size)
        } else {
            Ok(())
        };
        let is_due = *reach == Reach::Everything && stale.contains(device);
        match sized.and_then(|()| if is_due { reread(device, warn) } else { Ok(()) }) {
            Ok(()) => told.extend(is_due.then_some(device)),
            Err(error) => failures.extend((*reach == Reach::Everything).then_some((device, error))),
        }
    }
    // The kernel has collected the attention on our account, and whoever asks next should get it too.
    if let Some(attention) = attention.filter(|_| !told.is_empty()) {
        disk.change(|state| state.raise(attention));
    }
    for device in told {
        match forget_pointers(entry, device) {
            Ok(()) => drop(stale.remove(device)),
            Err(error) => failures.push((device, error)),
        }
    }
    for (device, error) in failures {
        warn(format!(
            "{} is out of date: {error:#}; detach it and attach it again",
            device.path()
        ));
    }
    let mut behind = devices
        .iter()
        .filter(|(device, _)| stale.contains(device) || lacks_size(device));
    let is_any = behind.clone().next().is_some();
    disk.state().set_stale_devices(is_any);
    if !is_any {
        disk.forget_moved_zones();
    }
    behind.any(|(_, reach)| *reach < Reach::Everything)
}

/// Brings each device up to date, now or when its path returns.
pub fn tell(entry: &Arc<Entry>, attention: Option<Attention>, warn: Warn) {
    let mut devices = reach_of(entry);
    if !tell_now(entry, &devices, attention, warn) || entry.awaits_paths.swap(true, SeqCst) {
        return;
    }
    let (disk, name) = (Arc::downgrade(entry), entry.disk.name());
    let started = spawn("stale", move || {
        loop {
            std::thread::sleep(POLL);
            let Some(entry) = disk.upgrade() else { return };
            let before = std::mem::replace(&mut devices, reach_of(&entry));
            if before != devices || !entry.disk.state().has_stale_devices() {
                entry.awaits_paths.store(false, SeqCst);
                return tell(&entry, None, &mut |warning| log::warn!("{name}: {warning}"));
            }
        }
    });
    if let Err(error) = started {
        entry.awaits_paths.store(false, SeqCst);
        warn(format!(
            "a path that is away will catch up only with 'tcmu-mem path': {error:#}"
        ));
    }
}

/// Does what an earlier daemon had yet to do. It may wait for the disk's I/O, so it does so on a thread.
pub fn resume(entry: &Arc<Entry>) -> Result<()> {
    if !entry.disk.state().has_stale_devices() {
        return Ok(());
    }
    commit(entry, entry.local_devices(&Export::all()), || ());
    let entry = entry.clone();
    spawn("stale", move || {
        tell(&entry, None, &mut |warning| {
            log::warn!("{}: {warning}", entry.disk.name())
        })
    })
}
