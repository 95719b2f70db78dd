//! Commands that a delay or a hang keeps waiting while others pass them.

use std::time::{Duration, Instant};

use super::Hold;
use crate::disk::State;

/// The kernel fails a command at the disk's timeout without telling us, so we give it up before then.
pub fn longest_hold(timeout: Duration) -> Duration {
    timeout - timeout / 10
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fate {
    Run,
    /// It must fail without running: the initiator may have moved on, or the disk has.
    Drop,
}

struct Waiting<T> {
    command: T,
    rule: Option<u64>,
    run_at: Option<Instant>,
    drop_at: Instant,
    upheavals: u64,
}

pub struct Held<T>(Vec<Waiting<T>>);

impl<T> Default for Held<T> {
    fn default() -> Self {
        Held(Vec::new())
    }
}

impl<T> Held<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `sent` is the earliest that the kernel's clock for the command can have started.
    pub fn push(
        &mut self,
        command: T,
        hold: Hold,
        state: &State,
        sent: Instant,
        timeout: Duration,
    ) {
        let run_at = hold.delay.map(|delay| Instant::now() + delay);
        self.0.push(Waiting {
            command,
            rule: hold.rule,
            run_at,
            drop_at: sent + longest_hold(timeout),
            upheavals: state.upheavals,
        });
    }

    /// How long until the clock decides a command's fate.
    #[inline]
    pub fn time_to_next(&self) -> Option<Duration> {
        let next = self
            .0
            .iter()
            .map(|waiting| {
                waiting
                    .run_at
                    .map_or(waiting.drop_at, |at| at.min(waiting.drop_at))
            })
            .min()?;
        Some(next.saturating_duration_since(Instant::now()))
    }

    /// Takes the oldest command whose wait is over.
    pub fn take_due(&mut self, state: &State) -> Option<(T, Fate)> {
        let now = Instant::now();
        let fate = |waiting: &Waiting<T>| {
            if now >= waiting.drop_at || waiting.upheavals != state.upheavals {
                return Some(Fate::Drop);
            }
            (waiting.run_at.is_some_and(|at| now >= at)
                || waiting
                    .rule
                    .is_some_and(|rule| !state.record.faults.has_rule(rule)))
            .then_some(Fate::Run)
        };
        let (index, fate) = self
            .0
            .iter()
            .enumerate()
            .find_map(|(index, waiting)| Some((index, fate(waiting)?)))?;
        Some((self.0.remove(index).command, fate))
    }

    pub fn take_if(&mut self, mut chosen: impl FnMut(&T) -> bool) -> Vec<T> {
        self.0
            .extract_if(.., |waiting| chosen(&waiting.command))
            .map(|waiting| waiting.command)
            .collect()
    }
}
