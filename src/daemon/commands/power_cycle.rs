//! A power cut and the boot after it: cut, unmount, power on, mount.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::data;
use crate::api::{Connection, Cut, PowerCycle, refuse, require};
use crate::daemon::disks::folders::{mount_again, take_steps};
use crate::daemon::state::entry::Entry;
use crate::engine::Disk;
use crate::host::lio::Export;
use crate::host::{Process, Step, Usage};

fn check(entry: &Entry, kill: bool, client: Process) -> Result<()> {
    entry.disk.state().check_power_cut()?;
    if entry.disk.metadata().mount.is_some() {
        return take_steps(entry, client, &[Step::Check { kill }]);
    }
    let devices = entry.local_devices(&Export::all());
    if let Some(user) = Usage::now()
        .mounted(&devices)
        .or_else(|| Usage::built_on(&devices))
    {
        refuse!(
            InUse,
            "{:?} has no folder of its own, and {user}; use 'tcmu-mem power-cut', take that down, and 'tcmu-mem power-on'",
            entry.disk.name()
        );
    }
    Ok(())
}

pub fn power_cycle(
    connection: &mut Connection,
    entries: Vec<Arc<Entry>>,
    how: PowerCycle,
    client: Process,
) -> Result<()> {
    let by_id: BTreeMap<_, _> = entries
        .iter()
        .map(|entry| (&entry.disk.id, entry))
        .collect();
    require!(
        by_id.len() == entries.len(),
        Invalid,
        "a disk is named twice; name each once"
    );
    let _locks = by_id
        .values()
        .map(|entry| entry.lock())
        .collect::<Result<Vec<_>, _>>()?;
    entries
        .iter()
        .try_for_each(|entry| check(entry, how.kill, client))?;
    let disks: Vec<&Disk> = entries.iter().map(|entry| &*entry.disk).collect();
    Disk::cut_power_together(
        &disks,
        Cut {
            keep: how.keep,
            seed: how.seed,
            after: None,
        },
    )?;
    for entry in &entries {
        let stays_off = || {
            format!(
                "{:?} has lost its power and stays off, until 'tcmu-mem power-cycle' is run again",
                entry.disk.name()
            )
        };
        take_steps(entry, client, &[Step::Unmount { kill: how.kill }]).with_context(stays_off)?;
    }
    // One that does not mount must not keep the others from it.
    let restart = |entry: &Arc<Entry>| {
        data::restore_power(connection, entry)?;
        mount_again(entry, client, "is kept as the cut left it")
    };
    entries.iter().map(restart).fold(Ok(()), Result::and)
}
