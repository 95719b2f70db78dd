//! From the bytes of requests to the bytes of replies, a batch at a time. It does no I/O of its own.

use scsi::{Kind, Store};

use super::wire::{
    ALLOCATION_CONTEXT, HEADER_LEN, Header, MAX_PAYLOAD, Replies, chunk, command, error,
};
use crate::disk::Session;
use crate::frontend::block::{Engine, Failure, Operation, Request};

/// A batch ends once its replies are this long, or after a request that covers more.
pub const BATCH_BYTES: usize = 1 << 20;
/// No more requests are taken while fault rules hold this many, or this much data.
const MOST_HELD: (usize, usize) = (1024, 32 << 20);
const MOST_EXTENTS: usize = 4096;

/// What negotiation has settled.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Terms {
    pub structured: bool,
    pub allocation: bool,
    /// The client is this machine's kernel.
    pub kernel: bool,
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
    terms: Terms,
    /// A held request keeps its header and a write's data.
    pub engine: Engine<(Header, Vec<u8>)>,
    held: (usize, usize),
    pub replies: Replies,
}

impl Transmission {
    pub fn new(terms: Terms) -> Transmission {
        Transmission {
            terms,
            engine: Engine::new(),
            held: (0, 0),
            replies: Replies::default(),
        }
    }

    /// Runs up to `limit` whole requests from the start of `input`, and returns the bytes that it has used.
    pub fn run_batch(
        &mut self,
        session: &mut Session,
        input: &mut [u8],
        limit: usize,
    ) -> (usize, Pause) {
        self.release_held(session);
        if self.replies.bytes().len() >= BATCH_BYTES {
            return (0, Pause::Full);
        }
        let mut used = 0;
        for _ in 0..limit {
            if self.held.0 >= MOST_HELD.0 || self.held.1 >= MOST_HELD.1 {
                return (used, Pause::Held);
            }
            let Some((bytes, rest)) = input[used..].split_first_chunk_mut() else {
                return (used, Pause::Needs(HEADER_LEN));
            };
            let Some(header) =
                Header::parse(bytes).filter(|header| header.command != command::DISCONNECT)
            else {
                return (used, Pause::Close);
            };
            let len = HEADER_LEN + header.payload_len();
            let Some(payload) = rest.get_mut(..header.payload_len()) else {
                return (used, Pause::Needs(len));
            };
            self.run(session, header, payload);
            used += len;
            if self.replies.bytes().len() >= BATCH_BYTES || header.len as usize > BATCH_BYTES {
                break;
            }
        }
        (used, Pause::Full)
    }

    #[inline]
    fn request_for(&self, header: &Header) -> Option<Request> {
        let (operation, more_flags) = match header.command {
            command::READ if header.len <= MAX_PAYLOAD => (Operation::Read, 0),
            command::WRITE => (Operation::Write, 0),
            command::FLUSH if (header.offset, header.len) == (0, 0) => (Operation::Flush, 0),
            command::TRIM => (Operation::Discard, 0),
            // mkfs zeroes far more than it will ever use, so the kernel's zeros never take memory.
            command::WRITE_ZEROES if header.flags & command::NO_HOLE != 0 && !self.terms.kernel => {
                (Operation::Zero, command::NO_HOLE)
            }
            command::WRITE_ZEROES => (Operation::Discard, command::NO_HOLE),
            _ => return None,
        };
        let request = Request {
            operation,
            offset: header.offset,
            len: header.len.into(),
            fua: header.flags & command::FUA != 0,
        };
        (header.flags & !(command::FUA | more_flags) == 0).then_some(request)
    }

    #[inline]
    fn run(&mut self, session: &mut Session, header: Header, payload: &mut [u8]) {
        let Some(request) = self.request_for(&header) else {
            let outcome = if header.command == command::BLOCK_STATUS {
                self.block_status(session, &header)
            } else {
                Err(error::INVALID)
            };
            if let Err(error) = outcome {
                session.count_failure(Kind::Other);
                self.fail(&header, error);
            }
            return;
        };
        let kept = header.payload_len();
        self.answer(&header, payload, |engine, data| {
            engine.submit(session, request, data, |data| {
                (header, data[..kept].to_vec())
            })
        });
    }

    /// Lets a read fill its reply in place, and takes the reply back unless it has succeeded.
    #[inline]
    fn answer(
        &mut self,
        header: &Header,
        payload: &mut [u8],
        run: impl FnOnce(&mut Engine<(Header, Vec<u8>)>, &mut [u8]) -> Option<Result<(), Failure>>,
    ) {
        let (before, reads) = (self.replies.bytes().len(), header.command == command::READ);
        match header.len {
            _ if !(reads && self.terms.structured) => self.replies.simple(header.cookie, 0),
            0 => self.replies.chunk(header.cookie, chunk::NONE, &[], 0),
            len => self.replies.chunk(
                header.cookie,
                chunk::DATA,
                &header.offset.to_be_bytes(),
                len,
            ),
        }
        let outcome = run(
            &mut self.engine,
            if reads {
                self.replies.room(header.len as usize)
            } else {
                payload
            },
        );
        if outcome == Some(Ok(())) {
            return;
        }
        self.replies.truncate(before);
        match outcome {
            Some(Err(failure)) => self.fail(header, header.error_for(failure)),
            _ => self.held = (self.held.0 + 1, self.held.1 + header.payload_len()),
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
            || end > session.state().record.size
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

    #[inline]
    fn release_held(&mut self, session: &mut Session) {
        while !self.engine.held.is_empty()
            && self.replies.bytes().len() < BATCH_BYTES
            && let Some((waiting, fate)) = self.engine.held.take_due(session.state())
        {
            let (header, mut payload) = waiting.ticket.clone();
            self.held = (self.held.0 - 1, self.held.1 - header.payload_len());
            self.answer(&header, &mut payload, |engine, data| {
                engine.resume(session, waiting, fate, data)
            });
        }
    }
}
