//! Requests that replace a disk's bytes, send them, or watch them.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use scsi::Attention;

use crate::api::{Connection, Frame, LoadStep, SaveHeader, TraceHeader, pack_trace, refuse};
use crate::daemon::disks::folders;
use crate::daemon::disks::loading::serve_hidden;
use crate::daemon::disks::stale::{self, Reach};
use crate::daemon::state::entry::Entry;
use crate::engine::{Contents, Disk, Frozen, Phase, Trace, new_id};
use crate::host::lio::Export;
use crate::host::{BlockDevice, Process, Usage};
use crate::image::{
    PIECE, can_send_from_file, lend_pool, looks_raw, send_from_file, send_ranges, widen,
};
use crate::transport::tcmu::{identity, shown_serial};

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
    client
        .filter(|_| entry.disk.state().outage().is_none())
        .map_or(Ok(()), |client| {
            folders::mount_again(entry, client, "is rolled back")
        })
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
    client.map_or(Ok(()), |client| {
        folders::mount_again(entry, client, "has its power back")
    })
}

/// The caller has the disk's lock.
pub(super) fn restore_power(connection: &mut Connection, entry: &Arc<Entry>) -> Result<()> {
    replace_bytes(connection, entry, Attention::PowerOn, || {
        entry.disk.power_on()
    })
}

/// Warns of what an image of this instant cannot hold.
fn save_header(connection: &mut Connection, disk: &Disk, instant: &Frozen) -> SaveHeader {
    let (config, zones) = (disk.config(), disk.zones_at(instant));
    if zones.is_some() && connection.protocol() < LoadStep::FIRST_PROTOCOL_WITH_ZONES {
        connection
            .warn("this older command saves no write pointers; use the daemon's own".to_owned());
    }
    let block_size = config.block_size;
    if block_size != config.options.device.default_block_size() && !instant.has_gpt(block_size) {
        connection.warn(format!("an image with no GPT does not say its block size; load it with `block-size={block_size}`"));
    }
    SaveHeader {
        size: instant.size,
        used: instant.used_bytes(),
        zones,
    }
}

pub fn save(
    connection: &mut Connection,
    disk: Arc<Disk>,
    tag: Option<&str>,
    lends_pool: bool,
) -> Result<()> {
    let frozen = disk.freeze(tag)?;
    let (header, size) = (save_header(connection, &disk, &frozen), frozen.size);
    drop(disk);
    if !looks_raw(size, |offset, bytes| frozen.read(offset, bytes)) {
        let warning = "the disk holds an archive or an image, which a load would unpack or refuse; \
            load the raw file with `format=raw`, or save as .qcow2";
        connection.warn(warning.to_owned());
    }
    connection.reply(Ok(header))?;
    widen(connection);
    if lends_pool {
        lend_pool(connection, frozen.pool_file())?;
    }
    let (mut buffer, from_file) = (vec![0; PIECE], can_send_from_file(connection.protocol()));
    let (mut offset, piece) = (0, if lends_pool { 16 * PIECE } else { PIECE });
    while offset < size {
        let near = frozen.data_extent(offset, (size - offset).min(piece as u64));
        if near.mapped && lends_pool {
            send_ranges(
                connection,
                offset,
                &frozen.locate(offset, near.len as usize),
            )?;
        } else if near.mapped && from_file {
            send_from_file(
                connection,
                offset,
                frozen.pool_file(),
                &frozen.locate(offset, near.len as usize),
            )?;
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
    let frozen = disk.freeze(tag)?;
    let header = save_header(connection, &disk, &frozen);
    let hidden = disk.hidden_clone(new_id(), &frozen)?;
    drop((disk, frozen));
    let _client = serve_hidden(connection, header, &hidden)?;
    io::copy(&mut connection.socket(), &mut io::sink())?;
    Ok(())
}

pub fn trace(connection: &mut Connection, entry: &Entry, duration: Duration) -> Result<()> {
    let (disk, config) = (&entry.disk, entry.disk.config());
    let header = TraceHeader {
        serial: shown_serial(&config, &identity(&config, entry.backstore().as_ref())),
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
