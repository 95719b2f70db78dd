//! As much of an NBD client as one request needs.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use byteorder::{BigEndian, ReadBytesExt};

pub const READ: u16 = 0;
pub const WRITE: u16 = 1;
pub const FLUSH: u16 = 3;
pub const TRIM: u16 = 4;

pub struct Nbd {
    socket: UnixStream,
    pub size: u64,
}

impl Nbd {
    pub fn connect(path: &Path) -> io::Result<Nbd> {
        let mut socket = UnixStream::connect(path)?;
        socket.read_exact(&mut [0; 18])?;
        // Fixed newstyle with no zeroes, and NBD_OPT_EXPORT_NAME with no name.
        socket.write_all(b"\0\0\0\x03IHAVEOPT\0\0\0\x01\0\0\0\0")?;
        let size = socket.read_u64::<BigEndian>()?;
        socket.read_u16::<BigEndian>()?;
        Ok(Nbd { socket, size })
    }

    /// Returns whether the request has succeeded. `data` has its length.
    pub fn request(
        &mut self,
        command: u16,
        fua: bool,
        offset: u64,
        data: &mut [u8],
    ) -> io::Result<bool> {
        let parts: [&[u8]; 7] = [
            &0x2560_9513u32.to_be_bytes(),
            &u16::from(fua).to_be_bytes(),
            &command.to_be_bytes(),
            &[0; 8],
            &offset.to_be_bytes(),
            &(data.len() as u32).to_be_bytes(),
            if command == WRITE { data } else { &[] },
        ];
        self.socket.write_all(&parts.concat())?;
        let mut reply = [0; 16];
        self.socket.read_exact(&mut reply)?;
        let is_done = reply[4..8] == [0; 4];
        if is_done && command == READ {
            self.socket.read_exact(data)?;
        }
        Ok(is_done)
    }
}
