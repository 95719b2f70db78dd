//! A disk's rules, and the verdict that they give on a command.
//!
//! The rules are in the manifest. What they have seen is in the volume's counters, so that counting
//! survives a restart without a write to a file.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use scsi::{Access, Kind, Sense};
use serde::{Deserialize, Serialize};

use super::draw;
use super::rule::{Blocks, Effect, On, Rule};

const MAX_RULES: usize = 100;
/// The counter of writes and flushes since a power cut was armed. Each rule has two after it.
const ARMED_COUNTER: usize = 0;
pub const COUNTERS: usize = 1 + 2 * MAX_RULES;
const INTERNAL_TARGET_FAILURE: [u8; 3] = [0x04, 0x44, 0x00];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Verdict {
    /// Run it, perhaps wrongly.
    Run(Option<Distortion>),
    Fail(Sense),
    Busy,
    Hold(Hold),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Distortion {
    /// Flip a bit of the byte at this offset of the disk, as it is read or written.
    Flip {
        offset: u64,
        mask: u8,
        /// COMPARE AND WRITE and ORWRITE read too, and must find the true bytes.
        reading: bool,
    },
    LoseWrite,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Hold {
    /// The wait ends early if this rule is cleared.
    pub rule: Option<u64>,
    /// None for a hang.
    pub delay: Option<Duration>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Keep {
    /// Every unflushed write is lost
    #[default]
    None,
    /// Each unflushed block is kept or lost as the seed decides
    Random,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Cut {
    pub keep: Keep,
    pub seed: u64,
    /// The write or flush, counting from 1, in whose place the cut comes. None for now.
    pub after: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Active {
    id: u64,
    slot: usize,
    rule: Rule,
    /// The blocks that it still strikes, in order. Only those of a bad sector ever change.
    blocks: Option<Vec<Blocks>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RuleReport {
    pub id: u64,
    /// As `fault add` would take it.
    pub rule: String,
    pub kind: Effect,
    pub on: On,
    pub lba: Option<Blocks>,
    /// Commands that matched it, struck or not.
    pub seen: u64,
    pub hits: u64,
    /// Blocks of a bad sector that have not been rewritten.
    pub bad_blocks: Option<u64>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Faults {
    /// By rank, then by age.
    rules: Vec<Active>,
    last_id: u64,
    pub armed: Option<Cut>,
}

impl Active {
    fn counters<'a>(&self, counters: &'a [AtomicU64]) -> (&'a AtomicU64, &'a AtomicU64) {
        (&counters[1 + 2 * self.slot], &counters[2 + 2 * self.slot])
    }

    fn applies_to(&self, kind: Kind, readiness_test: bool) -> bool {
        match (self.rule.kind, self.rule.strikes(), kind) {
            (effect, on, Kind::Other) => {
                readiness_test && effect == Effect::Offline && on == On::Any
            }
            (Effect::LostWrite, _, Kind::Read) => false,
            (
                Effect::LostWrite | Effect::Corrupt | Effect::BadSector,
                _,
                Kind::Flush | Kind::Discard,
            ) => false,
            (_, On::Any, _)
            | (_, On::Read, Kind::Read)
            | (_, On::Write, Kind::Write | Kind::Discard)
            | (_, On::Flush, Kind::Flush) => true,
            _ => false,
        }
    }

    /// The first run of blocks that both the command and the rule cover.
    fn overlap(&self, access: &Access) -> Option<Blocks> {
        let whole = Blocks {
            first: access.lba,
            last: access.lba.saturating_add(access.blocks.saturating_sub(1)),
        };
        let needs_blocks = self.blocks.is_some() || self.rule.kind == Effect::Corrupt;
        if needs_blocks && (access.blocks == 0 || access.kind == Kind::Flush) {
            return None;
        }
        let Some(runs) = &self.blocks else {
            return Some(whole);
        };
        let run = runs[runs.partition_point(|run| run.last < whole.first)..]
            .first()
            .filter(|run| run.first <= whole.last)?;
        Some(Blocks {
            first: run.first.max(whole.first),
            last: run.last.min(whole.last),
        })
    }

    fn verdict(&self, kind: Kind, blocks: Blocks, block_size: u64, position: u64) -> Verdict {
        match self.rule.kind {
            Effect::BadSector if kind == Kind::Read => {
                Verdict::Fail(Sense::UNRECOVERED_READ_ERROR.with_information(blocks.first))
            }
            Effect::BadSector => Verdict::Fail(Sense::WRITE_ERROR.with_information(blocks.first)),
            Effect::Error => {
                let [key, code, qualifier] = self.rule.sense.unwrap_or(INTERNAL_TARGET_FAILURE);
                Verdict::Fail(Sense::new(key, code, qualifier))
            }
            Effect::Busy => Verdict::Busy,
            Effect::Delay | Effect::Hang => Verdict::Hold(Hold {
                rule: Some(self.id),
                delay: self.rule.delay,
            }),
            Effect::Corrupt => {
                let bit = draw(!self.rule.seed, position)
                    % ((blocks.last - blocks.first + 1) * block_size * 8);
                let offset = blocks.first.wrapping_mul(block_size).wrapping_add(bit / 8);
                Verdict::Run(Some(Distortion::Flip {
                    offset,
                    mask: 1 << (bit % 8),
                    reading: kind == Kind::Read,
                }))
            }
            Effect::LostWrite => Verdict::Run(Some(Distortion::LoseWrite)),
            Effect::Offline => Verdict::Fail(Sense::OFFLINE),
        }
    }
}

impl Faults {
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty() && self.armed.is_none()
    }

    /// Whether a rule may keep a command waiting.
    pub fn can_hold(&self) -> bool {
        self.rules.iter().any(|active| {
            matches!(
                active.rule.kind,
                Effect::Delay | Effect::Hang | Effect::Busy
            )
        })
    }

    pub fn has_rule(&self, id: u64) -> bool {
        self.rules.iter().any(|active| active.id == id)
    }

    pub fn add(&mut self, rule: Rule, counters: &[AtomicU64]) -> Result<u64> {
        let slot = (0..MAX_RULES).find(|&slot| self.rules.iter().all(|active| active.slot != slot));
        let slot = slot.with_context(|| {
            format!("a disk has at most {MAX_RULES} rules; remove some with 'tcmu-mem fault clear'")
        })?;
        self.last_id += 1;
        let active = Active {
            id: self.last_id,
            slot,
            blocks: rule.lba.map(|blocks| vec![blocks]),
            rule,
        };
        let (seen, hits) = active.counters(counters);
        seen.store(0, Relaxed);
        hits.store(0, Relaxed);
        self.rules.push(active);
        self.rules.sort_by_key(|active| active.rule.kind.rank());
        Ok(self.last_id)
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

    /// Counts a command towards an armed power cut, and returns the cut if this is its moment.
    pub fn cut_due(&self, kind: Kind, counters: &[AtomicU64]) -> Option<Cut> {
        let cut = self
            .armed
            .filter(|_| matches!(kind, Kind::Write | Kind::Flush))?;
        (counters[ARMED_COUNTER].fetch_add(1, Relaxed) + 1 >= cut.after?).then_some(cut)
    }

    /// Every matching rule counts the command, and the first that strikes decides.
    pub fn judge(
        &self,
        access: &Access,
        readiness_test: bool,
        block_size: u32,
        counters: &[AtomicU64],
    ) -> Verdict {
        let mut verdict = None;
        for active in self
            .rules
            .iter()
            .filter(|active| active.applies_to(access.kind, readiness_test))
        {
            let Some(blocks) = active.overlap(access) else {
                continue;
            };
            let (rule, (seen, hits)) = (&active.rule, active.counters(counters));
            let position = seen.fetch_add(1, Relaxed);
            let unlucky =
                |chance| (draw(rule.seed, position) >> 11) as f64 / ((1u64 << 53) as f64) < chance;
            let spent = rule.count.is_some_and(|count| hits.load(Relaxed) >= count);
            if verdict.is_none()
                && position >= rule.after
                && !spent
                && rule.chance.is_none_or(unlucky)
            {
                hits.fetch_add(1, Relaxed);
                verdict = Some(active.verdict(access.kind, blocks, block_size.into(), position));
            }
        }
        verdict.unwrap_or(Verdict::Run(None))
    }

    /// Takes rewritten blocks out of the bad sectors, and says whether there were any.
    pub fn heal(&mut self, first: u64, last: u64) -> bool {
        let mut healed = false;
        let bad = self
            .rules
            .iter_mut()
            .filter(|active| active.rule.kind == Effect::BadSector);
        for runs in bad.filter_map(|active| active.blocks.as_mut()) {
            let touched = runs.partition_point(|run| run.last < first)
                ..runs.partition_point(|run| run.first <= last);
            if touched.is_empty() {
                continue;
            }
            let (low, high) = (runs[touched.start].first, runs[touched.end - 1].last);
            let below = (low < first).then(|| Blocks {
                first: low,
                last: first - 1,
            });
            let above = (high > last).then(|| Blocks {
                first: last + 1,
                last: high,
            });
            runs.splice(touched, below.into_iter().chain(above));
            healed = true;
        }
        healed
    }

    pub fn report(&self, counters: &[AtomicU64]) -> Vec<RuleReport> {
        let report = |active: &Active| {
            let (rule, (seen, hits)) = (&active.rule, active.counters(counters));
            let bad = active
                .blocks
                .as_ref()
                .filter(|_| rule.kind == Effect::BadSector);
            RuleReport {
                id: active.id,
                rule: rule.to_string(),
                kind: rule.kind,
                on: rule.strikes(),
                lba: rule.lba,
                seen: seen.load(Relaxed),
                hits: hits.load(Relaxed),
                bad_blocks: bad.map(|runs| runs.iter().map(|run| run.last - run.first + 1).sum()),
            }
        };
        let mut reports: Vec<_> = self.rules.iter().map(report).collect();
        reports.sort_by_key(|report| report.id);
        reports
    }
}
