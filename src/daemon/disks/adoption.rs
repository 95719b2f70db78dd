//! Following TCMU's backstores: a new one makes a disk, and a disk goes with its backstore.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use scsi::Attention;
use uio::netlink::{self, Events};
use uio::{Backstore, Geometry};

use super::loading;
use super::removal;
use super::rings;
use crate::api::limits::{DEFAULT_BLOCK_SIZE, MAX_SIZE};
use crate::api::{DiskSpec, Options, Origin, SUBTYPE, check_block_size, human_size};
use crate::daemon::state::context::Daemon;
use crate::daemon::state::entry::Entry;
use crate::daemon::state::events::{Event, spawn};
use crate::engine::{Config, Disk, Metadata, Phase, Storage, new_id};
use crate::host::lio;

/// How long a restored disk of `run` stays, so that its removal does not fail the restore that is under way.
const RESTORE_GRACE: Duration = Duration::from_secs(15);
/// How long another disk's command waits for a disk that is going with its backstore.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(2);

/// Loads TCMU, subscribes, and only then scans, so that no backstore is missed.
pub fn follow_tcmu(daemon: &Daemon) -> Result<()> {
    let mut tcmu = daemon.tcmu.lock();
    if tcmu.followed {
        return Ok(());
    }
    lio::prepare()?;
    netlink::turn_replies_off()?;
    let (mut announcements, events) = (Events::subscribe()?, daemon.events.clone());
    spawn("netlink", move || {
        loop {
            events.send(Event::Kernel(announcements.next_event().unwrap_or_else(
                |error| {
                    log::warn!("{error}");
                    std::thread::sleep(Duration::from_secs(1));
                    netlink::Event::Overrun
                },
            )));
        }
    })?;
    tcmu.followed = true;
    drop(tcmu);
    catch_up(daemon);
    Ok(())
}

pub fn follow_kernel(daemon: &Daemon, event: netlink::Event) {
    match event {
        netlink::Event::Added { minor } => {
            adopt_new(
                daemon,
                Backstore::at_minor(minor).filter(lio::backstore::has_our_subtype),
            );
        }
        netlink::Event::Resized { minor, size } => {
            for entry in daemon.registry.all() {
                if let Some(backstore) = entry
                    .backstores()
                    .into_iter()
                    .find(|backstore| backstore.minor == minor && backstore.exists())
                {
                    follow_size(&entry.disk, &backstore, size);
                }
            }
        }
        netlink::Event::Overrun => catch_up(daemon),
        // A ring's thread tells us of its removal. This catches those that have no thread.
        netlink::Event::Removed { minor } => {
            for ring in daemon.registry.all().iter().flat_map(|entry| entry.rings()) {
                if ring.backstore.minor == minor && !ring.is_served() {
                    daemon.events.send_when_gone(ring.backstore);
                }
            }
        }
        _ => {}
    }
}

/// Does what the announcements that are still on their way will ask for.
pub fn catch_up(daemon: &Daemon) {
    if daemon.tcmu.lock().followed {
        adopt_new(daemon, lio::backstore::enabled());
    }
}

fn backstore_is_deleted(entry: &Entry) -> bool {
    entry
        .backstores()
        .iter()
        .any(|backstore| !backstore.exists())
}

/// The disks whose backstores someone else has deleted.
pub fn with_deleted_backstores(daemon: &Daemon) -> impl Iterator<Item = Arc<Entry>> {
    daemon
        .registry
        .all()
        .into_iter()
        .filter(|entry| !entry.removing.load(SeqCst) && backstore_is_deleted(entry))
}

pub fn lose_deleted_backstore(daemon: &Daemon, entry: &Entry) -> Result<()> {
    match entry.lock() {
        Ok(_lock) if backstore_is_deleted(entry) => removal::lose_backstore(daemon, entry),
        _ => Ok(()),
    }
}

/// The same, unless the disk is busy. The main loop then sees to it.
pub fn settle_if_deleted(daemon: &Daemon, entry: &Entry) {
    if backstore_is_deleted(entry)
        && let Some(_lock) = entry.lock_within(SETTLE_TIMEOUT)
        && backstore_is_deleted(entry)
    {
        removal::lose_backstore(daemon, entry)
            .unwrap_or_else(|error| log::error!("{}: {error:#}", entry.disk.name()));
        daemon.events.send(Event::Progress);
    }
}

