//! Which backstore a SCSI path goes through, and the `path` command.
//!
//! The ring does not name a command's port. So where the paths must answer differently, with a port group or
//! a serial of their own, each has its own backstore.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::api::{PathState, Place, require};
use crate::daemon::disks::adoption;
use crate::daemon::disks::rings;
use crate::daemon::disks::stale::{self, Warn};
use crate::daemon::state::context::Daemon;
use crate::daemon::state::entry::Entry;
use crate::host::lio::{self, Export, alua};
use crate::host::{BlockDevice, Helper, Task};
use crate::transport::tcmu::identity;

use crate::transport::tcmu::with_shown_serial;

/// open-iscsi logs in again within a few seconds.
const STATE_TIMEOUT: Duration = Duration::from_secs(15);

/// The folder of the backstore for a new path, which is made if need be.
pub fn backstore_for(daemon: &Daemon, entry: &Entry, place: Place) -> Result<PathBuf> {
    let (config, backstores) = (entry.disk.config(), entry.backstores());
    let device = &config.options.device;
    let first = backstores.first();
    if let Some(only) = first.filter(|_| !device.has_backstore_per_path()) {
        return Ok(only.folder());
    }
    let exports = if first.is_some() {
        Export::all()
    } else {
        Vec::new()
    };
    let mut folders = backstores.iter().map(|backstore| backstore.folder());
    if let Some(unplugged) =
        folders.find(|folder| exports.iter().all(|export| export.backstore != *folder))
    {
        // In another state the kernel's scan might not get as far as the disk's size.
        return alua::set_state(&unplugged, PathState::Optimized).map(|()| unplugged);
    }
    adoption::follow_tcmu(daemon)?;
    let is_free = |&port: &u16| {
        first.is_none()
            || !lio::backstore::is_taken(
                &daemon
                    .labels
                    .backstore_name(&alua::port_name(&config.name, port)),
            )
    };
    let port = (1..=u16::MAX)
        .find(is_free)
        .context("the disk has no free port")?;
    let serial = match place.unit.unwrap_or(port) {
        unit if device.multi_lun && unit > 1 => format!("{}-{unit}", config.own_serial),
        // targetcli chooses the serial of its own backstores.
        _ if first.is_some() && !device.multi_lun => identity(&config, first).serial,
        _ => config.own_serial.clone(),
    };
    let serial = with_shown_serial(
        serial,
        place
            .shown_serial
            .filter(|_| first.is_none() || device.multi_lun),
    );
    Ok(rings::create(daemon, entry, port, &serial)?.folder())
}

pub fn set_state(entry: &Entry, export: &Export, state: PathState) -> Result<()> {
    if state.access_state().is_some() {
        require!(
            entry.disk.config().options.device.alua,
            Invalid,
            "the paths of {:?} have no states of their own; make the disk with `alua`, or use down and up",
            entry.disk.name()
        );
        return alua::set_state(&export.backstore, state);
    }
    let all = Export::all();
    let own = entry.exports(&all);
    require!(
        all.iter()
            .all(|other| !other.shares_cable_with(export) || own.contains(other)),
        InUse,
        "the target of {} has other disks' LUNs too, which would go with it; use detach",
        export.address()
    );
    let change = || export.set_cable(state == PathState::Up);
    let ring = entry
        .rings()
        .into_iter()
        .find(|ring| ring.backstore.folder() == export.backstore);
    match ring.and_then(|ring| ring.worker.ok()) {
        Some(worker) if state == PathState::Down => worker.while_returning_held(change),
        _ => change(),
    }
}

/// scsi_dh_alua fails I/O from the state that it remembers, and asks again only after a unit attention.
fn has_state(device: &BlockDevice, state: PathState) -> bool {
    let word = match state {
        PathState::Optimized => "active/optimized",
        PathState::NonOptimized => "active/non-optimized",
        PathState::Standby => "standby",
        PathState::Unavailable => "unavailable",
        PathState::Transitioning => "transitioning",
        PathState::Down | PathState::Up => return true,
    };
    let remembers_another = || {
        device.attribute("device/dh_state").as_deref() == Some("alua")
            && device
                .attribute("device/access_state")
                .is_some_and(|known| known != word)
    };
    device.is_running()
        && (!remembers_another()
            || Task::TestUnitReady(device.path().into()).run().is_ok() && !remembers_another())
}

/// Returns when Linux has the path's new state, and whatever the path has missed.
pub fn tell(entry: &Arc<Entry>, export: &Export, warn: Warn) {
    let began = Instant::now();
    for device in export.local_devices() {
        // An administrator's choice stands.
        let is_offline = || {
            device
                .attribute("device/state")
                .is_none_or(|state| state == "offline")
        };
        while !is_offline()
            && export
                .state()
                .is_some_and(|state| !has_state(&device, state))
        {
            if began.elapsed() > STATE_TIMEOUT {
                warn(format!(
                    "Linux does not show the new state of {} yet; see dmesg",
                    device.path()
                ));
                break;
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }
    if matches!(
        export.state(),
        Some(PathState::Optimized | PathState::NonOptimized | PathState::Standby)
    ) {
        stale::tell(entry, None, warn);
    }
}
