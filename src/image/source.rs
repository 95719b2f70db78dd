//! An image to load: a file, a block device or a pipe, in any format.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use indicatif::ProgressBar;
use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

use super::archive::Chooser;
use super::container::{Container, serve};
use super::decode::{Explained, Warn};
use super::frames::{can_send_from_file, send_from_file, widen};
use super::qemu_img::Location;
use super::recognise::{Content, ISO_DESCRIPTOR, VHD_FOOTER_LEN, recognise_both_ends, short_iso};
use super::runs::{PAGE_SIZE, PIECE, for_each_run};
use super::stream::{Stream, read_head};
use super::{tar, zip, zones};
use crate::api::{
    Connection, Error, Format, Frame, ImageOptions, LoadStep, SavedZones, mismatch, refuse, require,
};

enum Bytes {
    /// Raw and seekable, so its holes need not be read.
    Sparse {
        file: File,
        len: u64,
    },
    Container(Container, PathBuf),
    Zip(File),
    Stream(Stream<'static>),
}

pub struct Image {
    bytes: Bytes,
    /// For messages.
    name: String,
    /// Whether opening its path again gives the same bytes.
    pub can_be_reopened: bool,
    options: ImageOptions,
    zones: Option<SavedZones>,
    progress: ProgressBar,
    warn: Warn,
}

fn unreadable(name: &str, error: &io::Error) -> Error {
    Error::of_file(error).during(format!("cannot read the image {name}"))
}

/// With its length, if it can seek.
fn open_file(path: &Path, name: &str) -> Result<(File, Option<u64>)> {
    let file = match path == Path::new("-") {
        true => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        false => File::open(path),
    };
    let mut file = file
        .map_err(|error| Error::of_file(&error).during(format!("cannot open the image {name}")))?;
    let kind = file.metadata()?.file_type();
    require!(
        !kind.is_dir(),
        Invalid,
        "the image {name} is a folder; give a disk image"
    );
    require!(
        !file.is_terminal(),
        Invalid,
        "the image {name} is a terminal; pipe an image in, or give a file"
    );
    require!(
        !kind.is_char_device(),
        Invalid,
        "the image {name} is a character device, which may never end; pipe it through 'head -c SIZE'"
    );
    if !(kind.is_file() || kind.is_block_device()) || file.stream_position()? != 0 {
        return Ok((file, None));
    }
    let len = file.seek(SeekFrom::End(0))?;
    file.rewind()?;
    Ok((file, Some(len)))
}

fn recognise_file(mut file: &File, len: u64) -> io::Result<Content> {
    let (head, mut footer) = (read_head(&mut file)?, [0; VHD_FOOTER_LEN]);
    file.rewind()?;
    if let Some(offset) = len.checked_sub(VHD_FOOTER_LEN as u64) {
        file.read_exact_at(&mut footer, offset)?;
    }
    Ok(recognise_both_ends(&head, &footer, len))
}

impl Image {
    /// `-` is standard input.
    pub fn open(
        path: &Path,
        options: ImageOptions,
        progress: ProgressBar,
        warn: Warn,
    ) -> Result<Image> {
        let from_stdin = path == Path::new("-");
        let name = match from_stdin {
            true => "standard input".to_owned(),
            false => format!("{path:?}"),
        };
        let (file, len) = open_file(path, &name)?;
        // A device's name may be another disk's after a reboot.
        let can_be_reopened = !from_stdin && file.metadata()?.is_file();
        let allow_backing = options.allow_backing;
        let recognised = |len| {
            let content = recognise_file(&file, len).map_err(|error| unreadable(&name, &error))?;
            content.format(&name, &options)
        };
        let format = len.map(recognised).transpose()?;
        len.inspect(|&len| progress.set_length(len));
        let bytes = match format.zip(len) {
            Some((Format::Raw, len)) => {
                let mut descriptor = vec![0; ISO_DESCRIPTOR.len()];
                let read = file.read_exact_at(&mut descriptor, ISO_DESCRIPTOR.start as u64);
                read.ok()
                    .and_then(|()| short_iso(&descriptor, len, &name))
                    .inspect(|warning| warn(warning));
                Bytes::Sparse { file, len }
            }
            Some((Format::Zip, _)) => Bytes::Zip(file),
            Some((format, len)) if format.is_container() && !from_stdin => {
                let path = std::path::absolute(path)?;
                let locate = || Ok(Location::File(path.clone()));
                let container = Container::inspect(&name, format, len, allow_backing, locate)?;
                Bytes::Container(container, path)
            }
            _ => {
                let own_name = name.clone();
                let word = move |error: &io::Error| unreadable(&own_name, error);
                let bytes = Box::new(Explained(progress.wrap_read(file), word));
                Bytes::Stream(Stream::open(bytes, &name, &options, warn)?)
            }
        };
        let is_archive = matches!(&bytes, Bytes::Zip(_))
            || matches!(&bytes, Bytes::Stream(stream) if stream.format.is_archive());
        require!(
            is_archive || options.member.is_none(),
            Invalid,
            "{name} is not a tar, an OVA or a zip; leave `member` out"
        );
        let zones = can_be_reopened
            .then(|| {
                zones::read(path)
                    .inspect_err(|warning| warn(warning))
                    .ok()?
            })
            .flatten();
        Ok(Image {
            bytes,
            name,
            can_be_reopened,
            options,
            zones,
            progress,
            warn,
        })
    }

