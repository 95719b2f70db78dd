//! A disk's rules and its armed power cut.
//!
//! The rules are in the manifest. What they have seen is in the volume's counters, so that counting
//! survives a restart without a write to a file.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rangemap::RangeSet;
use scsi::{Defects, MAX_DEFECTS, Sense};

use super::runs::Runs;
use crate::api::limits::MAX_RULES;
use crate::api::{Blocks, Cut, Fault, On, Result, Rule, RuleReport, error, require};
use crate::engine::clock::uptime;

const MEDIUM_ERROR: u8 = Sense::UNRECOVERED_READ_ERROR.key();

/// The counter of writes and flushes since a power cut was armed. Each rule has two after it.
pub(super) const ARMED_COUNTER: usize = 0;

#[derive(Debug, Clone, PartialEq)]
pub struct Active {
    pub id: u64,
    /// Which of the counters are its own.
    pub slot: usize,
    pub rule: Rule,
    /// The blocks that it still strikes. Only those of a bad sector ever change.
    pub blocks: Option<Runs>,
    /// The machine's uptime at which it clears itself.
    pub ends: Option<Duration>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Faults {
    /// By rank, then by age.
    rules: Vec<Active>,
    last_id: u64,
    pub armed: Option<Cut>,
}

impl Active {
    /// Commands seen, and hits.
    pub(super) fn counters<'a>(&self, counters: &'a [AtomicU64]) -> (&'a AtomicU64, &'a AtomicU64) {
        (&counters[1 + 2 * self.slot], &counters[2 + 2 * self.slot])
    }

    fn has_ended(&self, now: Instant) -> bool {
        self.ends.is_some_and(|ends| uptime(now) >= ends)
    }

    fn bad_blocks(&self) -> Option<&Runs> {
        self.blocks
            .as_ref()
            .filter(|_| self.rule.fault() == Fault::BadSector)
    }
}

impl Faults {
    /// From a manifest, for a disk of so many blocks.
    pub fn restore(
        rules: Vec<Active>,
        last_id: u64,
        armed: Option<Cut>,
        blocks: u64,
    ) -> Result<Faults> {
        for (index, active) in rules.iter().enumerate() {
            let mut runs = active.blocks.iter().flat_map(Runs::iter);
            require!(
                active.slot < MAX_RULES
                    && active.id <= last_id
                    && rules[..index]
                        .iter()
                        .all(|other| other.slot != active.slot && other.id != active.id)
                    && active.ends.is_some() == active.rule.scope().lasts.is_some()
                    && active.blocks.is_some() == active.rule.scope().lba.is_some()
                    && runs.all(|run| run.last < blocks),
                Invalid,
                "rule {} makes no sense",
                active.id
            );
        }
        let mut faults = Faults {
            rules,
            last_id,
            armed,
        };
        faults.sort();
        Ok(faults)
    }

    fn sort(&mut self) {
        self.rules
            .sort_by_key(|active| (active.rule.fault().traits().rank, active.id));
    }

    pub fn rules(&self) -> &[Active] {
        &self.rules
    }

    pub fn last_id(&self) -> u64 {
        self.last_id
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty() && self.armed.is_none()
    }

    /// Whether a rule may keep a request waiting.
    pub fn can_hold(&self) -> bool {
        self.rules.iter().any(|active| active.rule.can_hold())
    }

    /// Whether a rule holds requests until it ends.
    pub fn has_stall(&self) -> bool {
        self.rules.iter().any(|active| active.rule.is_stall())
    }

    /// It asks for the time only if a rule has an end.
    pub fn any_has_ended(&self, now: impl Fn() -> Instant) -> bool {
        self.rules
            .iter()
            .any(|active| active.ends.is_some() && active.has_ended(now()))
    }

    pub fn clear_ended(&mut self, now: Instant) {
        self.rules.retain(|active| !active.has_ended(now));
    }

    /// How long this rule has left, if it has an end.
    pub fn time_left(&self, id: u64, now: Instant) -> Option<Duration> {
        let active = self.rules.iter().find(|active| active.id == id)?;
        Some(active.ends?.saturating_sub(uptime(now)))
    }

    pub fn has_rule(&self, id: u64) -> bool {
        self.rules.iter().any(|active| active.id == id)
    }

