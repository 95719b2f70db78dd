//! Checking states, one on each job's disks, until enough have been or none is left.

use std::collections::VecDeque;
use std::hash::{Hash, Hasher};

use anyhow::Result;
use twox_hash::{XxHash3_64, XxHash3_128};

use super::check::Finding;
use super::disks::Disks;
use super::jobs::{Answer, Jobs, Order};
use super::recording::{Plan, Recording, State};
use super::selection::{Candidate, Selection};
use super::shrink::earliest;
use super::spec::CrashSpec;
use crate::api::{LogKind, Point};

pub struct Checked {
    pub state: State,
    /// Among the states of all shards.
    pub place: u64,
    /// The fingerprint of its files.
    pub files: Option<u64>,
    pub has_new_files: bool,
    /// None is a pass.
    pub finding: Option<Finding>,
}

#[derive(Default)]
pub struct Searched {
    pub checked: Vec<Checked>,
    /// Also those of other shards.
    pub taken: u64,
    pub duplicates: u64,
    pub left_out: u64,
}

pub struct Search<'a> {
    pub spec: &'a CrashSpec,
    pub recording: &'a Recording,
    /// The finding of the first state, if that has been checked already.
    pub first: Option<Option<Finding>>,
    pub on_checked: &'a dyn Fn(),
}

impl Search<'_> {
    fn candidate(&self, state: State) -> Candidate {
        let mut marks = XxHash3_64::new();
        for mark in self.recording.marks(&state) {
            mark.text.hash(&mut marks);
        }
        let plan = &self.recording.runs[state.run].plan;
        // A digest is of the changes since the run's start, and a recovery starts elsewhere.
        let has_own_base = matches!(plan, Plan::Recovery { .. });
        let timeline = &self.recording.runs[state.run].timeline;
        let Point { at, lost } = earliest(timeline, &state.point);
        let before = &timeline.entries[..at as usize];
        let written = before
            .iter()
            .rposition(|entry| entry.kind != LogKind::Flush);
        let mut writes = XxHash3_128::new();
        let mut add = |numbers: &[u64]| {
            numbers
                .iter()
                .for_each(|number| writes.write(&number.to_le_bytes()))
        };
        add(&[state.run as u64, written.map_or(0, |last| last as u64 + 1)]);
        for lost in &lost {
            let (offset, length) = lost.part.unwrap_or((0, u64::MAX));
            add(&[lost.entry, offset, length]);
        }
        Candidate {
            writes: writes.finish_128(),
            marks: marks.finish(),
            base: if has_own_base { state.run } else { 0 },
            state,
            is_repeat: false,
        }
    }

    /// Adds to `searched` as it goes, so that what was found before an error stands.
    pub fn run(
        mut self,
        states: impl Iterator<Item = State>,
        count: u64,
        most: u64,
        searched: &mut Searched,
    ) -> Result<()> {
        let (spec, mut first) = (self.spec, self.first.take());
        let mut selection = Selection::new(
            states.map(|state| self.candidate(state)),
            count,
            most,
            spec.server.is_some(),
        );
        let outcome = self.drive(
            &mut selection,
            searched,
            &mut first,
            Jobs::start(spec, self.recording)?,
        );
        searched.taken += selection.taken;
        searched.duplicates += selection.duplicates;
        searched.left_out += selection.left_out();
        searched.checked.sort_by_key(|checked| checked.place);
        outcome
    }

    fn drive(
        &self,
        selection: &mut Selection<impl Iterator<Item = Candidate>>,
        searched: &mut Searched,
        first: &mut Option<Option<Finding>>,
        mut jobs: Jobs,
    ) -> Result<()> {
        let disks: Vec<_> = self
            .spec
            .jobs
            .iter()
            .map(|all| Disks::new(self.spec, all))
            .collect();
        let mut idle: Vec<_> = (0..disks.len()).rev().collect();
        // They are decided in the order of their loading, whichever is mounted first.
        let mut undecided = VecDeque::<(usize, Candidate, Option<Answer>)>::new();
        let mut checking: Vec<Option<Checked>> = disks.iter().map(|_| None).collect();
        loop {
            while let Some(&job) = idle.last()
                && let Some(candidate) = selection.next(undecided.len() as u64)
            {
                let State { run, point } = &candidate.state;
                let digest = disks[job].load(&self.recording.runs[*run], point)?;
                if selection.has_new_bytes(&candidate, digest) {
                    jobs.order(job, &Order::Mount)?;
                    undecided.push_back((job, candidate, None));
                    idle.pop();
                }
            }
            if idle.len() == disks.len() {
                return Ok(());
            }
            let mut done = Vec::new();
            match jobs.next_answer()? {
                (job, Answer::Unmounted) => idle.push(job),
                (job, Answer::Checked(finding)) => {
                    done.extend(
                        checking[job]
                            .take()
                            .map(|checked| Checked { finding, ..checked }),
                    );
                    idle.push(job);
                }
                (job, answer) => {
                    let waiting = undecided.iter_mut().find(|waiting| waiting.0 == job);
                    waiting.expect("it was told to mount").2 = Some(answer);
                }
            }
            while undecided.front().is_some_and(|front| front.2.is_some())
                && let Some((job, candidate, answer)) = undecided.pop_front()
            {
                let (files, unmounted) = match answer {
                    Some(Answer::NotMounted(finding)) => (None, Some(finding)),
                    Some(Answer::Mounted(files)) => (files, None),
                    _ => unreachable!("only these two wait"),
                };
                let taken =
                    selection
                        .decide(candidate, files)
                        .map(|(state, place, has_new_files)| Checked {
                            place: searched.taken + place,
                            state,
                            files,
                            has_new_files,
                            finding: None,
                        });
                let taken = taken
                    .filter(|taken| self.spec.shard.is_none_or(|shard| shard.has(taken.place)));
                match (taken, first.take(), unmounted) {
                    (taken, _, finding @ Some(_)) => {
                        done.extend(taken.map(|taken| Checked { finding, ..taken }));
                        idle.push(job);
                    }
                    (Some(taken), None, None) => {
                        jobs.order(job, &Order::Check(taken.state.clone()))?;
                        checking[job] = Some(taken);
                    }
                    (taken, known, None) => {
                        done.extend(
                            taken
                                .zip(known)
                                .map(|(taken, finding)| Checked { finding, ..taken }),
                        );
                        jobs.order(job, &Order::Unmount)?;
                    }
                }
            }
            done.iter().for_each(|_| (self.on_checked)());
            searched.checked.extend(done);
        }
    }
}