    /// The disk's length, if it is known without reading the image.
    pub fn known_len(&self) -> Option<u64> {
        match &self.bytes {
            Bytes::Sparse { len, .. } => Some(*len),
            Bytes::Container(container, _) => Some(container.size),
            Bytes::Zip(_) | Bytes::Stream(_) => None,
        }
    }

    /// Sends the image's frames to a daemon that speaks this protocol.
    pub fn send(self, daemon: &mut Connection, protocol: u32) -> Result<()> {
        widen(daemon);
        let mut sender = Sender {
            daemon,
            protocol,
            allow_backing: self.options.allow_backing,
            progress: &self.progress,
        };
        match self.zones {
            Some(zones) if protocol >= LoadStep::FIRST_PROTOCOL_WITH_ZONES => sender
                .daemon
                .send_frame(Frame::Step(LoadStep::Zones(zones)))?,
            Some(_) => {
                (self.warn)("the daemon is too old to take the image's write pointers; restart it")
            }
            None => {}
        }
        let (inner, member) = (
            ImageOptions {
                format: None,
                ..self.options.clone()
            },
            self.options.member.as_deref(),
        );
        let mut load = |bytes: Box<dyn Read + '_>, name: &str| {
            sender.stream(Stream::open(bytes, name, &inner, self.warn)?)
        };
        let len = match self.bytes {
            Bytes::Sparse { file, len } => {
                sender
                    .sparse(&file, len)
                    .map_err(|error| match error.downcast_ref() {
                        Some(error) => unreadable(&self.name, error).into(),
                        None => error,
                    })?
            }
            Bytes::Container(container, path) => {
                sender.require_steps()?;
                container.convert(&Location::File(path), sender.daemon, &self.progress)?
            }
            Bytes::Zip(file) => zip::load(
                self.progress.wrap_read(file),
                Chooser::new(&self.name, member, self.warn, &mut load),
            )?,
            Bytes::Stream(Stream {
                bytes,
                format: Format::Zip,
                name,
                ..
            }) => zip::load(
                zip::spool(bytes)?,
                Chooser::new(&name, member, self.warn, &mut load),
            )?,
            Bytes::Stream(Stream {
                bytes,
                format: Format::Tar,
                name,
                ..
            }) => tar::load(bytes, Chooser::new(&name, member, self.warn, &mut load))?,
            Bytes::Stream(stream) => sender.stream(stream)?,
        };
        self.progress.finish_and_clear();
        Ok(daemon.send_frame(Frame::End(len))?)
    }
}

/// Each method returns the disk's length, and leaves the last frame to its caller.
struct Sender<'a> {
    daemon: &'a mut Connection,
    protocol: u32,
    allow_backing: bool,
    progress: &'a ProgressBar,
}

impl Sender<'_> {
    fn require_steps(&self) -> Result<(), Error> {
        match self.protocol >= LoadStep::FIRST_PROTOCOL {
            true => Ok(()),
            false => Err(mismatch("the daemon is too old for this format")),
        }
    }

    fn frame(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        Ok(self.daemon.send_frame(Frame::Bytes(offset, bytes))?)
    }

    /// Where the file's bytes are not read here, their zeros go too.
    fn sparse(&mut self, file: &File, len: u64) -> Result<u64> {
        let mut buffer = Vec::new();
        for piece in pieces_with_data(file, len, self.progress) {
            if can_send_from_file(self.protocol) {
                send_from_file(self.daemon, piece.start, file, &[piece])?;
            } else {
                buffer.resize((piece.end - piece.start) as usize, 0);
                file.read_exact_at(&mut buffer, piece.start)?;
                for_each_run(piece.start, &buffer, |offset, run| self.frame(offset, run))?;
            }
        }
        Ok(len)
    }

    fn stream(&mut self, stream: Stream) -> Result<u64> {
        let (name, format) = (stream.name.clone(), stream.format);
        match format {
            Format::Raw => return stream.read(|offset, run| self.frame(offset, run)),
            Format::Tar | Format::Zip => refuse!(
                Invalid,
                "{name} is an archive within an archive; unpack the outer one first"
            ),
            _ => self.require_steps()?,
        }
        // qemu-img has to seek.
        self.daemon.send_frame(Frame::Step(LoadStep::Unpack))?;
        let len = stream.read(|offset, run| self.frame(offset, run))?;
        self.daemon.send_frame(Frame::End(len))?;
        let mut locate = || serve(self.daemon, LoadStep::ServeUnpacked);
        let container = Container::inspect(&name, format, len, self.allow_backing, &mut locate)?;
        let source = locate()?;
        Ok(container.convert(&source, self.daemon, self.progress)?)
    }
}

fn pieces_with_data(
    file: &File,
    len: u64,
    progress: &ProgressBar,
) -> impl Iterator<Item = Range<u64>> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        progress.set_position(offset);
        let start = next_data(file, offset).filter(|&start| offset < len && start < len)?;
        offset = len.min(start + PIECE as u64);
        Some(start..offset)
    })
}

/// The page at or after `offset` where the file next has data.
fn next_data(file: &File, offset: u64) -> Option<u64> {
    match lseek(file, offset as i64, Whence::SeekData) {
        Ok(start) => Some(start as u64 / PAGE_SIZE * PAGE_SIZE),
        Err(Errno::ENXIO) => None,
        Err(_) => Some(offset),
    }
}
