//! Grouping the failing states by their cause, and explaining one of each.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;

use super::calls::Action;
use super::check::{Checker, Finding, Verdict};
use super::describe;
use super::diagnose::{self, Diagnosis};
use super::fates::{Fate, fates};
use super::files::{self, Summary};
use super::recording::{Plan, State};
use super::report::{Cause, Class, Difference, Failure};
use super::search::Checked;
use super::shrink;
use super::spec::Schedule;

/// So many failures are mounted again to see which calls they lack, and so many of those are experimented on.
const MOST_INSPECTED: usize = 60;
const MOST_DIAGNOSED: usize = 10;
const MOST_DIFFERENCES: usize = 50;

/// Failures that agree in this have one cause: the verdict, the last call on the disk, and the calls that are
/// overdue.
type Symptoms = (Verdict, Option<String>, BTreeSet<String>);

struct Explained {
    failure: Failure,
    cause: Cause,
    /// The verdict, the class and the kind of call to fix.
    identity: (Verdict, Option<Class>, Option<String>),
}

pub struct Explainer<'a, 'b> {
    pub checker: &'a mut Checker<'b>,
    pub checked: &'a [Checked],
    /// The disks as the program has left them, and how that has failed.
    pub end: (&'a State, Option<&'a Finding>),
}

impl Explainer<'_, '_> {
    /// Mounts a state to look at it. None if it does not mount, or is a raw disk.
    fn inspect<T>(
        &mut self,
        state: &State,
        look: impl FnOnce(&files::Listing) -> T,
    ) -> Result<Option<T>> {
        if !self.checker.disks.spec.has_folder() || self.checker.open(state)?.is_some() {
            return Ok(None);
        }
        let seen = look(&self.checker.disks.points.list());
        self.checker.disks.unmount().map(|()| Some(seen))
    }

    fn symptoms(&mut self, state: &State, verdict: Verdict) -> Result<Symptoms> {
        let recording = self.checker.recording;
        let calls = recording.runs[state.run].calls_before(state.point.at);
        let found = match calls.is_empty() {
            true => None,
            false => self.inspect(state, |listing| fates(calls, listing))?,
        };
        let (found, promised) = (
            found.unwrap_or_default(),
            recording.marks(state).last().map(|mark| mark.time),
        );
        let last = diagnose::frontier(&found);
        let overdue = diagnose::missing(&found)
            .filter(|&index| Some(index) <= last || Some(calls[index].time) < promised);
        let failed = calls.iter().filter(|call| call.errno.is_some()).take(1);
        let overdue = overdue
            .map(|index| &calls[index])
            .chain(failed)
            .map(|call| call.signature());
        Ok((
            verdict,
            last.map(|last| calls[last].signature()),
            overdue.collect(),
        ))
    }

    /// In the same run if one has passed there, and with the same marks if one has.
    fn nearest_pass(&self, state: &State) -> Option<State> {
        let recording = self.checker.recording;
        let marks = recording.marks(state).len();
        let passes = self
            .checked
            .iter()
            .filter(|checked| checked.finding.is_none());
        let passes = passes
            .map(|checked| &checked.state)
            .chain(self.end.1.is_none().then_some(self.end.0));
        let distance = |pass: &&State| {
            let other_marks = recording.marks(pass).len() != marks;
            (
                other_marks,
                pass.run != state.run,
                pass.point.at.abs_diff(state.point.at),
            )
        };
        passes.min_by_key(distance).cloned()
    }

    fn differences(
        &mut self,
        state: &State,
        own: &BTreeMap<String, Summary>,
    ) -> Result<Vec<Difference>> {
        let Some(pass) = self.nearest_pass(state) else {
            return Ok(Vec::new());
        };
        let all = self
            .inspect(&pass, files::summaries)?
            .map(|theirs| files::differences(own, &theirs));
        let all = all.into_iter().flatten().take(MOST_DIFFERENCES);
        Ok(all.map(|(file, how)| Difference { file, how }).collect())
    }

