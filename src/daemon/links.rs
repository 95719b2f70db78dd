//! Keeping `/dev/disk/by-id/tcmu-mem-NAME` true as devices come and go.

use std::sync::Arc;

use anyhow::Result;

use super::context::Daemon;
use super::events::{Event, spawn};
use crate::host::lio::Export;
use crate::host::{BlockDevice, Link, Uevents, file_name};

fn mend<A: AsRef<[Export]>>(daemon: &Daemon, link: &Link, all: impl FnOnce() -> A) {
    match daemon.registry.get(&link.0) {
        Ok(entry) => entry.mend_link(all),
        Err(_) => link.point_at(&[]),
    }
}

/// For the start, when nothing else changes the paths.
pub fn mend_all(daemon: &Daemon) {
    let all = Export::all();
    Link::all()
        .iter()
        .for_each(|link| mend(daemon, link, || &all));
}

pub fn follow_devices(daemon: Arc<Daemon>) -> Result<()> {
    let uevents = Uevents::from_kernel()?;
    spawn("uevents", move || {
        while let Some(event) = uevents.next_event(None) {
            if !event.removed {
                daemon.events.send(Event::Progress);
                continue;
            }
            let gone = Some(BlockDevice(file_name(&event.path)));
            for link in Link::all().iter().filter(|link| link.target() == gone) {
                mend(&daemon, link, Export::all);
            }
        }
    })
}
