//! Saving one instant of a disk, in the format that the file's name says.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use indicatif::ProgressBar;

use super::decode::Warn;
use super::draft::Draft;
use super::encode::Encoder;
use super::frames::{borrow_pool, copy_ranges};
use super::qemu_img::{Location, QemuImg, driver, unless_gone};
use super::zones;
use crate::api::{
    self, Connection, DiskOrSnapshot, Format, FrameBytes, Request, SaveHeader, error, parse_choice,
    require,
};

/// Extensions that promise a format which we do not write.
const UNWRITTEN: [&str; 16] = [
    "tar", "ova", "tgz", "txz", "tbz2", "tzst", "zip", "7z", "rar", "lz", "lz4", "lzma", "lzo",
    "dmg", "simg", "qcow",
];

/// A container that is then compressed, as in `disk.qcow2.xz`. With neither it is raw.
#[derive(Debug, Default, PartialEq)]
pub struct Layers {
    pub container: Option<Format>,
    pub compression: Option<Format>,
}

fn format_by_extension(path: &Path) -> api::Result<Option<Format>> {
    let extension = path.extension().unwrap_or_default().to_string_lossy();
    require!(
        !UNWRITTEN.contains(&extension.to_ascii_lowercase().as_str()),
        Unsupported,
        "save cannot write .{extension}; use .raw, .qcow2, .vmdk, .vhd, .vhdx, .vdi, .zst, .gz or .xz, or add `format=raw`"
    );
    Ok(parse_choice(&extension).ok())
}

impl Layers {
    pub fn of(path: &Path, given: Option<Format>) -> api::Result<Layers> {
        let outer = given.map_or_else(|| format_by_extension(path), |given| Ok(Some(given)))?;
        require!(
            !outer.is_some_and(Format::is_archive),
            Unsupported,
            "save cannot write a tar or a zip; save the image, and then pack it"
        );
        let compression = outer.filter(|format| format.is_compression());
        let inner = match (compression, given) {
            (Some(_), None) => format_by_extension(&path.with_extension(""))?,
            (Some(_), Some(_)) => None,
            (None, _) => outer,
        };
        require!(
            !inner.is_some_and(Format::is_compression),
            Unsupported,
            "save compresses once; leave one of the last two extensions out"
        );
        Ok(Layers {
            container: inner.filter(|format| format.is_container()),
            compression,
        })
    }
}

enum Target {
    Draft(Box<Draft>),
    Stdout(File),
}

pub struct Output {
    target: Target,
    layers: Layers,
    /// Of the container, which a VMDK records.
    name: PathBuf,
}

impl Output {
    /// `-` is standard output.
    pub fn new(path: &Path, format: Option<Format>) -> Result<Output> {
        let layers = Layers::of(path, format)?;
        let target = if path == Path::new("-") {
            require!(
                !io::stdout().is_terminal(),
                Invalid,
                "standard output is a terminal; redirect it, or give a file"
            );
            Target::Stdout(io::stdout().as_fd().try_clone_to_owned()?.into())
        } else {
            Target::Draft(Box::new(Draft::new(path)?))
        };
        let name = match layers.compression {
            Some(_) => path.file_stem(),
            None => path.file_name(),
        };
        // A VMDK's descriptor cannot quote anything.
        let is_plain = |name: &&str| {
            *name != "-" && !name.contains(|letter: char| letter == '"' || letter.is_control())
        };
        let name = name.and_then(OsStr::to_str).filter(is_plain);
        Ok(Output {
            target,
            layers,
            name: name.unwrap_or("disk.vmdk").into(),
        })
    }

    fn file(&self) -> &File {
        match &self.target {
            Target::Draft(draft) => &draft.file,
            Target::Stdout(file) => file,
        }
    }

    fn failure(&self) -> String {
        match &self.target {
            Target::Draft(draft) => draft.failure(),
            Target::Stdout(_) => "cannot write to standard output".to_owned(),
        }
    }

    pub fn save(
        self,
        daemon: Connection,
        what: DiskOrSnapshot,
        progress: &ProgressBar,
        warn: Warn,
    ) -> Result<()> {
        let header = match (&self.target, self.layers.container, self.layers.compression) {
            (Target::Draft(draft), None, None) => write_sparse(draft, daemon, what, progress)?,
            (_, None, _) => self.encode_disk(daemon, what, progress)?,
            (Target::Draft(draft), Some(format), None) => {
                self.convert(&draft.file, format, daemon, what, progress)?
            }
            (target, Some(format), _) => {
                // qemu-img has to seek.
                let mut container = match target {
                    Target::Draft(draft) => tempfile::tempfile_in(draft.folder()),
                    Target::Stdout(_) => tempfile::tempfile(),
                }
                .context("cannot make a temporary file")?;
                let header = self.convert(&container, format, daemon, what, progress)?;
                self.encode_file(&mut container, progress)
                    .with_context(|| self.failure())?;
                header
            }
        };
        match self.target {
            Target::Draft(draft) => return zones::commit_with(*draft, header.zones),
            Target::Stdout(_) if header.zones.is_some() => warn(
                "standard output has no room for the write pointers, so they will be guessed; save to a file to keep them",
            ),
            Target::Stdout(_) => {}
        }
        Ok(())
    }

