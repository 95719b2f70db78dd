//! Requests that replace a disk's bytes, send them, or watch them.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use scsi::Attention;

use crate::api::{Connection, Frame, SaveHeader, TraceHeader, pack_trace, refuse};
use crate::daemon::disks::folders;
use crate::daemon::disks::loading::serve_hidden;
use crate::daemon::disks::stale::{self, Reach};
use crate::daemon::state::entry::Entry;
use crate::engine::{Disk, Frozen, Phase, Trace, new_id};
use crate::host::lio::Export;
use crate::host::{BlockDevice, Process, Step, Usage};
use crate::image::{PIECE, can_send_from_file, send_from_file, widen};
use crate::transport::tcmu::identity;

const TRACE_INTERVAL: Duration = Duration::from_millis(50);

/// Replaces a disk's bytes such that no page cache keeps the old ones or writes them back.
fn replace_bytes(
    connection: &mut Connection,
    entry: &Arc<Entry>,
    attention: Attention,
    replace: impl FnOnce() -> crate::api::Result<()>,
) -> Result<()> {
    let devices = stale::reach_of(entry);
    // While the power was off nothing could be cached, and a disk that is all one folder has no partitions to look
    // for. That look, with udev's after it, would be most of a power cycle's time.
    let metadata = entry.disk.metadata();
    let kind = &metadata.config.options.device;
    let is_one_folder = attention == Attention::PowerOn
        && metadata.mount.is_some()
        && kind.zoned.is_none()
        && !kind.is_removable();
    let is_stale = |(device, reach): &&(BlockDevice, Reach)| {
        !is_one_folder || *reach != Reach::Everything || !device.partitions().is_empty()
    };
    entry.disk.while_draining(|| {
        for (device, reach) in &devices {
            // What a path that is away has cached is lost, as it would be to any writeback.
            BlockDevice::drop_page_caches(device.stack()).or_else(|error| {
                if *reach == Reach::Everything {
                    Err(error)
                } else {
                    Ok(())
                }
            })?;
        }
        anyhow::Ok(stale::commit(
            entry,
            devices
                .iter()
                .filter(is_stale)
                .map(|(device, _)| device.clone()),
            replace,
        )?)
    })?;
    stale::tell(entry, Some(attention), &mut |warning| {
        connection.warn(warning)
    });
    Ok(())
}

pub fn rollback(
    connection: &mut Connection,
    entry: &Arc<Entry>,
    tag: &str,
    client: Option<Process>,
) -> Result<()> {
    let _lock = entry.lock()?;
    let snapshot = entry.disk.check_rollback(tag)?;
    folders::unmount_for(entry, client, "", Usage::built_on, || {
        roll_back_unmounted(connection, entry, snapshot)
    })?;
    if entry.disk.metadata().mount.is_some() && entry.disk.state().outage().is_some() {
        connection.warn(
            "the disk is off, so its folder is not mounted until 'tcmu-mem power-on'".to_owned(),
        );
    }
    let mounted = client
        .filter(|_| entry.disk.state().outage().is_none())
        .map(|client| folders::take_steps(entry, client, &[Step::Mount]));
    mounted
        .transpose()
        .map(drop)
        .context("the disk is rolled back, but its filesystem does not mount")
}

fn roll_back_unmounted(
    connection: &mut Connection,
    entry: &Arc<Entry>,
    snapshot: Frozen,
) -> Result<()> {
    let (disk, devices) = (&entry.disk, entry.local_devices(&Export::all()));
    let (usage, name) = (Usage::now(), disk.name());
    if let Some(user) = usage.mounted(&devices) {
        refuse!(InUse, "cannot roll {name:?} back: {user}; unmount it first");
    }
    if let Some(user) = Usage::built_on(&devices) {
        refuse!(
            InUse,
            "cannot roll {name:?} back: {user}, which would keep what it has read; deactivate that first"
        );
    }
    replace_bytes(connection, entry, Attention::MediumChanged, || {
        disk.rollback(snapshot)
    })
}

