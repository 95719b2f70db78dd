//! A recording as a file: a line with its format, a line of JSON with its disks, and then one zstd frame.
//!
//! The frame has the runs as a line of JSON. Then, for each run and each disk, it has the bytes that the disk began
//! with if the run is the first, and the bytes of its writes. Each list is of pieces with a little-endian offset of
//! 64 bits and a length of 32, and ends with an empty piece.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use byteorder::{LittleEndian, ReadBytesExt, WriteBytesExt};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::recording::{Plan, Recording};
use super::runs::make_logs;
use super::spec::CrashSpec;
use crate::api::{
    Connection, DiskReport, Frame, LogRequest, Point, Request, error, refuse, require,
};
use crate::host::Filesystem;

const MAGIC: &str = "tcmu-mem recording ";
const FORMAT: u32 = 1;
const MOST_HEADER_BYTES: u64 = 1 << 16;
const MOST_PIECE_BYTES: u32 = 16 << 20;

/// What is needed to make disks like those of a recording. It holds nothing that is run or passed to `mount`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Header {
    pub disks: u16,
    pub size: u64,
    pub block_size: u32,
    pub physical: u32,
    pub fs: Filesystem,
    /// Only to tell the user what to give again.
    pub mount_options: Option<String>,
    pub has_own_mount: bool,
}

fn damaged(path: &Path, cause: impl std::fmt::Display) -> anyhow::Error {
    error!(
        Invalid,
        "the recording {path:?} is damaged ({cause}); copy or record it again"
    )
    .into()
}

fn read_line(input: &mut impl BufRead, most: u64) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    input.take(most).read_until(b'\n', &mut line)?;
    line.pop()
        .filter(|&last| last == b'\n')
        .ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(line)
}

fn open(path: &Path) -> Result<(Header, BufReader<File>)> {
    let file = File::open(path).map_err(|error| crate::api::Error::of_file(&error));
    let mut input = BufReader::new(file.with_context(|| format!("cannot read {path:?}"))?);
    let first = read_line(&mut input, 100).unwrap_or_default();
    let first = String::from_utf8_lossy(&first);
    let Some((format, digest)) = first
        .strip_prefix(MAGIC)
        .map(|rest| rest.split_once(' ').unwrap_or((rest, "")))
    else {
        refuse!(
            Invalid,
            "{path:?} is not a recording of a crash test; give a file that one has saved"
        );
    };
    let format: u32 = format
        .parse()
        .map_err(|_| damaged(path, "its format is no number"))?;
    require!(
        format == FORMAT,
        Unsupported,
        "the recording {path:?} has format {format}, and this release reads only {FORMAT}; check it with a newer tcmu-mem"
    );
    let line = read_line(&mut input, MOST_HEADER_BYTES).map_err(|error| damaged(path, error))?;
    if digest != format!("{:016x}", XxHash3_64::oneshot(&line)) {
        return Err(damaged(path, "its header does not match its checksum"));
    }
    Ok((
        serde_json::from_slice(&line).map_err(|error| damaged(path, error))?,
        input,
    ))
}

impl Header {
    pub fn read(path: &Path) -> Result<Header> {
        Ok(open(path)?.0)
    }
}

fn write_pieces(from: &mut Connection, out: &mut impl Write) -> Result<()> {
    while let Frame::Bytes(offset, bytes) = from.receive_frame()? {
        out.write_u64::<LittleEndian>(offset)?;
        out.write_u32::<LittleEndian>(bytes.len() as u32)?;
        out.write_all(bytes)?;
    }
    Ok(out.write_all(&[0; 12])?)
}

/// The file appears whole or not at all.
pub fn save(spec: &CrashSpec, recording: &Recording, path: &Path) -> Result<()> {
    let disks: Vec<DiskReport> = spec.client.ask(&Request::List)?;
    let disk = disks
        .iter()
        .find(|disk| disk.name == spec.disks[0].name)
        .context("the disk is gone")?;
    let header = serde_json::to_string(&Header {
        disks: spec.disks.len() as u16,
        size: disk.size,
        block_size: disk.block_size,
        physical: disk.physical,
        fs: spec.fs,
        mount_options: spec.mount_options.clone(),
        has_own_mount: spec.mount.is_some(),
    })?;
    let mut draft = draft_of(path)?;
    writeln!(
        draft,
        "{MAGIC}{FORMAT} {:016x}\n{header}",
        XxHash3_64::oneshot(header.as_bytes())
    )?;
    let mut encoder = zstd::Encoder::new(&mut draft, 0)?;
    encoder.include_checksum(true)?;
    let mut out = BufWriter::new(encoder);
    serde_json::to_writer(&mut out, recording)?;
    writeln!(out)?;
    for (index, run) in recording.runs.iter().enumerate() {
        for name in run.logs.iter().cloned() {
            let mut daemon = spec.client.connect()?;
            daemon.ask::<()>(&Request::OfLog(LogRequest::Export {
                name,
                with_base: index == 0,
            }))?;
            write_pieces(&mut daemon, &mut out)?;
            write_pieces(&mut daemon, &mut out)?;
        }
    }
    out.into_inner()
        .map_err(|error| error.into_error())?
        .finish()?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    Ok(())
}

