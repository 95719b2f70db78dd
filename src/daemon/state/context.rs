//! What all of the daemon's threads share.

use std::io::PipeWriter;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::events::Events;
use super::registry::Registry;
use crate::api::Instance;
use crate::engine::Storage;
use crate::host::{Labels, Process};
use crate::transport::tcmu::Pace;

pub struct Daemon {
    pub instance: Instance,
    pub labels: Arc<Labels>,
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
    /// A thread is watching the unserved disks of other instances.
    pub reclaiming: AtomicBool,
    /// The processes that disks go with, each with what keeps a thread waiting for it.
    pub owners: Mutex<Vec<(Process, Weak<PipeWriter>)>>,
}

/// Only root has the kernel's block devices.
pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

pub struct Tcmu {
    /// It is loaded, and its announcements are followed.
    pub followed: bool,
    /// Backstores that nobody has labelled are ours: we have the bus name, or are the main instance and
    /// know of nobody who has it.
    pub adopts: bool,
}
