//! Removing disks: their paths, their backstores and their stores, in that order.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::Result;

use super::folders;
use crate::api::{DiskOrSnapshot, Error, PathState, refuse, require};
use crate::daemon::state::context::Daemon;
use crate::daemon::state::entry::Entry;
use crate::daemon::state::events::Event;
use crate::host::lio::{self, Export};
use crate::host::{self, Process, Usage};

/// Longer than any command waits for udev.
const LOCK_TIMEOUT: Duration = Duration::from_secs(120);

pub fn delete(
    daemon: &Daemon,
    what: &DiskOrSnapshot,
    (id, client): (Option<&str>, Option<Process>),
    force: bool,
) -> Result<()> {
    // A backstore of targetcli's may have an '@' in its name.
    let entry = match (daemon.registry.get_if(&what.to_string(), id), &what.tag) {
        (Err(_), Some(tag)) => {
            return Ok(daemon.registry.disk(&what.name)?.delete_snapshot(tag)?);
        }
        (entry, _) => entry?,
    };
    if force {
        let _suspension = entry.disk.suspend_faults();
        require!(
            entry.lock_within(LOCK_TIMEOUT).is_some() || entry.disk.is_deleted(),
            InUse,
            "another command on {:?} is stuck in the kernel; resume the suspended or blocked device that is on the disk, and try again",
            entry.disk.name()
        );
        let was_there = remove_those_left(daemon, std::slice::from_ref(&entry))?;
        return was_there
            .then_some(())
            .ok_or_else(|| Error::deleted(&entry.disk.name()).into());
    }
    let _lock = entry.lock()?;
    let all = Export::all();
    refuse_if_reached(&entry, &all)?;
    folders::unmount_for(
        &entry,
        client,
        ", or add `force`",
        Usage::beside_mounts,
        || refuse_for(&entry, Usage::now().any(&entry.devices(&all))),
    )?;
    remove(daemon, &[&entry], &all, false)
}

/// Whatever rests on these disks alone is unmounted and dismantled first.
pub fn remove_by_force(daemon: &Daemon, entries: &[Arc<Entry>]) -> Result<()> {
    remove_those_left(daemon, entries).map(drop)
}

/// Returns false if other commands have removed them all.
fn remove_those_left(daemon: &Daemon, entries: &[Arc<Entry>]) -> Result<bool> {
    // Whoever has a disk's lock may be waiting for a request that its rules hold.
    let _suspensions: Vec<_> = entries
        .iter()
        .map(|entry| entry.disk.suspend_faults())
        .collect();
    let mut entries: Vec<&Entry> = entries.iter().map(|entry| &**entry).collect();
    entries.sort_by_key(|entry| &entry.disk.id);
    let (entries, _locks): (Vec<_>, Vec<_>) = entries
        .into_iter()
        .filter_map(|entry| Some((entry, entry.lock().ok()?)))
        .collect();
    if entries.is_empty() {
        Ok(false)
    } else {
        remove(daemon, &entries, &Export::all(), true).map(|()| true)
    }
}

/// By what has no device on this machine.
fn refuse_if_reached(entry: &Entry, all: &[Export]) -> Result<()> {
    let remote = || {
        let initiator = entry.exports(all).iter().find_map(Export::initiator)?;
        Some(format!("the initiator {initiator:?} is logged in"))
    };
    let client = || {
        entry
            .known_direct_paths()
            .iter()
            .find_map(|path| path.user())
    };
    refuse_for(entry, remote().or_else(client))
}

fn refuse_for(entry: &Entry, user: Option<String>) -> Result<()> {
    if let Some(user) = user {
        refuse!(
            InUse,
            "{:?} is in use: {user}; end that first, or add `force`",
            entry.disk.name()
        );
    }
    Ok(())
}