/// Also serves to refuse a path before the test, and not after it.
pub fn draft_of(path: &Path) -> Result<tempfile::NamedTempFile> {
    use std::os::unix::fs::PermissionsExt;
    let context = || format!("cannot write {path:?}");
    ensure!(
        path.metadata().map_or(true, |file| file.is_file()),
        "{}: it is not a regular file",
        context()
    );
    let folder = std::path::absolute(path)
        .ok()
        .and_then(|path| Some(path.parent()?.to_owned()));
    let mut builder = tempfile::Builder::new();
    let builder = builder
        .prefix(".tcmu-mem-")
        .permissions(PermissionsExt::from_mode(0o666));
    builder
        .tempfile_in(folder.with_context(context)?)
        .with_context(context)
}

/// The outer error is the file's, and the inner one the daemon's.
fn send_pieces(input: &mut impl Read, to: &mut Connection) -> Result<crate::api::Result<()>> {
    let mut bytes = Vec::new();
    loop {
        let (offset, len) = (
            input.read_u64::<LittleEndian>()?,
            input.read_u32::<LittleEndian>()?,
        );
        ensure!(len <= MOST_PIECE_BYTES, "a piece is too long");
        bytes.resize(len as usize, 0);
        input.read_exact(&mut bytes)?;
        let sent = to.send_frame(if len == 0 {
            Frame::End(0)
        } else {
            Frame::Bytes(offset, &bytes)
        });
        if len == 0 || sent.is_err() {
            return Ok(sent);
        }
    }
}

/// The spec's disks are empty, and like those of the header.
pub fn load(spec: &CrashSpec, path: &Path) -> Result<Recording> {
    // The checksum is at the end, and nothing is to be believed before it has been.
    let (_, input) = open(path)?;
    zstd::stream::copy_decode(input, io::sink()).map_err(|error| damaged(path, error))?;

    let (header, input) = open(path)?;
    let mut input = BufReader::new(zstd::Decoder::with_buffer(input)?);
    let line = read_line(&mut input, u64::MAX).map_err(|error| damaged(path, error))?;
    let mut recording: Recording =
        serde_json::from_slice(&line).map_err(|error| damaged(path, error))?;
    drop(line);
    if !recording.is_consistent(spec.disks.len(), header.size) {
        return Err(damaged(path, "its logs contradict themselves"));
    }
    for index in 0..recording.runs.len() {
        recording.runs[index].logs = make_logs(spec, index)?;
        let run = &recording.runs[index];
        let (parent, point) = match &run.plan {
            Plan::Recovery { of, .. } => (&recording.runs[of.run], of.point.clone()),
            _ => (&recording.runs[0], Point::default()),
        };
        for (disk, name) in run.logs.iter().cloned().enumerate() {
            if index > 0 {
                let (source, point) = (
                    parent.logs[disk].clone(),
                    parent.timeline.on_disk(&point, disk),
                );
                spec.client.ask::<String>(&Request::Replay {
                    source,
                    name: name.clone(),
                    point,
                })?;
            }
            let logged = run
                .timeline
                .entries
                .iter()
                .filter(|entry| entry.disk == disk && entry.logged_as.is_some());
            let entries = logged
                .map(|entry| (entry.kind, entry.offset, entry.length))
                .collect();
            let mut daemon = spec.client.connect()?;
            daemon.ask::<()>(&Request::OfLog(LogRequest::Import { name, entries }))?;
            for _ in ["base", "writes"] {
                // A daemon that stops reading has said why.
                if send_pieces(&mut input, &mut daemon)
                    .map_err(|error| damaged(path, error))?
                    .is_err()
                {
                    break;
                }
            }
            daemon
                .receive_reply::<()>()
                .map_err(|error| anyhow!(error).context(format!("cannot load {path:?}")))?;
        }
    }
    Ok(recording)
}
