//! A client for each transport, speaking its wire format to its queue.

use std::collections::HashMap;
use std::fs::File;
use std::time::Instant;

use byteorder::{BigEndian, ByteOrder};

use super::model::BLOCK;
use crate::engine::{Disk, Operation, Request};
use crate::transport::nbd::testing::{self as nbd, Terms, Transmission, command};
use crate::transport::{tcmu, ublk};

/// The bytes are what a read has got.
#[derive(Debug, PartialEq)]
pub enum Answer {
    Done(Vec<u8>),
    Recovered(Vec<u8>),
    BadBlock(u64, Vec<u8>),
    Failed,
}

pub trait Client {
    fn name(&self) -> &'static str;

    /// Returns a number that names the request until it is answered.
    fn send(&mut self, request: &Request, data: &[u8]) -> u64;

    /// Runs a batch.
    fn answers(&mut self, disk: &Disk) -> Vec<(u64, Answer)>;

    /// Only SCSI has more to say than success or failure.
    fn as_it_can_tell(&self, answer: Answer) -> Answer {
        match answer {
            Answer::Done(data) | Answer::Recovered(data) => Answer::Done(data),
            Answer::BadBlock(..) | Answer::Failed => Answer::Failed,
        }
    }
}

fn read_len(request: &Request) -> usize {
    if request.operation == Operation::Read {
        request.len() as usize
    } else {
        0
    }
}

pub struct Scsi {
    kernel: uio::mock::Kernel,
    queue: tcmu::Queue,
    /// The CDB, the data and the buffer's length of each command that is out, under its first id.
    sent: HashMap<u16, (u64, Vec<u8>, Vec<u8>, usize)>,
}

impl Scsi {
    pub fn new(disk: &Disk) -> Scsi {
        Scsi {
            kernel: uio::mock::Kernel::new(64 << 10, 4 << 20),
            queue: tcmu::Queue::new(disk, None, 2048, 16),
            sent: HashMap::new(),
        }
    }

    fn submit(&mut self, name: Option<u64>, cdb: Vec<u8>, data: Vec<u8>, read_len: usize) -> u64 {
        let len = read_len + data.len();
        let id = self.kernel.submit(&cdb, &data, &[len / 3, len - len / 3]);
        let name = name.unwrap_or(id.into());
        self.sent.insert(id, (name, cdb, data, read_len));
        name
    }
}

impl Client for Scsi {
    fn name(&self) -> &'static str {
        "SCSI"
    }

    fn send(&mut self, request: &Request, data: &[u8]) -> u64 {
        let (lba, blocks) = (
            (request.range.start / BLOCK).to_be_bytes(),
            ((request.len() / BLOCK) as u32).to_be_bytes(),
        );
        let sixteen = |opcode, flag: bool| {
            [&[opcode, u8::from(flag) << 3][..], &lba, &blocks, &[0, 0]].concat()
        };
        let (cdb, data) = match request.operation {
            Operation::Read => (sixteen(0x88, false), Vec::new()),
            Operation::Write => (sixteen(0x8A, request.fua), data.to_vec()),
            Operation::Zero { unmap } => (sixteen(0x93, unmap), vec![0; BLOCK as usize]),
            Operation::Flush => (sixteen(0x91, false), Vec::new()),
            _ => (
                vec![0x42, 0, 0, 0, 0, 0, 0, 0, 24, 0],
                [&[0, 22, 0, 16, 0, 0, 0, 0][..], &lba, &blocks, &[0; 4]].concat(),
            ),
        };
        self.submit(None, cdb, data, read_len(request))
    }

    fn answers(&mut self, disk: &Disk) -> Vec<(u64, Answer)> {
        let mut answers = Vec::new();
        self.queue
            .run_batch(
                self.kernel.ring(),
                &mut disk.enter(),
                Instant::now(),
                || false,
            )
            .unwrap();
        for mut reply in self.kernel.reap() {
            let (name, cdb, data, read_len) = self.sent.remove(&reply.id).unwrap();
            // As in the kernel: with CHECK CONDITION, data travels only if a length is given.
            let travels = reply
                .read_len
                .map_or(if reply.status == 0 { read_len } else { 0 }, |len| {
                    len as usize
                });
            reply.data.truncate(travels.min(read_len));
            answers.push((
                name,
                match (reply.status, reply.sense[2]) {
                    (0, _) => Answer::Done(reply.data),
                    (_, 0x1) => Answer::Recovered(reply.data),
                    (_, 0x3) => {
                        Answer::BadBlock(BigEndian::read_u32(&reply.sense[3..]).into(), reply.data)
                    }
                    // An initiator sends a command again after a unit attention.
                    (_, 0x6) => {
                        self.submit(Some(name), cdb, data, read_len);
                        answers.extend(self.answers(disk));
                        continue;
                    }
                    _ => Answer::Failed,
                },
            ));
        }
        answers
    }

    fn as_it_can_tell(&self, answer: Answer) -> Answer {
        answer
    }
}

