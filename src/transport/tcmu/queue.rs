//! One batch: from entries in the ring, through the SCSI unit and the pipeline, to completions.

use std::time::{Duration, Instant};

use scsi::{Pieces, Sense};
use uio::{Backstore, Buffer, Command, Corruption, Entry, Ring, Status, TaskManagement};

use super::target::Target;
use super::translate::{request_of, sense_of};
use crate::engine::{
    Disk, Failure, Medium, Operation, Outcome, Pipeline, Request, Responder, Session, State,
};

const INQUIRY: u8 = 0x12;
const START_STOP_UNIT: u8 = 0x1b;
/// REPORT TARGET PORT GROUPS is one of its actions.
const MAINTENANCE_IN: u8 = 0xa3;
/// A batch ends once it has moved this much, so that short commands do not wait for a run of long ones.
const BATCH_BYTES: u64 = 8 << 20;

struct Data<'a>(Buffer<'a>);

impl Pieces for Data<'_> {
    #[inline]
    fn left(&self) -> usize {
        self.0.remaining()
    }

    #[inline]
    fn take(&mut self, max: usize) -> &mut [u8] {
        self.0.take(max)
    }
}

pub struct Batch {
    /// How many entries it read.
    pub entries: usize,
    /// It ended because the ring was empty.
    pub drained: bool,
    /// It answered commands that a fault rule had held since then.
    pub held_since: Option<Instant>,
}

pub struct Queue {
    command: Command,
    target: Target,
    pipeline: Pipeline<Command>,
    most_commands: usize,
    most_blocks: u64,
}

/// Runs and completes the commands that go through the pipeline's stages.
struct Port<'a> {
    ring: &'a mut Ring,
    target: &'a mut Target,
    /// The earliest that the commands in the ring can have been sent.
    sent: Instant,
    /// How much of its buffer the command that has just run has used.
    used: usize,
}

/// Opcodes of the reads and writes, which neither ask for the identity nor change a setting.
#[inline]
fn is_transfer(opcode: u8) -> bool {
    opcode & 0x1D == 0x08
}

impl Queue {
    pub fn new(
        disk: &Disk,
        backstore: Option<Backstore>,
        optimal_transfer_blocks: u32,
        most_commands: usize,
    ) -> Queue {
        let target = Target::new(disk, backstore, optimal_transfer_blocks);
        Queue {
            command: Command::default(),
            most_blocks: BATCH_BYTES / u64::from(target.unit.config().block_size),
            target,
            pipeline: Pipeline::default(),
            most_commands,
        }
    }

    /// For when the ring is reset, which ends them all.
    pub fn forget_held(&mut self) {
        self.pipeline = Pipeline::default();
    }

    /// From now on it answers NOT READY.
    pub fn fail(&mut self) {
        self.forget_held();
        self.target.fail();
    }

    #[inline]
    pub fn time_to_next_release(&self) -> Option<Duration> {
        self.pipeline.time_to_next_release()
    }

    /// `sent` is the earliest that the commands in the ring can have been sent. While `must_return` holds,
    /// commands that a rule holds go back to their initiators.
    #[inline]
    pub fn run_batch(
        &mut self,
        ring: &mut Ring,
        session: &mut Session,
        sent: Instant,
        must_return: impl FnOnce() -> bool,
    ) -> Result<Batch, Corruption> {
        let Queue {
            command,
            target,
            pipeline,
            ..
        } = self;
        let mut batch = Batch {
            entries: 0,
            drained: false,
            held_since: None,
        };
        let mut blocks = 0u64;
        for _ in 0..self.most_commands {
            match ring.next_entry(command)? {
                Some(Entry::Command)
                    if session.state().revision() == target.plain_revision
                        && is_transfer(command.cdb()[0]) =>
                {
                    blocks += run_transfer(ring, target, session, command)?;
                }
                Some(Entry::Command) => {
                    let moved = Port::new(ring, target, sent).submit(pipeline, session, command)?;
                    blocks = blocks.saturating_add(moved);
                }
                Some(Entry::TaskManagement(request)) => {
                    Port::new(ring, target, sent).manage_tasks(pipeline, session, &request)?
                }
                None => {
                    batch.drained = true;
                    break;
                }
            }
            batch.entries += 1;
            if blocks >= self.most_blocks {
                break;
            }
        }
        // Held commands come last, so that an abort which is in the ring already gets to them first.
        if pipeline.holds_any() {
            target.catch_up(session);
            let port = &mut Port::new(ring, target, sent);
            batch.held_since = pipeline.release(session, port)?;
            if must_return() && pipeline.return_held(port)? {
                batch.held_since.get_or_insert_with(Instant::now);
            }
        }
        Ok(batch)
    }
}

