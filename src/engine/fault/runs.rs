//! A set of blocks, as runs. Healing may split a bad sector into millions, so no change moves the others.

use std::collections::BTreeMap;

use crate::api::Blocks;

/// The last block of each run, by its first.
#[derive(Debug, Clone, PartialEq)]
pub struct Runs(BTreeMap<u64, u64>);

impl Runs {
    /// None unless they are in order, and apart.
    pub fn of(runs: &[Blocks]) -> Option<Runs> {
        let is_valid = runs.iter().all(|run| run.first <= run.last)
            && runs.is_sorted_by(|run, next| run.last < next.first);
        is_valid.then(|| Runs(runs.iter().map(|run| (run.first, run.last)).collect()))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = Blocks> {
        self.0.iter().map(|(&first, &last)| Blocks { first, last })
    }

    /// The lowest run that has any of these blocks.
    #[inline]
    pub fn first_touching(&self, blocks: Blocks) -> Option<Blocks> {
        let (&lowest, &end) = self
            .0
            .first_key_value()
            .filter(|(first, _)| **first <= blocks.last)?;
        if self.0.len() == 1 {
            return (end >= blocks.first).then_some(Blocks {
                first: lowest,
                last: end,
            });
        }
        let before = self
            .0
            .range(..=blocks.first)
            .next_back()
            .filter(|(_, last)| **last >= blocks.first);
        let (&first, &last) = before.or_else(|| self.0.range(blocks.first..=blocks.last).next())?;
        Some(Blocks { first, last })
    }

    pub fn remove(&mut self, blocks: Blocks) {
        while let Some(run) = self.first_touching(blocks) {
            self.0.remove(&run.first);
            if run.first < blocks.first {
                self.0.insert(run.first, blocks.first - 1);
            }
            if run.last > blocks.last {
                self.0.insert(blocks.last + 1, run.last);
            }
        }
    }
}
