//! Disks that go with a process: those of `run`, and any disk while it is being made.

use anyhow::Result;

use super::context::Daemon;
use super::events::Event;
use super::removal;
use crate::host::Process;

pub fn watch(daemon: &Daemon, owner: Process) -> Result<()> {
    daemon
        .events
        .send_after(move || owner.wait_for_exit(), Event::OwnerGone(owner))
}

pub fn remove_disks_of(daemon: &Daemon, owner: Process) -> Result<()> {
    let mut owned = daemon.registry.all();
    owned.retain(|entry| entry.disk.state().record().owner == Some(owner));
    removal::remove_by_force(daemon, &owned)
}
