//! What a request runs against, and how the plain block requests of ublk and NBD run.

use scsi::{Store, StoreError, ZoneAction};

use crate::engine::disk::Session;
use crate::engine::request::{Failure, Operation, Request};
use crate::engine::store::Window;

/// A store that can also have the kernel do the copy.
pub trait Medium: Store {
    fn read_into(&mut self, offset: u64, window: Window) -> Result<(), StoreError>;

    fn write_from(&mut self, offset: u64, window: Window) -> Result<(), StoreError>;
    fn change_zones(&mut self, action: ZoneAction, start: Option<u64>) -> Result<(), Failure>;
}

impl Medium for Session<'_> {
    fn change_zones(&mut self, action: ZoneAction, start: Option<u64>) -> Result<(), Failure> {
        self.act_on_zones(action, start)
    }

    #[inline]
    fn read_into(&mut self, offset: u64, mut window: Window) -> Result<(), StoreError> {
        let copied = self.state().volume.read_into(offset, &mut window);
        copied.then_some(()).ok_or(StoreError::Failed)
    }

    #[inline]
    fn write_from(&mut self, offset: u64, mut window: Window) -> Result<(), StoreError> {
        match self.state().volume.overwrite_from(offset, &mut window) {
            Some(copied) => copied.then_some(()).ok_or(StoreError::Failed),
            None => self.volume_to_change()?.write_from(offset, &mut window),
        }
    }
}

/// Where a block request's data is. It has the request's length.
pub enum Data<'a> {
    /// Zeros then take no memory.
    None,
    /// Zeros that do take memory.
    Zeros,
    Into(&'a mut [u8]),
    From(&'a [u8]),
    Window(Window<'a>),
}

impl Request {
    /// Runs a read, write, zero, discard, flush or zone operation of one range.
    #[inline]
    pub fn apply(&self, medium: &mut impl Medium, data: Data) -> Result<(), Failure> {
        let (offset, len) = (self.range.start, self.len());
        if self.fua && (self.operation.is_write() || self.operation == Operation::Discard) {
            medium.reserve_persist(offset, len, !matches!(data, Data::None))?;
        }
        match (self.operation, data) {
            (Operation::Flush, _) => return Ok(medium.flush()?),
            (Operation::Read, Data::Into(buffer)) => medium.read(offset, buffer)?,
            (Operation::Read, Data::Window(window)) => medium.read_into(offset, window)?,
            (Operation::Write, Data::From(data)) => medium.write(offset, data)?,
            (Operation::Write | Operation::Append, Data::Window(window)) => {
                medium.write_from(offset, window)?
            }
            (Operation::Zero { .. }, Data::Zeros) => write_zeros(medium, offset, len)?,
            (Operation::Zero { .. } | Operation::Discard, _) => medium.discard(offset, len)?,
            (Operation::Zone { action, all }, _) => {
                return medium.change_zones(action, (!all).then_some(offset));
            }
            _ => return Err(Failure::Transfer),
        }
        if self.fua {
            medium.persist(offset, len)?;
        }
        Ok(())
    }
}

fn write_zeros(store: &mut impl Store, offset: u64, len: u64) -> Result<(), StoreError> {
    const ZEROS: &[u8] = &[0; 4096];
    store.reserve(offset, len)?;
    let end = offset + len;
    (offset..end)
        .step_by(ZEROS.len())
        .try_for_each(|at| store.write(at, &ZEROS[..(end - at).min(ZEROS.len() as u64) as usize]))
}
