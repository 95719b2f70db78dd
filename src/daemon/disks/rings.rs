//! Serving a disk's backstore, and making or removing one of our own.

use std::sync::Arc;

use anyhow::Result;
use uio::{Backstore, Device};

use crate::api::require;
use crate::daemon::state::context::Daemon;
use crate::daemon::state::entry::{Entry, Ring};
use crate::host::lio::{self, backstore::NewBackstore};
use crate::transport::tcmu::{Pace, Worker};

/// Fails while another daemon serves it.
pub fn open(backstore: &Backstore) -> Result<Device> {
    crate::host::nodes::provide(&format!("uio{}", backstore.minor))?;
    Ok(Device::open(backstore)?)
}

fn start_worker(
    daemon: &Daemon,
    entry: &Entry,
    backstore: &Backstore,
    opened: Option<Device>,
    pace: Pace,
) -> Result<Worker> {
    if !entry.disk.state().metadata().has_backstore {
        entry.disk.edit(|metadata| metadata.has_backstore = true)?;
    }
    // Its deletion then waits for no handler's answer, and aborts reach us.
    backstore.write("attrib/nl_reply_supported", "-1")?;
    backstore.write("attrib/tmr_notification", "1")?;
    if let Err(error) = lio::make_reservation_folders() {
        log::warn!("{error:#}");
    }
    let (events, device) = (
        daemon.events.clone(),
        opened.map_or_else(|| open(backstore), Ok)?,
    );
    let backstore = backstore.clone();
    Worker::start(entry.disk.clone(), device, pace, move || {
        events.send_when_gone(backstore)
    })
}

/// The caller holds `daemon.tcmu`. The backstore is the disk's even if it cannot be served.
pub fn serve(
    daemon: &Daemon,
    entry: &Entry,
    backstore: Backstore,
    opened: Option<Device>,
) -> Result<()> {
    let (worker, outcome) = match daemon
        .pace
        .map(|pace| start_worker(daemon, entry, &backstore, opened, pace))
    {
        None => (Err("no daemon runs".to_owned()), Ok(())),
        Some(Ok(worker)) => (Ok(Arc::new(worker)), Ok(())),
        Some(Err(error)) => (Err(format!("{error:#}")), Err(error)),
    };
    entry.add_ring(Ring { backstore, worker });
    outcome
}

/// Gives a disk a backstore. TCMU is loaded.
pub fn create(daemon: &Daemon, entry: &Entry, port: u16, serial: &str) -> Result<Backstore> {
    let config = entry.disk.config();
    let name = &lio::alua::port_name(&config.name, port);
    let _tcmu = daemon.tcmu.lock();
    require!(
        !lio::backstore::is_taken(&daemon.labels.backstore_name(name)),
        AlreadyExists,
        "another backstore is named {name:?}; delete it with targetcli first"
    );
    let backstore = lio::backstore::create(
        &daemon.labels,
        &NewBackstore {
            name,
            id: &entry.disk.id,
            cfgstring: &config.options.to_cfgstring()?,
            size: config.size,
            block_size: config.block_size,
            timeout_seconds: config.timeout_seconds,
            serial,
        },
    )?;
    serve(daemon, entry, backstore.clone(), None).map(|()| backstore)
}

/// Undoes `create` for all but the backstores in `kept`, and keeps the disk. They have no export.
pub fn delete_all_but(daemon: &Daemon, entry: &Entry, kept: &[Backstore]) -> Result<()> {
    let _tcmu = daemon.tcmu.lock();
    let mut made = entry.backstores();
    made.retain(|backstore| !kept.contains(backstore));
    if kept.is_empty() && !made.is_empty() {
        // First, or after a kill the next daemon would take the disk for one that was deleted with its backstore.
        entry.disk.edit(|metadata| metadata.has_backstore = false)?;
    }
    entry.drop_rings(|backstore| made.contains(backstore));
    made.iter()
        .try_for_each(|backstore| lio::backstore::delete(&backstore.folder()))
}
