//! One queue of a ublk device. The kernel copies straight between a request's pages and the store's.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use scsi::{Kind, Store};

use super::abi::{self, Descriptor, SECTOR_SHIFT};
use super::uring::{QueueRing, WOKEN};
use crate::disk::{Disk, Session};
use crate::fault::Fate;
use crate::frontend::Alarm;
use crate::frontend::block::{Engine, Failure, Operation, Request, count};
use crate::store::{Pieces, Window};

pub struct Queue<'a> {
    ring: QueueRing,
    device: &'a File,
    number: u16,
    depth: u16,
    alarm: &'a Alarm,
    engine: Engine<u16>,
    pieces: Pieces,
    /// Only for disks with fault rules or a trace.
    bounce: Vec<u8>,
}

/// The offset and the length.
#[inline]
fn bytes_in(descriptor: Descriptor) -> (u64, u64) {
    (
        descriptor.start_sector << SECTOR_SHIFT,
        u64::from(descriptor.sectors) << SECTOR_SHIFT,
    )
}

#[inline]
fn request_in(descriptor: Descriptor) -> Option<Request> {
    let (offset, len) = bytes_in(descriptor);
    let (operation, offset, len) = match descriptor.op_flags & abi::OP_MASK {
        abi::OP_READ => (Operation::Read, offset, len),
        abi::OP_WRITE => (Operation::Write, offset, len),
        abi::OP_FLUSH => (Operation::Flush, 0, 0),
        // mkfs zeroes far more than it will ever use, so zeros take no memory here either.
        abi::OP_DISCARD | abi::OP_WRITE_ZEROES => (Operation::Discard, offset, len),
        _ => return None,
    };
    Some(Request {
        operation,
        offset,
        len,
        fua: descriptor.op_flags & abi::IO_F_FUA != 0,
    })
}

#[inline]
fn data_len(request: &Request) -> usize {
    if matches!(request.operation, Operation::Read | Operation::Write) {
        request.len as usize
    } else {
        0
    }
}

fn errno(failure: Failure) -> i32 {
    match failure {
        Failure::NoSpace => libc::ENOSPC,
        Failure::Medium => libc::ENODATA,
        Failure::OutOfRange | Failure::ReadOnly | Failure::Other => libc::EIO,
    }
}

impl<'a> Queue<'a> {
    pub fn new(device: &'a File, number: u16, depth: u16, alarm: &'a Alarm) -> io::Result<Self> {
        let ring = QueueRing::new(device, number, depth, alarm.descriptor())?;
        Ok(Queue {
            ring,
            device,
            number,
            depth,
            alarm,
            engine: Engine::new(),
            pieces: Pieces::default(),
            bounce: Vec::new(),
        })
    }

    /// Returns when the kernel has stopped the device.
    pub fn serve(&mut self, disk: &Disk) -> io::Result<()> {
        (0..self.depth).for_each(|tag| self.ring.send(abi::FETCH_REQ, tag, 0));
        let mut news = Vec::with_capacity(usize::from(self.depth) + 1);
        let mut live_tags = self.depth;
        while live_tags > 0 {
            self.ring
                .exchange(self.engine.held.time_to_next(), &mut news)?;
            let mut session = disk.enter();
            let started = Instant::now();
            let mut rest = &news[..];
            while let [other, later @ ..] = self.run_single_pages(&mut session, rest) {
                rest = later;
                match *other {
                    (WOKEN, _) => {
                        self.alarm.silence();
                        self.ring.watch_waker();
                    }
                    (tag, 0) => self.run(&mut session, tag as u16),
                    _ => live_tags -= 1,
                }
            }
            if !self.engine.held.is_empty() {
                self.release_held(&mut session);
            }
            session.leave(started.elapsed());
        }
        Ok(())
    }