    fn encode_disk(
        &self,
        mut daemon: Connection,
        what: DiskOrSnapshot,
        progress: &ProgressBar,
    ) -> Result<SaveHeader> {
        let header: SaveHeader = daemon.ask(&Request::Save(what))?;
        progress.set_length(header.size);
        let mut encoder = Encoder::new(self.layers.compression, self.file())?;
        let mut write = |offset, bytes: &[u8]| {
            progress.inc(bytes.len() as u64);
            (encoder.skip_to(offset, |reached| progress.set_position(reached)))
                .and_then(|()| encoder.write_all(bytes))
                .with_context(|| self.failure())
        };
        let mut buffer = Vec::new();
        receive(&mut daemon, &header, |offset, bytes| {
            write(offset, read(bytes, &mut buffer)?)
        })?;
        write(header.size, &[])?;
        encoder
            .finish()
            .with_context(|| self.failure())
            .map(|()| header)
    }

    fn encode_file(&self, file: &mut File, progress: &ProgressBar) -> io::Result<()> {
        progress.reset();
        progress.set_length(file.metadata()?.len());
        let mut encoder = Encoder::new(self.layers.compression, self.file())?;
        io::copy(&mut progress.wrap_read(file), &mut encoder)?;
        encoder.finish()
    }

    fn convert(
        &self,
        file: &File,
        format: Format,
        mut daemon: Connection,
        what: DiskOrSnapshot,
        progress: &ProgressBar,
    ) -> Result<SaveHeader> {
        let header: SaveHeader = daemon.ask(&Request::Export(what))?;
        progress.set_length(header.size);
        let source = Location::served_by(&daemon)?;
        let driver = driver(format);
        let mut words = vec!["convert", "-p", "-O", &driver];
        if format == Format::Vhd {
            // Otherwise the disk grows to whole cylinders.
            words.extend(["-o", "force_size=on"]);
        }
        let mut path = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        // VMware wants a VMDK to have the name that it was written under, so qemu-img gets a link of that name.
        let mut folder = (format == Format::Vmdk)
            .then(tempfile::tempdir)
            .transpose()?;
        if let Some(folder) = &folder {
            let link = std::path::absolute(folder.path().join(&self.name))?;
            std::os::unix::fs::symlink(std::mem::replace(&mut path, link), &path)?;
        }
        let mut qemu_img = QemuImg::new(&words, &source, Format::Raw);
        qemu_img.command.arg(path);
        qemu_img.pass(file.as_fd());
        if let Some(said) = qemu_img.follow(progress, || drop(folder.take()))? {
            return Err(unless_gone(&daemon, error!(System, "{said}"))
                .during(self.failure())
                .into());
        }
        // The memory of that instant is back by the time that the command returns.
        daemon.close();
        Ok(header)
    }
}

fn write_sparse(
    draft: &Draft,
    mut daemon: Connection,
    what: DiskOrSnapshot,
    progress: &ProgressBar,
) -> Result<SaveHeader> {
    let direct = Request::SaveFromPool(what.clone());
    let is_direct = direct.needs_protocol() <= daemon.protocol();
    let header: SaveHeader = daemon.ask(&if is_direct {
        direct
    } else {
        Request::Save(what)
    })?;
    draft.set_len(header.size)?;
    progress.set_length(header.used);
    let (pool, mut buffer) = (
        is_direct.then(|| borrow_pool(&daemon)).transpose()?,
        Vec::new(),
    );
    receive(&mut daemon, &header, |offset, bytes| {
        let bytes = read(bytes, &mut buffer)?;
        progress.inc(match &pool {
            Some(pool) => {
                copy_ranges(bytes, pool, &draft.file, offset).with_context(|| draft.failure())?
            }
            None => draft.write(offset, bytes).map(|()| bytes.len() as u64)?,
        });
        Ok(())
    })?;
    Ok(header)
}

fn read<'a>(mut bytes: FrameBytes, buffer: &'a mut Vec<u8>) -> api::Result<&'a [u8]> {
    buffer.resize(bytes.limit() as usize, 0);
    (bytes.read_exact(buffer)).map_err(|_| api::Error::disconnected())?;
    Ok(buffer)
}

/// Calls `write` with each piece that is not a hole, in order. It must read all of the piece.
fn receive(
    daemon: &mut Connection,
    header: &SaveHeader,
    mut write: impl FnMut(u64, FrameBytes) -> Result<()>,
) -> Result<()> {
    while let Some((offset, bytes)) = daemon.begin_frame()? {
        // The daemon keeps the instant until it hears that all of it has been read.
        if offset == header.size {
            daemon.socket().shutdown(Shutdown::Write)?
        } else {
            write(offset, bytes)?
        }
    }
    Ok(())
}
