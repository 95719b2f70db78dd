//! Frames whose bytes no process copies: the kernel hands them from a file to the socket, or from the pool to a file.
//!
//! They are the file's own pages, which must not change until the other end has read them.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;

use byteorder::{ByteOrder, NativeEndian};
use nix::errno::Errno;
use nix::sys::sendfile::sendfile64;
use nix::sys::socket::{setsockopt, sockopt};

use super::runs::PIECE;
use crate::api::{Connection, Error, Frame};
use crate::host::sys;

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

/// The daemon's end of `borrow_pool`.
pub fn lend_pool(connection: &Connection, pool: &File) -> anyhow::Result<()> {
    // A client that is still reading lines would lose the descriptor.
    connection.socket().read_exact(&mut [0])?;
    let for_reading = File::open(format!("/proc/self/fd/{}", pool.as_raw_fd()))?;
    Ok(sys::send_descriptor(
        connection.socket(),
        for_reading.as_fd(),
    )?)
}

pub fn borrow_pool(connection: &Connection) -> Result<File, Error> {
    let asked = connection.socket().write_all(&[0]).ok();
    let pool = asked.and_then(|()| sys::receive_descriptor(connection.socket()));
    pool.map(File::from).ok_or_else(Error::disconnected)
}

/// A frame whose bytes are in these ranges of the pool's file.
pub fn send_ranges(
    connection: &mut Connection,
    offset: u64,
    ranges: &[Range<u64>],
) -> Result<(), Error> {
    let words = ranges.iter().flat_map(|range| [range.start, range.end]);
    connection.send_frame(Frame::Bytes(
        offset,
        &Vec::from_iter(words.flat_map(u64::to_ne_bytes)),
    ))
}

/// Copies the bytes of such a frame to `offset`, and returns their number.
pub fn copy_ranges(frame: &[u8], mut pool: &File, mut file: &File, offset: u64) -> io::Result<u64> {
    file.seek(SeekFrom::Start(offset))?;
    let mut copied = 0;
    for range in frame.chunks_exact(16) {
        let (start, end) = (
            NativeEndian::read_u64(range),
            NativeEndian::read_u64(&range[8..]),
        );
        pool.seek(SeekFrom::Start(start))?;
        if io::copy(&mut pool.take(end - start), &mut file)? < end - start {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        copied += end - start;
    }
    Ok(copied)
}
