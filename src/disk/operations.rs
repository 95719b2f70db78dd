//! What an administrator does to a disk's contents: loading, snapshots, rollback, power and erasure.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use scsi::{Attention, StoreError};

use super::{Disk, Phase, Record, State};
use crate::config::{MAX_SNAPSHOTS, check_size, human_size};
use crate::fault::{Cut, Keep, Rule, draw};
use crate::store::{Frozen, MAX_SIZE};

impl State {
    /// Each step leaves a state that the cut could have left, so a kill between them does no harm.
    pub fn cut_power(&mut self, cut: Cut) -> Result<()> {
        if cut.keep == Keep::Random {
            let block_size = u64::from(self.record.block_size);
            self.volume.flush_some(block_size, |offset| {
                draw(cut.seed, offset / block_size) & 1 == 1
            });
        }
        self.edit(|record| {
            (record.phase, record.faults.armed) = (Phase::Off, None);
            Ok(())
        })?;
        self.volume.drop_cache();
        self.upheavals += 1;
        Ok(())
    }

    fn open_snapshot(&self, tag: &str) -> Result<Frozen> {
        let name = &self.record.name;
        self.volume.open_snapshot(tag).with_context(|| {
            format!("{name:?} has no snapshot {tag:?}; 'tcmu-mem list' shows those that it has")
        })
    }

    /// What the disk holds now is on its medium, whatever its cache.
    fn settle(&mut self) {
        if self.record.options.is_volatile() {
            self.volume.flush();
        }
    }
}

impl Disk {
    /// Stores part of an image. A disk without a size yet takes any offset.
    pub fn load(&self, offset: u64, data: &[u8]) -> Result<()> {
        let mut state = self.state_alone();
        ensure!(
            matches!(state.record.phase, Phase::Making | Phase::Loading),
            "the disk was deleted while its image was loading"
        );
        state
            .record
            .check_image_len(offset.saturating_add(data.len() as u64))?;
        state.volume.write(offset, data).map_err(|error| match error {
            StoreError::NoSpace => anyhow!(
                "the image does not fit the memory limit, which was reached after {}; raise the disk's limit or 'serve --limit'",
                human_size(state.volume.used_bytes())
            ),
            StoreError::Failed => error.into(),
        })
    }

    /// Makes a disk ready that has been made, or filled from an image of `image_len` bytes.
    pub fn finish_making(&self, image_len: u64) -> Result<()> {
        self.change(|state| {
            ensure!(
                matches!(state.record.phase, Phase::Making | Phase::Loading),
                "the disk was deleted while it was being made"
            );
            state.settle();
            state.edit(|record| {
                record.check_image_len(image_len)?;
                if record.size == 0 {
                    ensure!(image_len > 0, "the image is empty; give --size as well");
                    record.size = image_len.next_multiple_of(record.block_size.into());
                }
                record.phase = Phase::Ready;
                Ok(())
            })
        })
    }

    /// Stops serving the disk until the daemon restarts, and leaves its store as it is.
    pub fn suspend(&self, reason: String) {
        self.change(|state| state.record.phase = Phase::Unusable(reason));
    }

    /// Stops serving the disk for good, and frees its memory.
    pub fn condemn(&self, reason: String) -> Result<()> {
        self.edit(|record| {
            record.phase = Phase::Unusable(reason);
            Ok(())
        })?;
        self.discard_all()
    }

    pub fn discard_all(&self) -> Result<()> {
        Ok(self.state_alone().volume.discard(0, MAX_SIZE)?)
    }

    pub fn erase(&self) -> Result<()> {
        self.change(|state| {
            state.record.phase = Phase::Unusable("it has been deleted".to_owned());
            state.upheavals += 1;
            state
                .volume
                .erase()
                .context("cannot remove the disk's store")
        })
    }

    pub fn grow(&self, size: u64) -> Result<()> {
        self.edit(|record| {
            let size = check_size(size, record.block_size)?;
            ensure!(
                size >= record.size,
                "a disk can only grow, and {:?} has {} already",
                record.name,
                human_size(record.size)
            );
            record.size = size;
            Ok(())
        })
    }

    /// A snapshot, or this instant.
    pub fn instant(&self, tag: Option<&str>) -> Result<Frozen> {
        let mut state = self.state_alone();
        state.require_data()?;
        let size = state.record.size;
        match tag {
            Some(tag) => state.open_snapshot(tag),
            None => Ok(state.volume.freeze(size)),
        }
    }

    pub fn snapshot(&self, tag: &str) -> Result<()> {
        let state = &mut *self.state_alone();
        state.require_data()?;
        let (name, snapshots) = (&state.record.name, state.volume.snapshots());
        ensure!(
            snapshots.iter().all(|taken| taken.tag != tag),
            "the snapshot {name}@{tag} already exists; delete it or choose another tag"
        );
        ensure!(
            snapshots.len() < MAX_SNAPSHOTS,
            "a disk has at most {MAX_SNAPSHOTS} snapshots; delete some"
        );
        state
            .volume
            .add_snapshot(tag, state.record.size, &state.record)
            .context("cannot record the snapshot")
    }

