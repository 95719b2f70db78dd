//! An image to load: a file, a block device or a pipe, packed or not.

use std::fs::File;
use std::io::{self, Cursor, IsTerminal, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

use super::decode::{Format, HEAD_LEN, recognise, unpack};
use super::frames::{send_from_file, widen};
use super::runs::{PAGE_SIZE, PIECE, for_each_run};
use crate::api::{Connection, Frame};

enum Bytes {
    /// Raw and seekable, so its holes need not be read.
    Sparse {
        file: File,
        len: u64,
    },
    Stream(Box<dyn Read>),
}

pub struct Image {
    bytes: Bytes,
    /// For messages.
    name: String,
    packed: bool,
    /// Whether opening its path again gives the same bytes.
    pub can_be_reopened: bool,
    progress: ProgressBar,
}

/// Reads until the buffer is full or the stream ends.
fn fill(stream: &mut impl Read, buffer: &mut Vec<u8>, len: usize) -> io::Result<()> {
    // `read_to_end` would zero a buffer that has been used before.
    buffer.resize(len, 0);
    let mut filled = 0;
    while filled < len {
        match stream.read(&mut buffer[filled..]) {
            Ok(0) => break,
            Ok(read) => filled += read,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    buffer.truncate(filled);
    Ok(())
}

impl Image {
    /// `-` is standard input. `progress` counts the bytes of the file, packed or not.
    pub fn open(path: &Path, progress: ProgressBar) -> Result<Image> {
        let from_stdin = path == Path::new("-");
        let name = if from_stdin {
            "standard input".to_owned()
        } else {
            format!("{path:?}")
        };
        let file = if from_stdin {
            io::stdin().as_fd().try_clone_to_owned().map(File::from)
        } else {
            File::open(path)
        };
        let mut file = file.with_context(|| format!("cannot open the image {name}"))?;
        let kind = file.metadata()?.file_type();
        ensure!(
            !kind.is_dir(),
            "the image {name} is a folder; give a raw disk image"
        );
        ensure!(
            !file.is_terminal(),
            "the image {name} is a terminal; pipe an image in, or give a file"
        );
        ensure!(
            !kind.is_char_device(),
            "the image {name} is a character device, which may never end; pipe it through 'head -c SIZE'"
        );
        let seekable = (kind.is_file() || kind.is_block_device()) && file.stream_position()? == 0;
        let len = if seekable {
            Some(
                file.seek(SeekFrom::End(0))
                    .and_then(|len| file.rewind().map(|()| len))?,
            )
        } else {
            None
        };
        len.inspect(|&len| progress.set_length(len));

        let mut head = Vec::new();
        fill(&mut file, &mut head, HEAD_LEN).with_context(|| unreadable(&name))?;
        let format = recognise(&head);
        refuse_unless_readable(format, path, &name)?;
        let whole = |file| progress.wrap_read(Cursor::new(head).chain(file));
        let bytes = match (format, len) {
            (Format::Packed(packing), _) => {
                let (mut stream, mut head) = (unpack(packing, whole(file))?, Vec::new());
                fill(&mut stream, &mut head, HEAD_LEN).with_context(|| damaged(&name))?;
                match recognise(&head) {
                    Format::Raw => {}
                    Format::Container(format) => bail!(
                        "{name} holds a {format} image, not a raw one; unpack it, then run: qemu-img convert -f {format} -O raw UNPACKED disk.raw"
                    ),
                    _ => bail!("{name} is packed twice; unpack it once first"),
                }
                Bytes::Stream(Box::new(Cursor::new(head).chain(stream)))
            }
            (_, Some(len)) => Bytes::Sparse { file, len },
            (_, None) => Bytes::Stream(Box::new(whole(file))),
        };
        // A device's name may be another disk's after a reboot.
        let can_be_reopened = !from_stdin && kind.is_file();
        Ok(Image {
            bytes,
            name,
            packed: format != Format::Raw,
            can_be_reopened,
            progress,
        })
    }

    /// The image's length, if it is known without reading it.
    pub fn known_len(&self) -> Option<u64> {
        match self.bytes {
            Bytes::Sparse { len, .. } => Some(len),
            Bytes::Stream(_) => None,
        }
    }

    /// Sends the image's frames. With `from_file` a raw file's are not read here, so their zeros go too.
    pub fn send(self, connection: &mut Connection, from_file: bool) -> Result<()> {
        widen(connection);
        let len = match &self.bytes {
            Bytes::Sparse { file, len } if from_file => {
                for piece in pieces_with_data(file, *len, &self.progress) {
                    send_from_file(connection, piece.start, file, &[piece]).map_err(|error| {
                        if error.is::<io::Error>() {
                            error.context(unreadable(&self.name))
                        } else {
                            error
                        }
                    })?;
                }
                self.progress.finish_and_clear();
                *len
            }
            _ => {
                self.read(|offset, bytes| Ok(connection.send_frame(Frame::Bytes(offset, bytes))?))?
            }
        };
        Ok(connection.send_frame(Frame::End(len))?)
    }

    /// Calls `store` with each run that is not zeros, in order, and with an empty one now and then.
    /// Returns the image's length.
    pub fn read(self, mut store: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<u64> {
        let failure = || {
            if self.packed {
                damaged(&self.name)
            } else {
                unreadable(&self.name)
            }
        };
        let mut buffer = Vec::with_capacity(PIECE);
        let mut offset = 0;
        match self.bytes {
            Bytes::Sparse { file, len } => {
                for Range { start, end } in pieces_with_data(&file, len, &self.progress) {
                    buffer.resize((end - start) as usize, 0);
                    file.read_exact_at(&mut buffer, start)
                        .with_context(failure)?;
                    for_each_run(start, &buffer, &mut store)?;
                }
                offset = len;
            }
            Bytes::Stream(mut stream) => loop {
                fill(&mut stream, &mut buffer, PIECE).with_context(failure)?;
                for_each_run(offset, &buffer, &mut store)?;
                offset += buffer.len() as u64;
                if buffer.len() < PIECE {
                    break;
                }
                // Zeros are not stored, yet a stream of them must end at the disk's size.
                store(offset, &[])?;
            },
        }
        self.progress.finish_and_clear();
        Ok(offset)
    }
}

fn damaged(name: &str) -> String {
    format!("the archive {name} is cut short or damaged, so fetch or pack it again")
}

fn unreadable(name: &str) -> String {
    format!("cannot read the image {name}")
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

fn refuse_unless_readable(format: Format, path: &Path, name: &str) -> Result<()> {
    let text = path.to_string_lossy();
    let plain = shlex::try_quote(&text)
        .ok()
        .filter(|word| word != "-" && !word.contains(char::is_control));
    let word = plain.unwrap_or("IMAGE".into());
    match format {
        Format::Raw | Format::Packed(_) => Ok(()),
        Format::Container(format) => bail!(
            "{name} is a {format} image, not a raw one; convert it first: qemu-img convert -f {format} -O raw {word} disk.raw"
        ),
        Format::OtherPacking(tool) => bail!(
            "{name} is not packed with gzip, xz or zstd; pipe it in: {tool} {word} | tcmu-mem create NAME --from -"
        ),
    }
}
