//! What all of the daemon's threads share.

use parking_lot::Mutex;

use super::events::Events;
use super::registry::Registry;
use crate::engine::Storage;
use crate::transport::tcmu::Pace;

pub struct Daemon {
    pub storage: Storage,
    pub registry: Registry,
    /// None in a command that only tidies up after a dead daemon, and serves nothing.
    pub pace: Option<Pace>,
    pub events: Events,
    /// Held while a backstore is matched with a disk, which never waits for that disk's I/O. It is taken
    /// after a disk's own lock, and never before.
    pub tcmu: Mutex<Tcmu>,
    /// Why targetcli does not show `user:mem`, if it does not.
    pub bus_problem: Mutex<Option<String>>,
}

#[derive(Default)]
pub struct Tcmu {
    /// It is loaded, and its announcements are followed.
    pub followed: bool,
}
