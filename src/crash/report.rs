//! The result of a crash test. It is also the JSON report, so fields are never renamed or removed.

use std::ops::Range;

use serde::Serialize;

use super::calls::Frame;
use super::check::Verdict;
use super::fates::Fate;
use super::recording::{Plan, State};
use super::spec::Shard;
use crate::api::{LogKind, Point};

#[derive(Serialize)]
pub struct LostWrite {
    pub entry: u64,
    pub kind: LogKind,
    /// From 1.
    pub disk: usize,
    pub offset: u64,
    pub length: u64,
    /// The rest of that entry is there.
    pub torn: bool,
    /// From the filesystem's root.
    pub files: Vec<String>,
    /// The program's last call before it.
    pub call: Option<String>,
}

#[derive(Serialize)]
pub struct Failure {
    pub kind: Verdict,
    pub status: Option<i32>,
    pub output: String,
    pub server_log: Option<String>,
    /// Its schedule, its fault or its recovery.
    pub run: String,
    /// The last entry of that run's log before the crash.
    pub at: u64,
    /// The last one before the crash.
    pub mark: Option<String>,
    pub lost: Vec<LostWrite>,
    /// With any one of them put back, the state does not fail in this way.
    pub shrunk: bool,
    /// Its place in `causes`, from 0. None if there were too many to look into.
    pub cause: Option<usize>,
    /// The caller's to fill in.
    pub command: String,
    #[serde(skip)]
    pub state: State,
    #[serde(skip)]
    pub plan: Plan,
    #[serde(skip)]
    pub entries: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Class {
    /// The disk fails as the program has left it.
    NoCrash,
    Atomicity,
    Order,
    TornAppend,
    TornOverwrite,
    DataDurability,
    FolderDurability,
    IgnoredError,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum EventKind {
    Call,
    Mark,
    Disk,
    Crash,
    /// Stands for events that are not shown.
    Gap,
}

#[derive(Clone, Serialize)]
pub struct Event {
    pub kind: EventKind,
    /// Since the run's first event.
    pub microseconds: u64,
    pub text: String,
    /// As in `sh[120]`.
    pub process: Option<String>,
    pub fate: Option<Fate>,
    pub is_culprit: bool,
}

/// The call to fix.
#[derive(Serialize)]
pub struct Culprit {
    pub call: String,
    pub file: String,
    pub process: String,
    /// The innermost first.
    pub stack: Vec<Frame>,
}

#[derive(Serialize)]
pub struct Difference {
    pub file: String,
    pub how: String,
}

/// The failure with the same place in `failures` is its example.
#[derive(Serialize)]
pub struct Cause {
    /// Only where a check has shown it.
    pub class: Option<Class>,
    pub summary: Option<String>,
    pub remedy: Option<String>,
    pub culprit: Option<Culprit>,
    pub states: u64,
    pub events: Vec<Event>,
    /// From the nearest passing state.
    pub differences: Vec<Difference>,
}

#[derive(Serialize)]
pub struct RunSummary {
    pub name: String,
    pub entries: u64,
    /// None if the program could not be stopped at them.
    pub calls: Option<u64>,
    pub skipped_calls: u64,
    pub states: u64,
    #[serde(skip)]
    pub plan: Plan,
}

#[derive(Serialize)]
pub struct CheckedState {
    /// From 1, among those of all shards.
    pub number: u64,
    pub run: String,
    pub at: u64,
    /// How many writes, or parts of one.
    pub lost: usize,
    /// Its place in `failures`, or None for a pass.
    pub failure: Option<usize>,
}

#[derive(Serialize)]
pub struct Report {
    pub states: u64,
    /// Of those, how many had files and marks that no earlier one had.
    pub distinct: u64,
    /// At most: some would have been duplicates.
    pub left_out: u64,
    pub duplicates: u64,
    /// They failed while memory was short, and are not among `states`.
    pub unjudged: u64,
    /// Of the first run.
    pub entries: u64,
    pub seed: u64,
    pub shard: Option<Shard>,
    pub runs: Vec<RunSummary>,
    pub warnings: Vec<String>,
    pub causes: Vec<Cause>,
    /// Each cause's example comes first.
    pub failures: Vec<Failure>,
    pub checked: Vec<CheckedState>,
    /// The first failure, for each disk: the disk that has its log, and the point there.
    #[serde(skip)]
    pub smallest: Vec<(String, Point)>,
    /// Its recoveries were recorded for this test, and are in no file.
    #[serde(skip)]
    pub has_unsaved_runs: bool,
}

impl LostWrite {
    pub fn bytes(&self) -> Range<u64> {
        self.offset..self.offset + self.length
    }
}
