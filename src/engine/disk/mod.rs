//! A disk: its bytes and its metadata behind one reader-writer lock, shared by all its paths.
//!
//! A queue takes the lock once for a batch, as a [`Session`]. Reads and overwrites share it. Whatever
//! changes the tree or the metadata takes it exclusively.

mod data;
mod drive;
mod faults;
mod hidden;
mod log;
mod session;
mod smart;
mod state;
mod zones;

use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

pub use hidden::Hidden;
pub use session::Session;
pub use state::{Bounds, State};

use super::config::Config;
use super::metadata::{Endpoint, Metadata};
use super::stats::Stats;
use super::store::Volume;
use crate::api::Result;

/// A queue that may be asleep while the disk changes.
pub trait Watcher: Send + Sync {
    fn wake(&self);
}

#[derive(Default)]
struct Watchers(Mutex<Vec<Weak<dyn Watcher>>>);

impl Watchers {
    fn add(&self, watcher: Weak<dyn Watcher>) {
        let mut watchers = self.0.lock();
        watchers.retain(|watcher| watcher.strong_count() > 0);
        watchers.push(watcher);
    }

    fn wake(&self) {
        self.0
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|watcher| watcher.wake());
    }
}

pub struct Disk {
    /// Tells this incarnation from any other disk, of any name.
    pub id: String,
    state: RwLock<State>,
    pub stats: Stats,
    watchers: Watchers,
    deletion_watchers: Watchers,
}

impl Disk {
    pub(super) fn open(id: String, volume: Volume, metadata: Metadata) -> Arc<Disk> {
        Arc::new(Disk {
            id,
            state: RwLock::new(State::new(volume, metadata)),
            stats: Stats::default(),
            watchers: Watchers::default(),
            deletion_watchers: Watchers::default(),
        })
    }

    /// Writes a new volume's first manifest.
    pub(super) fn create(id: String, volume: Volume, metadata: Metadata) -> Result<Arc<Disk>> {
        let disk = Disk::open(id, volume, metadata);
        disk.edit(|_| ())
            .inspect_err(|_| drop(disk.erase()))
            .map(|()| disk)
    }

    /// It does not queue behind a waiting writer, which may be waiting for a guard that this thread still has.
    #[inline]
    pub fn state(&self) -> RwLockReadGuard<'_, State> {
        self.state.read_recursive()
    }

    #[cfg(test)]
    pub fn has_waiting_writer(&self) -> bool {
        self.state.try_read().is_none()
    }

    pub fn metadata(&self) -> Metadata {
        self.state().metadata().clone()
    }

    pub fn config(&self) -> Config {
        self.state().config().clone()
    }

    pub fn name(&self) -> String {
        self.state().config().name.clone()
    }

    pub fn is_deleted(&self) -> bool {
        self.state().runtime.deleted
    }

    pub fn is_on_file(&self) -> bool {
        self.state().volume.is_on_file()
    }

    /// Whether nobody has removed that from outside.
    pub fn has_its_manifest(&self) -> bool {
        self.state().volume.manifest_exists()
    }

    /// Acts on the disk between two batches, and has every queue notice.
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.write();
        let outcome = change(&mut state);
        state.revise();
        drop(state);
        self.watchers.wake();
        outcome
    }

    /// Waits for the memory that changes have let go of. It holds no lock meanwhile, so I/O goes on.
    fn collect_garbage(&self) {
        let budget = self.state().volume.budget();
        budget.collect_garbage();
    }

    /// As `change`, for one that may let go of many pages. They are free when it returns.
    fn change_and_collect<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let outcome = self.change(change);
        self.collect_garbage();
        outcome
    }

    /// See [`State::edit`].
    pub fn edit<T>(&self, change: impl FnOnce(&mut Metadata) -> T) -> Result<T> {
        self.change(|state| state.edit(change))
    }

    /// See [`State::edit_regardless`].
    pub fn edit_regardless(&self, change: impl FnOnce(&mut Metadata)) {
        self.change(|state| state.edit_regardless(change));
    }

    pub fn replace_endpoint(&self, earlier: Option<&Endpoint>, new: &Endpoint) -> Result<()> {
        self.edit(|metadata| {
            metadata.endpoints.retain(|known| Some(known) != earlier);
            metadata.endpoints.push(new.clone());
        })
    }

    /// Keeps the next daemon from listening there.
    pub fn forget_endpoint(&self, endpoint: &Endpoint) {
        self.edit_regardless(|metadata| metadata.endpoints.retain(|known| known != endpoint));
    }

    /// Wakes a queue at every change, for as long as the queue keeps `watcher` alive.
    pub fn add_watcher(&self, watcher: Weak<dyn Watcher>) {
        self.watchers.add(watcher);
    }

    /// Likewise, once the disk is deleted.
    pub fn add_deletion_watcher(&self, watcher: Weak<dyn Watcher>) {
        self.deletion_watchers.add(watcher);
        if self.is_deleted() {
            self.deletion_watchers.wake();
        }
    }
}
