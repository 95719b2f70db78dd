//! One request and its replies: lines of JSON, and frames of bytes for images and traces.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow};
use byteorder::{NativeEndian, ReadBytesExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_LINE_BYTES: u64 = 256 << 20;
const MAX_FRAME_BYTES: u32 = 16 << 20;
/// In place of a frame's length.
const END: u32 = u32::MAX;

/// Each carries a number: an offset or a length for an image, the count of dropped commands for a trace.
pub enum Frame<'a> {
    Bytes(u64, &'a [u8]),
    End(u64),
}

pub struct Connection {
    stream: BufReader<UnixStream>,
    frame: Vec<u8>,
}

/// The other end has gone.
#[derive(Debug, thiserror::Error)]
#[error(
    "the daemon ended before it answered; start it again with 'tcmu-mem serve' and see 'tcmu-mem list'"
)]
pub struct Hangup;

impl Connection {
    pub fn new(stream: UnixStream) -> Connection {
        Connection {
            stream: BufReader::new(stream),
            frame: Vec::new(),
        }
    }

    pub fn socket(&self) -> &UnixStream {
        self.stream.get_ref()
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let mut line = serde_json::to_vec(message).context("a path is not UTF-8")?;
        line.push(b'\n');
        Ok(self.socket().write_all(&line).map_err(|_| Hangup)?)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = Vec::new();
        match self
            .stream
            .by_ref()
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut line)
        {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(error.into()),
            Ok(_) if line.ends_with(b"\n") => {
                // The parser's own message may quote the line, and a line may hold a secret.
                serde_json::from_slice(&line).map_err(|_| {
                    anyhow!(
                        "the daemon and this command are of different releases; restart the daemon"
                    )
                })
            }
            _ => Err(Hangup.into()),
        }
    }

    pub fn reply<T: Serialize>(&mut self, outcome: &Result<T>) -> Result<()> {
        self.send(&outcome.as_ref().map_err(|error| format!("{error:#}")))
    }

    pub fn receive_reply<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.receive::<Result<T, String>>()?
            .map_err(|message| anyhow!(message))
    }

    pub fn send_frame(&mut self, frame: Frame) -> Result<()> {
        let (number, len, bytes) = match frame {
            Frame::Bytes(number, bytes) => (number, bytes.len() as u32, bytes),
            Frame::End(number) => (number, END, &[][..]),
        };
        let header = [&number.to_ne_bytes()[..], &len.to_ne_bytes()].concat();
        Ok(self
            .socket()
            .write_all(&header)
            .and_then(|()| self.socket().write_all(bytes))
            .map_err(|_| Hangup)?)
    }

    pub fn receive_frame(&mut self) -> Result<Frame<'_>> {
        let number = self.stream.read_u64::<NativeEndian>().map_err(|_| Hangup)?;
        match self.stream.read_u32::<NativeEndian>().map_err(|_| Hangup)? {
            END => Ok(Frame::End(number)),
            len if len > MAX_FRAME_BYTES => Err(anyhow!("a frame of {len} bytes is too long")),
            len => {
                self.frame.resize(len as usize, 0);
                self.stream
                    .read_exact(&mut self.frame)
                    .map_err(|_| Hangup)?;
                Ok(Frame::Bytes(number, &self.frame))
            }
        }
    }
}
