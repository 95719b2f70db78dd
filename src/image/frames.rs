//! Frames whose bytes the kernel hands between a file and the socket without a copy in the process.
//!
//! The socket then refers to the file's own pages, which must not change until the other end has read them.

use std::fs::File;
use std::io::{self, BufRead, PipeReader, PipeWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SpliceFFlags, fcntl, splice};
use nix::sys::sendfile::sendfile64;
use nix::sys::socket::{setsockopt, sockopt};

use super::runs::PIECE;
use crate::api::{Connection, Error, FrameBytes};

/// An earlier daemon would store and send an image's zeros, and an earlier client would not say when it has read all.
const FIRST_PROTOCOL_WITHOUT_COPIES: u32 = 3;

pub fn can_send_from_file(protocol: u32) -> bool {
    protocol >= FIRST_PROTOCOL_WITHOUT_COPIES
}

/// Lets the sender get a frame or more ahead, if the machine's settings allow it, so that neither end sleeps.
pub fn widen(connection: &Connection) {
    let _ = setsockopt(connection.socket(), sockopt::SndBuf, &(2 * PIECE));
}

/// Sends `Frame::Bytes(number, …)` with these ranges of a file as its bytes. A failure of the socket is an
/// `api::Error`, and one of the file an `io::Error`.
pub fn send_from_file(
    connection: &Connection,
    number: u64,
    file: &File,
    ranges: &[Range<u64>],
) -> anyhow::Result<()> {
    let mut socket = connection.socket();
    let mut write = |bytes: &[u8]| socket.write_all(bytes).map_err(|_| Error::disconnected());
    let len = u32::try_from(
        ranges
            .iter()
            .map(|range| range.end - range.start)
            .sum::<u64>(),
    )?;
    write(&[&number.to_ne_bytes()[..], &len.to_ne_bytes()].concat())?;
    for range in ranges {
        let (mut position, end) = (range.start as i64, range.end as i64);
        while position < end {
            let left = (end - position) as usize;
            match sendfile64(connection.socket(), file, Some(&mut position), left) {
                Ok(1..) | Err(Errno::EINTR) => {}
                Ok(0) => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
                // Not every filesystem can do it, and a copy shows which end is at fault.
                Err(_) => {
                    let mut bytes = vec![0; left];
                    file.read_exact_at(&mut bytes, position as u64)?;
                    write(&bytes)?;
                    position = end;
                }
            }
        }
    }
    Ok(())
}

/// Linux splices a socket to a file only through a pipe.
pub struct Pipe(PipeReader, PipeWriter);

impl Pipe {
    pub fn new() -> io::Result<Pipe> {
        let (reader, writer) = io::pipe()?;
        let _ = fcntl(&writer, FcntlArg::F_SETPIPE_SZ(PIECE as i32));
        Ok(Pipe(reader, writer))
    }

    /// A failure of the socket is an `api::Error`, and one of the file an `io::Error`.
    pub fn receive_into_file(
        &self,
        bytes: FrameBytes,
        mut file: &File,
        offset: u64,
    ) -> anyhow::Result<()> {
        let (mut left, stream) = (bytes.limit() as usize, bytes.into_inner());
        let buffered = stream.buffer().len().min(left);
        file.seek(SeekFrom::Start(offset))?;
        file.write_all(&stream.buffer()[..buffered])?;
        stream.consume(buffered);
        left -= buffered;
        while left > 0 {
            match splice(
                stream.get_ref(),
                None,
                &self.1,
                None,
                left,
                SpliceFFlags::empty(),
            ) {
                Ok(moved @ 1..) => {
                    // Bytes left in the pipe would land at a later offset.
                    if io::copy(&mut (&self.0).take(moved as u64), &mut file)? < moved as u64 {
                        return Err(io::Error::from(io::ErrorKind::WriteZero).into());
                    }
                    left -= moved;
                }
                Err(Errno::EINTR) => {}
                _ => return Err(Error::disconnected().into()),
            }
        }
        Ok(())
    }
}