    pub fn add(&mut self, rule: Rule, counters: &[AtomicU64]) -> Result<u64> {
        self.clear_ended(Instant::now());
        let slot = (0..MAX_RULES).find(|&slot| self.rules.iter().all(|active| active.slot != slot));
        let (slot, id) = slot.zip(self.last_id.checked_add(1)).ok_or_else(|| {
            error!(
                Limit,
                "a disk has at most {MAX_RULES} rules; remove some with 'tcmu-mem fault clear'"
            )
        })?;
        let active = Active {
            id,
            slot,
            blocks: rule.scope().lba.and_then(|blocks| Runs::of(&[blocks])),
            ends: rule.scope().lasts.map(|time| uptime(Instant::now()) + time),
            rule,
        };
        let (seen, hits) = active.counters(counters);
        seen.store(0, Relaxed);
        hits.store(0, Relaxed);
        self.last_id = id;
        self.rules.push(active);
        self.sort();
        Ok(id)
    }

    /// Removes one rule, or all of them and an armed power cut.
    pub fn clear(&mut self, id: Option<u64>) {
        self.rules
            .retain(|active| id.is_some_and(|id| id != active.id));
        self.armed = self.armed.filter(|_| id.is_some());
    }

    pub fn arm(&mut self, cut: Cut, counters: &[AtomicU64]) {
        counters[ARMED_COUNTER].store(0, Relaxed);
        self.armed = Some(cut);
    }

    pub fn has_bad_sector(&self, blocks: Blocks) -> bool {
        self.rules
            .iter()
            .filter_map(Active::bad_blocks)
            .any(|runs| runs.first_touching(blocks).is_some())
    }

    /// Takes rewritten blocks out of the bad sectors of the rules up to this id.
    pub fn heal(&mut self, blocks: Blocks, last_id: u64) {
        let bad = self
            .rules
            .iter_mut()
            .filter(|active| active.rule.fault() == Fault::BadSector && active.id <= last_id);
        bad.filter_map(|active| active.blocks.as_mut())
            .for_each(|runs| runs.remove(blocks));
    }

    /// The bad sectors that the next read would meet, and those that have healed.
    pub fn defects(&self, counters: &[AtomicU64]) -> Defects {
        let (mut pending, mut healed) = (RangeSet::new(), RangeSet::new());
        for active in self
            .rules
            .iter()
            .filter(|active| !active.has_ended(Instant::now()))
        {
            let is_of_the_medium = matches!(
                active.rule.fault(),
                Fault::BadSector | Fault::Error(Some([MEDIUM_ERROR, ..]))
            );
            let blocks = active.blocks.as_ref().filter(|_| is_of_the_medium);
            let Some((runs, all)) = blocks.zip(active.rule.scope().lba) else {
                continue;
            };
            let ((seen, hits), scope) = (active.counters(counters), active.rule.scope());
            let strikes_reads = matches!(active.rule.strikes(), On::Read | On::Any)
                && seen.load(Relaxed) >= scope.after
                && scope.count.is_none_or(|most| hits.load(Relaxed) < most);
            let bad = runs.iter().map(|run| run.first..run.last + 1);
            let mut next = all.first;
            for run in bad
                .chain(std::iter::once(all.last + 1..all.last + 1))
                .take(MAX_DEFECTS + 1)
            {
                healed.extend((next < run.start).then_some(next..run.start));
                next = run.end;
                pending.extend((strikes_reads && !run.is_empty()).then_some(run));
            }
        }
        let mut defects = Defects::default();
        (defects.pending, defects.reassigned) =
            (pending.into_iter().collect(), healed.into_iter().collect());
        defects
    }

    /// The runs of all rules.
    pub fn count_runs(&self) -> usize {
        self.rules
            .iter()
            .flat_map(|active| &active.blocks)
            .map(Runs::count)
            .sum()
    }

    pub fn report(&self, counters: &[AtomicU64]) -> Vec<RuleReport> {
        let report = |active: &Active| {
            let (rule, (seen, hits)) = (&active.rule, active.counters(counters));
            RuleReport {
                id: active.id,
                rule: rule.to_string(),
                kind: rule.fault().traits().name,
                on: rule.strikes(),
                lba: rule.scope().lba,
                seen: seen.load(Relaxed),
                hits: hits.load(Relaxed),
                bad_blocks: active
                    .bad_blocks()
                    .map(|runs| runs.iter().map(|run| run.last - run.first + 1).sum()),
            }
        };
        let mut reports: Vec<_> = self
            .rules
            .iter()
            .filter(|active| !active.has_ended(Instant::now()))
            .map(report)
            .collect();
        reports.sort_by_key(|report| report.id);
        reports
    }
}
