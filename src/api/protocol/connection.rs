//! One request and its replies: lines of JSON, and frames of bytes for images and traces.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use byteorder::{NativeEndian, ReadBytesExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{
    FIRST_PROTOCOL, FIRST_PROTOCOL_WITH_IDS, Greeting, Hello, LoadStep, PROTOCOL, Reply, Request,
    mismatch,
};
use crate::api::error::{Error, Result, error, refuse, require};
use crate::api::spec::rule::BAD_RULE;

/// A crash state can name every entry of a full log.
const MAX_REQUEST_BYTES: u64 = 64 << 20;
const MAX_REPLY_BYTES: u64 = 256 << 20;
const MAX_FRAME_BYTES: u32 = 16 << 20;
/// In place of a frame's length.
const END: u32 = u32::MAX;
const STEP: u32 = END - 1;

/// The number is an offset or a length for an image, the count of dropped commands for a trace.
pub enum Frame<'a> {
    Bytes(u64, &'a [u8]),
    End(u64),
    Step(LoadStep),
}

pub type FrameBytes<'a> = io::Take<&'a mut BufReader<UnixStream>>;

pub struct Connection {
    stream: BufReader<UnixStream>,
    frame: Vec<u8>,
    protocol: u32,
    on_warning: fn(&str),
    /// The id of the one disk that the request is for, or that it has made.
    pub disk_id: Option<String>,
}

fn parse<T: DeserializeOwned>(line: &[u8]) -> Result<T> {
    serde_json::from_slice(line).map_err(|error| {
        // Any other message of the parser may quote a value, and a value may be a secret.
        let text = error.to_string();
        if let Some((refusal, _)) = text
            .strip_prefix(BAD_RULE)
            .and_then(|rest| rest.rsplit_once(" at line "))
        {
            return error!(Invalid, "{refusal}");
        }
        let unknown = text
            .split_once(", expected")
            .filter(|(what, _)| what.starts_with("unknown "));
        mismatch(
            unknown.map_or("a message cannot be read".into(), |(what, _)| {
                what.replace('`', "\"")
            }),
        )
    })
}

impl Connection {
    pub fn new(stream: UnixStream) -> Connection {
        Connection {
            stream: BufReader::new(stream),
            frame: Vec::new(),
            protocol: FIRST_PROTOCOL,
            on_warning: |_| (),
            disk_id: None,
        }
    }

    pub fn socket(&self) -> &UnixStream {
        self.stream.get_ref()
    }

    fn write(&self, bytes: &[u8]) -> Result<()> {
        self.socket()
            .write_all(bytes)
            .map_err(|_| Error::disconnected())
    }

    fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let mut line =
            serde_json::to_vec(message).map_err(|_| error!(Invalid, "a path is not UTF-8"))?;
        line.push(b'\n');
        self.write(&line)
    }

    fn receive_line(&mut self, most: u64) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        match self.stream.by_ref().take(most).read_until(b'\n', &mut line) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(error.into()),
            Ok(_) if line.ends_with(b"\n") => Ok(line),
            Ok(len) if len as u64 == most => refuse!(Limit, "a message has at most {most} bytes"),
            _ => Err(Error::disconnected()),
        }
    }

    pub fn send_frame(&mut self, frame: Frame) -> Result<()> {
        let (number, len, bytes) = match frame {
            Frame::Bytes(number, bytes) => (number, bytes.len() as u32, bytes),
            Frame::End(number) => (number, END, &[][..]),
            Frame::Step(_) => (0, STEP, &[][..]),
        };
        self.write(&[&number.to_ne_bytes()[..], &len.to_ne_bytes()].concat())?;
        match frame {
            Frame::Step(step) => self.send(&step),
            _ => self.write(bytes),
        }
    }

    pub fn receive_frame(&mut self) -> Result<Frame<'_>> {
        match self.receive_head()? {
            (number, END) => Ok(Frame::End(number)),
            (_, STEP) => parse(&self.receive_line(MAX_REQUEST_BYTES)?).map(Frame::Step),
            (number, len) => {
                self.frame.resize(len as usize, 0);
                (self.stream.read_exact(&mut self.frame)).map_err(|_| Error::disconnected())?;
                Ok(Frame::Bytes(number, &self.frame))
            }
        }
    }

    /// Leaves the bytes of the next frame for the caller to read. None is the end.
    pub fn begin_frame(&mut self) -> Result<Option<(u64, FrameBytes<'_>)>> {
        match self.receive_head()? {
            (_, END) => Ok(None),
            (_, STEP) => refuse!(Protocol, "the daemon has sent what only a client sends"),
            (number, len) => Ok(Some((number, self.stream.by_ref().take(len.into())))),
        }
    }

    fn receive_head(&mut self) -> Result<(u64, u32)> {
        let gone = |_| Error::disconnected();
        let number = self.stream.read_u64::<NativeEndian>().map_err(gone)?;
        let len = self.stream.read_u32::<NativeEndian>().map_err(gone)?;
        require!(
            len <= MAX_FRAME_BYTES || len >= STEP,
            Limit,
            "a frame of {len} bytes is too long"
        );
        Ok((number, len))
    }
}

