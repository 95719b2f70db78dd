//! Taking over from an earlier daemon. The manifests say which disks exist, and the kernel what leads to them.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::api::{DiskOrSnapshot, Instance};
use crate::daemon::commands::faults;
use crate::daemon::disks::adoption;
use crate::daemon::disks::links;
use crate::daemon::disks::loading;
use crate::daemon::disks::owners;
use crate::daemon::disks::{removal, stale};
use crate::daemon::state::context::{Daemon, Tcmu, is_root};
use crate::daemon::state::entry::Entry;
use crate::daemon::state::events::{Events, spawn};
use crate::engine::{Disk, Metadata, Phase, Storage};
use crate::host::runtime::Lock;
use crate::host::{Labels, access, folder, lio};
use crate::transport::tcmu::Pace;
use crate::transport::{Abandoned, DRIVERS};

/// How long the kernel may take to notice that a device's server has died.
const DEATH_TIMEOUT: Duration = Duration::from_secs(20);

fn is_doomed(metadata: &Metadata) -> bool {
    metadata.phase == Phase::Creating || metadata.owner.is_some_and(|owner| !owner.is_alive())
}

fn labelled_devices() -> Vec<Box<dyn Abandoned>> {
    DRIVERS
        .iter()
        .flat_map(|driver| driver.labelled_devices())
        .collect()
}

/// The caller holds the instance's lock.
pub fn resume(
    instance: &Instance,
    limit: u64,
    pace: Option<Pace>,
    events: Events,
) -> Result<Daemon> {
    let labels = Arc::new(Labels::of(instance)?);
    folder::prepare_store(instance)?;
    let storage = Storage::new(&instance.store().canonicalize()?, limit);
    let mut disks = storage
        .recover()
        .with_context(|| format!("cannot read {}", instance.store().display()))?;
    let daemon = Daemon {
        instance: instance.clone(),
        storage,
        registry: Default::default(),
        pace,
        events,
        tcmu: Tcmu {
            followed: false,
            adopts: labels.tag().is_none(),
        }
        .into(),
        labels,
        reclaiming: Default::default(),
        bus_problem: Default::default(),
        owners: Default::default(),
    };
    // Of two that were being made with one name, the one that stays must get it.
    disks.sort_by_cached_key(|disk| is_doomed(&disk.metadata()));
    for disk in disks {
        daemon
            .registry
            .add_as(&Entry::new(disk.clone(), &daemon.labels), &disk.name());
    }
    // Before any backstore is adopted, since a new one starts its own load.
    let mut unloaded = daemon.registry.all();
    unloaded.retain(|entry| entry.disk.metadata().phase == Phase::Loading);
    let has_backstores = daemon
        .registry
        .all()
        .iter()
        .any(|entry| entry.disk.metadata().has_backstore);
    match if is_root() {
        adoption::follow_tcmu(&daemon)
    } else {
        Ok(())
    } {
        Ok(()) => {}
        // Unless TCMU is absent, backstores may exist that we cannot see, and their disks would look orphaned.
        Err(error) if Path::new("/sys/module/target_core_user").exists() && has_backstores => {
            return Err(error);
        }
        Err(error) => log::warn!("{error:#}"),
    }
    if pace.is_some() {
        let mut devices = labelled_devices();
        forget_contested_endpoints(&daemon);
        daemon
            .registry
            .all()
            .iter()
            .for_each(|entry| resume_direct_paths(entry, &mut devices));
        for device in devices
            .into_iter()
            .filter(|device| device.is_made_by(&daemon.labels))
        {
            remove_if_unserved(device);
        }
        finish_interrupted_work(&daemon);
        for entry in unloaded.iter().filter(|entry| !entry.disk.is_deleted()) {
            loading::load_in_background(entry.disk.clone())?;
        }
    }
    Ok(daemon)
}

/// A ublk device whose server was killed while it started can hold its removal up for good.
fn remove_in_background(device: Box<dyn Abandoned>) {
    let _ = spawn("removal", move || {
        device
            .remove()
            .unwrap_or_else(|error| log::error!("{error:#}"))
    });
}

/// A daemon of the first release in a container makes the labels of the main instance, and may be alive.
fn remove_if_unserved(device: Box<dyn Abandoned>) {
    let _ = spawn("removal", move || {
        let began = Instant::now();
        while !device.is_unserved() {
            if began.elapsed() > DEATH_TIMEOUT {
                return;
            }
            std::thread::sleep(Duration::from_millis(200));
        }
        log::warn!("removing a ublk or NBD device whose disk is gone");
        access::revoke(&[device.device()]);
        remove_in_background(device);
    });
}

