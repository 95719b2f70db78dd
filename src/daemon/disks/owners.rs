//! Disks that go with a process: those of `run`, and any disk while it is being made.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::removal;
use crate::api::NbdAddress;
use crate::daemon::state::context::Daemon;
use crate::daemon::state::entry::Entry;
use crate::daemon::state::events::Event;
use crate::host::lio::Export;
use crate::host::{BlockDevice, Process, Role, access};

pub fn watch(daemon: &Daemon, owner: Process) -> Result<()> {
    // If the keeper of a `run` is killed, its parent ends the command's tree, and the disks must outlast that.
    let front = owner
        .parent()
        .filter(|parent| owner.role() == Some(Role::Keeper) && parent.role() == Some(Role::Run));
    let wait = move || {
        owner.wait_for_exit();
        front.into_iter().for_each(Process::wait_for_exit);
    };
    daemon.events.send_after(wait, Event::OwnerGone(owner))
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
    for address in entries
        .iter()
        .flat_map(|entry| entry.disk.metadata().nbd_listeners)
    {
        if let NbdAddress::Unix(socket) = address {
            std::os::unix::fs::lchown(&socket, Some(uid), None)
                .with_context(|| format!("cannot change the owner of {socket:?}"))?;
        }
    }
    Ok(())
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
    }
    access::revoke(&devices_of(&owned));
    give_sockets(&owned, nix::unistd::geteuid().as_raw())
        .unwrap_or_else(|error| log::warn!("{error:#}"));
    Ok(())
}
