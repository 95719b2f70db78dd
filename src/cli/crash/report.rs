//! The result of a crash test, as text, JSON and JUnit. Fields are never renamed or removed.

use std::ops::Range;

use anyhow::Result;
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};
use serde::Serialize;

use super::bench::Verdict;
use crate::api::{LogKind, one_line};
use crate::cli::log::kind_name;

/// Of a failure's lost writes, the text names this many.
const MOST_LISTED: usize = 20;

#[derive(Serialize)]
pub struct LostWrite {
    pub entry: u64,
    pub kind: LogKind,
    pub offset: u64,
    pub length: u64,
    /// The rest of that entry is there.
    pub torn: bool,
    /// From the filesystem's root.
    pub files: Vec<String>,
}

#[derive(Serialize)]
pub struct Failure {
    pub kind: Verdict,
    pub status: Option<i32>,
    pub output: String,
    /// The last entry of the log before the crash.
    pub at: u64,
    /// The last one before the crash.
    pub mark: Option<String>,
    pub lost: Vec<LostWrite>,
    /// With any one of them put back, the state does not fail in this way.
    pub shrunk: bool,
    pub command: String,
}

#[derive(Serialize)]
pub struct Kept {
    pub name: String,
    pub device: String,
}

#[derive(Serialize)]
pub struct Report {
    pub states: u64,
    /// At most: some would have been duplicates.
    pub left_out: u64,
    pub duplicates: u64,
    pub entries: u64,
    pub seed: u64,
    /// The smallest of each kind comes first.
    pub failures: Vec<Failure>,
    pub kept: Option<Kept>,
    /// So many at the start of `failures` are those smallest ones.
    #[serde(skip)]
    pub explained: usize,
}

impl LostWrite {
    pub fn bytes(&self) -> Range<u64> {
        self.offset..self.offset + self.length
    }

    fn line(&self) -> String {
        let (entry, kind, part) = (
            self.entry,
            kind_name(self.kind),
            if self.torn { "part of " } else { "" },
        );
        let place = format!("{} bytes at {}", self.length, self.offset);
        let files: String = self
            .files
            .iter()
            .map(|file| format!(", {}", one_line(file)))
            .collect();
        format!("  lost:   {part}{kind} {entry}, {place}{files}")
    }
}

impl Failure {
    fn headline(&self) -> String {
        match (self.kind, self.status) {
            (Verdict::MountFailed, _) => "the filesystem did not mount".to_owned(),
            (Verdict::CheckHung, _) => "the check hung".to_owned(),
            (Verdict::CheckFailed, Some(status)) => format!("the check exited with {status}"),
            (Verdict::CheckFailed, None) => "a signal ended the check".to_owned(),
        }
    }

    fn lines(&self, entries: u64) -> Vec<String> {
        let mark = self
            .mark
            .as_ref()
            .map_or("before any mark".to_owned(), |mark| {
                format!("after the mark {mark:?}")
            });
        let mut lines = vec![
            format!("FAILED: {}", self.headline()),
            format!("  crash:  after entry {} of {entries}, {mark}", self.at),
        ];
        lines.extend(self.lost.iter().take(MOST_LISTED).map(LostWrite::line));
        match self.lost.len() {
            0 => lines.push("  lost:   no write; the data had not reached the disk".to_owned()),
            1..=MOST_LISTED => {}
            count => lines.push(format!(
                "  lost:   {} more, which --json lists",
                count - MOST_LISTED
            )),
        }
        lines.extend(
            self.output
                .lines()
                .map(|line| format!("  output: {}", one_line(line))),
        );
        lines.push(format!("  again:  {}", self.command));
        lines
    }
}

impl Report {
    pub fn lines(&self) -> Vec<String> {
        let explained = self.failures[..self.explained].iter();
        let mut lines: Vec<_> = explained
            .flat_map(|failure| failure.lines(self.entries))
            .collect();
        if let Some(Kept { name, device }) = &self.kept {
            lines.push(format!(
                "kept {name} as {device}; remove it with 'tcmu-mem delete --force {name}'"
            ));
        }
        let verdict = match self.failures.len() {
            0 => format!("{0} of {0} states passed", self.states),
            failed => format!("{failed} of {} states failed", self.states),
        };
        lines.push(match self.left_out {
            0 => format!("{verdict}; none was left out"),
            count => format!(
                "{verdict}; up to {count} were left out, which a larger --states would check"
            ),
        });
        lines
    }

    /// A test case for each state that was checked.
    pub fn junit(&self) -> Result<String> {
        let mut suite = TestSuite::new("tcmu-mem crash");
        for number in 0..self.states {
            let status = self.failures.get(number as usize).map_or_else(
                TestCaseStatus::success,
                |failure| {
                    let mut status = TestCaseStatus::non_success(NonSuccessKind::Failure);
                    status
                        .set_message(failure.headline())
                        .set_description(failure.lines(self.entries).join("\n"));
                    status
                },
            );
            let mut case = TestCase::new(format!("state {}", number + 1), status);
            case.set_classname("crash");
            suite.add_test_case(case);
        }
        let mut report = quick_junit::Report::new("tcmu-mem");
        Ok(report.add_test_suite(suite).to_string()?)
    }
}