pub fn power_on(
    connection: &mut Connection,
    entry: &Arc<Entry>,
    force: bool,
    client: Option<Process>,
) -> Result<()> {
    let disk = &entry.disk;
    if !disk.disarm()? {
        return Ok(());
    }
    let _lock = entry.lock()?;
    // Another command may have come first.
    if disk.metadata().phase != Phase::Off {
        return Ok(());
    }
    let devices = entry.local_devices(&Export::all());
    if !force && let Some(user) = Usage::now().mounted(&devices) {
        refuse!(
            InUse,
            "{:?} stays off: {user}, and would write what it remembers from before the cut; unmount it first, or add `force`",
            disk.name()
        );
    }
    restore_power(connection, entry)?;
    let mounted = client.map(|client| folders::take_steps(entry, client, &[Step::Mount]));
    mounted
        .transpose()
        .map(drop)
        .context("the power is on, but the disk's filesystem does not mount")
}

/// The caller has the disk's lock.
pub(super) fn restore_power(connection: &mut Connection, entry: &Arc<Entry>) -> Result<()> {
    replace_bytes(connection, entry, Attention::PowerOn, || {
        entry.disk.power_on()
    })
}

fn warn_of_zones(connection: &mut Connection, disk: &Disk) {
    if disk.config().options.device.zoned.is_some() {
        connection.warn("an image holds no write pointers, so a zone that ends in zeros will come back with a lower one; a snapshot or a clone keeps them".to_owned());
    }
}

pub fn save(connection: &mut Connection, disk: Arc<Disk>, tag: Option<&str>) -> Result<()> {
    warn_of_zones(connection, &disk);
    let frozen = disk.freeze(tag)?;
    drop(disk);
    let size = frozen.size;
    connection.reply(Ok(SaveHeader {
        size,
        used: frozen.used_bytes(),
    }))?;
    widen(connection);
    let (mut buffer, from_file) = (vec![0; PIECE], can_send_from_file(connection.protocol()));
    let mut offset = 0;
    while offset < size {
        let near = frozen.data_extent(offset, (size - offset).min(PIECE as u64));
        if near.mapped && from_file {
            let (pool, ranges) = frozen.locate(offset, near.len as usize);
            send_from_file(connection, offset, pool, &ranges)?;
        } else if near.mapped {
            let bytes = &mut buffer[..near.len as usize];
            frozen.read(offset, bytes);
            connection.send_frame(Frame::Bytes(offset, bytes))?;
        }
        offset += near.len;
        if !near.mapped && offset < size && !frozen.extent(offset, 1).mapped {
            offset += frozen.extent(offset, size - offset).len;
        }
    }
    if from_file {
        // The socket refers to the pages until the client has read them, which it says by closing its half.
        connection.send_frame(Frame::Bytes(size, &[]))?;
        io::copy(&mut connection.socket(), &mut io::sink())?;
    }
    // The memory is back by the time that the command returns.
    frozen.release();
    Ok(connection.send_frame(Frame::End(size))?)
}

/// Serves one instant until the client hangs up.
pub fn export(connection: &mut Connection, disk: Arc<Disk>, tag: Option<&str>) -> Result<()> {
    warn_of_zones(connection, &disk);
    let frozen = disk.freeze(tag)?;
    let header = SaveHeader {
        size: frozen.size,
        used: frozen.used_bytes(),
    };
    let hidden = disk.hidden_clone(new_id(), &frozen)?;
    drop((disk, frozen));
    let _client = serve_hidden(connection, header, &hidden)?;
    io::copy(&mut connection.socket(), &mut io::sink())?;
    Ok(())
}

pub fn trace(connection: &mut Connection, entry: &Entry, duration: Duration) -> Result<()> {
    let (disk, config) = (&entry.disk, entry.disk.config());
    let header = TraceHeader {
        serial: identity(&config, entry.backstore().as_ref()).serial,
        throttle: config.options.throttle.words(),
        name: config.name,
        size: config.size,
        block_size: config.block_size,
    };
    let (trace, end) = (Arc::new(Trace::begin()), Instant::now() + duration);
    let send = |connection: &mut Connection| {
        let (commands, dropped) = trace.take();
        connection
            .send_frame(Frame::Bytes(dropped, &pack_trace(&commands)))
            .map(|()| dropped)
    };
    disk.while_tracing(&trace, || {
        connection.reply(Ok(&header))?;
        while let Some(left) = end
            .checked_duration_since(Instant::now())
            .filter(|_| disk.is_on_file())
        {
            std::thread::sleep(left.min(TRACE_INTERVAL));
            send(connection)?;
        }
        anyhow::Ok(())
    })??;
    let dropped = send(connection)?;
    Ok(connection.send_frame(Frame::End(dropped))?)
}
