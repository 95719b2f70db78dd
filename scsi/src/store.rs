//! Where the bytes live.

use crate::{Sense, Zone, ZoneAction};

/// Why a store could not do what was asked.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    /// Reported as SPACE ALLOCATION FAILED WRITE PROTECT, which Linux turns into `ENOSPC`.
    #[error("no space left in the store")]
    NoSpace,
    /// Reported as a MEDIUM ERROR.
    #[error("the store failed")]
    Failed,
}

/// A run of bytes that all hold memory, or all do not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Extent {
    /// False for a hole, which reads as zeros.
    pub mapped: bool,
    /// Length in bytes.
    pub len: u64,
}

/// What LOG SENSE reports.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counters {
    /// Read commands.
    pub reads: u64,
    /// Write commands.
    pub writes: u64,
    /// Bytes sent to initiators.
    pub bytes_read: u64,
    /// Bytes received from initiators.
    pub bytes_written: u64,
    /// Reads that the medium or the drive has failed.
    pub read_errors: u64,
    /// Writes that the medium or the drive has failed.
    pub write_errors: u64,
    /// Memory that the disk holds.
    pub used_bytes: u64,
    /// Memory that the disk may still take.
    pub available_bytes: u64,
}

/// A disk's bytes. The unit checks every range before it calls, and assumes that memory is taken in
/// aligned pieces of 4096 bytes.
pub trait Store {
    /// Fills `buffer` from `offset`.
    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), StoreError>;

    /// Writes all of `data` at `offset`, or on `NoSpace` none of it.
    fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), StoreError>;

    /// After `Ok`, writes in the range cannot fail with `NoSpace`. The unit calls it before a
    /// command that takes more than one `write`.
    fn reserve(&mut self, _offset: u64, _len: u64) -> Result<(), StoreError> {
        Ok(())
    }

    /// Makes the range, at any alignment, read as zeros. A thin store frees its memory.
    fn discard(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        const ZEROS: &[u8] = &[0; 4096];
        for done in (0..len).step_by(ZEROS.len()) {
            let piece = (len - done).min(ZEROS.len() as u64);
            self.write(offset + done, &ZEROS[..piece as usize])?;
        }
        Ok(())
    }

    /// The extent that starts at `offset`, from 1 to `max_len` bytes long. It may stop early.
    fn extent(&mut self, _offset: u64, max_len: u64) -> Extent {
        Extent {
            mapped: true,
            len: max_len,
        }
    }

    /// Makes every write so far durable.
    fn flush(&mut self) -> Result<(), StoreError> {
        Ok(())
    }

    /// After `Ok`, `persist` of the range cannot fail with `NoSpace`. The unit calls it before a change that
    /// it will persist: one that `stores` data, or else a discard.
    fn reserve_persist(
        &mut self,
        _offset: u64,
        _len: u64,
        _stores: bool,
    ) -> Result<(), StoreError> {
        Ok(())
    }

    /// Makes the range durable: called after a FUA write and before a FUA read.
    fn persist(&mut self, _offset: u64, _len: u64) -> Result<(), StoreError> {
        self.flush()
    }

    /// Runs `work` alone on the disk, and keeps all of its changes or, after an error or a crash,
    /// none. Calls do not nest, and each overwrites at most 8 MiB.
    ///
    /// The default promises none of this, so the unit calls it only with [`Config::atomic`] set.
    ///
    /// [`Config::atomic`]: crate::Config::atomic
    fn atomically<T, E: From<StoreError>>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        work(self)
    }

    /// On a zoned disk, the zone that holds the byte at `offset`.
    fn zone(&mut self, _offset: u64) -> Option<Zone> {
        None
    }

    /// On a zoned disk, acts on the zone that starts at `start`, or on all zones that the action suits.
    fn manage_zones(&mut self, _action: ZoneAction, _start: Option<u64>) -> Result<(), Sense> {
        Err(Sense::INVALID_OPCODE)
    }

    /// What self-tests, logs and the defect list report.
    fn defects(&self) -> crate::Defects {
        crate::Defects::default()
    }

    /// The disk's counters.
    fn counters(&self) -> Counters {
        Counters::default()
    }
}
