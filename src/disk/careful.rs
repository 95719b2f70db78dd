//! The store that one command sees on a disk with fault rules: it distorts data on request, and heals
//! the bad sectors that the command rewrites.

use std::ops::Range;

use scsi::{Counters, Extent, Store, StoreError};

use super::Session;
use super::session::extend_ranges;
use crate::fault::Distortion;

pub struct Careful<'a, 'disk> {
    session: &'a mut Session<'disk>,
    distortion: Option<Distortion>,
    rewritten: Vec<Range<u64>>,
}

impl<'disk> Session<'disk> {
    /// Runs one command that [`Session::judge`] has let run.
    pub fn carefully<T, E>(
        &mut self,
        distortion: Option<Distortion>,
        command: impl FnOnce(&mut Careful<'_, 'disk>) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut store = Careful {
            session: self,
            distortion,
            rewritten: Vec::new(),
        };
        let outcome = command(&mut store)?;
        let rewritten = store.rewritten;
        if !rewritten.is_empty() && !self.state().record.faults.is_empty() {
            self.heal(&rewritten);
        }
        Ok(outcome)
    }

    fn heal(&mut self, rewritten: &[Range<u64>]) {
        let state = self.alone();
        let block_size = u64::from(state.record.block_size);
        let mut healed = false;
        for bytes in rewritten.iter().filter(|bytes| !bytes.is_empty()) {
            healed |= state
                .record
                .faults
                .heal(bytes.start / block_size, (bytes.end - 1) / block_size);
        }
        if healed && let Err(error) = state.volume.save(&state.record) {
            log::warn!(
                "{}: cannot record a healed sector: {error}",
                state.record.name
            );
        }
    }
}

impl Careful<'_, '_> {
    /// The index and the bit to flip, if they fall in these bytes.
    fn flip_within(&self, start: u64, len: usize, read: bool) -> Option<(usize, u8)> {
        match self.distortion? {
            Distortion::Flip {
                offset,
                mask,
                reading,
            } if reading == read && (start..start + len as u64).contains(&offset) => {
                Some(((offset - start) as usize, mask))
            }
            _ => None,
        }
    }

    fn loses_writes(&self) -> bool {
        self.distortion == Some(Distortion::LoseWrite)
    }
}

impl Store for Careful<'_, '_> {
    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), StoreError> {
        self.session.read(offset, buffer)?;
        if let Some((index, mask)) = self.flip_within(offset, buffer.len(), true) {
            buffer[index] ^= mask;
        }
        Ok(())
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), StoreError> {
        if self.loses_writes() {
            return Ok(());
        }
        extend_ranges(&mut self.rewritten, offset..offset + data.len() as u64);
        self.session.write(offset, data)?;
        match self.flip_within(offset, data.len(), false) {
            Some((index, mask)) => self
                .session
                .write(offset + index as u64, &[data[index] ^ mask]),
            None => Ok(()),
        }
    }

    fn reserve(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        if self.loses_writes() {
            Ok(())
        } else {
            self.session.reserve(offset, len)
        }
    }

    fn discard(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        if self.loses_writes() {
            return Ok(());
        }
        extend_ranges(&mut self.rewritten, offset..offset + len);
        self.session.discard(offset, len)?;
        match self.flip_within(offset, len as usize, false) {
            Some((index, mask)) => self.session.write(offset + index as u64, &[mask]),
            None => Ok(()),
        }
    }

    fn extent(&mut self, offset: u64, max_len: u64) -> Extent {
        self.session.extent(offset, max_len)
    }

    fn flush(&mut self) -> Result<(), StoreError> {
        self.session.flush()
    }

    fn persist(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        self.session.persist(offset, len)
    }

    fn atomically<T, E: From<StoreError>>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        self.session.begin()?;
        let outcome = work(self);
        self.session.end(outcome)
    }

    fn counters(&self) -> Counters {
        self.session.counters()
    }
}
