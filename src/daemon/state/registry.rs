//! The disks by name. Its lock is held for a look-up, and never across I/O or a wait for the kernel.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::entry::Entry;
use crate::api::limits::MAX_DISKS;
use crate::api::{Error, Result, require};
use crate::engine::Disk;

#[derive(Default)]
pub struct Registry(Mutex<Entries>);

type Entries = BTreeMap<String, Arc<Entry>>;

fn check_room(entries: &Entries) -> Result<()> {
    require!(
        entries.len() < MAX_DISKS,
        Limit,
        "there are {MAX_DISKS} disks, which is the most; delete one first"
    );
    Ok(())
}

fn check_new(entries: &Entries, name: &str) -> Result<()> {
    require!(
        !entries.contains_key(name),
        AlreadyExists,
        "a disk named {name:?} already exists; delete it or choose another name"
    );
    check_room(entries)
}

impl Registry {
    pub fn get(&self, name: &str) -> Result<Arc<Entry>> {
        self.0
            .lock()
            .get(name)
            .cloned()
            .ok_or_else(|| Error::no_such_disk(name))
    }

    /// With an id, only if the name has not passed to another disk.
    pub fn get_if(&self, name: &str, id: Option<&str>) -> Result<Arc<Entry>> {
        let entry = self.get(name)?;
        id.is_none_or(|id| id == entry.disk.id)
            .then_some(entry)
            .ok_or_else(|| Error::deleted(name))
    }

    pub fn disk(&self, name: &str) -> Result<Arc<Disk>> {
        Ok(self.get(name)?.finished()?.disk.clone())
    }

    /// A name may pass to another disk, and an id may not.
    pub fn with_id(&self, id: &str) -> Option<Arc<Entry>> {
        self.0
            .lock()
            .values()
            .find(|entry| entry.disk.id == id)
            .cloned()
    }

    /// In the order of their names.
    pub fn all(&self) -> Vec<Arc<Entry>> {
        self.0.lock().values().cloned().collect()
    }

    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    pub fn check_room(&self) -> Result<()> {
        check_room(&self.0.lock())
    }

    pub fn check_new(&self, name: &str) -> Result<()> {
        check_new(&self.0.lock(), name)
    }

    /// Refuses a name that is taken.
    pub fn add(&self, entry: &Arc<Entry>) -> Result<()> {
        let name = entry.disk.name();
        let mut entries = self.0.lock();
        check_new(&entries, &name)?;
        entries.insert(name, entry.clone());
        Ok(())
    }

    /// Adds a number to a name that is taken: LIO lets backstores of different HBAs share one.
    pub fn add_as(&self, entry: &Arc<Entry>, wanted: &str) {
        let mut names = std::iter::once(wanted.to_owned())
            .chain((2..).map(|number| format!("{wanted}.{number}")));
        let mut entries = self.0.lock();
        entries.retain(|_, known| !Arc::ptr_eq(known, entry));
        let name = names
            .find(|name| !entries.contains_key(name))
            .expect("there are endless names");
        entries.insert(name.clone(), entry.clone());
        drop(entries);
        if entry.disk.name() != name {
            entry
                .disk
                .edit_regardless(|metadata| metadata.config.name = name);
        }
    }

    pub fn remove(&self, entry: &Entry) {
        self.0
            .lock()
            .retain(|_, known| !std::ptr::eq(&**known, entry));
    }
}
