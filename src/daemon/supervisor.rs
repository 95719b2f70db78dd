//! Which disks exist. The manifests say so, and at start they are reconciled with configfs.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use anyhow::{Context, Result};

use super::entry::Entry;
use super::{Event, spawn};
use crate::config::{DEFAULT_BLOCK_SIZE, Options};
use crate::disk::{Disk, Phase, Record};
use crate::frontend::Pace;
use crate::host::{Process, runtime};
use crate::lio;
use crate::store::{Found, Store};

pub struct Supervisor {
    pub store: Store,
    /// By name.
    pub entries: BTreeMap<String, Entry>,
    /// None in a command that only tidies up after a dead daemon, and serves nothing.
    pub pace: Option<Pace>,
    pub events: Sender<Event>,
    /// TCMU is loaded, and its announcements are followed.
    pub follows_tcmu: bool,
}

/// A disk that has nothing to serve, and says why.
pub fn stand_in(id: String, mut record: Record, reason: String) -> Result<Arc<Disk>> {
    log::error!("{}: not ready: {reason}", record.name);
    record.phase = Phase::Unusable(reason);
    Ok(Disk::new(id, Store::stand_in()?, record))
}

impl Supervisor {
    /// The caller holds the lock.
    pub fn resume(limit: u64, pace: Option<Pace>, events: Sender<Event>) -> Result<Supervisor> {
        runtime::mount_store()?;
        let store = Store::new(Path::new(runtime::STORE), limit);
        let found = store
            .recover::<Record>()
            .with_context(|| format!("cannot read {}", runtime::STORE))?;
        let mut supervisor = Supervisor {
            store,
            entries: BTreeMap::new(),
            pace,
            events,
            follows_tcmu: false,
        };
        for found in found {
            let disk = match found {
                Found::Whole { id, volume, disk } => Disk::new(id, volume, disk),
                Found::Unreadable { id, name, reason } => {
                    let record = Record::new(
                        name.as_ref().unwrap_or(&id),
                        0,
                        DEFAULT_BLOCK_SIZE,
                        Options::default(),
                        Phase::Ready,
                    );
                    stand_in(
                        id,
                        record,
                        format!(
                            "its store cannot be read: {reason}; run the release that wrote it, or delete the disk"
                        ),
                    )?
                }
            };
            supervisor.insert(disk);
        }
        match supervisor.follow_tcmu() {
            Ok(()) => {}
            // Unless TCMU is absent, backstores may exist that we cannot see, and their disks would look orphaned.
            Err(error) if Path::new("/sys/module/target_core_user").exists() => return Err(error),
            Err(error) => log::warn!("{error:#}"),
        }
        if pace.is_some() {
            supervisor.resume_direct_paths(None);
            supervisor.finish_interrupted_work();
        }
        Ok(supervisor)
    }

    fn finish_interrupted_work(&mut self) {
        let marked = lio::backstore::marked();
        for name in self.entries.keys().cloned().collect::<Vec<_>>() {
            let Some(disk) = self.entries.get(&name).map(|entry| entry.disk.clone()) else {
                continue;
            };
            let record = disk.state().record.clone();
            let outcome = match record.owner {
                _ if record.phase == Phase::Making => self.remove(&[name], true),
                Some(owner) if !owner.is_alive() => self.remove_owned(owner),
                _ if record.has_backstore && !marked.contains_key(&disk.id) => {
                    self.lose_backstore(&name)
                }
                Some(owner) => self.watch_owner(owner),
                None if record.phase == Phase::Loading => super::contents::load_in_background(disk),
                None => Ok(()),
            };
            if let Err(error) = outcome {
                log::error!("{}: {error:#}", record.name);
            }
        }
        lio::remove_empty_targets();
        lio::backstore::remove_unfinished();
        self.hand_names_back();
        self.mend_links(None);
    }

    /// A backstore that was made again while no daemon ran has found its name held by the old one's store.
    fn hand_names_back(&mut self) {
        for (name, wanted) in self
            .entries
            .iter()
            .filter_map(|(name, entry)| Some((name.clone(), entry.backstore.clone()?.name)))
            .collect::<Vec<_>>()
        {
            if !self.entries.contains_key(&wanted)
                && let Some(entry) = self.entries.remove(&name)
            {
                log::info!("{name}: now goes by {wanted}");
                entry
                    .disk
                    .change(|state| state.record.name = wanted.clone());
                self.entries.insert(wanted, entry);
            }
        }
    }

    /// A name that no disk has: LIO lets backstores of different HBAs share one.
    pub fn free_name(&self, wanted: &str) -> String {
        let mut names = std::iter::once(wanted.to_owned())
            .chain((2..).map(|number| format!("{wanted}.{number}")));
        names
            .find(|name| !self.entries.contains_key(name))
            .expect("there are endless names")
    }

    /// Returns the name that it goes by.
    pub fn insert(&mut self, disk: Arc<Disk>) -> String {
        let name = self.free_name(&disk.name());
        disk.change(|state| state.record.name = name.clone());
        self.entries.insert(name.clone(), Entry::new(disk));
        name
    }

    pub fn entry(&self, name: &str) -> Result<&Entry> {
        self.entries.get(name).with_context(|| {
            format!("there is no disk named {name:?}; 'tcmu-mem list' shows the disks")
        })
    }

    pub fn entry_mut(&mut self, name: &str) -> Result<&mut Entry> {
        self.entry(name)?;
        Ok(self.entries.get_mut(name).expect("it was just found"))
    }

    pub fn disk(&self, name: &str) -> Result<Arc<Disk>> {
        Ok(self.entry(name)?.disk.clone())
    }

    /// Names may be given to other disks while the supervisor is not held, and ids may not.
    pub fn name_of(&self, id: &str) -> Option<String> {
        self.entries
            .iter()
            .find(|(_, entry)| entry.disk.id == id)
            .map(|(name, _)| name.clone())
    }

    pub fn watch_owner(&self, owner: Process) -> Result<()> {
        let events = self.events.clone();
        spawn("owner", move || {
            owner.wait_for_exit();
            let _ = events.send(Event::OwnerGone(owner));
        })
    }

    pub fn stop_queues(&mut self) {
        self.entries
            .values_mut()
            .for_each(|entry| entry.worker = None);
    }
}
