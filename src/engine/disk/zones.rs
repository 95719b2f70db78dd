//! Keeping a zoned disk's zones in step with what happens to the whole disk.

use std::collections::BTreeSet;

use super::{Disk, State};
use crate::engine::zones::{Pointers, Zones};

impl State {
    pub(super) fn zone_pointers(&self) -> Option<Pointers> {
        Some(self.zones.as_ref()?.pointers(&self.volume))
    }

    /// For when the tree has been replaced. `before` has the pointers that initiators know.
    pub(super) fn reload_zones(&mut self, before: Option<Pointers>) {
        self.zones = Zones::of(self.config(), &self.volume).map(Box::new);
        if let Some((zones, before)) = self.zones.as_ref().zip(before) {
            let moved = zones.moved_since(&self.volume, &before);
            self.runtime.moved_zones.extend(moved);
        }
    }

    /// Repairs what a kill or a power cut has left.
    pub(super) fn recover_zones(&mut self, power_is_off: bool) {
        let timeout = self.config().timeout();
        let Some(zones) = &mut self.zones else { return };
        let repaired = if power_is_off {
            zones.settle_after_power_cut(&mut self.volume)
        } else {
            zones.expect_retries(timeout);
            zones.trim(&mut self.volume)
        };
        if let Err(error) = repaired {
            log::error!("{}: cannot repair its zones: {error}", self.config().name);
        }
    }
}

impl Disk {
    /// Gives `work` the starts of the zones whose pointers a rollback or a power cut has moved, unless
    /// the disk is off. Every write fails meanwhile, and no rule sees it.
    /// If it fails, they count as moved the next time too.
    pub fn with_moved_zones<E>(
        &self,
        work: impl FnOnce(&BTreeSet<u64>) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.state().outage().is_some() {
            return Ok(());
        }
        let moved = self.change(|state| {
            state.runtime.refuses_writes = !state.runtime.moved_zones.is_empty();
            std::mem::take(&mut state.runtime.moved_zones)
        });
        let outcome = work(&moved);
        self.change(|state| {
            state.runtime.refuses_writes = false;
            if outcome.is_err() {
                state.runtime.moved_zones.extend(moved);
            }
        });
        outcome
    }
}
