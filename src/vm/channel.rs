//! The messages between the host and the guest, over one virtio serial port.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use byteorder::{LittleEndian, ReadBytesExt};
use serde::{Deserialize, Serialize};

/// The most that the port takes in one write, less a header.
pub const CHUNK: usize = (32 << 10) - 5;
const JSON: u8 = u8::MAX;
const MAX_LEN: u32 = 1 << 20;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// Bytes of standard input, output or error, by its number. Input ends with an empty one.
    /// From the guest, 0 is for a terminal that is only the input.
    #[serde(skip)]
    Data(u8, Vec<u8>),

    // From the guest.
    Ready,
    /// The host sends one chunk for each, so input that nobody reads never holds up a signal.
    WantInput,
    Signalled,
    Note(String),
    Failed(String),
    Exit {
        wait_status: i32,
        ran_out_of_memory: bool,
    },

    // From the host.
    Start {
        since_epoch: Duration,
    },
    Signal {
        number: i32,
        to_group: bool,
    },
    Resize([u16; 2]),
    /// Nobody reads this output any more.
    Close(u8),
}

#[derive(Clone)]
pub struct Sender(Arc<Mutex<File>>);

impl Sender {
    pub fn new(port: File) -> Sender {
        Sender(Arc::new(Mutex::new(port)))
    }

    /// If the other side has gone, whoever receives finds that out.
    pub fn send(&self, message: Message) {
        let mut port = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let _ = port.write_all(&encode(message));
    }
}

fn encode(message: Message) -> Vec<u8> {
    let (kind, body) = match message {
        Message::Data(stream, bytes) => (stream, bytes),
        other => (JSON, serde_json::to_vec(&other).expect("plain data")),
    };
    [&[kind][..], &(body.len() as u32).to_le_bytes(), &body].concat()
}

pub fn receive(port: &mut impl Read) -> io::Result<Message> {
    let (kind, len) = (port.read_u8()?, port.read_u32::<LittleEndian>()?);
    if len > MAX_LEN {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut body = vec![0; len as usize];
    port.read_exact(&mut body)?;
    match kind {
        JSON => Ok(serde_json::from_slice(&body)?),
        0..=2 => Ok(Message::Data(kind, body)),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_is_cut_short_is_not_delivered() {
        let bytes = encode(Message::Data(2, b"abc".to_vec()));
        assert_eq!(
            receive(&mut &bytes[..]).unwrap(),
            Message::Data(2, b"abc".to_vec())
        );
        assert!((0..bytes.len()).all(|len| receive(&mut &bytes[..len]).is_err()));
    }
}
