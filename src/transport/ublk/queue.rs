//! One queue of a ublk device. The kernel copies straight between a request's pages and the store's.

use std::convert::Infallible;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use nix::errno::Errno;

use super::abi::{self, Descriptor, SECTOR_SHIFT};
use super::zones;
use crate::engine::{
    Data, Disk, Failure, Medium, Operation, Outcome, Pieces, Pipeline, Request, Responder, Session,
    Window,
};
use crate::transport::errno::errno_of;
use crate::transport::thread::contain_panic;

/// The kernel's side of a queue.
pub trait Tags {
    fn descriptor(&self, tag: u16) -> Descriptor;

    /// Ends a request with the bytes that it moved, or with a negative errno.
    fn commit(&mut self, tag: u16, result: i32);

    /// Likewise for a zone append, which has landed at this sector.
    fn commit_append(&mut self, tag: u16, result: i32, sector: u64);
}

pub struct Queue<'a, T> {
    pub port: Port<'a, T>,
    pipeline: Pipeline<u16>,
    /// How many of the batch's tags have been taken up.
    begun: usize,
    has_panicked: bool,
}

pub struct Port<'a, T> {
    pub tags: T,
    device: &'a File,
    number: u16,
    pieces: Pieces,
    /// By tag: whether the pipeline has its request.
    in_pipeline: Vec<bool>,
    zone_capacity: u64,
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
fn request_in(descriptor: Descriptor, session: &Session) -> Option<Request> {
    let has = |flag| descriptor.op_flags & flag != 0;
    let (offset, len) = bytes_in(descriptor);
    let operation = match descriptor.op_flags & abi::OP_MASK {
        abi::OP_READ => Operation::Read,
        abi::OP_WRITE => Operation::Write,
        abi::OP_FLUSH => return Some(Request::new(Operation::Flush, 0, 0, false)),
        abi::OP_DISCARD => Operation::Discard,
        abi::OP_WRITE_ZEROES => Operation::Zero {
            unmap: !has(abi::IO_F_NOUNMAP),
        },
        abi::OP_ZONE_APPEND => Operation::Append,
        _ => return zones::request_in(descriptor, session.state().config().size),
    };
    Some(Request::new(operation, offset, len, has(abi::IO_F_FUA)))
}

#[inline]
fn carries_data(request: &Request) -> bool {
    matches!(
        request.operation,
        Operation::Read | Operation::Write | Operation::Append
    )
}

impl<'a, T: Tags> Queue<'a, T> {
    pub fn new(tags: T, device: &'a File, number: u16, depth: u16) -> Self {
        let port = Port {
            tags,
            device,
            number,
            pieces: Pieces::default(),
            in_pipeline: vec![false; depth.into()],
            zone_capacity: u64::MAX,
        };
        Queue {
            port,
            pipeline: Pipeline::default(),
            begun: 0,
            has_panicked: false,
        }
    }

    #[inline]
    pub fn time_to_next_release(&self) -> Option<Duration> {
        self.pipeline.time_to_next_release()
    }

    /// Runs the requests of these tags, and then the held ones that are due. With `stopping` it holds
    /// none, since the kernel does not stop a device while it has a request out.
    #[inline]
    pub fn serve_batch(&mut self, disk: &Disk, batch: &[u16], stopping: impl Fn() -> bool) {
        while contain_panic(|| {
            let mut session = disk.enter();
            let started = Instant::now();
            self.run_batch(&mut session, batch, &stopping);
            session.leave(started.elapsed());
        })
        .is_none()
        {
            self.recover_from_panic(disk);
        }
    }

    #[inline]
    fn run_batch(&mut self, session: &mut Session, batch: &[u16], stopping: impl FnOnce() -> bool) {
        while self.begun < batch.len() {
            if !self.has_panicked {
                self.run_single_pages(session, batch);
            }
            if let Some(&tag) = batch.get(self.begun) {
                self.begun += 1;
                self.submit(session, tag);
            }
        }
        if self.pipeline.holds_any() {
            if stopping() {
                let Ok(()) = self.pipeline.abort(session, &mut self.port, |_| true);
            }
            let Ok(_) = self.pipeline.release(session, &mut self.port);
        }
        self.begun = 0;
    }