/// A READ or WRITE of a plain disk, which the unit validates as it runs it. Returns the blocks that it moved.
#[inline]
fn run_transfer(
    ring: &mut Ring,
    target: &mut Target,
    session: &mut Session,
    command: &Command,
) -> Result<u64, Corruption> {
    let mut data = Data(ring.buffer(command));
    match target.unit.execute(command.cdb(), &mut data, session) {
        Ok(access) => {
            let completion = data.0.finish(Status::Good);
            session.account(&access, true, None);
            ring.complete(command, completion, &target.sense)
                .map(|()| access.blocks)
        }
        Err(sense) => Port::new(ring, target, Instant::now())
            .refuse(session, command, sense)
            .map(|()| 0),
    }
}

impl<'a> Port<'a> {
    fn new(ring: &'a mut Ring, target: &'a mut Target, sent: Instant) -> Self {
        Port {
            ring,
            target,
            sent,
            used: 0,
        }
    }

    /// Returns the blocks that the command covers.
    #[cold]
    fn submit(
        &mut self,
        pipeline: &mut Pipeline<Command>,
        session: &mut Session,
        command: &Command,
    ) -> Result<u64, Corruption> {
        self.target.catch_up(session);
        // Short of memory, the kernel reaps completions without a doorbell.
        session.follow_arrivals(self.ring.head_reads());
        match command.cdb()[0] {
            INQUIRY | MAINTENANCE_IN => self.target.reread_identity(session),
            START_STOP_UNIT => self.target.reread_reservation(),
            _ => {}
        }
        let request = match self
            .target
            .unit
            .plan(command.cdb(), &mut Data(self.ring.buffer(command)))
        {
            Ok(plan) => request_of(plan),
            Err(sense) => return self.refuse(session, command, sense).map(|()| 0),
        };
        let bytes: u64 = request.ranges().map(|bytes| bytes.end - bytes.start).sum();
        pipeline.submit(session, self, command, request)?;
        self.target.record_settings(session);
        Ok(bytes / u64::from(self.target.unit.config().block_size))
    }

    /// Fails a command that never became a request.
    #[cold]
    fn refuse(
        &mut self,
        session: &mut Session,
        command: &Command,
        sense: Sense,
    ) -> Result<(), Corruption> {
        session.account(&scsi::access(command.cdb()), false, Some(Instant::now()));
        self.complete(command, Status::CheckCondition, Some(sense), 0)
    }

    fn complete(
        &mut self,
        command: &Command,
        status: Status,
        sense: Option<Sense>,
        len: usize,
    ) -> Result<(), Corruption> {
        if let Some(sense) = sense {
            self.target.unit.encode_sense(sense, &mut self.target.sense);
        }
        let completion = self.ring.buffer(command).finish_with_data(status, len);
        self.ring.complete(command, completion, &self.target.sense)
    }

    #[cold]
    fn manage_tasks(
        &mut self,
        pipeline: &mut Pipeline<Command>,
        session: &mut Session,
        request: &TaskManagement,
    ) -> Result<(), Corruption> {
        pipeline.abort(session, self, |command| {
            request.aborted.contains(&command.id())
        })?;
        if request.reset {
            self.target.catch_up(session);
            self.target.reset(session);
        }
        Ok(())
    }
}

impl Responder for Port<'_> {
    type Ticket = Command;
    type Error = Corruption;
    const CAN_SAY_BUSY: bool = true;

    fn execute(
        &mut self,
        command: &Command,
        _: &Request,
        medium: &mut impl Medium,
    ) -> Result<(), Failure> {
        let mut data = Data(self.ring.buffer(command));
        let room = data.left();
        let result = self.target.unit.execute(command.cdb(), &mut data, medium);
        self.used = room - data.left();
        result.map(drop).map_err(Failure::Sense)
    }

    fn respond(
        &mut self,
        command: &Command,
        request: &Request,
        outcome: Outcome,
    ) -> Result<(), Corruption> {
        let used = std::mem::take(&mut self.used);
        match outcome {
            Outcome::Done => self.complete(command, Status::Good, None, used),
            Outcome::Short(len) => {
                self.complete(command, Status::Good, None, used.min(len as usize))
            }
            Outcome::Recovered(sense) => {
                self.complete(command, Status::CheckCondition, Some(sense), used)
            }
            Outcome::Failed {
                failure: Failure::QueueFull,
                ..
            } => {
                let completion = self.ring.buffer(command).finish_task_set_full();
                self.ring.complete(command, completion, &self.target.sense)
            }
            Outcome::Failed { done, failure } => {
                let sense = sense_of(failure, request.operation);
                let status = sense.map_or(Status::Busy, |_| Status::CheckCondition);
                let read = if request.operation == Operation::Read {
                    used.min(done as usize)
                } else {
                    0
                };
                self.complete(command, status, sense, read)
            }
        }
    }

    fn timeout(&self, state: &State) -> (Instant, Duration) {
        (
            self.sent,
            self.target
                .timeout(self.sent)
                .unwrap_or_else(|| state.config().timeout()),
        )
    }
}
