//! What the daemon's threads tell its main loop.

use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::{Context, Result};
use uio::Backstore;

use crate::host::Process;

pub enum Event {
    Kernel(uio::netlink::Event),
    /// Someone may have deleted a disk's backstore.
    BackstoreGone,
    OwnerGone(Process),
    /// The disk with this id was brought back by a saved configuration, and has outstayed its welcome.
    Expired(String),
    /// A block device has appeared, or a piece of work has ended, or the first client is overdue.
    Progress,
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    std::thread::Builder::new()
        .name(name.to_owned())
        .spawn(work)
        .map(drop)
        .context("cannot start a thread")
}

#[derive(Clone)]
pub struct Events(pub Sender<Event>);

impl Events {
    /// Nobody listens in a command that only tidies up after a dead daemon.
    pub fn send(&self, event: Event) {
        let _ = self.0.send(event);
    }

    pub fn send_later(&self, delay: Duration, event: Event) -> Result<()> {
        let events = self.clone();
        spawn("wait", move || {
            std::thread::sleep(delay);
            events.send(event);
        })
    }

    /// The kernel announces a deletion, and wakes the ring, while the backstore is still in sysfs.
    pub fn send_when_gone(&self, backstore: Backstore) {
        if !backstore.exists() {
            return self.send(Event::BackstoreGone);
        }
        let events = self.clone();
        spawn("wait", move || {
            // A minute in all, since a ring that has failed ends too, and its backstore stays.
            (0..16)
                .take_while(|_| backstore.exists())
                .for_each(|doublings| std::thread::sleep(Duration::from_millis(1 << doublings)));
            events.send(Event::BackstoreGone);
        })
        .unwrap_or_else(|error| log::error!("{error:#}"));
    }
}
