//! What an administrator does to make a disk misbehave, or to watch it: rules, throttles, power and traces.

use std::sync::Arc;

use scsi::Attention;

use super::{Disk, State};
use crate::api::{Cut, Keep, Result, Rule, RuleReport, Throttle, ThrottleOptions, refuse, require};
use crate::engine::fault::draw;
use crate::engine::metadata::Phase;
use crate::engine::trace::Trace;

#[must_use]
pub struct Suspension<'a>(&'a Disk);

impl Drop for Suspension<'_> {
    fn drop(&mut self) {
        self.0.change(|state| state.runtime.removals -= 1);
    }
}

impl State {
    /// Each step leaves a state that the cut could have left, so a kill between them does no harm.
    pub(super) fn cut_power(&mut self, cut: Cut) -> Result<()> {
        self.check_can_edit()?;
        let (zones, before) = (self.zones.as_ref(), self.zone_pointers());
        if cut.keep == Keep::Random {
            let block_size = u64::from(self.config().block_size);
            self.volume.flush_some(block_size, |offset| {
                zones.is_none_or(|zones| zones.is_conventional(offset))
                    && draw(cut.seed, offset / block_size) & 1 == 1
            });
        }
        self.edit_regardless(|metadata| {
            (metadata.phase, metadata.faults.armed) = (Phase::Off, None)
        });
        if let Some(zones) = self.zones.as_ref().filter(|_| cut.keep == Keep::Random) {
            zones.flush_prefixes(&mut self.volume, |index| draw(!cut.seed, index));
        }
        self.volume.drop_cache();
        self.reload_zones(before);
        self.recover_zones(true);
        self.fail_held();
        Ok(())
    }
}

impl State {
    pub fn check_power_cut(&self) -> Result<()> {
        self.require_data()?;
        self.require_no_log()?;
        require!(
            self.config().options.is_volatile(),
            Invalid,
            "{:?} has no write cache to lose; create it with `cache=volatile`",
            self.config().name
        );
        Ok(())
    }
}

impl Disk {
    /// No request completes on one of these after another has lost its power. Each gets the next seed, so that
    /// mirrors do not keep the same blocks.
    pub fn cut_power_together(disks: &[&Disk], cut: Cut) -> Result<()> {
        let mut order: Vec<_> = disks.iter().zip(0..).collect();
        order.sort_by_key(|(disk, _)| &disk.id);
        let mut states: Vec<_> = order
            .iter()
            .map(|(disk, index)| (disk.state.write(), *index))
            .collect();
        states
            .iter()
            .try_for_each(|(state, _)| state.check_power_cut())?;
        let mut running = states
            .iter_mut()
            .filter(|(state, _)| state.metadata().phase != Phase::Off);
        let outcome = running.try_for_each(|(state, index)| {
            state.cut_power(Cut {
                seed: cut.seed.wrapping_add(*index),
                ..cut
            })
        });
        drop(states);
        disks
            .iter()
            .for_each(|disk| disk.change_and_collect(|_| ()));
        outcome
    }

    pub fn power_cut(&self, cut: Cut) -> Result<()> {
        self.change_and_collect(|state| {
            state.check_power_cut()?;
            let name = &state.config().name;
            match (&state.metadata().phase, cut.after) {
                (Phase::Off, None) => Ok(()),
                (Phase::Off, Some(_)) => refuse!(
                    NotReady,
                    "{name:?} is off already; run 'tcmu-mem power-on' first"
                ),
                (_, None) => state.cut_power(cut),
                (_, Some(_)) => {
                    let mut faults = state.metadata().faults.clone();
                    faults.arm(cut, state.volume.counters());
                    state.edit(|metadata| metadata.faults = faults)
                }
            }
        })
    }

    /// Disarms a cut that has not come. Returns whether the power is off.
    pub fn disarm(&self) -> Result<bool> {
        self.change(|state| {
            state.require_data()?;
            state.edit(|metadata| {
                metadata.faults.armed = None;
                metadata.phase == Phase::Off
            })
        })
    }

    pub fn power_on(&self) -> Result<()> {
        self.change(|state| {
            state.require_data()?;
            state.edit(|metadata| {
                metadata.phase = Phase::Ready;
                metadata.scsi_settings = scsi::Settings::from_bits(metadata.scsi_settings)
                    .started()
                    .to_bits();
            })?;
            state.runtime.draining = false;
            state.raise(Attention::PowerOn);
            Ok(())
        })
    }

    pub fn add_fault(&self, rule: Rule) -> Result<u64> {
        self.change(|state| {
            state.require_data()?;
            let config = state.config();
            rule.validate_for(config.size / u64::from(config.block_size), config.timeout())?;
            let mut faults = state.metadata().faults.clone();
            let id = faults.add(rule, state.volume.counters())?;
            state.edit(|metadata| metadata.faults = faults).map(|()| id)
        })
    }

    /// Returns the throttle from now on. Like `clear_faults`, turning it off works on a full tmpfs.
    pub fn change_throttle(&self, change: &Throttle) -> Result<ThrottleOptions> {
        self.change(|state| {
            state.require_data()?;
            let new = change.applied_to(state.config().options.throttle);
            new.check_timeout(state.config().timeout())?;
            if new.is_on() {
                state.check_can_edit()?;
            }
            state.edit_regardless(|metadata| metadata.config.options.throttle = new);
            Ok(new)
        })
    }

    /// It works on a full tmpfs too, since it is what frees a hung disk.
    pub fn clear_faults(&self, id: Option<u64>) -> Result<()> {
        self.change(|state| {
            if let Some(id) = id.filter(|&id| !state.metadata().faults.has_rule(id)) {
                let name = &state.config().name;
                refuse!(
                    NotFound,
                    "{name:?} has no rule {id}; 'tcmu-mem fault list' shows those that it has"
                );
            }
            state.edit_regardless(|metadata| metadata.faults.clear(id));
            Ok(())
        })
    }

    pub fn report_faults(&self) -> Vec<RuleReport> {
        let state = self.state();
        state.metadata().faults.report(state.volume.counters())
    }

    /// Fails the requests that rules are holding, and lets all others pass until the result is dropped, so that
    /// nothing waits for them.
    pub fn suspend_faults(&self) -> Suspension<'_> {
        self.change(|state| {
            state.fail_held();
            state.runtime.removals += 1;
        });
        Suspension(self)
    }

    /// Fails the held requests, and lets writes pass the rules until `work` rolls the disk back or powers it
    /// on. It is for writing out page caches just before that, which leaves nothing of those writes.
    pub fn while_draining<T>(&self, work: impl FnOnce() -> T) -> T {
        self.change(|state| {
            state.fail_held();
            state.runtime.draining = true;
        });
        let outcome = work();
        self.change(|state| state.runtime.draining = false);
        outcome
    }

    /// Records every request while `work` runs.
    pub fn while_tracing<T>(&self, trace: &Arc<Trace>, work: impl FnOnce() -> T) -> Result<T> {
        let ours = self.change(|state| {
            Arc::ptr_eq(
                state.runtime.trace.get_or_insert_with(|| trace.clone()),
                trace,
            )
        });
        require!(
            ours,
            InUse,
            "{:?} is being traced already; wait for that trace to end",
            self.name()
        );
        let outcome = work();
        self.change(|state| state.runtime.trace = None);
        Ok(outcome)
    }
}