    /// Stores make no call, so the most that can be said is that a mapped file is what differs.
    fn blame_mapping(&self, state: &State, differences: &[Difference]) -> Option<Diagnosis> {
        let calls = self.checker.recording.runs[state.run].calls_before(state.point.at);
        let culprit = calls.iter().rposition(|call| {
            matches!(call.action, Action::Map { .. })
                && differences
                    .iter()
                    .any(|difference| difference.file == call.path)
        })?;
        Some(Diagnosis {
            class: None,
            culprit,
            summary: format!(
                "{} differs, and is mapped; the kernel writes mapped pages back in any order, and only msync waits for them",
                calls[culprit].path
            ),
            remedy: None,
        })
    }

    fn explain(
        &mut self,
        mut state: State,
        mut finding: Finding,
        needs_no_crash: bool,
    ) -> Result<Explained> {
        let (recording, shrinks) = (
            self.checker.recording,
            self.checker.disks.spec.chosen.is_none(),
        );
        let (run, marks, verdict) = (
            &recording.runs[state.run],
            recording.marks(&state),
            finding.verdict,
        );
        if shrinks {
            state.point = shrink::shrink(&run.timeline, &state.point, |point| {
                let smaller = State {
                    run: state.run,
                    point: point.clone(),
                };
                let alike = self
                    .checker
                    .judge(&smaller, &marks)?
                    .filter(|found| found.verdict == verdict);
                Ok(alike.map(|found| finding = found).is_some())
            })?;
        }
        let calls = run.calls_before(state.point.at);
        let seen = self.inspect(&state, |listing| {
            (fates(calls, listing), files::summaries(listing))
        })?;
        let (mut found, mut differences, mut diagnosis) =
            (Vec::<Option<Fate>>::new(), Vec::new(), None);
        if let Some((fates, summaries)) = seen {
            (found, differences) = (fates, self.differences(&state, &summaries)?);
            // Each experiment on a check that hangs would take its whole time.
            if !needs_no_crash && verdict != Verdict::CheckHung {
                diagnosis = diagnose::diagnose(self.checker, &state, &found)?
                    .or_else(|| self.blame_mapping(&state, &differences));
            }
        }
        let mut failure = describe::failure(recording, &state, finding, shrinks);
        describe::name_files(self.checker, &mut failure)?;
        let culprit = diagnosis.as_ref().map(|diagnosis| diagnosis.culprit);
        let mut cause = Cause {
            class: None,
            summary: None,
            remedy: None,
            culprit: culprit.map(|culprit| describe::culprit(run, culprit)),
            states: 0,
            events: describe::events(run, &failure, &found, culprit),
            differences,
        };
        if let Some(Diagnosis {
            class,
            summary,
            remedy,
            ..
        }) = diagnosis
        {
            (cause.class, cause.summary, cause.remedy) = (class, Some(summary), remedy);
        } else if needs_no_crash {
            cause.class = Some(Class::NoCrash);
            cause.summary =
                Some("the disk fails as the program left it, after a clean unmount".to_owned());
            cause.remedy = Some(
                "make the check accept what a complete run leaves, or mend the program".to_owned(),
            );
        }
        let identity = (
            verdict,
            cause.class,
            culprit.map(|culprit| run.calls()[culprit].signature()),
        );
        Ok(Explained {
            failure,
            cause,
            identity,
        })
    }

    /// Whether no state between two of one run has passed, so that the later fails for what the earlier has begun.
    fn continues(&self, earlier: &Explained, later: &Explained) -> bool {
        let (one, other) = (&earlier.failure.state, &later.failure.state);
        let is_between = |state: &State| {
            state.run == one.run && (one.point.at..other.point.at).contains(&state.point.at)
        };
        let has_passed = |checked: &Checked| {
            checked.finding.is_none()
                && is_between(&checked.state)
                && checked.state.point.lost.is_empty()
        };
        earlier.cause.class == Some(Class::Atomicity)
            && earlier.failure.kind == later.failure.kind
            && matches!(
                later.cause.class,
                Some(Class::Atomicity | Class::TornAppend | Class::TornOverwrite)
            )
            && one.run == other.run
            && one.point.at < other.point.at
            && !self.checked.iter().any(has_passed)
    }