fn adopt_new(daemon: &Daemon, backstores: impl IntoIterator<Item = Backstore>) {
    // A new backstore may have the name of one that has just gone.
    with_deleted_backstores(daemon).for_each(|entry| settle_if_deleted(daemon, &entry));
    let tcmu = daemon.tcmu.lock();
    let known: Vec<_> = daemon
        .registry
        .all()
        .iter()
        .flat_map(|entry| entry.backstores())
        .collect();
    let is_known = |backstore: &Backstore| {
        known
            .iter()
            .any(|known| known.minor == backstore.minor && known.exists())
    };
    for backstore in backstores
        .into_iter()
        .filter(|backstore| !is_known(backstore) && backstore.exists())
    {
        match adopt(daemon, &backstore, tcmu.adopts) {
            _ if !backstore.exists() => daemon.events.send(Event::BackstoreGone),
            Err(error) => log::error!("{}: cannot serve it: {error:#}", backstore.name),
            Ok(()) => {}
        }
    }
}

/// For a disk that cannot be served: as much of the backstore's shape as makes sense.
fn placeholder(backstore: &Backstore, geometry: &Geometry) -> Config {
    let block_size = check_block_size(geometry.block_size.into()).unwrap_or(DEFAULT_BLOCK_SIZE);
    let options = Options::from_cfgstring(&backstore.config)
        .ok()
        .filter(|options| options.validate(block_size).is_ok());
    let size = geometry.size.clamp(block_size.into(), MAX_SIZE);
    Config::new(
        &backstore.name,
        size,
        block_size,
        options.unwrap_or_default(),
    )
}

/// Serves a backstore if it is this instance's, or is nobody's and `unlabelled_too`.
fn adopt(daemon: &Daemon, backstore: &Backstore, unlabelled_too: bool) -> Result<()> {
    let label_of = || lio::backstore::label_of(&backstore.folder());
    let (entry, opened) = match label_of() {
        Some(label) => match daemon.registry.with_id(&label.id) {
            Some(entry) => (rejoin(daemon, entry, backstore)?, None),
            // One that is served is a container's, whose daemon of the first release has our labels.
            None if daemon.labels.has_made(&label) && lio::backstore::is_unserved(backstore) => {
                let reason =
                    "its store is gone, and its data with it; delete the disk and create it again";
                (
                    add(
                        daemon,
                        backstore,
                        placeholder_disk(label.id, backstore, reason.to_owned())?,
                    ),
                    None,
                )
            }
            None => return Ok(()),
        },
        None if unlabelled_too => {
            // Only one daemon can have it open, so no two label it.
            let opened = daemon.pace.map(|_| rings::open(backstore)).transpose()?;
            if label_of().is_some() {
                return Ok(());
            }
            (entry_for_unlabelled(daemon, backstore)?, opened)
        }
        None => return Ok(()),
    };
    rings::serve(daemon, &entry, backstore.clone(), opened)
}

fn placeholder_disk(id: String, backstore: &Backstore, reason: String) -> Result<Arc<Disk>> {
    Ok(Storage::placeholder(
        id,
        placeholder(backstore, &backstore.geometry()?),
        reason,
    )?)
}

fn is_one_of_several(backstore: &Backstore) -> bool {
    Options::from_cfgstring(&backstore.config)
        .is_ok_and(|options| options.device.has_backstore_per_path())
}

pub fn disk_name<'a>(daemon: &Daemon, backstore: &'a Backstore) -> &'a str {
    let name = daemon.labels.disk_name(&backstore.name);
    if is_one_of_several(backstore) {
        lio::alua::split_port(name).0
    } else {
        name
    }
}

fn add(daemon: &Daemon, backstore: &Backstore, disk: Arc<Disk>) -> Arc<Entry> {
    let entry = Entry::new(disk, &daemon.labels);
    daemon.registry.add_as(&entry, disk_name(daemon, backstore));
    entry
}

/// The disk that a backstore from `restoreconfig` belongs to: a persistent one that has outlived a backstore
/// just like it, or the one that an earlier path's backstore has made.
fn waiting_for(daemon: &Daemon, backstore: &Backstore, geometry: &Geometry) -> Option<Arc<Entry>> {
    let entry = daemon.registry.get(disk_name(daemon, backstore)).ok()?;
    let config = entry.disk.config();
    // `throttle` changes the disk and not its cfgstring.
    let throttle = config.options.throttle;
    let is_alike = Options::from_cfgstring(&backstore.config).is_ok_and(|options| {
        Options {
            throttle,
            ..options
        } == config.options
    }) && geometry.block_size == config.block_size;
    let others = entry.backstores();
    let waits = if others.is_empty() {
        config.options.persist
    } else {
        is_one_of_several(backstore) && others.iter().all(|other| other.name != backstore.name)
    };
    (waits && is_alike && backstore.subtype == SUBTYPE).then_some(entry)
}

