//! What a disk's lock protects. The metadata changes only together with its manifest, and what is
//! merely happening is kept apart from it, so that nothing passing is ever stored.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use scsi::Attention;

use crate::api::{Blocks, Error, Result, refuse};
use crate::engine::config::Config;
use crate::engine::manifest::{MOST_RUNS_WITHOUT_JOURNAL, Manifest};
use crate::engine::metadata::{Metadata, Phase};
use crate::engine::request::Failure;
use crate::engine::store::{Frozen, Volume};
use crate::engine::throttle::Throttle;
use crate::engine::trace::Trace;
use crate::engine::zones::Zones;

/// The last of the volume's counters. The rules have the first ones.
const STALE_COUNTER: usize = 255;

pub struct State {
    pub(in crate::engine) volume: Volume,
    metadata: Metadata,
    pub(in crate::engine) zones: Option<Box<Zones>>,
    pub(in crate::engine) runtime: Runtime,
}

/// What ends with the daemon.
#[derive(Default)]
pub struct Runtime {
    /// Grows with every change that a queue has to notice, and is never 0.
    revision: u64,
    /// No outage, fault rule, throttle, trace, log or zones.
    plain: bool,
    /// Grows with every power cut and rollback, after which no held request may run.
    pub generation: u64,
    pub deleted: bool,
    /// Page caches are being written out before a rollback, and rules let those writes pass.
    pub draining: bool,
    /// So many removals are under way, for which no rule may hold a request.
    pub removals: u32,
    /// For each SCSI unit to take and report: the latest of each kind, numbered in order from 1.
    attentions: Vec<(Attention, u64)>,
    /// The last that any unit has taken. A new unit starts after it.
    attentions_taken: u64,
    /// Likewise: a CD-ROM's button has been pressed.
    pub eject_requested: bool,
    pub trace: Option<Arc<Trace>>,
    pub throttle: Throttle,
    throttled: bool,
    /// The starts of the zones whose pointers have moved behind the back of this machine's kernel.
    pub moved_zones: BTreeSet<u64>,
    /// Those that this kernel is being told of, by a write that has to fail.
    pub probed_zones: BTreeSet<u64>,
    /// What came with the image that is being loaded.
    pub saved_zones: Option<crate::api::SavedZones>,
}

/// What a valid request stays within.
#[derive(Clone, Copy)]
pub struct Bounds {
    size: u64,
    read_only: bool,
}

impl Bounds {
    #[inline(always)]
    pub fn check(self, bytes: &Range<u64>, changes_data: bool) -> Result<(), Failure> {
        if changes_data && self.read_only {
            Err(Failure::ReadOnly)
        } else if bytes.end > self.size {
            Err(Failure::OutOfRange)
        } else {
            Ok(())
        }
    }
}

fn cannot_save(error: std::io::Error) -> Error {
    Error::from(error).during("cannot write the disk's manifest")
}

impl State {
    pub(super) fn new(mut volume: Volume, metadata: Metadata) -> State {
        // A kill may have come between the two steps of a power cut.
        if metadata.phase == Phase::Off && !volume.is_flushed() {
            volume.drop_cache();
        }
        volume.open_log();
        let mut state = State {
            volume,
            metadata,
            zones: None,
            runtime: Runtime::default(),
        };
        state.reload_zones(None);
        match (&state.metadata.phase, &state.zones) {
            (Phase::Ready, zones) => {
                if let Some(zones) = zones.as_ref().filter(|_| state.has_stale_devices()) {
                    state.runtime.moved_zones = zones.sequential_starts();
                }
                state.recover_zones(false);
            }
            (Phase::Off, Some(zones)) => {
                // Which pointers the cut has moved was known only to the last daemon.
                state.runtime.moved_zones = zones.sequential_starts();
                state.recover_zones(true);
            }
            _ => {}
        }
        state.revise();
        state
    }

    #[inline]
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    #[inline]
    pub fn config(&self) -> &Config {
        &self.metadata.config
    }

    #[inline]
    pub fn revision(&self) -> u64 {
        self.runtime.revision
    }

