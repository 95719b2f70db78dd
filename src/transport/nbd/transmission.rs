//! From the bytes of requests to the bytes of replies, a batch at a time. It does no I/O of its own.

use std::convert::Infallible;
use std::time::Duration;

use scsi::Store;

use super::wire::{
    ALLOCATION_CONTEXT, HEADER_LEN, Header, Limits, MAX_PAYLOAD, Replies, chunk, command, error,
};
use crate::engine::{
    Data, Failure, Medium, Operation, Outcome, Pipeline, Request, Responder, Session,
};

/// A batch ends once its replies are this long, or after a request that covers more.
pub const BATCH_BYTES: usize = 1 << 20;
/// No more requests are taken while fault rules hold this many, or this much data.
const MOST_HELD: (usize, u64) = (1024, 32 << 20);
const MOST_EXTENTS: usize = 4096;

/// What negotiation has settled.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Terms {
    pub structured: bool,
    pub allocation: bool,
    /// The client is this machine's kernel.
    pub kernel: bool,
    /// So many bytes of the first reply have been sent already.
    pub sent_ahead: usize,
}

/// Why a batch ended.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Pause {
    /// The next request is this long, and has not all come.
    Needs(usize),
    /// The replies should be sent before it goes on.
    Full,
    /// Held requests have to be released before it goes on.
    Held,
    /// The client has said goodbye, or something that cannot be followed.
    Close,
}

pub struct Transmission {
    /// A held request keeps its bytes: the header, and a write's data.
    pipeline: Pipeline<[u8]>,
    port: Port,
}

struct Port {
    terms: Terms,
    replies: Replies,
    /// Where the reply starts that a read has just filled.
    read_reply: Option<usize>,
}

/// The header and the payload of a request that has been parsed once.
#[inline]
fn split(request: &[u8]) -> (Header, &[u8]) {
    let (header, payload) = request.split_first_chunk().expect("a whole request");
    (Header::parse(header).expect("a valid header"), payload)
}

impl Transmission {
    pub fn new(terms: Terms) -> Transmission {
        Transmission {
            pipeline: Pipeline::default(),
            port: Port {
                terms,
                replies: Replies::default(),
                read_reply: None,
            },
        }
    }

    pub fn replies(&mut self) -> &mut Replies {
        &mut self.port.replies
    }

    pub fn time_to_next_release(&self) -> Option<Duration> {
        self.pipeline.time_to_next_release()
    }

    /// Runs up to `limit` whole requests from the start of `input`, and returns the bytes that it has used.
    pub fn run_batch(
        &mut self,
        session: &mut Session,
        input: &[u8],
        limit: usize,
    ) -> (usize, Pause) {
        if self.pipeline.holds_any() {
            let Ok(_) = self.pipeline.release(session, &mut self.port);
        }
        let (mut used, mut limits) = (0, Limits::of(session.state().config()));
        if self.port.terms.kernel {
            // It reads before it can be told of a limit, and keeps to it from then on.
            limits.max_transfer = MAX_PAYLOAD;
        }
        for _ in 0..limit {
            if self.port.is_full() {
                break;
            }
            let (requests, bytes) = self.pipeline.held_load();
            if requests >= MOST_HELD.0 || bytes >= MOST_HELD.1 {
                return (used, Pause::Held);
            }
            let Some(header) = input[used..].first_chunk() else {
                return (used, Pause::Needs(HEADER_LEN));
            };
            let Some(header) =
                Header::parse(header).filter(|header| header.command != command::DISCONNECT)
            else {
                return (used, Pause::Close);
            };
            let len = HEADER_LEN + header.payload_len();
            let Some(whole) = input[used..].get(..len) else {
                return (used, Pause::Needs(len));
            };
            match request_of(&header, limits) {
                Some(request) => {
                    let Ok(()) = self
                        .pipeline
                        .submit(session, &mut self.port, whole, request);
                }
                None => self.port.run_other(session, &header),
            }
            used += len;
            if header.len as usize > BATCH_BYTES {
                break;
            }
        }
        (used, Pause::Full)
    }
}