    /// The causes, the failures with each cause's example first, and for each of those its place in `checked`.
    pub fn run(&mut self, warn: &mut dyn FnMut(String)) -> (Vec<Cause>, Vec<(usize, Failure)>) {
        let recording = self.checker.recording;
        let failed = self
            .checked
            .iter()
            .enumerate()
            .filter_map(|(index, checked)| {
                let (run, finding) = (checked.state.run, checked.finding.clone()?);
                let point = shrink::earliest(&recording.runs[run].timeline, &checked.state.point);
                Some((index, State { run, point }, finding))
            });
        let mut failed: Vec<_> = failed.collect();
        // An eager run has the calls in their order, so its failures are the plainest.
        failed.sort_by_key(|(index, state, _)| {
            let is_eager = recording.runs[state.run].plan == Plan::Schedule(Schedule::Eager);
            (
                self.checked[*index].state != *self.end.0,
                !is_eager,
                state.point.lost.len(),
                state.run,
                state.point.at,
            )
        });

        let (mut explained, mut others) = (Vec::<(usize, Explained)>::new(), Vec::new());
        let (mut by_files, mut by_symptoms, mut is_stuck) = (HashMap::new(), HashMap::new(), false);
        for (index, state, finding) in failed {
            let needs_no_crash = self.checked[index].state == *self.end.0 && self.end.1.is_some();
            let files = self.checked[index]
                .files
                .map(|files| (files, recording.marks(&state).len(), finding.verdict));
            let mut place_cause = || -> Result<Option<usize>> {
                // A check that fails with no crash fails in many states for that one reason.
                let is_alike = |(_, first): &(usize, Explained)| {
                    first.cause.class == Some(Class::NoCrash)
                        && (first.failure.kind, first.failure.status)
                            == (finding.verdict, finding.status)
                };
                let known = files.and_then(|files| by_files.get(&files).copied());
                let known = known.or_else(|| explained.iter().position(is_alike).map(Some));
                if known.is_some() || is_stuck || by_files.len() >= MOST_INSPECTED {
                    return Ok(known.flatten());
                }
                let symptoms = self.symptoms(&state, finding.verdict)?;
                // Where a crash after that call fails with nothing lost, what else is lost does not matter.
                let unfinished = (symptoms.0, Some(Class::Atomicity), symptoms.1.clone());
                let unfinished = explained
                    .iter()
                    .position(|(_, old)| old.identity == unfinished);
                let mut cause = by_symptoms.get(&symptoms).copied().or(unfinished);
                if cause.is_none() && by_symptoms.len() < MOST_DIAGNOSED {
                    let new = self.explain(state.clone(), finding.clone(), needs_no_crash)?;
                    let is_same = |(_, old): &(usize, Explained)| {
                        old.identity == new.identity || self.continues(old, &new)
                    };
                    let place = explained
                        .iter()
                        .position(is_same)
                        .unwrap_or(explained.len());
                    if place == explained.len() {
                        explained.push((index, new));
                    }
                    by_symptoms.insert(symptoms, place);
                    cause = Some(place);
                }
                by_files.extend(files.map(|files| (files, cause)));
                Ok(cause)
            };
            let cause = place_cause().unwrap_or_else(|error| {
                warn(format!("cannot explain a failure: {error:#}"));
                is_stuck = true;
                None
            });
            if let Some(cause) = cause {
                explained[cause].1.cause.states += 1;
            }
            if cause.is_none_or(|cause| explained[cause].0 != index) {
                others.push((
                    index,
                    Failure {
                        cause,
                        ..describe::failure(recording, &state, finding, false)
                    },
                ));
            }
        }
        let (mut causes, mut failures) = (Vec::new(), Vec::new());
        for (index, Explained { failure, cause, .. }) in explained {
            failures.push((
                index,
                Failure {
                    cause: Some(causes.len()),
                    ..failure
                },
            ));
            causes.push(cause);
        }
        failures.extend(others);
        (causes, failures)
    }
}
