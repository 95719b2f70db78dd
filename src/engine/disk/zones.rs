//! Keeping a zoned disk's zones in step with what happens to the whole disk.

use std::collections::BTreeSet;

use super::{Disk, State};
use crate::api::SavedZones;
use crate::engine::request::Request;
use crate::engine::store::Frozen;
use crate::engine::zones::{Pointers, Zones};

impl State {
    /// Whether it is the write by which this machine's kernel is told of a pointer: a zone's second block.
    #[inline]
    pub(in crate::engine) fn is_zone_probe(&self, request: &Request) -> bool {
        let (probed, block) = (
            &self.runtime.probed_zones,
            u64::from(self.config().block_size),
        );
        !probed.is_empty()
            && request.operation.is_write()
            && request.len() == block
            && probed.contains(&request.range.start.wrapping_sub(block))
    }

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
    /// Gives `work` the starts of the zones whose pointers a rollback or a power cut has moved. A write of just
    /// the second block of one fails meanwhile, and no rule sees it.
    pub fn with_moved_zones<T>(&self, work: impl FnOnce(&BTreeSet<u64>) -> T) -> T {
        let moved = self.change(|state| {
            state
                .runtime
                .probed_zones
                .clone_from(&state.runtime.moved_zones);
            state.runtime.moved_zones.clone()
        });
        let outcome = work(&moved);
        self.change(|state| state.runtime.probed_zones.clear());
        outcome
    }

    /// None unless the disk is zoned.
    pub fn zones_at(&self, instant: &Frozen) -> Option<SavedZones> {
        let state = self.state();
        Some(
            state
                .zones
                .as_ref()?
                .save(instant, state.config().block_size.into()),
        )
    }

    /// For `finish_loading`.
    pub fn expect_zones(&self, saved: SavedZones) {
        self.change(|state| state.runtime.saved_zones = Some(saved));
    }

    /// For when every device has been told. What a power cut has moved waits for the power's return.
    pub fn forget_moved_zones(&self) {
        self.change(|state| {
            if state.outage().is_none() {
                state.runtime.moved_zones.clear()
            }
        });
    }
}