#[inline]
fn request_of(header: &Header, limits: Limits) -> Option<Request> {
    let (operation, more_flags) = match header.command {
        command::READ if header.len <= limits.max_transfer => (Operation::Read, 0),
        command::WRITE if header.len <= limits.max_transfer => (Operation::Write, 0),
        command::FLUSH if (header.offset, header.len) == (0, 0) => (Operation::Flush, 0),
        command::TRIM if limits.trims => (Operation::Discard, 0),
        command::WRITE_ZEROES => (
            Operation::Zero {
                unmap: header.flags & command::NO_HOLE == 0,
            },
            command::NO_HOLE,
        ),
        _ => return None,
    };
    let fua = header.flags & command::FUA != 0;
    (header.flags & !(command::FUA | more_flags) == 0)
        .then(|| Request::new(operation, header.offset, header.len.into(), fua))
}

impl Responder for Port {
    type Ticket = [u8];
    type Error = Infallible;

    /// A read fills its reply in place.
    #[inline]
    fn execute(
        &mut self,
        whole: &[u8],
        request: &Request,
        medium: &mut impl Medium,
    ) -> Result<(), Failure> {
        let (header, payload) = split(whole);
        let data = match request.operation {
            Operation::Read => {
                self.read_reply = Some(self.replies.bytes().len());
                match header.len {
                    _ if !self.terms.structured => self.replies.simple(header.cookie, 0),
                    0 => self.replies.chunk(header.cookie, chunk::NONE, &[], 0),
                    len => self.replies.chunk(
                        header.cookie,
                        chunk::DATA,
                        &header.offset.to_be_bytes(),
                        len,
                    ),
                }
                Data::Into(self.replies.room(header.len as usize))
            }
            Operation::Write => Data::From(payload),
            // mkfs zeroes far more than it will ever use, so the kernel's zeros never take memory.
            Operation::Zero { unmap: false } if !self.terms.kernel => Data::Zeros,
            _ => Data::None,
        };
        request.apply(medium, data)
    }

    #[inline]
    fn respond(&mut self, whole: &[u8], _: &Request, outcome: Outcome) -> Result<(), Infallible> {
        match (outcome.failure(), self.read_reply.take()) {
            (None, Some(_)) => {}
            (None, None) => self.replies.simple(split(whole).0.cookie, 0),
            (Some(failure), start) => {
                let (header, _) = split(whole);
                self.replies.truncate(start.unwrap_or(usize::MAX));
                self.fail(&header, header.error_for(failure));
            }
        }
        Ok(())
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.replies.bytes().len() >= BATCH_BYTES
    }
}

impl Port {
    /// Answers what is not a request to the pipeline.
    #[cold]
    fn run_other(&mut self, session: &mut Session, header: &Header) {
        let outcome = match header.command {
            command::BLOCK_STATUS => self.block_status(session, header),
            _ => Err(error::INVALID),
        };
        if let Err(error) = outcome {
            session.account(&scsi::access(&[]), false, None);
            self.fail(header, error);
        }
    }

    #[cold]
    fn fail(&mut self, header: &Header, error: u32) {
        if self.terms.structured && matches!(header.command, command::READ | command::BLOCK_STATUS)
        {
            let no_message = [0; 2];
            self.replies.chunk(
                header.cookie,
                chunk::ERROR,
                &[&error.to_be_bytes()[..], &no_message].concat(),
                0,
            );
        } else {
            self.replies.simple(header.cookie, error);
        }
    }

    #[cold]
    fn block_status(&mut self, session: &mut Session, header: &Header) -> Result<(), u32> {
        let end = header.offset.saturating_add(header.len.into());
        if !self.terms.allocation
            || header.len == 0
            || end > session.state().config().size
            || header.flags & !(command::ONE_EXTENT | command::FUA) != 0
        {
            return Err(error::INVALID);
        }
        // A disk without its data has no holes to report either.
        if session.state().outage().is_some() {
            return Err(error::IO);
        }
        let most = if header.flags & command::ONE_EXTENT != 0 {
            1
        } else {
            MOST_EXTENTS
        };
        let (mut words, mut offset) = (vec![ALLOCATION_CONTEXT], header.offset);
        while offset < end && words.len() / 2 < most {
            let extent = session.extent(offset, end - offset);
            words.extend([
                extent.len as u32,
                if extent.mapped {
                    0
                } else {
                    chunk::HOLE_OF_ZEROS
                },
            ]);
            offset += extent.len;
        }
        self.replies.chunk(
            header.cookie,
            chunk::BLOCK_STATUS,
            &words
                .into_iter()
                .flat_map(u32::to_be_bytes)
                .collect::<Vec<_>>(),
            0,
        );
        Ok(())
    }
}