    /// Fails the request at which `run_batch` has panicked, and the held ones. Given the same batch
    /// again, `run_batch` goes on after that request.
    #[cold]
    fn recover_from_panic(&mut self, disk: &Disk) {
        log::error!(
            "{}: a ublk queue has panicked, and fails the requests that it had begun",
            disk.name()
        );
        (self.pipeline, self.has_panicked) = (Pipeline::default(), true);
        for tag in 0..self.port.in_pipeline.len() {
            if self.port.in_pipeline[tag] {
                self.port.commit(tag as u16, -libc::EIO);
            }
        }
    }

    /// The fast path: runs reads and overwrites within one page until another request comes.
    #[inline(never)]
    fn run_single_pages(&mut self, session: &mut Session, batch: &[u16]) {
        let Port {
            tags,
            device,
            number,
            ..
        } = &mut self.port;
        session.with_single_pages(|pages| {
            for &tag in &batch[self.begun..] {
                let descriptor = tags.descriptor(tag);
                let ((offset, len), position) =
                    (bytes_in(descriptor), abi::data_offset(*number, tag));
                match descriptor.op_flags & (abi::OP_MASK | abi::IO_F_FUA) {
                    abi::OP_READ if pages.run::<false>(offset, len, device, position) => {}
                    abi::OP_WRITE if pages.run::<true>(offset, len, device, position) => {}
                    _ => break,
                }
                tags.commit(tag, len as i32);
                self.begun += 1;
            }
        });
    }

    #[inline]
    fn submit(&mut self, session: &mut Session, tag: u16) {
        self.port.in_pipeline[usize::from(tag)] = true;
        let Some(request) = request_in(self.port.tags.descriptor(tag), session) else {
            return self.port.commit(tag, -libc::EOPNOTSUPP);
        };
        if request.operation == Operation::Other {
            self.port.zone_capacity = session
                .state()
                .config()
                .options
                .device
                .zone_capacity
                .unwrap_or(u64::MAX);
        }
        let Ok(()) = self.pipeline.submit(session, &mut self.port, &tag, request);
    }
}

impl<T: Tags> Port<'_, T> {
    #[inline]
    fn commit(&mut self, tag: u16, result: i32) {
        self.in_pipeline[usize::from(tag)] = false;
        self.tags.commit(tag, result);
    }
}

impl<T: Tags> Responder for Port<'_, T> {
    type Ticket = u16;
    type Error = Infallible;
    const STATES_WRITE_GRANULARITY: bool = false;

    #[inline]
    fn execute(
        &mut self,
        &tag: &u16,
        request: &Request,
        medium: &mut impl Medium,
    ) -> Result<(), Failure> {
        if request.operation == Operation::Other {
            let report = zones::report(self.tags.descriptor(tag), self.zone_capacity, medium);
            let written = self
                .device
                .write_at(&report, abi::data_offset(self.number, tag));
            return written.map(drop).map_err(|_| Failure::Transfer);
        }
        let window = Window {
            file: self.device,
            position: abi::data_offset(self.number, tag),
            len: request.len() as usize,
            pieces: &mut self.pieces,
        };
        // mkfs zeroes far more than it will ever use, so zeros never take memory here.
        request.apply(
            medium,
            if carries_data(request) {
                Data::Window(window)
            } else {
                Data::None
            },
        )
    }

    /// A partial result would make the kernel send the rest as a new request, so a failure is whole.
    #[inline]
    fn respond(
        &mut self,
        &tag: &u16,
        request: &Request,
        outcome: Outcome,
    ) -> Result<(), Infallible> {
        let result = match outcome.failure().map(errno_of) {
            None if request.operation == Operation::Append => {
                self.in_pipeline[usize::from(tag)] = false;
                let sector = request.range.start >> SECTOR_SHIFT;
                self.tags.commit_append(tag, request.len() as i32, sector);
                return Ok(());
            }
            None if carries_data(request) => match outcome {
                Outcome::Short(len) => len as i32,
                _ => request.len() as i32,
            },
            None if request.operation == Operation::Other => zones::WHOLE_BUFFER,
            None => 0,
            Some(errno @ (Errno::ENOSPC | Errno::ENODATA | Errno::ETOOMANYREFS)) => -(errno as i32),
            Some(_) => -libc::EIO,
        };
        self.commit(tag, result);
        Ok(())
    }
}
