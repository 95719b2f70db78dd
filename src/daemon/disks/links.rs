//! Keeping `/dev/disk/by-id/tcmu-mem-NAME` true as devices come and go.

use std::sync::Arc;

use anyhow::Result;

use crate::daemon::state::context::Daemon;
use crate::daemon::state::events::{Event, spawn};
use crate::host::lio::Export;
use crate::host::{BlockDevice, Link, Uevents, file_name};

fn mend<A: AsRef<[Export]>>(daemon: &Daemon, link: &Link, all: impl FnOnce() -> A) {
    match daemon.registry.get(&link.disk) {
        Ok(entry) => entry.mend_link(all),
        Err(_) => link.point_at(&[]),
    }
}

/// For the start, when nothing else changes the paths.
pub fn mend_all(daemon: &Daemon) {
    let all = Export::all();
    Link::all(&daemon.labels)
        .iter()
        .for_each(|link| mend(daemon, link, || &all));
    daemon
        .registry
        .all()
        .iter()
        .for_each(|entry| entry.mend_link(|| &all));
}

/// Mends the links to a device that has gone, or may have become another disk's.
pub fn mend_those_to(daemon: &Daemon, device: &BlockDevice) {
    for link in Link::all(&daemon.labels)
        .iter()
        .filter(|link| link.target().as_ref() == Some(device))
    {
        mend(daemon, link, Export::all);
    }
}

/// A rescan or targetcli may have brought a disk a device. `attach` sees to its own.
fn link_new_devices(daemon: &Daemon) {
    for entry in daemon.registry.all() {
        if entry.backstore().is_some() && entry.link().target().is_none() && !entry.is_locked() {
            entry.mend_link(Export::all);
        }
    }
}

pub fn follow_devices(daemon: Arc<Daemon>) -> Result<()> {
    let uevents = Uevents::from_kernel()?;
    spawn("uevents", move || {
        while let Some(event) = uevents.next_event(None) {
            crate::host::nodes::refresh();
            let device = BlockDevice(file_name(&event.path));
            // An NBD device stays when it is disconnected, and only changes.
            if event.removed || device.0.starts_with("nbd") {
                mend_those_to(&daemon, &device);
            } else if device.0.starts_with("sd") {
                link_new_devices(&daemon);
            }
            if !event.removed {
                daemon.events.send(Event::Progress);
            }
        }
    })
}
