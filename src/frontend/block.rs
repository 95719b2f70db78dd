//! Plain block requests, as ublk and NBD bring them, with the same limits and faults as SCSI commands.

use std::time::{Duration, Instant};

use scsi::{Access, Kind, Sense, Store, StoreError};

use crate::disk::{Session, State};
use crate::fault::{Distortion, Fate, Held, Hold, Verdict};

/// Neither protocol can say BUSY, so the request is tried again here, as a SCSI initiator would.
const BUSY_RETRY: Hold = Hold {
    rule: None,
    delay: Some(Duration::from_millis(10)),
};
const MEDIUM_ERROR: u8 = 0x03;
const DATA_PROTECT: u8 = 0x07;
const SPACE_ALLOCATION_FAILED: (u8, u8) = (0x27, 0x07);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Operation {
    Read,
    Write,
    Flush,
    /// The range reads as zeros and takes no memory.
    Discard,
    /// The range reads as zeros and has its memory.
    Zero,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Request {
    pub operation: Operation,
    pub offset: u64,
    pub len: u64,
    pub fua: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Failure {
    OutOfRange,
    ReadOnly,
    NoSpace,
    Medium,
    Other,
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Failure {
        if error == StoreError::NoSpace {
            Failure::NoSpace
        } else {
            Failure::Other
        }
    }
}

impl From<Sense> for Failure {
    fn from(sense: Sense) -> Failure {
        match sense.key() {
            MEDIUM_ERROR => Failure::Medium,
            DATA_PROTECT if (sense.asc(), sense.ascq()) == SPACE_ALLOCATION_FAILED => {
                Failure::NoSpace
            }
            DATA_PROTECT => Failure::ReadOnly,
            _ => Failure::Other,
        }
    }
}

impl Request {
    #[inline]
    pub fn access(&self, block_size: u32) -> Access {
        let kind = match self.operation {
            Operation::Read => Kind::Read,
            Operation::Write | Operation::Zero => Kind::Write,
            Operation::Flush => Kind::Flush,
            Operation::Discard => Kind::Discard,
        };
        let shift = block_size.trailing_zeros();
        let lba = self.offset >> shift;
        let blocks = if self.len == 0 {
            0
        } else {
            (self.offset.saturating_add(self.len - 1) >> shift) - lba + 1
        };
        Access {
            kind,
            lba,
            blocks,
            fua: self.fua,
        }
    }

    #[inline]
    pub fn check(&self, state: &State) -> Result<(), Failure> {
        match self.operation {
            Operation::Write | Operation::Discard | Operation::Zero
                if state.record.options.read_only =>
            {
                Err(Failure::ReadOnly)
            }
            _ if self.offset.saturating_add(self.len) > state.record.size => {
                Err(Failure::OutOfRange)
            }
            _ => Ok(()),
        }
    }

    /// `data` has the length of a read or a write.
    #[inline]
    fn apply(&self, store: &mut impl Store, data: &mut [u8]) -> Result<(), Failure> {
        match self.operation {
            Operation::Read => return Ok(store.read(self.offset, data)?),
            Operation::Flush => return Ok(store.flush()?),
            Operation::Write => store.write(self.offset, data)?,
            Operation::Discard => store.discard(self.offset, self.len)?,
            Operation::Zero => self.write_zeros(store)?,
        }
        Ok(if self.fua {
            store.persist(self.offset, self.len)
        } else {
            Ok(())
        }?)
    }

    fn write_zeros(&self, store: &mut impl Store) -> Result<(), StoreError> {
        const ZEROS: &[u8] = &[0; 4096];
        store.reserve(self.offset, self.len)?;
        let end = self.offset + self.len;
        (self.offset..end).step_by(ZEROS.len()).try_for_each(|at| {
            store.write(at, &ZEROS[..(end - at).min(ZEROS.len() as u64) as usize])
        })
    }
}

/// Counts a request that has ended.
#[inline]
pub fn count(
    session: &mut Session,
    access: &Access,
    outcome: Result<(), Failure>,
) -> Result<(), Failure> {
    match outcome {
        Ok(()) => session.count(access),
        Err(_) => session.count_failure(access.kind),
    }
    outcome
}

/// A request that a fault rule keeps waiting, with whatever its protocol needs to finish it.
pub struct Waiting<T> {
    pub request: Request,
    pub ticket: T,
    since: Instant,
    /// It was BUSY, and the rules have not let it pass yet.
    retry: bool,
}

/// Runs the requests of one queue. None from `submit` or `resume` means that the request is held.
pub struct Engine<T> {
    pub held: Held<Waiting<T>>,
}

enum Progress {
    Ended(Result<(), Failure>),
    Waits(Hold),
}

impl<T> Engine<T> {
    pub fn new() -> Self {
        Engine {
            held: Held::default(),
        }
    }

    #[inline]
    pub fn submit(
        &mut self,
        session: &mut Session,
        request: Request,
        data: &mut [u8],
        ticket: impl FnOnce(&[u8]) -> T,
    ) -> Option<Result<(), Failure>> {
        if session.state().is_calm() {
            let access = request.access(session.state().record.block_size);
            let outcome = request
                .check(session.state())
                .and_then(|()| request.apply(session, data));
            return Some(count(session, &access, outcome));
        }
        let since = Instant::now();
        match judge(session, &request, data, since) {
            Progress::Ended(outcome) => Some(outcome),
            Progress::Waits(hold) => self.hold(
                session,
                Waiting {
                    request,
                    ticket: ticket(data),
                    since,
                    retry: false,
                },
                hold,
            ),
        }
    }

    fn hold(
        &mut self,
        session: &Session,
        mut waiting: Waiting<T>,
        hold: Hold,
    ) -> Option<Result<(), Failure>> {
        waiting.retry = hold == BUSY_RETRY;
        let (state, since) = (session.state(), waiting.since);
        self.held
            .push(waiting, hold, state, since, state.record.timeout());
        None
    }

    /// Goes on with what `held.take_due` has given.
    pub fn resume(
        &mut self,
        session: &mut Session,
        waiting: Waiting<T>,
        fate: Fate,
        data: &mut [u8],
    ) -> Option<Result<(), Failure>> {
        let (request, since) = (waiting.request, waiting.since);
        match fate {
            Fate::Drop => Some(end(session, &request, since, Err(Failure::Other))),
            Fate::Run if !waiting.retry && session.state().outage().is_none() => {
                Some(run(session, &request, data, None, since))
            }
            Fate::Run => match judge(session, &request, data, since) {
                Progress::Ended(outcome) => Some(outcome),
                Progress::Waits(hold) => self.hold(session, waiting, hold),
            },
        }
    }
}

#[cold]
fn judge(session: &mut Session, request: &Request, data: &mut [u8], since: Instant) -> Progress {
    let access = request.access(session.state().record.block_size);
    Progress::Ended(
        match request
            .check(session.state())
            .map(|()| session.judge(&access, false))
        {
            Ok(Verdict::Run(distortion)) => run(session, request, data, distortion, since),
            Ok(Verdict::Busy) => return Progress::Waits(BUSY_RETRY),
            Ok(Verdict::Hold(hold)) => return Progress::Waits(hold),
            Ok(Verdict::Fail(sense)) => end(session, request, since, Err(sense.into())),
            Err(failure) => end(session, request, since, Err(failure)),
        },
    )
}

fn run(
    session: &mut Session,
    request: &Request,
    data: &mut [u8],
    distortion: Option<Distortion>,
    since: Instant,
) -> Result<(), Failure> {
    let outcome = session.carefully(distortion, |store| request.apply(store, data));
    end(session, request, since, outcome)
}

fn end(
    session: &mut Session,
    request: &Request,
    since: Instant,
    outcome: Result<(), Failure>,
) -> Result<(), Failure> {
    let access = request.access(session.state().record.block_size);
    session.trace(&access, since, outcome.is_ok());
    count(session, &access, outcome)
}