/// The daemon's end.
impl Connection {
    /// Greets the client, and returns its request if that is valid.
    pub fn accept_request(&mut self) -> Result<Request> {
        self.send(&Greeting {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            protocol: Some(PROTOCOL),
        })?;
        let mut line = self.receive_line(MAX_REQUEST_BYTES)?;
        if let Ok(Hello { protocol, disk }) = parse(&line) {
            if !(FIRST_PROTOCOL..=PROTOCOL).contains(&protocol) {
                return Err(mismatch(format!("protocol {protocol} is unknown")));
            }
            (self.protocol, self.disk_id) = (protocol, disk);
            line = self.receive_line(MAX_REQUEST_BYTES)?;
        }
        let request: Request = parse(&line)?;
        request.validate().map(|()| request)
    }

    /// A client that has gone is noticed at the reply.
    pub fn warn(&mut self, message: String) {
        if self.protocol > FIRST_PROTOCOL {
            let _ = self.send(&Reply::<()>::Warning(message));
        }
    }

    pub fn announce(&mut self, id: &str) {
        if self.protocol >= FIRST_PROTOCOL_WITH_IDS {
            let _ = self.send(&Reply::<()>::Made(id.to_owned()));
        }
    }

    pub fn reply<T: Serialize>(&mut self, outcome: Result<T>) -> Result<()> {
        self.send(&Reply::new(outcome, self.protocol))
    }
}

/// The client's end.
impl Connection {
    /// Waits for the greeting, and settles on the latest version that both ends speak.
    pub(in crate::api) fn await_greeting(&mut self, on_warning: fn(&str)) -> Result<()> {
        let greeting: Greeting = parse(&self.receive_line(MAX_REPLY_BYTES)?)?;
        self.protocol = greeting.protocol.unwrap_or(FIRST_PROTOCOL).min(PROTOCOL);
        self.on_warning = on_warning;
        require!(
            self.protocol >= FIRST_PROTOCOL,
            Protocol,
            "that is not a daemon's greeting"
        );
        Ok(())
    }

    pub fn protocol(&self) -> u32 {
        self.protocol
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        if request.needs_protocol() > self.protocol {
            return Err(mismatch("the daemon is too old for this request"));
        }
        if self.protocol > FIRST_PROTOCOL {
            self.send(&Hello {
                protocol: self.protocol,
                disk: self
                    .disk_id
                    .clone()
                    .filter(|_| self.protocol >= FIRST_PROTOCOL_WITH_IDS),
            })?;
        }
        self.send(request)?;
        self.receive_reply()
    }

    pub fn receive_reply<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            match parse(&self.receive_line(MAX_REPLY_BYTES)?)? {
                Reply::Warning(message) => (self.on_warning)(&message),
                Reply::Made(id) => self.disk_id = Some(id),
                Reply::Ok(answer) => return Ok(answer),
                Reply::Refused(error) => return Err(error),
                Reply::Err(message) => refuse!(System, "{message}"),
            }
        }
    }

    /// For a request that may remove the last disk: it returns once a daemon that then leaves has left.
    pub fn ask_and_close<T: DeserializeOwned>(mut self, request: &Request) -> Result<T> {
        let outcome = self.ask(request);
        self.close();
        outcome
    }

    /// Returns when the daemon has hung up, which it does after it has cleaned up.
    pub fn close(self) {
        let _ = self.socket().shutdown(Shutdown::Write);
        let _ = io::copy(&mut self.socket(), &mut io::sink());
    }
}
