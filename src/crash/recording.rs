//! What has been recorded: the runs of the program, each with its timeline and its calls.

use std::collections::{HashMap, HashSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::calls::{Call, Frame};
use super::files::Digests;
use super::spec::{Fault, Schedule};
use super::states::States;
use super::timeline::{Entry, Timeline};
use crate::api::{Lost, Point};

/// So many calls of each kind count as rare.
const RARE_CALLS: u32 = 2;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Plan {
    Schedule(Schedule),
    Fault(Fault),
    /// The mount, the server's start and the check, on a state of an earlier run. They are numbered from 1.
    Recovery {
        number: usize,
        of: State,
    },
}

/// A point of one run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub run: usize,
    pub point: Point,
}

/// The folder as the program saw it at the start, at a mark or at the end.
#[derive(Clone, Serialize, Deserialize)]
pub struct Version {
    pub time: u64,
    pub files: Digests,
}

#[derive(Serialize, Deserialize)]
pub struct Run {
    pub plan: Plan,
    pub timeline: Timeline,
    /// None if the program could not be stopped at them.
    pub calls: Option<Vec<Call>>,
    pub stacks: Vec<Vec<Frame>>,
    pub versions: Vec<Version>,
    /// When the program was started, with its server ready, and when it had ended.
    pub began: u64,
    pub ended: u64,
    pub has_succeeded: bool,
    /// The calls at which its schedule has done nothing, since there were too many.
    pub skipped_calls: u64,
    /// For each disk, the one without a path that has its log.
    #[serde(skip)]
    pub logs: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Recording {
    /// The first is without a fault.
    pub runs: Vec<Run>,
    /// The files that no run has changed.
    pub untouched: HashSet<String>,
    /// Those that only a run with a fault has changed, or hidden: a filesystem that has shut down shows no file.
    #[serde(default)]
    pub touched_by_faults: HashSet<String>,
    /// The points at which a fault was not tried.
    pub untried_faults: u64,
    pub has_faults: bool,
    pub warnings: Vec<String>,
}

impl fmt::Display for Plan {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Plan::Schedule(schedule) => schedule.fmt(out),
            Plan::Fault(fault) => fault.fmt(out),
            Plan::Recovery { number, .. } => write!(out, "recovery:{number}"),
        }
    }
}

impl Run {
    pub fn calls(&self) -> &[Call] {
        self.calls.as_deref().unwrap_or_default()
    }

    /// Those that had been made when that entry was logged.
    pub fn calls_before(&self, at: u64) -> &[Call] {
        let (calls, time) = (self.calls(), self.timeline.time_of(at));
        &calls[..calls.partition_point(|call| call.time <= time)]
    }

    /// As the last unmount has left the disks.
    pub fn end(&self) -> Point {
        Point {
            at: self.timeline.end(),
            lost: Vec::new(),
        }
    }

    /// With the power cut as the program ends.
    pub fn power_cut(&self) -> Point {
        let at = self.timeline.at_time(self.ended);
        let volatile = self.timeline.volatile_at(at).into_iter();
        let lost: Vec<Lost> = volatile.map(Entry::lost_whole).collect();
        Point { at, lost }
    }

    pub fn states(&self, seed: u64) -> States<'_> {
        let mut seen = HashMap::<_, u32>::new();
        let is_rare = |call: &Call| {
            let count = seen.entry(call.signature()).or_default();
            *count += 1;
            *count <= RARE_CALLS
        };
        let rare: Vec<_> = self.calls().iter().map(is_rare).collect();
        let first = self.timeline.at_time(self.began);
        States::new(&self.timeline, first, seed, |at| {
            let last = self.calls_before(at).len().checked_sub(1);
            last.is_some_and(|last| rare[last])
        })
    }
}

impl Recording {
    /// The state of the first crash, which is this one unless it is in a recovery.
    pub fn first_crash<'a>(&'a self, state: &'a State) -> &'a State {
        match &self.runs[state.run].plan {
            Plan::Recovery { of, .. } => of,
            _ => state,
        }
    }

    /// All that the program had promised by then.
    pub fn marks(&self, state: &State) -> Vec<&Entry> {
        let State { run, point } = self.first_crash(state);
        self.runs[*run].timeline.marks_before(point.at).collect()
    }

    /// Whether its numbers agree, for one that was read from a file.
    pub fn is_consistent(&self, disks: usize, size: u64) -> bool {
        let is_sound = |(index, run): (usize, &Run)| {
            let has_parent = match &run.plan {
                Plan::Recovery { of, .. } => self.runs[..index].get(of.run).is_some_and(|parent| {
                    !matches!(parent.plan, Plan::Recovery { .. })
                        && parent.timeline.allows(&of.point)
                }),
                _ => true,
            };
            let mut stacks = run.calls().iter().filter_map(|call| call.stack);
            has_parent
                && run.timeline.disks == disks
                && run.timeline.is_consistent(size)
                && stacks.all(|stack| stack < run.stacks.len())
        };
        !self.runs.is_empty() && self.runs.iter().enumerate().all(is_sound)
    }
}
