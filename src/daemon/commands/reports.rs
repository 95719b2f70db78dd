//! What `list`, `stats` and `doctor` are told. None of it waits for a disk's I/O, or holds that up.

use std::sync::atomic::Ordering::SeqCst;

use crate::api::{
    Cache, DeviceOptions, Difference, DiskOrSnapshot, DiskReport, Result, StatsReport, Status,
};
use crate::daemon::disks::adoption;
use crate::daemon::state::context::Daemon;
use crate::daemon::state::entry::Entry;
use crate::engine::Phase;
use crate::host::lio::Export;
use crate::transport::tcmu::{identity, shown_serial};

pub fn report(entry: &Entry, all: &[Export]) -> DiskReport {
    let (disk, paths) = (&entry.disk, entry.paths(all));
    let metadata = disk.metadata();
    let (config, options) = (&metadata.config, &metadata.config.options);
    let identity = identity(config, entry.backstore().as_ref());
    let serial = shown_serial(config, &identity);
    let own = disk.own_bytes(None);
    let used = disk.state().used_bytes();
    let log_bytes = disk.state().log_bytes();
    let link = entry.link();
    let ring_problem = entry.rings().iter().find_map(|ring| ring.problem());
    let (state, problem) = match &metadata.phase {
        Phase::Failed(reason) => ("not-ready", Some(reason.clone())),
        _ if entry.is_being_made.load(SeqCst) => ("loading", ring_problem),
        _ if ring_problem.is_some() && entry.direct_paths().is_empty() => {
            ("not-ready", ring_problem)
        }
        Phase::Creating | Phase::Loading => ("loading", ring_problem),
        Phase::Ready if metadata.tray.ejected => ("ejected", ring_problem),
        Phase::Ready => ("ready", ring_problem),
        Phase::Off => ("off", ring_problem),
    };
    DiskReport {
        name: config.name.clone(),
        size: config.size,
        used,
        own: own.min(used),
        shared: used.saturating_sub(own),
        limit: options.limit,
        device: paths.first().map(|path| path.device.clone()),
        link: link
            .target()
            .map(|_| link.path.to_string_lossy().into_owned()),
        mount: metadata.mount.as_ref().map(|mount| mount.point.clone()),
        fs: metadata.mount.as_ref().map(|mount| mount.fs),
        paths,
        state: state.to_owned(),
        problem,
        block_size: config.block_size,
        physical: config.physical_block_size(),
        wwid: identity
            .naa()
            .iter()
            .fold("3".to_owned(), |text, byte| format!("{text}{byte:02x}")),
        serial,
        vendor: identity.vendor,
        product: identity.product,
        read_only: options.is_read_only(),
        rotational: options.rotational,
        allow_erase: options.allow_erase,
        cache: if options.is_volatile() {
            Cache::Volatile
        } else {
            Cache::None
        },
        log_bytes,
        persist: options.persist,
        options: DeviceOptions {
            removable: options.device.is_removable(),
            device_type: Some(options.device.device_type.unwrap_or_default()),
            revision: Some(identity.revision),
            ..options.device.clone()
        },
        locked: metadata.tray.locked,
        throttle: options.throttle.words(),
        faults: disk.report_faults().len(),
        snapshots: disk.report_snapshots(),
    }
}

pub fn list(daemon: &Daemon) -> Vec<DiskReport> {
    // What targetcli did a moment ago should show, although its announcement may still be on the way.
    adoption::catch_up(daemon);
    let all = Export::all();
    daemon
        .registry
        .all()
        .iter()
        .map(|entry| report(entry, &all))
        .collect()
}

pub fn stats(daemon: &Daemon, name: Option<&str>) -> Result<Vec<StatsReport>> {
    let entries = match name {
        Some(name) => vec![daemon.registry.get(name)?],
        None => daemon.registry.all(),
    };
    let stats = entries.iter().map(|entry| {
        let config = entry.disk.config();
        let used = entry.disk.state().used_bytes();
        StatsReport {
            totals: entry.disk.stats.totals(config.block_size),
            throttle: config.options.throttle.words(),
            over_limit: entry.disk.state().over_limit(),
            name: config.name,
            size: config.size,
            used,
        }
    });
    Ok(stats.collect())
}

pub fn diff(
    daemon: &Daemon,
    one: &DiskOrSnapshot,
    other: &DiskOrSnapshot,
) -> Result<Vec<Difference>> {
    let freeze = |what: &DiskOrSnapshot| {
        daemon
            .registry
            .disk(&what.name)?
            .freeze(what.tag.as_deref())
    };
    let ranges = freeze(one)?.differing_ranges(&freeze(other)?).into_iter();
    Ok(ranges
        .map(|bytes| Difference {
            offset: bytes.start,
            length: bytes.end - bytes.start,
        })
        .collect())
}

pub fn status(daemon: &Daemon) -> Status {
    Status {
        pid: std::process::id(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        disks: daemon.registry.count(),
        used: daemon.storage.used_bytes(),
        limit: daemon.storage.limit_bytes(),
        bus_problem: daemon.bus_problem.lock().clone(),
    }
}
