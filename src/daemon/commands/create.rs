//! Making a disk for `create`, `clone` and `run`.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Result;

use super::faults;
use super::paths;
use crate::api::{Connection, DiskSpec, Source, human_size, require};
use crate::daemon::disks::adoption;
use crate::daemon::disks::owners;
use crate::daemon::disks::removal;
use crate::daemon::disks::{folders, loading};
use crate::daemon::state::context::Daemon;
use crate::daemon::state::entry::Entry;
use crate::engine::{Config, Metadata, Phase, new_id};
use crate::host::{Process, lio};

/// Until it is complete it goes with this daemon, so that no kill leaves half a disk.
fn unfinished(mut config: Config) -> Result<Metadata> {
    // A saved configuration does not load such a disk again.
    if config.options.origin.is_some() {
        config.options.forget_image();
    }
    config.options.to_cfgstring()?;
    Ok(Metadata {
        owner: Process::current(),
        ..Metadata::new(config, Phase::Creating)
    })
}

fn begin(daemon: &Daemon, spec: &DiskSpec) -> Result<Arc<Entry>> {
    let name = &spec.name;
    // targetcli may have deleted it a moment ago, with the announcement still on its way.
    if let Ok(entry) = daemon.registry.get(name) {
        adoption::settle_if_deleted(daemon, &entry);
    }
    daemon.registry.check_new(name)?;
    require!(
        !lio::backstore::is_taken(&daemon.labels.backstore_name(name)),
        AlreadyExists,
        "a backstore named {name:?} already exists; delete it with targetcli or choose another name"
    );
    let disk = match &spec.source {
        Source::Clone(source) => {
            let parent = daemon.registry.disk(&source.name)?;
            let frozen = match &spec.point {
                Some(point) => parent.freeze_at(point)?,
                None => parent.freeze(source.tag.as_deref())?,
            };
            let metadata = unfinished(parent.config().of_clone(spec, frozen.size)?)?;
            parent.make_clone(&frozen, new_id(), metadata)?
        }
        _ => daemon.storage.create(unfinished(Config::of(spec)?)?)?,
    };
    let entry = Entry::new(disk, &daemon.labels);
    entry.is_being_made.store(true, SeqCst);
    daemon
        .registry
        .add(&entry)
        .inspect_err(|_| drop(daemon.storage.erase(&entry.disk)))?;
    Ok(entry)
}

fn complete(
    daemon: &Daemon,
    connection: &mut Connection,
    entry: &Entry,
    spec: &DiskSpec,
    client: Process,
) -> Result<()> {
    let disk = &entry.disk;
    let image_len = match (&spec.source, spec.image_to_open()) {
        (Source::Image(_), _) => {
            connection.reply(Ok(()))?;
            loading::receive_image(connection, disk, disk)?
        }
        (_, Some(path)) => loading::read_image(path, spec.options.image.clone(), disk)?,
        _ => 0,
    };
    if image_len > 0 && spec.block_size.is_none() && !spec.options.device.is_cdrom() {
        disk.take_block_size_of_gpt()?;
    }
    if let Some(warning) = disk.finish_loading(image_len)? {
        connection.warn(warning);
    }
    let paths = paths::attach(daemon, connection, entry, &spec.transport, &spec.places())?;
    folders::make(entry, spec, client)?;
    // The rules come last, or the kernel's and udev's first look at the disk would meet them.
    for rule in &spec.faults {
        faults::add(connection, entry, rule.clone())?;
    }
    {
        // A `delete` that has begun keeps its claim.
        let _lock = entry.lock()?;
        let owner = spec.owned.then_some(client);
        disk.edit(|metadata| metadata.owner = owner)?;
        owner.map_or(Ok(()), |owner| owners::watch(daemon, entry, owner))?;
        entry.is_being_made.store(false, SeqCst);
    }
    connection.announce(&disk.id);
    Ok(connection.reply(Ok(paths))?)
}

/// Replies with the disk's paths.
pub fn create(
    daemon: &Daemon,
    connection: &mut Connection,
    spec: &DiskSpec,
    client: Process,
) -> Result<()> {
    folders::check(spec, client)?;
    let entry = begin(daemon, spec)?;
    let created = complete(daemon, connection, &entry, spec, client);
    if created.is_ok() {
        log::info!(
            "{}: new disk of {}",
            spec.name,
            human_size(entry.disk.config().size)
        );
    } else if let Err(error) = removal::remove_by_force(daemon, &[entry]) {
        log::error!("{}: cannot remove it: {error:#}", spec.name);
    }
    created
}
