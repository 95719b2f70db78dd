//! Copying a recording disk's log, and sending it to and from a client.

use anyhow::Result;

use crate::api::{Connection, Frame, LogKind, LogRequest, error, refuse};
use crate::daemon::state::context::Daemon;
use crate::engine::Disk;
use crate::image::PIECE;

fn export(connection: &mut Connection, disk: &Disk, with_base: bool) -> Result<()> {
    let recording = disk.recording()?;
    connection.reply(Ok(()))?;
    let (base, mut buffer, mut offset) = (&recording.base, vec![0; PIECE], 0);
    while with_base && offset < base.size {
        let mut extent = base.extent(offset, base.size - offset);
        if extent.mapped {
            extent = base.data_extent(offset, extent.len.min(PIECE as u64));
        }
        if extent.mapped {
            let bytes = &mut buffer[..extent.len as usize];
            base.read(offset, bytes);
            connection.send_frame(Frame::Bytes(offset, bytes))?;
        }
        offset += extent.len;
    }
    connection.send_frame(Frame::End(0))?;
    for number in 1..=recording.len {
        let entry = recording
            .entry(number)
            .ok_or_else(|| error!(System, "the log is damaged"))?;
        for offset in entry
            .bytes()
            .step_by(PIECE)
            .filter(|_| entry.kind == LogKind::Write)
        {
            let bytes = &mut buffer[..PIECE.min((entry.bytes().end - offset) as usize)];
            recording.read(&entry, offset, bytes);
            connection.send_frame(Frame::Bytes(offset, bytes))?;
        }
    }
    Ok(connection.send_frame(Frame::End(0))?)
}

fn import(connection: &mut Connection, disk: &Disk, entries: &[(LogKind, u64, u64)]) -> Result<()> {
    connection.reply(Ok(()))?;
    while let Frame::Bytes(offset, bytes) = connection.receive_frame()? {
        disk.import_bytes(offset, bytes)?;
    }
    disk.restart_log()?;
    for &(kind, offset, length) in entries {
        let mut done = 0;
        while kind == LogKind::Write && done < length {
            match connection.receive_frame()? {
                Frame::Bytes(at, bytes)
                    if at.checked_sub(offset) == Some(done)
                        && bytes.len() as u64 <= length - done =>
                {
                    disk.import_bytes(at, bytes)?;
                    done += bytes.len() as u64;
                }
                _ => refuse!(Invalid, "a write's bytes are missing from the log"),
            }
        }
        disk.import_entry(kind, offset, length)?;
    }
    match connection.receive_frame()? {
        Frame::End(_) => Ok(connection.reply(Ok(()))?),
        _ => refuse!(Invalid, "the log has bytes of no write"),
    }
}

/// Replies unless it fails.
pub fn serve(daemon: &Daemon, connection: &mut Connection, request: LogRequest) -> Result<()> {
    let disk = |name: &str| daemon.registry.disk(name);
    match request {
        LogRequest::Details { name } => Ok(connection.reply(Ok(disk(&name)?.log_details()?))?),
        LogRequest::Copy { source, name } => {
            disk(&source)?.copy_log_to(&*disk(&name)?)?;
            Ok(connection.reply(Ok(()))?)
        }
        LogRequest::Export { name, with_base } => export(connection, &*disk(&name)?, with_base),
        LogRequest::Import { name, entries } => import(connection, &*disk(&name)?, &entries),
    }
}
