//! Removing the kernel objects that no daemon serves, whichever instance has made them.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::Result;
use uio::Backstore;

use super::removal::while_failing_commands;
use crate::api::{Error, Options, Origin};
use crate::daemon::state::context::{Daemon, is_root};
use crate::daemon::state::events::spawn;
use crate::host::lio::{self, Export};
use crate::host::{self, Link, file_name};
use crate::transport::tcmu::timeout_of;
use crate::transport::{Abandoned, DRIVERS};

/// An object that is being made, or whose daemon is restarting, is unserved for less than this.
const SECOND_LOOK: Duration = Duration::from_secs(3);

enum Leftover {
    Backstore(Backstore),
    /// A kill has come before it was enabled.
    Unfinished(PathBuf, Option<host::Label>),
    Device(Box<dyn Abandoned>),
    Target(PathBuf),
    Hba(PathBuf),
    Link(PathBuf),
}

impl Leftover {
    fn all() -> Vec<Leftover> {
        let unfinished = lio::backstore::labelled().map(|(_, folder)| {
            let label = lio::backstore::label_of(&folder);
            Leftover::Unfinished(folder, label)
        });
        let backstores = lio::backstore::enabled()
            .into_iter()
            .map(Leftover::Backstore);
        backstores
            .chain(unfinished)
            .chain(
                DRIVERS
                    .iter()
                    .flat_map(|driver| driver.labelled_devices())
                    .map(Leftover::Device),
            )
            .chain(lio::empty_targets().into_iter().map(Leftover::Target))
            .chain(lio::backstore::empty_hbas().into_iter().map(Leftover::Hba))
            .chain(Link::dangling().into_iter().map(Leftover::Link))
            .filter(Leftover::is_unused)
            .collect()
    }

    /// Whether this very object, and not a later one of its name, is there and serves nobody.
    fn is_unused(&self) -> bool {
        match self {
            Leftover::Backstore(backstore) => {
                backstore.exists() && lio::backstore::is_unserved(backstore)
            }
            Leftover::Unfinished(folder, label) => {
                host::read_attribute(folder.join("enable")).as_deref() == Some("0")
                    && lio::backstore::label_of(folder) == *label
            }
            Leftover::Device(device) => device.is_unserved(),
            Leftover::Target(folder) => lio::empty_targets().contains(folder),
            Leftover::Hba(folder) => lio::backstore::empty_hbas().contains(folder),
            Leftover::Link(path) => Link::dangling().contains(path),
        }
    }

    fn name(&self) -> String {
        match self {
            Leftover::Backstore(backstore) => format!("backstore {}", backstore.name),
            Leftover::Unfinished(folder, _) => format!("backstore {}", file_name(folder)),
            Leftover::Device(device) => format!("device {}", device.device().path()),
            Leftover::Target(folder) => format!("target {}", file_name(folder)),
            Leftover::Hba(folder) => format!("HBA {}", file_name(folder)),
            Leftover::Link(path) => format!("link {}", path.display()),
        }
    }

    fn remove(&self) -> Result<()> {
        match self {
            Leftover::Backstore(backstore) => remove_backstore(backstore),
            Leftover::Unfinished(folder, _) => lio::backstore::delete(folder),
            Leftover::Device(device) => {
                let devices = [device.device()];
                Link::remove_those_to(&devices);
                host::access::revoke(&devices);
                device.remove()
            }
            Leftover::Target(folder) => lio::remove_if_ours_and_empty(folder),
            Leftover::Hba(folder) => Ok(std::fs::remove_dir(folder)?),
            Leftover::Link(path) => Ok(std::fs::remove_file(path)?),
        }
    }
}

fn remove_backstore(backstore: &Backstore) -> Result<()> {
    let folder = backstore.folder();
    let mut exports = Export::all();
    exports.retain(|export| export.backstore == folder);
    let devices: Vec<_> = exports.iter().filter_map(Export::device).collect();
    exports.iter().for_each(Export::take_offline);
    Link::remove_those_to(&devices);
    while_failing_commands(std::slice::from_ref(backstore), || {
        host::release(&devices);
        host::access::revoke(&devices);
        host::leaving_no_array(&devices, || exports.iter().try_for_each(Export::remove))?;
        lio::backstore::delete(&folder)
    })
}

/// Calls `report` with the name of each, once it is gone or with `dry_run` at once.
pub fn prune(dry_run: bool, report: &mut dyn FnMut(String) -> Result<()>) -> Result<()> {
    if !is_root() {
        return Err(Error::needs_root().into());
    }
    let first = Leftover::all();
    if first.is_empty() {
        return Ok(());
    }
    std::thread::sleep(SECOND_LOOK);
    let mut outcome = Ok(());
    // Each is looked at just before its turn, since a daemon may come back meanwhile.
    for leftover in first.iter().filter(|leftover| leftover.is_unused()) {
        match if dry_run { Ok(()) } else { leftover.remove() } {
            Ok(()) => report(leftover.name())?,
            Err(error) => {
                outcome = outcome.and(Err(
                    error.context(format!("cannot remove the {}", leftover.name()))
                ))
            }
        }
    }
    outcome
}

/// Nobody can prove another instance dead. But the disk of a `run` is thrown away in any case, and is of
/// no more use to its job once that has waited out the disk's timeout.
pub fn reclaim_in_background(daemon: &Arc<Daemon>) {
    if !daemon.tcmu.lock().followed || daemon.reclaiming.swap(true, SeqCst) {
        return;
    }
    let daemon = daemon.clone();
    let started = spawn("reclaim", move || {
        let is_another_runs = |backstore: &Backstore| {
            let is_ours = |label: host::Label| daemon.registry.with_id(&label.id).is_some();
            Options::from_cfgstring(&backstore.config)
                .is_ok_and(|options| options.origin == Some(Origin::Run))
                && lio::backstore::label_of(&backstore.folder())
                    .is_some_and(|label| !is_ours(label))
        };
        let (mut watched, since) = (lio::backstore::enabled(), Instant::now());
        watched.retain(is_another_runs);
        loop {
            watched
                .retain(|backstore| backstore.exists() && lio::backstore::is_unserved(backstore));
            for backstore in watched.extract_if(.., |backstore| {
                since.elapsed() > timeout_of(backstore).max(SECOND_LOOK)
            }) {
                match remove_backstore(&backstore) {
                    Ok(()) => log::warn!(
                        "removed {}, the disk of a 'run' whose daemon is gone",
                        backstore.name
                    ),
                    Err(error) => log::error!("{}: {error:#}", backstore.name),
                }
            }
            if watched.is_empty() {
                return daemon.reclaiming.store(false, SeqCst);
            }
            std::thread::sleep(Duration::from_secs(1));
        }
    });
    started.unwrap_or_else(|error| log::warn!("{error:#}"));
}
