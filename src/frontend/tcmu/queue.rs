//! One batch: from entries in the ring, through the SCSI unit and the disk, to completions.

use std::time::{Duration, Instant};

use scsi::{Access, Attention, Config, Kind, Pieces, Sense, Settings, Unit};
use uio::{Backstore, Buffer, Command, Corruption, Entry, Ring, SENSE_LEN, Status, TaskManagement};

use super::identity::{identity, timeout_of};
use crate::disk::{Disk, Session};
use crate::fault::{Distortion, Fate, Held, Verdict};

const TEST_UNIT_READY: u8 = 0x00;
const INQUIRY: u8 = 0x12;
const UNIT_ATTENTION: u8 = 0x06;
const COMMAND_TIMED_OUT: Sense = Sense::new(0x0B, 0x2E, 0x02);
const COMMAND_ABORTED: Sense = Sense::new(0x0B, 0x00, 0x00);
/// A batch ends once it has moved this much, so that short commands do not wait for a run of long ones.
const BATCH_BYTES: u64 = 8 << 20;
/// Never the epoch of a disk.
const UNSEEN: u64 = 0;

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
    runner: Runner,
    most_commands: usize,
    most_blocks: u64,
}

struct Runner {
    unit: Unit,
    backstore: Option<Backstore>,
    sense: [u8; SENSE_LEN],
    /// Each with the moment that it was read.
    held: Held<(Command, Instant)>,
    recorded_settings: u32,
    seen_epoch: u64,
    /// The same while the disk is calm, so that one comparison chooses the fast path.
    calm_epoch: u64,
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
        let record = &disk.state().record;
        let unit = Unit::new(Config {
            physical_block_size: record.physical_block_size(),
            optimal_transfer_blocks,
            read_only: record.options.read_only,
            rotational: record.options.rotational,
            allow_erase: record.options.allow_erase,
            write_cache: record.options.is_volatile(),
            thin: true,
            atomic: true,
            behind_lio: true,
            ..Config::new(
                record.size,
                record.block_size,
                identity(record, backstore.as_ref()),
            )
        });
        let runner = Runner {
            unit,
            backstore,
            sense: [0; SENSE_LEN],
            held: Held::default(),
            recorded_settings: 0,
            seen_epoch: UNSEEN,
            calm_epoch: UNSEEN,
        };
        Queue {
            command: Command::default(),
            runner,
            most_commands,
            most_blocks: BATCH_BYTES / u64::from(record.block_size),
        }
    }

    /// For when the ring is reset, which ends them all.
    pub fn forget_held(&mut self) {
        self.runner.held = Held::default();
    }

    #[inline]
    pub fn time_to_next_release(&self) -> Option<Duration> {
        self.runner.held.time_to_next()
    }

    /// `sent` is the earliest that the commands in the ring can have been sent.
    #[inline]
    pub fn run_batch(
        &mut self,
        ring: &mut Ring,
        session: &mut Session,
        sent: Instant,
    ) -> Result<Batch, Corruption> {
        let Queue {
            command, runner, ..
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
                    if session.state().epoch == runner.calm_epoch
                        && is_transfer(command.cdb()[0]) =>
                {
                    blocks += runner.run_transfer(ring, session, command)?;
                }
                Some(Entry::Command) => {
                    blocks = blocks.saturating_add(runner.run_any(ring, session, command, sent)?)
                }
                Some(Entry::TaskManagement(request)) => {
                    runner.manage_tasks(ring, session, &request)?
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
        if !runner.held.is_empty() {
            batch.held_since = runner.release_held(ring, session)?;
        }
        Ok(batch)
    }
}

impl Runner {
    /// The fast path. Like `run_any` it returns the blocks that the command moved.
    #[inline]
    fn run_transfer(
        &mut self,
        ring: &mut Ring,
        session: &mut Session,
        command: &Command,
    ) -> Result<u64, Corruption> {
        let mut data = Data(ring.buffer(command));
        match self.unit.execute(command.cdb(), &mut data, session) {
            Ok(access) => {
                let completion = data.0.finish(Status::Good);
                session.count(&access);
                ring.complete(command, completion, &self.sense)
                    .map(|()| access.blocks)
            }
            Err(sense) => self
                .refuse(ring, session, command, Some(sense), Instant::now())
                .map(|()| 0),
        }
    }

    #[cold]
    fn run_any(
        &mut self,
        ring: &mut Ring,
        session: &mut Session,
        command: &Command,
        sent: Instant,
    ) -> Result<u64, Corruption> {
        let started = Instant::now();
        let access = scsi::access(command.cdb());
        let readiness_test = command.cdb()[0] == TEST_UNIT_READY;
        // A command that only collects an attention comes again, and must not count twice.
        if (access.kind != Kind::Other || readiness_test)
            && !session.state().record.faults.is_empty()
            && let Some(attention) = self.take_attention(ring, session, command)
        {
            self.refuse(ring, session, command, Some(attention), started)?;
            return Ok(0);
        }
        match session.judge(&access, readiness_test) {
            Verdict::Run(distortion) => {
                return self.run(ring, session, command, distortion, started);
            }
            Verdict::Fail(sense) => self.refuse(ring, session, command, Some(sense), started)?,
            Verdict::Busy => self.refuse(ring, session, command, None, started)?,
            Verdict::Hold(hold) => {
                let timeout = self
                    .backstore
                    .as_ref()
                    .map_or_else(|| session.state().record.timeout(), timeout_of);
                self.held.push(
                    (command.clone(), started),
                    hold,
                    session.state(),
                    sent,
                    timeout,
                );
            }
        }
        Ok(0)
    }

    fn take_attention(
        &mut self,
        ring: &mut Ring,
        session: &mut Session,
        command: &Command,
    ) -> Option<Sense> {
        self.catch_up(session);
        let test = [TEST_UNIT_READY, 0, 0, 0, 0, 0];
        self.unit
            .execute(&test, &mut Data(ring.buffer(command)), session)
            .err()
            .filter(|sense| sense.key() == UNIT_ATTENTION)
    }

    fn run(
        &mut self,
        ring: &mut Ring,
        session: &mut Session,
        command: &Command,
        distortion: Option<Distortion>,
        started: Instant,
    ) -> Result<u64, Corruption> {
        self.catch_up(session);
        if command.cdb()[0] == INQUIRY {
            self.unit
                .set_identity(identity(&session.state().record, self.backstore.as_ref()));
        }
        let mut data = Data(ring.buffer(command));
        let outcome = session.carefully(distortion, |store| {
            self.unit.execute(command.cdb(), &mut data, store)
        });
        self.record_settings(session);
        let access: Access = match outcome {
            Ok(access) => access,
            Err(sense) => {
                return self
                    .refuse(ring, session, command, Some(sense), started)
                    .map(|()| 0);
            }
        };
        let completion = data.0.finish(Status::Good);
        session.count(&access);
        session.trace(&access, started, true);
        ring.complete(command, completion, &self.sense)?;
        Ok(if access.kind == Kind::Flush {
            0
        } else {
            access.blocks
        })
    }

    /// Completes a command with CHECK CONDITION, or without sense as BUSY.
    #[cold]
    fn refuse(
        &mut self,
        ring: &mut Ring,
        session: &mut Session,
        command: &Command,
        sense: Option<Sense>,
        started: Instant,
    ) -> Result<(), Corruption> {
        let access = scsi::access(command.cdb());
        session.count_failure(access.kind);
        session.trace(&access, started, false);
        let status = sense.map_or(Status::Busy, |sense| {
            self.sense.fill(0);
            self.unit.encode_sense(sense, &mut self.sense);
            Status::CheckCondition
        });
        let completion = ring.buffer(command).finish(status);
        ring.complete(command, completion, &self.sense)
    }

    /// Brings the unit up to date with the disk.
    fn catch_up(&mut self, session: &mut Session) {
        if session.state().epoch == self.seen_epoch {
            return;
        }
        let mut powered_on = false;
        if !session.state().attentions.is_empty() {
            for attention in session.alone().attentions.drain(..) {
                powered_on |= attention == Attention::PowerOn;
                self.unit.raise(attention);
            }
        }
        let state = session.state();
        self.unit.resize(state.record.size);
        self.unit.set_not_ready(state.outage());
        self.unit
            .restore(Settings::from_bits(state.record.scsi_settings));
        self.recorded_settings = state.record.scsi_settings;
        self.seen_epoch = state.epoch;
        self.calm_epoch = if state.is_calm() { state.epoch } else { UNSEEN };
        if powered_on {
            // Mode pages return to their saved values.
            self.unit.reset();
            self.record_settings(session);
        }
    }

    fn record_settings(&mut self, session: &mut Session) {
        let settings = self.unit.settings().to_bits();
        if settings != self.recorded_settings {
            self.recorded_settings = settings;
            let state = session.alone();
            state.record.scsi_settings = settings;
            if let Err(error) = state.volume.save(&state.record) {
                log::warn!(
                    "{}: cannot record its mode pages: {error}",
                    state.record.name
                );
            }
        }
    }

    #[cold]
    fn manage_tasks(
        &mut self,
        ring: &mut Ring,
        session: &mut Session,
        request: &TaskManagement,
    ) -> Result<(), Corruption> {
        for (command, since) in self
            .held
            .take_if(|(command, _)| request.aborted.contains(&command.id()))
        {
            self.refuse(ring, session, &command, Some(COMMAND_ABORTED), since)?;
        }
        if request.reset {
            self.catch_up(session);
            self.unit.reset();
            self.record_settings(session);
        }
        Ok(())
    }

    /// Returns when the oldest of those released was read.
    #[cold]
    fn release_held(
        &mut self,
        ring: &mut Ring,
        session: &mut Session,
    ) -> Result<Option<Instant>, Corruption> {
        let mut oldest = None;
        while let Some(((command, since), fate)) = self.held.take_due(session.state()) {
            oldest = oldest.or(Some(since));
            match fate {
                Fate::Run => self.run(ring, session, &command, None, since).map(drop)?,
                Fate::Drop => self.refuse(
                    ring,
                    session,
                    &command,
                    Some(session.state().outage().unwrap_or(COMMAND_TIMED_OUT)),
                    since,
                )?,
            }
        }
        Ok(oldest)
    }
}
