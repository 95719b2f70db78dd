//! The medium as one request sees it on a disk with fault rules: it distorts what its rule says, and
//! heals the bad sectors that it rewrites.

use std::ops::Range;
use std::os::unix::fs::FileExt;

use scsi::{Counters, Extent, Sense, Store, StoreError, Zone, ZoneAction};

use super::medium::Medium;
use crate::api::Blocks;
use crate::engine::disk::Session;
use crate::engine::fault::Distortion;
use crate::engine::request::{Failure, Operation, Outcome, Request};
use crate::engine::store::Window;

pub struct Distorted<'a, 'disk> {
    session: &'a mut Session<'disk>,
    distortion: Option<Distortion>,
    /// A write that reads as well must find the true bytes.
    is_read: bool,
    /// Runs of blocks that it has written, of which some were bad.
    healed: Vec<Blocks>,
    /// The request has asked for its bytes to be durable.
    pub has_persisted: bool,
    pub has_flushed: bool,
}

impl<'disk> Distorted<'_, 'disk> {
    pub fn run(
        session: &mut Session<'disk>,
        request: &Request,
        distortion: Option<Distortion>,
        execute: impl FnOnce(&mut Distorted<'_, 'disk>) -> Result<(), Failure>,
    ) -> Outcome {
        let is_read = request.operation == Operation::Read;
        let mut medium = Distorted {
            session,
            distortion,
            is_read,
            healed: Vec::new(),
            has_persisted: false,
            has_flushed: false,
        };
        let result = execute(&mut medium);
        let outcome = match (distortion, result) {
            (Some(Distortion::StopAt { offset, failure }), _)
                if got_to(result, offset - request.range.start) =>
            {
                Outcome::Failed {
                    done: offset - request.range.start,
                    failure,
                }
            }
            (_, Err(failure)) => return failure.into(),
            (Some(Distortion::Report(sense)), Ok(())) => Outcome::Recovered(sense),
            (Some(Distortion::Shorten(len)), Ok(())) => Outcome::Short(len),
            (_, Ok(())) => Outcome::Done,
        };
        let healed = medium.healed;
        // A write that is about to be rolled back mends nothing.
        if !healed.is_empty() && !session.state().runtime.draining {
            healed
                .into_iter()
                .for_each(|blocks| session.exclusive().heal(blocks));
        }
        outcome
    }

    /// How many of these bytes a change reaches.
    fn reach(&self, offset: u64, len: u64) -> u64 {
        match self.distortion {
            Some(Distortion::LoseWrite) => 0,
            Some(Distortion::StopAt { offset: bad, .. }) => len.min(bad.saturating_sub(offset)),
            _ => len,
        }
    }

    /// The offset and the wrong value of the byte to corrupt, if it is one of these.
    fn flipped(&mut self, bytes: Range<u64>) -> Result<Option<(u64, u8)>, StoreError> {
        match self.distortion {
            Some(Distortion::Flip { offset, mask }) if bytes.contains(&offset) => {
                let mut byte = [0];
                self.session
                    .read(offset, &mut byte)
                    .map(|()| Some((offset, byte[0] ^ mask)))
            }
            _ => Ok(None),
        }
    }

    fn flipped_in_reply(
        &mut self,
        offset: u64,
        len: usize,
    ) -> Result<Option<(u64, u8)>, StoreError> {
        let flipped = self
            .flipped(offset..offset + len as u64)?
            .filter(|_| self.is_read);
        Ok(flipped.map(|(at, byte)| (at - offset, byte)))
    }

    /// Has `change` write the first so many bytes of a range.
    fn change(
        &mut self,
        offset: u64,
        len: u64,
        change: impl FnOnce(&mut Session<'disk>, u64) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        let bytes = offset..offset + self.reach(offset, len);
        let shift = self.session.state().config().block_size.trailing_zeros();
        let Some(blocks) = Blocks::holding(&bytes, shift) else {
            return Ok(());
        };
        change(self.session, bytes.end - bytes.start)?;
        if self
            .session
            .state()
            .metadata()
            .faults
            .has_bad_sector(blocks)
        {
            self.healed.push(blocks);
        }
        match self.flipped(bytes)? {
            Some((offset, byte)) => self.session.write(offset, &[byte]),
            None => Ok(()),
        }
    }
}

/// Whether a request has done its first so many bytes. Past a bad block it compares what it has not written.
fn got_to(result: Result<(), Failure>, len: u64) -> bool {
    match result {
        Ok(()) => true,
        Err(Failure::Sense(sense)) => {
            sense.key() == Sense::MISCOMPARE.key() && sense.information() >= Some(len)
        }
        Err(_) => false,
    }
}

/// A read goes on past a bad block, and its outcome says how much of the reply counts.
impl Medium for Distorted<'_, '_> {
    fn change_zones(&mut self, action: ZoneAction, start: Option<u64>) -> Result<(), Failure> {
        self.session.change_zones(action, start)
    }

    fn read_into(&mut self, offset: u64, window: Window) -> Result<(), StoreError> {
        let (file, position, len) = (window.file, window.position, window.len);
        self.session.read_into(offset, window)?;
        match self.flipped_in_reply(offset, len)? {
            Some((index, byte)) => file
                .write_all_at(&[byte], position + index)
                .map_err(|_| StoreError::Failed),
            None => Ok(()),
        }
    }

    fn write_from(&mut self, offset: u64, mut window: Window) -> Result<(), StoreError> {
        self.change(offset, window.len as u64, |session, len| {
            session.write_from(offset, window.first(len as usize))
        })
    }
}

impl Store for Distorted<'_, '_> {
    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), StoreError> {
        self.session.read(offset, buffer)?;
        if let Some((index, byte)) = self.flipped_in_reply(offset, buffer.len())? {
            buffer[index as usize] = byte;
        }
        Ok(())
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), StoreError> {
        self.change(offset, data.len() as u64, |session, len| {
            session.write(offset, &data[..len as usize])
        })
    }

    fn reserve(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        self.session.reserve(offset, self.reach(offset, len))
    }

    fn discard(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        self.change(offset, len, |session, len| session.discard(offset, len))
    }

    fn extent(&mut self, offset: u64, max_len: u64) -> Extent {
        self.session.extent(offset, max_len)
    }

    fn flush(&mut self) -> Result<(), StoreError> {
        self.has_flushed = true;
        self.session.flush()
    }

    fn reserve_persist(&mut self, offset: u64, len: u64, stores: bool) -> Result<(), StoreError> {
        self.session
            .reserve_persist(offset, self.reach(offset, len), stores)
    }

    fn persist(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        self.has_persisted = true;
        self.session.persist(offset, self.reach(offset, len))
    }

    fn atomically<T, E: From<StoreError>>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        self.session.begin()?;
        let outcome = work(self);
        self.session.end(outcome)
    }

    fn zone(&mut self, offset: u64) -> Option<Zone> {
        self.session.zone(offset)
    }

    fn manage_zones(&mut self, action: ZoneAction, start: Option<u64>) -> Result<(), Sense> {
        self.session.manage_zones(action, start)
    }

    fn defects(&self) -> scsi::Defects {
        self.session.defects()
    }

    fn counters(&self) -> Counters {
        self.session.counters()
    }
}