/// An earlier release kept no socket's inode, so nothing says which of two disks had a path last.
fn forget_contested_endpoints(daemon: &Daemon) {
    let mut claims = HashMap::<_, Vec<_>>::new();
    for entry in daemon.registry.all() {
        for endpoint in entry
            .disk
            .metadata()
            .endpoints
            .into_iter()
            .filter(|endpoint| endpoint.file.is_none())
        {
            claims
                .entry(endpoint.address.clone())
                .or_default()
                .push((entry.disk.clone(), endpoint));
        }
    }
    let is_contested =
        |claims: &Vec<(Arc<Disk>, _)>| claims.iter().any(|(disk, _)| disk.id != claims[0].0.id);
    for (disk, endpoint) in claims.into_values().filter(is_contested).flatten() {
        log::error!(
            "{}: a path is lost: another disk has had {:?} too",
            disk.name(),
            endpoint.address
        );
        disk.forget_endpoint(&endpoint);
    }
}

/// Takes over a disk's ublk and NBD paths, and takes their devices out of `devices`.
fn resume_direct_paths(entry: &Entry, devices: &mut Vec<Box<dyn Abandoned>>) {
    let disk = &entry.disk;
    let lost = |error: anyhow::Error| log::error!("{}: a path is lost: {error:#}", disk.name());
    for device in devices.extract_if(.., |device| device.leads_to(disk)) {
        match device.resume(disk) {
            Ok(path) => entry.add_direct_path(path),
            Err(error) => {
                lost(error);
                remove_in_background(device);
            }
        }
    }
    for endpoint in disk.metadata().endpoints {
        let reopened = DRIVERS
            .iter()
            .find_map(|driver| driver.reopen(&endpoint, disk));
        match reopened
            .context("this release does not have its transport")
            .and_then(|path| path)
        {
            Ok(path) => entry.add_direct_path(path),
            Err(error) => {
                lost(error);
                // Nobody could detach it, and a later restart would open its port unannounced.
                disk.forget_endpoint(&endpoint);
            }
        }
    }
    faults::tell_paths(entry);
}

fn finish_interrupted_work(daemon: &Daemon) {
    let labelled: HashMap<_, _> = lio::backstore::labelled().collect();
    for entry in daemon.registry.all() {
        let metadata = entry.disk.metadata();
        let outcome = match metadata.owner {
            _ if entry.disk.is_deleted() => Ok(()),
            // One that is named by its id has only carried an image, and its client may live on.
            _ if metadata.phase == Phase::Creating || metadata.config.name == entry.disk.id => {
                removal::remove_by_force(daemon, &[entry])
            }
            Some(owner) if !owner.is_alive() => owners::remove_disks_of(daemon, owner),
            owner => {
                let lost = metadata.has_backstore && !labelled.contains_key(&entry.disk.id);
                let followed = if lost {
                    removal::lose_backstore(daemon, &entry)
                } else {
                    Ok(())
                };
                let owner = owner.filter(|_| !entry.disk.is_deleted());
                followed
                    .and_then(|()| {
                        owner.map_or(Ok(()), |owner| owners::watch(daemon, &entry, owner))
                    })
                    .and_then(|()| stale::resume(&entry))
            }
        };
        if let Err(error) = outcome {
            log::error!("{}: {error:#}", metadata.config.name);
        }
    }
    lio::remove_empty_targets(&daemon.labels);
    lio::remove_unfinished(&daemon.labels);
    hand_names_back(daemon);
    links::mend_all(daemon);
}

/// A backstore that was made again while no daemon ran has found its name held by the old one's store.
fn hand_names_back(daemon: &Daemon) {
    for entry in daemon.registry.all() {
        let Some(backstore) = entry.backstore() else {
            continue;
        };
        let name = adoption::disk_name(daemon, &backstore);
        if entry
            .disk
            .name()
            .rsplit_once('.')
            .is_some_and(|(wanted, _)| wanted == name)
            && daemon.registry.get(name).is_err()
        {
            log::info!("{}: now goes by {name}", entry.disk.name());
            daemon.registry.add_as(&entry, name);
        }
    }
}

/// Acts in the place of a dead daemon, without serving the other disks. False if a daemon has come up.
pub fn delete_without_daemon(instance: &Instance, what: &DiskOrSnapshot) -> Result<bool> {
    let Some(lock) = Lock::take(instance)? else {
        return Ok(false);
    };
    let deleted = resume(instance, u64::MAX / 2, None, Events(channel().0)).and_then(|daemon| {
        // Nothing but a server ends the I/O of a ublk device, which an unmount waits for.
        if let Ok(entry) = daemon.registry.get(&what.to_string()) {
            resume_direct_paths(&entry, &mut labelled_devices());
        }
        removal::delete(&daemon, what, (None, None), true)
    });
    lock.tidy_up();
    deleted.map(|()| true)
}