pub struct Ublk<'a>(ublk::mock::Kernel<'a>, HashMap<u16, usize>);

impl<'a> Ublk<'a> {
    pub fn new(device: &'a File) -> Self {
        Ublk(ublk::mock::Kernel::new(device), HashMap::new())
    }
}

impl Client for Ublk<'_> {
    fn name(&self) -> &'static str {
        "ublk"
    }

    fn send(&mut self, request: &Request, data: &[u8]) -> u64 {
        let tag = self.0.submit(request, data);
        self.1.insert(tag, read_len(request));
        tag.into()
    }

    fn answers(&mut self, disk: &Disk) -> Vec<(u64, Answer)> {
        let answer = |(tag, result): (u16, Result<Vec<u8>, i32>)| {
            (
                tag.into(),
                result.map_or(Answer::Failed, |data| {
                    Answer::Done(data[..self.1[&tag]].to_vec())
                }),
            )
        };
        self.0.run(disk).into_iter().map(answer).collect()
    }
}

pub struct Nbd {
    transmission: Transmission,
    input: Vec<u8>,
    /// By cookie.
    read_lens: Vec<usize>,
}

impl Nbd {
    pub fn new() -> Nbd {
        Nbd {
            transmission: Transmission::new(Terms::default()),
            input: Vec::new(),
            read_lens: Vec::new(),
        }
    }
}

impl Client for Nbd {
    fn name(&self) -> &'static str {
        "NBD"
    }

    fn send(&mut self, request: &Request, data: &[u8]) -> u64 {
        let (kind, flags) = match request.operation {
            Operation::Read => (command::READ, 0),
            Operation::Write => (command::WRITE, if request.fua { command::FUA } else { 0 }),
            Operation::Zero { unmap } => (
                command::WRITE_ZEROES,
                if unmap { 0 } else { command::NO_HOLE },
            ),
            Operation::Flush => (command::FLUSH, 0),
            _ => (command::TRIM, 0),
        };
        let (mut header, cookie) = (
            nbd::request(flags, kind, request.range.start, request.len() as u32),
            self.read_lens.len() as u64,
        );
        BigEndian::write_u64(&mut header[8..], cookie);
        self.input.extend([&header, data].concat());
        self.read_lens.push(read_len(request));
        cookie
    }

    fn answers(&mut self, disk: &Disk) -> Vec<(u64, Answer)> {
        self.transmission.replies().clear(0);
        let (used, _) = self
            .transmission
            .run_batch(&mut disk.enter(), &self.input, 100);
        self.input.drain(..used);
        let (mut bytes, mut answers) = (self.transmission.replies().bytes(), Vec::new());
        while let Some(header) = bytes.split_off(..16) {
            let cookie = BigEndian::read_u64(&header[8..]);
            answers.push((
                cookie,
                match BigEndian::read_u32(&header[4..]) {
                    0 => Answer::Done(
                        bytes
                            .split_off(..self.read_lens[cookie as usize])
                            .unwrap()
                            .to_vec(),
                    ),
                    _ => Answer::Failed,
                },
            ));
        }
        answers
    }
}