fn entry_for_unlabelled(daemon: &Daemon, backstore: &Backstore) -> Result<Arc<Entry>> {
    let geometry = backstore.geometry()?;
    if let Some(entry) = waiting_for(daemon, backstore, &geometry) {
        lio::backstore::label(&backstore.folder(), &daemon.labels, &entry.disk.id)?;
        return rejoin(daemon, entry, backstore);
    }
    let disk = create_for(daemon, backstore, &geometry)
        .or_else(|error| placeholder_disk(new_id(), backstore, format!("{error:#}")))?;
    if disk.config().options.origin == Some(Origin::Run) || backstore.subtype != SUBTYPE {
        daemon
            .events
            .send_later(RESTORE_GRACE, Event::Expired(disk.id.clone()))?;
    }
    Ok(add(daemon, backstore, disk))
}

/// Brings a disk that is known up to date with its backstore.
fn rejoin(daemon: &Daemon, entry: Arc<Entry>, backstore: &Backstore) -> Result<Arc<Entry>> {
    let geometry = backstore.geometry()?;
    let disk = &entry.disk;
    ensure!(
        entry.backstore().is_none() || is_one_of_several(backstore),
        "its udev_path names the store of {:?}; clear it",
        disk.name()
    );
    if disk.config().size == 0 {
        // Its manifest could not be read, so the backstore is all that we know of it.
        disk.edit(|metadata| metadata.config = placeholder(backstore, &geometry))?;
        daemon.registry.add_as(&entry, disk_name(daemon, backstore));
    } else if disk.config().options.device.is_removable() {
        // Its size is its medium's, which a kill may have kept from the backstore.
        backstore.write("attrib/dev_size", &disk.config().size.to_string())?;
    } else if follow_size(disk, backstore, geometry.size) {
        disk.change(|state| state.raise(Attention::CapacityChanged));
    }
    Ok(entry)
}

fn create_for(daemon: &Daemon, backstore: &Backstore, geometry: &Geometry) -> Result<Arc<Disk>> {
    ensure!(daemon.pace.is_some(), "it was made while no daemon ran");
    ensure!(
        backstore.subtype == SUBTYPE,
        "it belonged to another instance, and is about to be removed"
    );
    let spec = DiskSpec::of_backstore(
        disk_name(daemon, backstore),
        geometry.size,
        geometry.block_size,
        &backstore.config,
    )?;
    match spec.options.origin {
        Some(Origin::Clone) => bail!(
            "it was a clone, and a saved configuration holds no data; delete it and clone again"
        ),
        Some(Origin::Image) => bail!(
            "its image cannot be read a second time, and a saved configuration holds no data; delete it and create it again"
        ),
        Some(Origin::Run) => {
            bail!("it belonged to a 'tcmu-mem run' that has ended, and is about to be removed")
        }
        None => {}
    }
    daemon.registry.check_room()?;
    let loads = spec.options.from.is_some();
    let metadata = Metadata::new(
        Config::of(&spec)?,
        if loads { Phase::Loading } else { Phase::Ready },
    );
    let disk = daemon.storage.create(Metadata {
        has_backstore: true,
        ..metadata
    })?;
    // A kill before the label leaves an orphan and a new backstore, which is no harm to an empty disk.
    lio::backstore::label(&backstore.folder(), &daemon.labels, &disk.id)
        .inspect_err(|_| drop(daemon.storage.erase(&disk)))?;
    let (name, size) = (&spec.name, human_size(geometry.size));
    if loads {
        log::info!("{name}: new disk of {size}, loading its image");
        loading::load_in_background(disk.clone())?;
    } else {
        log::info!(
            "{name}: new disk of {size}, empty: a backstore that is created or restored brings no data"
        );
    }
    Ok(disk)
}

/// Grows a disk to what `dev_size` says, and returns whether it did. The kernel lets us refuse no size,
/// so after one that would lose data the attribute is put right.
fn follow_size(disk: &Arc<Disk>, backstore: &Backstore, size: u64) -> bool {
    let Config {
        name,
        size: current,
        block_size,
        ..
    } = disk.config();
    if size / u64::from(block_size) == current / u64::from(block_size)
        || disk.state().require_data().is_err() && size < current
    {
        return false;
    }
    let Err(error) = disk.grow(size) else {
        log::info!("{name}: grown to {}", human_size(size));
        return true;
    };
    log::warn!("{name}: dev_size={size} is ignored: {error:#}");
    let (disk, backstore) = (disk.clone(), backstore.clone());
    let _ = spawn("timer", move || {
        // The announcement comes before the attribute changes.
        std::thread::sleep(Duration::from_millis(200));
        if backstore.exists()
            && backstore
                .read_number("attrib/dev_size")
                .is_ok_and(|now: u64| now == size)
        {
            let size = disk.config().size;
            let _ = backstore.write("attrib/dev_size", &size.to_string());
        }
    });
    false
}
