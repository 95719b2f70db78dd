//! Removing the kernel objects that no daemon serves, whichever instance has made them.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::Result;
use uio::Backstore;

use super::context::Daemon;
use super::events::spawn;
use super::removal::while_failing_commands;
use crate::api::{Error, Options, Origin};
use crate::host::lio::{self, Export};
use crate::host::{self, Link, file_name};
use crate::transport::tcmu::timeout_of;
use crate::transport::{self, Abandoned};

/// An object that is being made, or whose daemon is restarting, is unserved for less than this.
const SECOND_LOOK: Duration = Duration::from_secs(3);

enum Leftover {
    /// It is enabled unless a kill has cut its creation short.
    Backstore(PathBuf, Option<Backstore>),
    Device(Box<dyn Abandoned>),
    Target(PathBuf),
    Hba(PathBuf),
    Link(PathBuf),
}

impl Leftover {
    fn all() -> Vec<Leftover> {
        let enabled = lio::backstore::enabled();
        let backstores = lio::backstore::all_of_ours()
            .into_iter()
            .filter_map(|folder| {
                let backstore = enabled
                    .iter()
                    .find(|backstore| backstore.folder() == folder)
                    .cloned();
                backstore
                    .as_ref()
                    .is_none_or(lio::backstore::is_unserved)
                    .then_some(Leftover::Backstore(folder, backstore))
            });
        let devices = transport::marked_devices()
            .into_iter()
            .filter(|device| device.is_unserved());
        backstores
            .chain(devices.map(Leftover::Device))
            .chain(lio::empty_targets().into_iter().map(Leftover::Target))
            .chain(lio::backstore::empty_hbas().into_iter().map(Leftover::Hba))
            .chain(Link::dangling().into_iter().map(Leftover::Link))
            .collect()
    }

    fn name(&self) -> String {
        match self {
            Leftover::Backstore(folder, _) => format!("backstore {}", file_name(folder)),
            Leftover::Device(device) => format!("device {}", device.device().path()),
            Leftover::Target(folder) => format!("target {}", file_name(folder)),
            Leftover::Hba(folder) => format!("HBA {}", file_name(folder)),
            Leftover::Link(path) => format!("link {}", path.display()),
        }
    }

    fn remove(&self) -> Result<()> {
        match self {
            Leftover::Backstore(folder, backstore) => {
                remove_backstore(folder, backstore.as_slice())
            }
            Leftover::Device(device) => {
                // Its I/O has to fail before anything on it can be unmounted.
                let mounts = host::Usage::now();
                let points: Vec<_> = mounts
                    .mount_points(&device.device().stack())
                    .into_iter()
                    .map(Path::to_owned)
                    .collect();
                Link::remove_those_to(&[device.device()]);
                device.remove()?;
                points.iter().for_each(|point| {
                    log::warn!("{point:?} is still mounted, and fails all I/O; unmount it")
                });
                Ok(())
            }
            Leftover::Target(folder) => lio::remove_if_ours_and_empty(folder),
            Leftover::Hba(folder) => Ok(std::fs::remove_dir(folder)?),
            Leftover::Link(path) => Ok(std::fs::remove_file(path)?),
        }
    }
}

fn remove_backstore(folder: &Path, enabled: &[Backstore]) -> Result<()> {
    let mut exports = Export::all();
    exports.retain(|export| export.backstore == folder);
    let devices: Vec<_> = exports.iter().filter_map(Export::device).collect();
    exports.iter().for_each(Export::take_offline);
    Link::remove_those_to(&devices);
    while_failing_commands(enabled, || {
        host::release(&devices);
        exports.iter().try_for_each(Export::remove)?;
        lio::backstore::delete(folder)
    })
}

/// Calls `report` with the name of each, once it is gone or with `dry_run` at once.
pub fn prune(dry_run: bool, report: &mut dyn FnMut(String) -> Result<()>) -> Result<()> {
    if !nix::unistd::geteuid().is_root() {
        return Err(Error::needs_root().into());
    }
    let first: Vec<_> = Leftover::all().iter().map(Leftover::name).collect();
    if first.is_empty() {
        return Ok(());
    }
    std::thread::sleep(SECOND_LOOK);
    let mut outcome = Ok(());
    for leftover in Leftover::all()
        .iter()
        .filter(|leftover| first.contains(&leftover.name()))
    {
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
            let is_ours = |mark: host::Mark| daemon.registry.with_id(&mark.id).is_some();
            Options::from_cfgstring(&backstore.config)
                .is_ok_and(|options| options.origin == Some(Origin::Run))
                && lio::backstore::mark_of(&backstore.folder()).is_some_and(|mark| !is_ours(mark))
        };
        let (mut watched, since) = (lio::backstore::enabled(), Instant::now());
        watched.retain(is_another_runs);
        loop {
            watched
                .retain(|backstore| backstore.exists() && lio::backstore::is_unserved(backstore));
            for backstore in watched.extract_if(.., |backstore| {
                since.elapsed() > timeout_of(backstore).max(SECOND_LOOK)
            }) {
                match remove_backstore(&backstore.folder(), std::slice::from_ref(&backstore)) {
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