    /// Whether requests can skip the pipeline's optional stages until the revision changes.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.runtime.plain
    }

    #[inline]
    pub(in crate::engine) fn bounds(&self) -> Bounds {
        Bounds {
            size: self.config().size,
            read_only: self.config().options.read_only,
        }
    }

    /// Whether a device of this machine may still have to hear of a change. It outlives the daemon.
    pub fn has_stale_devices(&self) -> bool {
        self.volume.counters()[STALE_COUNTER].load(Relaxed) != 0
    }

    pub fn set_stale_devices(&self, any: bool) {
        self.volume.counters()[STALE_COUNTER].store(any.into(), Relaxed);
    }

    #[inline]
    pub fn is_throttled(&self) -> bool {
        self.runtime.throttled
    }

    pub fn over_limit(&self) -> u64 {
        self.runtime.throttle.over_limit()
    }

    /// Whether a rule or the throttle may keep a request waiting.
    pub fn can_hold(&self) -> bool {
        self.is_throttled() || self.metadata.faults.can_hold()
    }

    /// None of them may run after this.
    pub(super) fn fail_held(&mut self) {
        self.runtime.generation += 1;
        self.runtime.throttle.cancel_bookings();
    }

    pub fn used_bytes(&self) -> u64 {
        self.volume.used_bytes()
    }

    pub fn log_bytes(&self) -> u64 {
        self.volume.log_bytes()
    }

    /// Why the disk refuses all I/O, if it does.
    pub fn outage(&self) -> Option<Failure> {
        match self.metadata.phase {
            _ if self.runtime.deleted => Some(Failure::Unavailable),
            Phase::Creating | Phase::Loading => Some(Failure::BecomingReady),
            Phase::Ready => self.metadata.tray.ejected.then_some(Failure::NoMedium),
            Phase::Off | Phase::Failed(_) => Some(Failure::Unavailable),
        }
    }

    /// Refuses a disk whose volume does not hold its data.
    pub fn require_data(&self) -> Result<()> {
        let name = &self.config().name;
        match &self.metadata.phase {
            _ if self.runtime.deleted => Err(Error::deleted(name)),
            Phase::Ready | Phase::Off => Ok(()),
            Phase::Creating | Phase::Loading => Err(Error::being_made(name)),
            Phase::Failed(reason) => refuse!(NotReady, "{name:?} is not ready: {reason}"),
        }
    }

    fn attentions_raised(&self) -> u64 {
        self.runtime
            .attentions
            .last()
            .map_or(0, |&(_, number)| number)
    }

    pub fn raise(&mut self, attention: Attention) {
        let number = self.attentions_raised() + 1;
        self.runtime
            .attentions
            .retain(|&(earlier, _)| earlier != attention);
        self.runtime.attentions.push((attention, number));
    }

    pub fn attentions_taken(&self) -> u64 {
        self.runtime.attentions_taken
    }

    pub fn has_attentions_after(&self, seen: u64) -> bool {
        self.attentions_raised() > seen
    }

    /// Those after `seen`, which it moves on.
    pub fn take_attentions(&mut self, seen: &mut u64) -> Vec<Attention> {
        let earlier = std::mem::replace(seen, self.attentions_raised());
        self.runtime.attentions_taken = *seen;
        let all = self.runtime.attentions.iter();
        all.filter_map(|&(attention, number)| (number > earlier).then_some(attention))
            .collect()
    }

    pub fn is_eject_requested(&self) -> bool {
        self.runtime.eject_requested
    }

    pub fn take_eject_request(&mut self) -> bool {
        std::mem::take(&mut self.runtime.eject_requested)
    }

    pub(super) fn revise(&mut self) {
        let Config { size, options, .. } = &self.metadata.config;
        // The tree counts towards a limit, but a limit of the disk's whole size must never refuse a write.
        self.volume.set_limit(
            options
                .limit
                .filter(|limit| limit < size || *size == 0 || options.device.record),
        );
        self.runtime.throttle.follow(&options.throttle);
        self.runtime.throttled = options.throttle.is_on();
        self.runtime.plain = self.outage().is_none()
            && !self.runtime.throttled
            && self.metadata.faults.is_empty()
            && self.runtime.trace.is_none()
            && !options.device.record
            && options.device.zoned.is_none();
        self.runtime.revision += 1;
    }

    pub(super) fn manifest(&self) -> Manifest {
        Manifest::of(&self.metadata)
    }

    /// Changes the metadata and its manifest together, or neither.
    pub fn edit<T>(&mut self, change: impl FnOnce(&mut Metadata) -> T) -> Result<T> {
        let mut metadata = self.metadata.clone();
        let outcome = change(&mut metadata);
        self.volume
            .save(&Manifest::of(&metadata))
            .map_err(cannot_save)?;
        self.metadata = metadata;
        self.revise();
        Ok(outcome)
    }

    /// For a command of several steps, which has to know before the first.
    pub(super) fn check_can_edit(&mut self) -> Result<()> {
        self.edit(|_| ())
    }

    /// Changes the bytes, durably, and the metadata together, or neither. The disk has no zones and no log.
    pub(super) fn roll_to_and_edit(
        &mut self,
        instant: &Frozen,
        change: impl FnOnce(&mut Metadata),
    ) -> Result<()> {
        let mut metadata = self.metadata.clone();
        change(&mut metadata);
        let volatile = metadata.config.options.is_volatile();
        self.volume
            .roll_to_and_save(instant, volatile, &Manifest::of(&metadata))
            .map_err(cannot_save)?;
        self.metadata = metadata;
        Ok(())
    }

    /// Takes rewritten blocks out of the bad sectors. A manifest of many runs is written again only once the
    /// journal is as long, so each costs about the same.
    pub(in crate::engine) fn heal(&mut self, blocks: Blocks) {
        let faults = &mut self.metadata.faults;
        let (runs, id) = (faults.count_runs(), faults.last_id());
        faults.heal(blocks, id);
        let may_append =
            runs > MOST_RUNS_WITHOUT_JOURNAL && self.volume.journal_len() < runs as u64;
        if !may_append
            || self
                .volume
                .append_to_journal([id, blocks.first, blocks.last, 0])
                .is_err()
        {
            self.edit_regardless(|_| ());
        }
    }

    /// For a change that a full tmpfs must not prevent. It then reaches the manifest with the next one.
    pub fn edit_regardless(&mut self, change: impl FnOnce(&mut Metadata)) {
        change(&mut self.metadata);
        self.revise();
        let manifest = self.manifest();
        if let Err(error) = self.volume.save(&manifest) {
            log::warn!("{}: cannot write its manifest: {error}", self.config().name);
        }
    }
}
