//! Which of a disk's rules strikes a request.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::draw::draw;
use super::rules::{ARMED_COUNTER, Active, Faults};
use super::verdict::{Contact, Verdict};
use crate::api::{Blocks, Cut, Fault, On};
use crate::engine::request::{Operation, Request};

impl Active {
    /// Whether it strikes requests of this class, wherever they are.
    #[inline]
    fn strikes(&self, operation: Operation) -> bool {
        let (fault, on) = (self.rule.fault(), self.rule.strikes());
        let needs_data = fault.traits().needs_data;
        match operation {
            Operation::Other => false,
            _ if fault == Fault::Short => operation == Operation::Read,
            Operation::TestReady => fault == Fault::Offline && on == On::Any,
            Operation::Read => fault != Fault::LostWrite && matches!(on, On::Read | On::Any),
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
            && self.rule.fault().traits().strikes_inputs
    }

    /// The first run of a range's bytes that the rule covers.
    fn overlap(&self, bytes: &Range<u64>, shift: u32) -> Option<Range<u64>> {
        let Some(runs) = &self.blocks else {
            return (!bytes.is_empty() || self.rule.fault() != Fault::Corrupt)
                .then(|| bytes.clone());
        };
        let run = runs.first_touching(Blocks::holding(bytes, shift)?)?;
        Some(bytes.start.max(run.first << shift)..bytes.end.min((run.last + 1) << shift))
    }

    fn contact(&self, request: &Request, shift: u32) -> Option<Contact> {
        // A reply of no blocks cannot be told from a whole one.
        if self.rule.fault() == Fault::Short && request.len() >> shift < 2 {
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

    /// Whether `--after`, `--every` and `--chance` pick the request that it has seen at this position.
    fn picks(&self, position: u64) -> bool {
        let unlucky = |chance| {
            (draw(self.rule.scope().seed, position) >> 11) as f64 / ((1u64 << 53) as f64) < chance
        };
        let scope = self.rule.scope();
        position >= scope.after
            && scope
                .every
                .is_none_or(|every| (position - scope.after) % every == every - 1)
            && scope.chance.is_none_or(unlucky)
    }

    /// Counts a hit unless `--count` is spent, in one step, since several queues may want the last one.
    fn take_hit(&self, counters: &[AtomicU64]) -> bool {
        let most = self.rule.scope().count.unwrap_or(u64::MAX);
        let (_, hits) = self.counters(counters);
        hits.fetch_update(Relaxed, Relaxed, |hits| (hits < most).then(|| hits + 1))
            .is_ok()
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
            (active.strikes(operation) || writes && active.rule.fault() == Fault::BadSector)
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
        let is_bad_sector = |active: &Active| active.rule.fault() == Fault::BadSector;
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