    /// The fast path: runs reads and overwrites within one page until other news comes, and returns what is left.
    #[inline(never)]
    fn run_single_pages<'n>(
        &mut self,
        session: &mut Session,
        mut news: &'n [(u64, i32)],
    ) -> &'n [(u64, i32)] {
        let state = session.state();
        if !state.is_calm() {
            return news;
        }
        let (size, writable) = (state.record.size, !state.record.options.read_only);
        let mut cursor = state.volume.cursor();
        let (mut reads, mut writes) = ((0, 0), (0, 0));
        while let &[(tag, 0), ref later @ ..] = news
            && tag != WOKEN
        {
            let tag = tag as u16;
            let descriptor = self.ring.descriptor(tag);
            let (offset, len) = bytes_in(descriptor);
            let position = abi::data_offset(self.number, tag);
            match descriptor.op_flags & (abi::OP_MASK | abi::IO_F_FUA) {
                _ if offset >= size || len > size - offset => break,
                abi::OP_READ if cursor.exchange::<false>(offset, len, self.device, position) => {
                    reads = (reads.0 + 1, reads.1 + len);
                }
                abi::OP_WRITE
                    if writable && cursor.exchange::<true>(offset, len, self.device, position) =>
                {
                    writes = (writes.0 + 1, writes.1 + len);
                }
                _ => break,
            }
            self.ring.send(abi::COMMIT_AND_FETCH_REQ, tag, len as i32);
            news = later;
        }
        let shift = state.record.block_size.trailing_zeros();
        session.count_many(Kind::Read, reads.0, reads.1 >> shift);
        session.count_many(Kind::Write, writes.0, writes.1 >> shift);
        news
    }

    #[inline]
    fn run(&mut self, session: &mut Session, tag: u16) {
        let Some(request) = request_in(self.ring.descriptor(tag)) else {
            return self
                .ring
                .send(abi::COMMIT_AND_FETCH_REQ, tag, -libc::EOPNOTSUPP);
        };
        if !session.state().is_calm() || data_len(&request) == 0 {
            return self.through_bounce(tag, &request, |engine, data| {
                engine.submit(session, request, data, |_| tag)
            });
        }
        let window = Window {
            file: self.device,
            position: abi::data_offset(self.number, tag),
            len: data_len(&request),
            pieces: &mut self.pieces,
        };
        let outcome = request.check(session.state()).and_then(|()| {
            if request.operation == Operation::Read {
                return Ok(session.read_into(request.offset, window)?);
            }
            session.write_from(request.offset, window)?;
            Ok(if request.fua {
                session.persist(request.offset, request.len)
            } else {
                Ok(())
            }?)
        });
        let access = request.access(session.state().record.block_size);
        self.commit(tag, &request, count(session, &access, outcome));
    }

    #[inline]
    fn commit(&mut self, tag: u16, request: &Request, outcome: Result<(), Failure>) {
        self.ring.send(
            abi::COMMIT_AND_FETCH_REQ,
            tag,
            outcome.map_or_else(|failure| -errno(failure), |()| data_len(request) as i32),
        );
    }

    #[cold]
    fn through_bounce(
        &mut self,
        tag: u16,
        request: &Request,
        run: impl FnOnce(&mut Engine<u16>, &mut [u8]) -> Option<Result<(), Failure>>,
    ) {
        let position = abi::data_offset(self.number, tag);
        self.bounce.resize(data_len(request), 0);
        let fetched = request.operation != Operation::Write
            || self
                .device
                .read_exact_at(&mut self.bounce, position)
                .is_ok();
        // A write whose data cannot be had must not go through with the last request's.
        let Some(mut outcome) = (if fetched {
            run(&mut self.engine, &mut self.bounce)
        } else {
            Some(Err(Failure::Other))
        }) else {
            return;
        };
        if request.operation == Operation::Read {
            outcome = outcome.and_then(|()| {
                self.device
                    .write_all_at(&self.bounce, position)
                    .map_err(|_| Failure::Other)
            });
        }
        self.commit(tag, request, outcome);
    }

    #[cold]
    fn release_held(&mut self, session: &mut Session) {
        // The kernel does not stop a device while it has a request out.
        let stopping = if self.alarm.is_stopping() {
            self.engine.held.take_if(|_| true)
        } else {
            Vec::new()
        };
        let mut stopping = stopping.into_iter().map(|waiting| (waiting, Fate::Drop));
        while let Some((waiting, fate)) = stopping
            .next()
            .or_else(|| self.engine.held.take_due(session.state()))
        {
            let (tag, request) = (waiting.ticket, waiting.request);
            self.through_bounce(tag, &request, |engine, data| {
                engine.resume(session, waiting, fate, data)
            });
        }
    }
}