    pub fn delete_snapshot(&self, tag: &str) -> Result<()> {
        let mut guard = self.state_alone();
        let state = &mut *guard;
        state.open_snapshot(tag)?;
        let pages = state
            .volume
            .remove_snapshot(tag, &state.record)
            .context("cannot remove the snapshot")?;
        // Freeing them takes time, in which I/O can go on.
        drop(guard);
        drop(pages);
        Ok(())
    }

    /// The disk keeps its size: what it has gained since the snapshot reads as zeros.
    pub fn rollback(&self, tag: &str) -> Result<()> {
        let replaced = self.change(|state| -> Result<Frozen> {
            state.require_data()?;
            let (snapshot, replaced) = (state.open_snapshot(tag)?, state.volume.freeze(0));
            if state.record.options.is_volatile() {
                state.volume.roll_to_durably(&snapshot);
            } else {
                state.volume.roll_to(&snapshot);
            }
            state.upheavals += 1;
            state.announce(Attention::MediumChanged);
            Ok(replaced)
        });
        // Its pages are freed here, outside the gate.
        replaced.map(drop)
    }

    /// A new disk that shares the pages of `instant`, which is one of this disk's.
    pub fn clone_at(&self, instant: &Frozen, id: String, record: Record) -> Result<Arc<Disk>> {
        if let Some(limit) = record
            .options
            .limit
            .filter(|&limit| limit < record.size.min(instant.used_bytes()))
        {
            bail!(
                "the clone would start with {}, which is past its limit of {}; raise --limit",
                human_size(instant.used_bytes()),
                human_size(limit)
            );
        }
        let volume = self.state().volume.clone_from(instant, &id)?;
        Ok(Disk::new(id, volume, record))
    }

    pub fn power_cut(&self, cut: Cut) -> Result<()> {
        self.change(|state| {
            state.require_data()?;
            let record = &state.record;
            ensure!(
                record.options.is_volatile(),
                "{:?} has no write cache to lose; create it with --cache volatile",
                record.name
            );
            match (&record.phase, cut.after) {
                (Phase::Off, None) => Ok(()),
                (Phase::Off, Some(_)) => bail!(
                    "{:?} is off already; run 'tcmu-mem power-on' first",
                    record.name
                ),
                (_, None) => state.cut_power(cut),
                (_, Some(_)) => {
                    let mut faults = record.faults.clone();
                    faults.arm(cut, state.volume.counters());
                    state.edit(|record| {
                        record.faults = faults;
                        Ok(())
                    })
                }
            }
        })
    }

    /// Disarms a cut that has not come. Returns whether the power is off.
    pub fn disarm(&self) -> Result<bool> {
        self.change(|state| {
            state.require_data()?;
            state.edit(|record| {
                record.faults.armed = None;
                Ok(record.phase == Phase::Off)
            })
        })
    }

    pub fn power_on(&self) -> Result<()> {
        self.change(|state| {
            state.require_data()?;
            state.announce(Attention::PowerOn);
            state.edit(|record| {
                record.phase = Phase::Ready;
                Ok(())
            })
        })
    }

    pub fn add_fault(&self, rule: Rule) -> Result<u64> {
        self.change(|state| {
            state.require_data()?;
            rule.check_against(
                state.record.size / u64::from(state.record.block_size),
                state.record.timeout(),
            )?;
            let mut faults = state.record.faults.clone();
            let id = faults.add(rule, state.volume.counters())?;
            state.edit(|record| {
                record.faults = faults;
                Ok(id)
            })
        })
    }

    pub fn clear_faults(&self, id: Option<u64>) -> Result<()> {
        self.edit(|record| {
            if let Some(id) = id.filter(|&id| !record.faults.has_rule(id)) {
                bail!(
                    "{:?} has no rule {id}; 'tcmu-mem fault list' shows those that it has",
                    record.name
                );
            }
            record.faults.clear(id);
            Ok(())
        })
    }

    /// Fails the commands that fault rules are holding, so that a path can go without waiting for them.
    pub fn drop_held_commands(&self) {
        self.change(|state| state.upheavals += 1);
    }
}

impl Record {
    fn check_image_len(&self, len: u64) -> Result<()> {
        match self.size {
            0 => ensure!(
                len <= MAX_SIZE,
                "the image is larger than any disk; the most is {}",
                human_size(MAX_SIZE)
            ),
            size => ensure!(
                len <= size,
                "the image is larger than the disk's {}; give a larger size, or none",
                human_size(size)
            ),
        }
        Ok(())
    }
}
