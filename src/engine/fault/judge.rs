//! The verdict that a disk's rules give on a request.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use scsi::Sense;

use super::draw::draw;
use super::rules::{ARMED_COUNTER, Active, Faults, touching};
use crate::api::{Blocks, Cut, Effect, On};
use crate::engine::request::{Failure, Operation, Request};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Verdict {
    /// Run it, perhaps wrongly.
    Run(Option<Distortion>),
    Fail(Failure),
    Hold(Hold),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Distortion {
    /// Flip a bit of the byte at this offset of the disk, as it is read or written.
    Flip {
        offset: u64,
        mask: u8,
    },
    LoseWrite,
    /// Transfer what lies before this offset of the disk, and fail there.
    StopAt {
        offset: u64,
        failure: Failure,
    },
    /// Do it all, and report this.
    Report(Sense),
    /// Read it all, and count only this many bytes.
    Shorten(u64),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Hold {
    /// The wait ends early if this rule is cleared.
    pub rule: u64,
    /// None for a hang.
    pub delay: Option<Duration>,
}

/// Where a rule meets a request.
struct Contact {
    bytes: Range<u64>,
    /// The request reads them.
    reading: bool,
}

impl Active {
    /// Whether it strikes requests of this class, wherever they are.
    #[inline]
    fn strikes(&self, operation: Operation) -> bool {
        let (effect, on) = (self.rule.kind, self.rule.strikes());
        let needs_data = matches!(
            effect,
            Effect::LostWrite | Effect::Corrupt | Effect::BadSector
        );
        match operation {
            Operation::Other => false,
            _ if effect == Effect::Short => operation == Operation::Read,
            Operation::TestReady => effect == Effect::Offline && on == On::Any,
            Operation::Read => effect != Effect::LostWrite && matches!(on, On::Read | On::Any),
            Operation::Flush => !needs_data && matches!(on, On::Flush | On::Any),
            Operation::Discard | Operation::Zone { .. } => {
                !needs_data && matches!(on, On::Write | On::Any)
            }
            _ => matches!(on, On::Write | On::Any),
        }
    }

    /// A block that cannot be read cannot be copied or compared either.
    fn strikes_inputs(&self) -> bool {
        self.blocks.is_some()
            && matches!(self.rule.strikes(), On::Read | On::Any)
            && !matches!(
                self.rule.kind,
                Effect::Corrupt | Effect::LostWrite | Effect::Short
            )
    }

    /// The first run of a range's bytes that the rule covers.
    fn overlap(&self, bytes: &Range<u64>, shift: u32) -> Option<Range<u64>> {
        let Some(runs) = &self.blocks else {
            return (!bytes.is_empty() || self.rule.kind != Effect::Corrupt).then(|| bytes.clone());
        };
        let run = runs[touching(runs, Blocks::holding(bytes, shift)?)].first()?;
        Some(bytes.start.max(run.first << shift)..bytes.end.min((run.last + 1) << shift))
    }

    fn contact(&self, request: &Request, shift: u32) -> Option<Contact> {
        // A reply of no blocks cannot be told from a whole one.
        if self.rule.kind == Effect::Short && request.len() >> shift < 2 {
            return None;
        }
        let inputs = request.inputs().iter().filter(|_| self.strikes_inputs());
        let ranges = request.ranges().filter(|_| self.strikes(request.operation));
        inputs
            .map(|bytes| (bytes, true))
            .chain(ranges.map(|bytes| (bytes, request.operation == Operation::Read)))
            .find_map(|(bytes, reading)| {
                Some(Contact {
                    bytes: self.overlap(bytes, shift)?,
                    reading,
                })
            })
    }

    /// Whether `--after` and `--chance` pick the request that it has seen at this position.
    fn picks(&self, position: u64) -> bool {
        let unlucky =
            |chance| (draw(self.rule.seed, position) >> 11) as f64 / ((1u64 << 53) as f64) < chance;
        position >= self.rule.after && self.rule.chance.is_none_or(unlucky)
    }

    /// Counts a hit unless `--count` is spent, in one step, since several queues may want the last one.
    fn take_hit(&self, counters: &[AtomicU64]) -> bool {
        let most = self.rule.count.unwrap_or(u64::MAX);
        let (_, hits) = self.counters(counters);
        hits.fetch_update(Relaxed, Relaxed, |hits| (hits < most).then(|| hits + 1))
            .is_ok()
    }

    fn verdict(&self, request: &Request, contact: &Contact, shift: u32, position: u64) -> Verdict {
        let Range { start, end } = contact.bytes;
        let distortion = match self.rule.kind {
            Effect::BadSector => {
                let failure = Failure::BadBlock {
                    lba: start >> shift,
                    writing: !contact.reading,
                };
                if !request.operation.can_be_partial() {
                    return Verdict::Fail(failure);
                }
                Distortion::StopAt {
                    offset: start,
                    failure,
                }
            }
            Effect::Error => {
                let named = self
                    .rule
                    .sense
                    .map(|[key, code, qualifier]| Sense::new(key, code, qualifier));
                let sense = named.unwrap_or(Sense::INTERNAL_TARGET_FAILURE);
                if !self.only_reports() {
                    return Verdict::Fail(Failure::Sense(sense));
                }
                Distortion::Report(sense)
            }
            Effect::Busy => return Verdict::Fail(Failure::Busy),
            Effect::QueueFull => return Verdict::Fail(Failure::QueueFull),
            Effect::Offline => return Verdict::Fail(Failure::Sense(Sense::OFFLINE)),
            Effect::Delay | Effect::Hang => {
                return Verdict::Hold(Hold {
                    rule: self.id,
                    delay: self.rule.delay,
                });
            }
            Effect::Corrupt => {
                let bit = draw(!self.rule.seed, position) % ((end - start) * 8);
                Distortion::Flip {
                    offset: start + bit / 8,
                    mask: 1 << (bit % 8),
                }
            }
            Effect::LostWrite => Distortion::LoseWrite,
            Effect::Short => Distortion::Shorten(request.len() >> (shift + 1) << shift),
        };
        Verdict::Run(Some(distortion))
    }
}

impl Faults {
    /// Counts a request towards an armed power cut, and returns whether the cut comes in its place.
    pub fn cut_is_due(&self, operation: Operation, counters: &[AtomicU64]) -> bool {
        let Some(Cut {
            after: Some(after), ..
        }) = self.armed
        else {
            return false;
        };
        (operation.is_write() || operation == Operation::Flush)
            && counters[ARMED_COUNTER].fetch_add(1, Relaxed) >= after.saturating_sub(1)
    }

    /// Whether a read or a write of these bytes is of no concern to any rule or to an armed power cut: none
    /// would count it, and it mends no bad sector.
    #[inline]
    pub fn ignores(&self, operation: Operation, bytes: &Range<u64>, shift: u32) -> bool {
        let writes = operation == Operation::Write;
        let concerns = |active: &Active| {
            (active.strikes(operation) || writes && active.rule.kind == Effect::BadSector)
                && active.overlap(bytes, shift).is_some()
        };
        !(writes && self.armed.is_some() || self.rules().iter().any(concerns))
    }

    /// Every matching rule counts the request, which is valid, and the first that strikes decides.
    pub fn judge(&self, request: &Request, block_size: u32, counters: &[AtomicU64]) -> Verdict {
        let shift = block_size.trailing_zeros();
        let mut picked = Vec::new();
        for active in self.rules() {
            if let Some(contact) = active.contact(request, shift) {
                let position = active.counters(counters).0.fetch_add(1, Relaxed);
                if active.picks(position) {
                    picked.push((active, contact, position));
                }
            }
        }
        let is_bad_sector = |active: &Active| active.rule.kind == Effect::BadSector;
        while let Some((first, ..)) = picked.first() {
            // The blocks before a bad one are transferred, so of two bad sectors the lower strikes.
            let bad = (0..picked.len())
                .filter(|&index| is_bad_sector(first) && is_bad_sector(picked[index].0));
            let (active, contact, position) = picked.remove(
                bad.min_by_key(|&index| picked[index].1.bytes.start)
                    .unwrap_or(0),
            );
            if active.take_hit(counters) {
                return active.verdict(request, &contact, shift, position);
            }
        }
        Verdict::Run(None)
    }
}
