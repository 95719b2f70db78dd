//! Disks that go with a process: those of `run`, and any disk while it is being made.

use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::Result;

use super::removal;

use crate::daemon::state::context::Daemon;
use crate::daemon::state::entry::Entry;
use crate::daemon::state::events::{Event, spawn};
use crate::host::lio::Export;
use crate::host::{BlockDevice, Process, Role, access};

/// One thread waits for each owner, for as long as that has a disk.
pub fn watch(daemon: &Daemon, entry: &Entry, owner: Process) -> Result<()> {
    let mut owners = daemon.owners.lock();
    owners.retain(|(_, watch)| watch.strong_count() > 0);
    let mut known = owners.iter().filter(|(known, _)| *known == owner);
    if let Some(watch) = known
        .find_map(|(_, watch)| watch.upgrade())
        .filter(|_| owner.is_alive())
    {
        *entry.owner_watch.lock() = Some(watch);
        return Ok(());
    }
    // If the keeper of a `run` is killed, its parent ends the command's tree, and the disks must outlast that.
    let front = owner
        .parent()
        .filter(|parent| owner.role() == Some(Role::Keeper) && parent.role() == Some(Role::Run));
    let ((cancel, watch), events) = (std::io::pipe()?, daemon.events.clone());
    spawn("owner", move || {
        if [owner]
            .into_iter()
            .chain(front)
            .all(|process| process.ends_before(cancel.as_fd()))
        {
            events.send(Event::OwnerGone(owner));
        }
    })?;
    let watch = Arc::new(watch);
    owners.push((owner, Arc::downgrade(&watch)));
    *entry.owner_watch.lock() = Some(watch);
    Ok(())
}

fn disks_of(daemon: &Daemon, owner: Process) -> Vec<Arc<Entry>> {
    let mut owned = daemon.registry.all();
    owned.retain(|entry| entry.disk.state().metadata().owner == Some(owner));
    owned
}

pub fn remove_disks_of(daemon: &Daemon, owner: Process) -> Result<()> {
    removal::remove_by_force(daemon, &disks_of(daemon, owner))
}

fn devices_of(entries: &[Arc<Entry>]) -> Vec<BlockDevice> {
    let all = Export::all();
    entries
        .iter()
        .flat_map(|entry| entry.devices(&all))
        .collect()
}

fn give_sockets(entries: &[Arc<Entry>], uid: u32) -> Result<()> {
    let mut paths = entries.iter().flat_map(|entry| entry.direct_paths());
    paths.try_for_each(|path| path.give_to(uid))
}

pub fn grant(daemon: &Daemon, owner: Process, uid: u32) -> Result<()> {
    let owned = disks_of(daemon, owner);
    access::grant(&devices_of(&owned), uid)?;
    give_sockets(&owned, uid)
}

pub fn disown(daemon: &Daemon, owner: Process) -> Result<()> {
    let owned = disks_of(daemon, owner);
    for entry in &owned {
        entry.disk.edit(|metadata| metadata.owner = None)?;
        entry.owner_watch.lock().take();
    }
    access::revoke(&devices_of(&owned));
    give_sockets(&owned, nix::unistd::geteuid().as_raw())
        .unwrap_or_else(|error| log::warn!("{error:#}"));
    Ok(())
}
