//! Removing disks: their paths, their backstores and their stores, in that order.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Result, bail};

use super::supervisor::Supervisor;
use crate::control::Moment;
use crate::frontend::Path;
use crate::host::runtime::Lock;
use crate::host::{self, Link, Process, Usage};
use crate::lio::{self, Export};

impl Supervisor {
    fn refuse_if_in_use(&self, name: &str, all: &[Export]) -> Result<()> {
        let (entry, usage) = (self.entry(name)?, Usage::now());
        let local = entry
            .devices(all)
            .iter()
            .find_map(|device| usage.any(device));
        let remote = || {
            entry
                .exports(all)
                .iter()
                .find_map(Export::initiator)
                .map(|initiator| format!("the initiator {initiator:?} is logged in"))
        };
        match local
            .or_else(remote)
            .or_else(|| entry.direct_paths().find_map(Path::user))
        {
            Some(user) => bail!("{name:?} is in use: {user}; end that first, or add --force"),
            None => Ok(()),
        }
    }

    /// With `force`, whatever rests on these disks alone is unmounted and dismantled first.
    pub fn remove(&mut self, names: &[String], force: bool) -> Result<()> {
        let all = Export::all();
        let mut devices = Vec::new();
        for name in names {
            if !force {
                self.refuse_if_in_use(name, &all)?;
            }
            let entry = self.entry(name)?;
            devices.extend(entry.devices(&all));
            if entry.worker.is_none() {
                entry.exports(&all).iter().for_each(Export::take_offline);
            }
            // An unmount or an unplug would wait for commands that the rules hold.
            entry.disk.drop_held_commands();
            entry.disk.change(|state| state.record.faults.clear(None));
        }
        // They go with this process from here on, so that after a kill the next daemon finishes the job.
        let us = Process::with_pid(std::process::id() as i32);
        self.change_owner(names, None, us);
        let removed = self.while_failing_unserved_commands(names, |supervisor| {
            if force {
                host::release(&devices);
            }
            names
                .iter()
                .map(|name| supervisor.remove_released(name, &all))
                .fold(Ok(()), Result::and)
        });
        self.change_owner(names, us, None);
        removed
    }

    fn change_owner(&self, names: &[String], from: Option<Process>, to: Option<Process>) {
        for entry in names.iter().filter_map(|name| self.entries.get(name)) {
            entry.disk.change(|state| {
                if state.record.owner == from && state.volume.is_on_file() {
                    // A full tmpfs must not keep a disk from being deleted.
                    let _ = state.edit(|record| {
                        record.owner = to;
                        Ok(())
                    });
                }
            });
        }
    }

    /// Nobody answers the ring of a backstore without a worker, and every step of its removal waits for that.
    fn while_failing_unserved_commands(
        &mut self,
        names: &[String],
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let entries = names.iter().filter_map(|name| self.entries.get(name));
        let unserved = entries.filter(|entry| {
            entry
                .worker
                .as_ref()
                .is_none_or(|worker| worker.has_ended())
        });
        let backstores: Vec<_> = unserved
            .filter_map(|entry| entry.backstore.clone())
            .collect();
        if backstores.is_empty() {
            return work(self);
        }
        let (working, done) = channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                loop {
                    backstores
                        .iter()
                        .filter(|backstore| backstore.exists())
                        .for_each(|backstore| drop(backstore.fail_commands()));
                    if done.recv_timeout(Duration::from_millis(50))
                        != Err(RecvTimeoutError::Timeout)
                    {
                        return;
                    }
                }
            });
            let outcome = work(self);
            drop(working);
            outcome
        })
    }

    fn remove_released(&mut self, name: &str, all: &[Export]) -> Result<()> {
        let entry = self.entry_mut(name)?;
        Link(name.to_owned()).point_at(&[]);
        while let Some(path) = entry.direct.last_mut() {
            path.remove()?;
            entry.direct.pop();
        }
        entry.exports(all).iter().try_for_each(Export::remove)?;
        // A kill may have left a backstore that is marked but was never enabled.
        let folder = entry
            .backstore
            .as_ref()
            .filter(|backstore| backstore.exists())
            .map(uio::Backstore::folder);
        if let Some(folder) = folder.or_else(|| lio::backstore::marked().remove(&entry.disk.id)) {
            lio::backstore::delete(&folder)?;
        }
        self.erase(name)
    }

    fn erase(&mut self, name: &str) -> Result<()> {
        let entry = self.entry_mut(name)?;
        (entry.worker, entry.backstore) = (None, None);
        let disk = entry.disk.clone();
        let stood_in = !disk.state().volume.is_on_file();
        disk.erase()?;
        if stood_in {
            self.store.remove_unreadable(&disk.id)?;
        }
        self.entries.remove(name);
        log::info!("{name}: removed");
        Ok(())
    }

    /// Someone else has deleted the disk's backstore. The disk goes too, unless ublk or NBD still leads to it.
    pub fn lose_backstore(&mut self, name: &str) -> Result<()> {
        let entry = self.entry_mut(name)?;
        if entry.direct_paths().next().is_none() {
            Link(name.to_owned()).point_at(&[]);
            return self.erase(name);
        }
        (entry.worker, entry.backstore) = (None, None);
        entry.disk.edit(|record| {
            record.has_backstore = false;
            Ok(())
        })
    }

    pub fn delete(&mut self, what: &Moment, force: bool) -> Result<()> {
        // A backstore of targetcli's may have an '@' in its name.
        match &what.tag {
            Some(tag) if !self.entries.contains_key(&what.to_string()) => {
                self.disk(&what.name)?.delete_snapshot(tag)
            }
            _ => self.remove(&[what.to_string()], force),
        }
    }

    pub fn remove_owned(&mut self, owner: Process) -> Result<()> {
        let owned = self
            .entries
            .iter()
            .filter(|(_, entry)| entry.disk.state().record.owner == Some(owner));
        let names: Vec<_> = owned.map(|(name, _)| name.clone()).collect();
        if names.is_empty() {
            Ok(())
        } else {
            self.remove(&names, true)
        }
    }

    pub fn remove_by_id(&mut self, id: &str) {
        if let Some(name) = self.name_of(id)
            && let Err(error) = self.remove(std::slice::from_ref(&name), true)
        {
            log::error!("{name}: cannot remove it: {error:#}");
        }
    }
}

/// Acts in the place of a dead daemon, without serving the other disks. None if a daemon has come up.
pub fn delete_without_daemon(what: &Moment) -> Result<Option<()>> {
    let Some(lock) = Lock::take()? else {
        return Ok(None);
    };
    let deleted = Supervisor::resume(u64::MAX / 2, None, channel().0).and_then(|mut supervisor| {
        // Nothing but a server ends the I/O of a ublk device, which an unmount waits for.
        supervisor.resume_direct_paths(Some(&what.to_string()));
        supervisor.delete(what, true)
    });
    lock.tidy_up();
    deleted.map(Some)
}
