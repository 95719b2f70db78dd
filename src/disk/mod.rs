//! A disk: its bytes and its settings behind one gate, shared by every way in.
//!
//! A queue enters the gate once for a batch, as a [`Session`]. Reads and overwrites share the gate.
//! Whatever changes the tree or the settings takes it alone.

mod careful;
mod operations;
mod record;
mod session;
mod stats;
#[cfg(test)]
pub mod testing;
mod trace;

use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};

use anyhow::{Context, Result, bail};
use scsi::{Attention, Sense};

pub use record::{Phase, Record};
pub use session::Session;
pub use stats::{Stats, Totals};
pub use trace::{Trace, Traced};

use crate::store::Volume;

/// A queue that may be asleep while the disk changes.
pub trait Sleeper: Send + Sync {
    fn wake(&self);
}

pub struct Disk {
    /// Tells this incarnation from any other disk, of any name.
    pub id: String,
    gate: RwLock<State>,
    pub stats: Stats,
    sleepers: Mutex<Vec<Weak<dyn Sleeper>>>,
}

pub struct State {
    pub volume: Volume,
    pub record: Record,
    /// Grows with every change that a queue has to notice.
    pub epoch: u64,
    /// Grows with every power cut and rollback, after which no earlier write may land.
    pub upheavals: u64,
    /// For the SCSI unit to take and report.
    pub attentions: Vec<Attention>,
    pub trace: Option<Arc<Trace>>,
}

impl State {
    /// Why the disk refuses all I/O, if it does.
    pub fn outage(&self) -> Option<Sense> {
        match self.record.phase {
            Phase::Making | Phase::Loading => Some(Sense::BECOMING_READY),
            Phase::Ready => None,
            Phase::Off | Phase::Unusable(_) => Some(Sense::MANUAL_INTERVENTION_REQUIRED),
        }
    }

    /// Whether commands can skip [`Session::judge`] and [`Session::carefully`] until the epoch changes.
    pub fn is_calm(&self) -> bool {
        self.outage().is_none() && self.record.faults.is_empty() && self.trace.is_none()
    }

    /// Refuses a disk whose volume does not hold its data.
    pub fn require_data(&self) -> Result<()> {
        match &self.record.phase {
            Phase::Ready | Phase::Off => Ok(()),
            Phase::Making | Phase::Loading => bail!(
                "{:?} is still being made; wait until 'tcmu-mem list' shows it ready",
                self.record.name
            ),
            Phase::Unusable(reason) => bail!("{:?} is not ready: {reason}", self.record.name),
        }
    }

    pub fn announce(&mut self, attention: Attention) {
        if !self.attentions.contains(&attention) {
            self.attentions.push(attention);
        }
    }

    fn changed(&mut self) {
        // The tree counts towards a limit, but a limit of the disk's whole size must never refuse a write.
        self.volume.set_limit(
            self.record
                .options
                .limit
                .filter(|&limit| limit < self.record.size || self.record.size == 0),
        );
        self.epoch += 1;
    }

    /// Changes the record and its manifest together, or neither.
    pub fn edit<T>(&mut self, change: impl FnOnce(&mut Record) -> Result<T>) -> Result<T> {
        let mut record = self.record.clone();
        let outcome = change(&mut record)?;
        self.volume
            .save(&record)
            .context("cannot write the disk's manifest")?;
        self.record = record;
        self.changed();
        Ok(outcome)
    }
}

impl Disk {
    pub fn new(id: String, volume: Volume, record: Record) -> Arc<Disk> {
        let mut state = State {
            volume,
            record,
            epoch: 0,
            upheavals: 0,
            attentions: Vec::new(),
            trace: None,
        };
        // A kill may have come between the two steps of a power cut.
        if state.record.phase == Phase::Off && !state.volume.is_flushed() {
            state.volume.drop_cache();
        }
        state.changed();
        Arc::new(Disk {
            id,
            gate: RwLock::new(state),
            stats: Stats::default(),
            sleepers: Mutex::default(),
        })
    }

    /// A disk whose queue has panicked is marked unusable, and must still be there to list and delete.
    #[inline]
    pub fn state(&self) -> RwLockReadGuard<'_, State> {
        self.gate.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn state_alone(&self) -> RwLockWriteGuard<'_, State> {
        self.gate.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn name(&self) -> String {
        self.state().record.name.clone()
    }

    /// Acts on the disk between two batches, and has every queue notice.
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state_alone();
        let outcome = change(&mut state);
        state.changed();
        drop(state);
        self.wake_sleepers();
        outcome
    }

    /// See [`State::edit`].
    pub fn edit<T>(&self, change: impl FnOnce(&mut Record) -> Result<T>) -> Result<T> {
        self.change(|state| state.edit(change))
    }

    /// Wakes a queue at every change, for as long as the queue keeps `sleeper` alive.
    pub fn add_sleeper(&self, sleeper: Weak<dyn Sleeper>) {
        let mut sleepers = self.sleepers.lock().expect("no panic");
        sleepers.retain(|sleeper| sleeper.strong_count() > 0);
        sleepers.push(sleeper);
    }

    fn wake_sleepers(&self) {
        self.sleepers
            .lock()
            .expect("no panic")
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|sleeper| sleeper.wake());
    }
}
