//! A client's side of NBD, for tests.

use std::io::{self, Read, Write};

pub use super::handshake::negotiate;
pub use super::transmission::{BATCH_BYTES, Pause, Terms, Transmission};
pub use super::wire::{MAX_PAYLOAD, command};

/// A socket: what the client sends, and what it has been sent.
pub struct Script<'a>(pub &'a [u8], pub Vec<u8>);

impl Read for Script<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Script<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn option(number: u32, data: &[u8]) -> Vec<u8> {
    [
        b"IHAVEOPT",
        &number.to_be_bytes()[..],
        &(data.len() as u32).to_be_bytes(),
        data,
    ]
    .concat()
}

pub fn request(flags: u16, command: u16, offset: u64, len: u32) -> Vec<u8> {
    [
        &[0x25, 0x60, 0x95, 0x13][..],
        &flags.to_be_bytes(),
        &command.to_be_bytes(),
        &[9; 8],
        &offset.to_be_bytes(),
        &len.to_be_bytes(),
    ]
    .concat()
}