/// The caller has their locks.
fn remove(daemon: &Daemon, entries: &[&Entry], all: &[Export], force: bool) -> Result<()> {
    let devices: Vec<_> = entries
        .iter()
        .flat_map(|entry| entry.devices(all))
        .collect();
    // They go with this process from here on, so that after a kill the next daemon finishes the job.
    let (us, mut unserved, mut earlier) = (Process::current(), Vec::new(), Vec::new());
    for entry in entries {
        entry.removing.store(true, SeqCst);
        for ring in entry.rings() {
            let folder = ring.backstore.folder();
            lio::alua::end_transition(&folder, PathState::Optimized);
            if !ring.is_served() {
                all.iter()
                    .filter(|export| export.backstore == folder)
                    .for_each(Export::take_offline);
                unserved.push(ring.backstore);
            }
        }
        // An unmount or an unplug would wait for requests that the rules hold.
        earlier.push((
            entry,
            entry.disk.metadata().owner,
            entry.disk.suspend_faults(),
        ));
        entry.disk.edit_regardless(|metadata| metadata.owner = us);
    }
    let removed = while_failing_commands(&unserved, || {
        if force {
            host::release(&devices);
        }
        host::access::revoke(&devices);
        // A daemon of the first release may have made one under another name.
        host::Link::remove_those_to(&devices);
        host::leaving_no_array(&devices, || {
            entries
                .iter()
                .map(|entry| remove_released(daemon, entry, all))
                .fold(Ok(()), Result::and)
        })
    });
    for (entry, owner, _) in earlier
        .iter()
        .filter(|(entry, ..)| !entry.disk.is_deleted())
    {
        entry.removing.store(false, SeqCst);
        entry
            .disk
            .edit_regardless(|metadata| metadata.owner = *owner);
        // A deletion is ignored while the disk is being removed.
        daemon.events.send(Event::BackstoreGone);
    }
    removed
}

/// Nobody answers the ring of a backstore without a worker, and every step of its removal waits for that.
pub fn while_failing_commands<T>(backstores: &[uio::Backstore], work: impl FnOnce() -> T) -> T {
    if backstores.is_empty() {
        return work();
    }
    let (working, done) = channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            loop {
                backstores
                    .iter()
                    .filter(|backstore| backstore.exists())
                    .for_each(|backstore| drop(backstore.fail_commands()));
                if done.recv_timeout(Duration::from_millis(50)) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
            }
        });
        let outcome = work();
        drop(working);
        outcome
    })
}

fn remove_released(daemon: &Daemon, entry: &Entry, all: &[Export]) -> Result<()> {
    entry.mend_link(Vec::new);
    entry
        .known_direct_paths()
        .iter()
        .rev()
        .try_for_each(|path| entry.remove_direct_path(path))?;
    entry.exports(all).iter().try_for_each(Export::remove)?;
    let served = entry
        .backstores()
        .into_iter()
        .filter(uio::Backstore::exists);
    let mut folders: Vec<_> = served.map(|backstore| backstore.folder()).collect();
    // A kill may have left a backstore that is labelled but was never enabled.
    if folders.is_empty() || entry.disk.config().options.device.has_backstore_per_path() {
        folders.extend(lio::backstore::labelled_with(&entry.disk.id));
    }
    folders
        .iter()
        .try_for_each(|folder| lio::backstore::delete(folder))?;
    erase(daemon, entry)
}

fn erase(daemon: &Daemon, entry: &Entry) -> Result<()> {
    entry.drop_rings(|_| true);
    host::nodes::refresh();
    folders::remove(entry);
    daemon.storage.erase(&entry.disk)?;
    daemon.registry.remove(entry);
    entry.owner_watch.lock().take();
    log::info!("{}: removed", entry.disk.name());
    Ok(())
}

/// Someone else has deleted a backstore of the disk's. The disk goes too, unless it is persistent or another
/// backstore, ublk or NBD still leads to it. The caller has its lock.
pub fn lose_backstore(daemon: &Daemon, entry: &Entry) -> Result<()> {
    // A second look could drop the last ring too, and nothing would then remove the disk.
    let (left, deleted): (Vec<_>, Vec<_>) = entry
        .backstores()
        .into_iter()
        .partition(uio::Backstore::exists);
    if !left.is_empty() {
        entry.drop_rings(|backstore| deleted.contains(backstore));
        entry.mend_link(Export::all);
        return Ok(());
    }
    if entry.direct_paths().is_empty()
        && !(entry.disk.config().options.persist && entry.disk.is_on_file())
    {
        entry.mend_link(Vec::new);
        return erase(daemon, entry);
    }
    entry.drop_rings(|_| true);
    entry.mend_link(Vec::new);
    Ok(entry.disk.edit(|metadata| metadata.has_backstore = false)?)
}
