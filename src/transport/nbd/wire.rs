//! The NBD protocol's numbers, and its requests and replies in the transmission phase.

use byteorder::{BigEndian, ByteOrder};
use nix::errno::Errno;

use crate::api::{Discard, MAX_DIRECT_TRANSFER};
use crate::engine::{Config, Failure};
use crate::transport::errno::errno_of;

/// The most data in one read or write, which is what every client assumes.
pub const MAX_PAYLOAD: u32 = MAX_DIRECT_TRANSFER as u32;
/// The id that we give the context `base:allocation`.
pub const ALLOCATION_CONTEXT: u32 = 1;
pub const HEADER_LEN: usize = 28;

const REQUEST_MAGIC: u32 = 0x2560_9513;
pub const SIMPLE_MAGIC: u32 = 0x6744_6698;
const CHUNK_MAGIC: u32 = 0x668E_33EF;
const CHUNK_DONE: u16 = 1;

pub mod command {
    pub const READ: u16 = 0;
    pub const WRITE: u16 = 1;
    pub const DISCONNECT: u16 = 2;
    pub const FLUSH: u16 = 3;
    pub const TRIM: u16 = 4;
    pub const WRITE_ZEROES: u16 = 6;
    pub const BLOCK_STATUS: u16 = 7;

    pub const FUA: u16 = 1 << 0;
    pub const NO_HOLE: u16 = 1 << 1;
    pub const ONE_EXTENT: u16 = 1 << 3;
}

pub mod chunk {
    pub const NONE: u16 = 0;
    pub const DATA: u16 = 1;
    pub const BLOCK_STATUS: u16 = 5;
    pub const ERROR: u16 = 0x8001;

    pub const HOLE_OF_ZEROS: u32 = 0b11;
}

pub mod error {
    pub const PERMISSION: u32 = 1;
    pub const IO: u32 = 5;
    pub const INVALID: u32 = 22;
    pub const NO_SPACE: u32 = 28;
}

/// What a disk's options allow a client.
#[derive(Clone, Copy)]
pub struct Limits {
    pub max_transfer: u32,
    pub trims: bool,
}

impl Limits {
    #[inline]
    pub fn of(config: &Config) -> Limits {
        let device = &config.options.device;
        Limits {
            max_transfer: device.max_transfer.map_or(MAX_PAYLOAD, |size| size as u32),
            trims: device.discard_commands() != Discard::NONE,
        }
    }
}

/// What the server can do. A client that is told of flushes sends them, needed or not.
pub fn transmission_flags(config: &Config, flushes: bool) -> u16 {
    const HAS_FLAGS_ZEROES_AND_MULTI_CONN: u16 = 1 | 1 << 6 | 1 << 8;
    const TRIM: u16 = 1 << 5;
    const READ_ONLY: u16 = 1 << 1;
    const FLUSH_AND_FUA: u16 = 1 << 2 | 1 << 3;
    const ROTATIONAL: u16 = 1 << 4;
    let optional = [
        (config.options.read_only, READ_ONLY),
        (Limits::of(config).trims, TRIM),
        (flushes, FLUSH_AND_FUA),
        (config.options.rotational, ROTATIONAL),
    ];
    optional
        .iter()
        .filter(|(on, _)| *on)
        .fold(HAS_FLAGS_ZEROES_AND_MULTI_CONN, |flags, (_, bits)| {
            flags | bits
        })
}

#[derive(Debug, Clone, Copy)]
pub struct Header {
    pub flags: u16,
    pub command: u16,
    pub cookie: u64,
    pub offset: u64,
    pub len: u32,
}

impl Header {
    /// None for bytes after which the stream cannot be followed.
    #[inline]
    pub fn parse(bytes: &[u8; HEADER_LEN]) -> Option<Header> {
        let header = Header {
            flags: BigEndian::read_u16(&bytes[4..]),
            command: BigEndian::read_u16(&bytes[6..]),
            cookie: BigEndian::read_u64(&bytes[8..]),
            offset: BigEndian::read_u64(&bytes[16..]),
            len: BigEndian::read_u32(&bytes[24..]),
        };
        (BigEndian::read_u32(bytes) == REQUEST_MAGIC
            && header.payload_len() <= MAX_PAYLOAD as usize)
            .then_some(header)
    }

    #[inline]
    pub fn payload_len(&self) -> usize {
        if self.command == command::WRITE {
            self.len as usize
        } else {
            0
        }
    }

    pub fn error_for(&self, failure: Failure) -> u32 {
        match errno_of(failure) {
            Errno::EPERM => error::PERMISSION,
            Errno::EINVAL if !matches!(self.command, command::WRITE | command::WRITE_ZEROES) => {
                error::INVALID
            }
            Errno::EINVAL | Errno::ENOSPC => error::NO_SPACE,
            _ => error::IO,
        }
    }
}

/// Replies that have not been sent. Its buffer stays initialised, so that a read is its only fill.
#[derive(Default)]
pub struct Replies {
    buffer: Vec<u8>,
    len: usize,
}

impl Replies {
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.len]
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Forgets the replies, and frees what the buffer has beyond `keep`.
    pub fn clear(&mut self, keep: usize) {
        self.len = 0;
        self.buffer.truncate(keep);
        self.buffer.shrink_to(keep);
    }

    /// Room that the caller must fill or truncate: it holds earlier replies.
    #[inline]
    pub fn room(&mut self, len: usize) -> &mut [u8] {
        self.len += len;
        if self.buffer.len() < self.len {
            self.buffer.resize(self.len, 0);
        }
        &mut self.buffer[self.len - len..self.len]
    }

    #[inline]
    pub fn simple(&mut self, cookie: u64, error: u32) {
        let reply = self.room(16);
        BigEndian::write_u32_into(&[SIMPLE_MAGIC, error], &mut reply[..8]);
        BigEndian::write_u64(&mut reply[8..], cookie);
    }

    /// A structured reply of one chunk, whose payload is `head` and then `more` bytes that the caller adds.
    pub fn chunk(&mut self, cookie: u64, kind: u16, head: &[u8], more: u32) {
        let reply = self.room(20 + head.len());
        BigEndian::write_u32(reply, CHUNK_MAGIC);
        BigEndian::write_u16_into(&[CHUNK_DONE, kind], &mut reply[4..8]);
        BigEndian::write_u64(&mut reply[8..], cookie);
        BigEndian::write_u32(&mut reply[16..], head.len() as u32 + more);
        reply[20..].copy_from_slice(head);
    }
}
