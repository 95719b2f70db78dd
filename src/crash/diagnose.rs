//! Finding the call to fix, and the class of the bug, by experiments on a failing state.
//!
//! The experiments make lost calls again, or withhold marks. Their states are not real, so none is ever reported.

use anyhow::Result;

use super::calls::{Action, Call, FileId};
use super::check::Checker;
use super::fates::{Fate, redo};
use super::recording::{Plan, Run, State};
use super::report::Class;
use super::shrink::minimize;
use super::spec::Schedule;
use super::timeline::Entry;

/// The most checks that are spent on the lost calls of one state.
const MOST_EXPERIMENTS: usize = 16;

pub struct Diagnosis {
    pub class: Option<Class>,
    /// A place among the run's calls.
    pub culprit: usize,
    pub summary: String,
    pub remedy: Option<String>,
}

/// The last call that has left something on the disk.
pub fn frontier(fates: &[Option<Fate>]) -> Option<usize> {
    fates
        .iter()
        .rposition(|fate| matches!(fate, Some(Fate::OnDisk | Fate::Torn)))
}

/// The lost and the torn, in order.
pub fn missing(fates: &[Option<Fate>]) -> impl Iterator<Item = usize> {
    (0..fates.len()).filter(|&index| fates[index].is_some_and(Fate::is_missing))
}

fn folder_of(call: &Call) -> String {
    let path = match &call.action {
        Action::Rename { to, .. } => to,
        _ => &call.path,
    };
    path.rsplit_once('/')
        .map_or("$MNT", |(folder, _)| folder)
        .to_owned()
}

struct Evidence<'a, 'b> {
    checker: &'a mut Checker<'b>,
    state: &'a State,
    run: &'b Run,
    calls: &'b [Call],
    fates: &'a [Option<Fate>],
    marks: Vec<&'b Entry>,
}

impl Evidence<'_, '_> {
    /// A call has told the program that the disk had failed, and the program has promised or succeeded after it.
    fn ignored_error(&self) -> Option<Diagnosis> {
        let culprit = self
            .run
            .calls()
            .iter()
            .position(|call| call.errno.is_some())?;
        let call = &self.run.calls()[culprit];
        let sequel = match self.marks.iter().find(|mark| mark.time > call.time) {
            Some(mark) => format!("made the mark {:?}", mark.text.as_deref()?),
            None if self.run.has_succeeded => "exited with 0".to_owned(),
            None => return None,
        };
        let remedy = match call.is_sync() {
            true => {
                "Linux reports a failed writeback once and may drop its data, so a second sync proves nothing; stop, or write the data again"
            }
            false => "check this call's result, and report the failure",
        };
        Some(Diagnosis {
            class: Some(Class::IgnoredError),
            culprit,
            summary: format!(
                "{} failed, and the program went on and {sequel}",
                call.describe()
            ),
            remedy: Some(remedy.to_owned()),
        })
    }

    fn passes_with(&mut self, redone: &[usize]) -> Result<bool> {
        if self.checker.open(self.state)?.is_some() {
            return Ok(false);
        }
        // A write that is made again must not undo a later one to the same file.
        let is_needed = |&(index, call): &(usize, &Call)| {
            let rewrites = |&earlier: &usize| {
                let lost = &self.calls[earlier];
                earlier < index && lost.file == call.file && !lost.changes_a_name()
            };
            redone.binary_search(&index).is_ok()
                || !call.changes_a_name()
                    && self.fates[index] == Some(Fate::OnDisk)
                    && redone.iter().any(rewrites)
        };
        let calls = self
            .calls
            .iter()
            .enumerate()
            .skip(redone[0])
            .filter(is_needed);
        let calls: Vec<_> = calls.map(|(_, call)| call).collect();
        if redo(&calls, &self.checker.disks.points).is_none() {
            return self.checker.disks.unmount().map(|()| false);
        }
        Ok(self.checker.check(self.state, &self.marks)?.is_none())
    }

    /// The few of these lost calls that make the state pass, or None if all of them do not.
    fn needed_of(&mut self, lost: &[usize]) -> Result<Option<Vec<usize>>> {
        if lost.is_empty() || !self.passes_with(lost)? {
            return Ok(None);
        }
        // A file's bytes go together, and so do its names, since each takes one sync.
        let key = |index: usize| (self.calls[index].file, self.calls[index].changes_a_name());
        let (keys, mut groups): (Vec<_>, Vec<(FileId, bool)>) =
            (lost.iter().map(|&index| key(index)).collect(), Vec::new());
        for key in &keys {
            if !groups.contains(key) {
                groups.push(*key);
            }
        }
        let calls_of = |groups: &[(FileId, bool)]| -> Vec<usize> {
            let chosen = lost
                .iter()
                .zip(&keys)
                .filter(|(_, key)| groups.contains(key));
            chosen.map(|(&index, _)| index).collect()
        };
        let mut left = MOST_EXPERIMENTS;
        let needed = minimize(groups, |fewer| {
            if fewer.is_empty() || left == 0 {
                return Ok(false);
            }
            left -= 1;
            self.passes_with(&calls_of(fewer))
        })?;
        // With experiments left over, each of them has been shown to be needed.
        Ok((left > 0 || needed.len() == 1).then(|| calls_of(&needed)))
    }

    /// Every call up to one is on the disk, and none after it.
    fn atomicity(&self, last: usize) -> Option<Diagnosis> {
        let is_certain = !self
            .calls
            .iter()
            .any(|call| matches!(call.action, Action::Map { .. }))
            && match self.run.plan {
                Plan::Schedule(Schedule::Eager) | Plan::Recovery { .. } => true,
                _ => !self.fates.contains(&Some(Fate::Unknown)),
            };
        let call = &self.calls[last];
        let remedy = match call.action {
            Action::Truncate { .. } | Action::Create(_) => {
                "write a new file under another name, fsync it, and rename it into place"
            }
            Action::Remove => {
                "put the new file in place first; a rename replaces the old one in one step"
            }
            _ => {
                "make the change take effect in one last step, such as a rename or a commit record, or let recovery finish it"
            }
        };
        let next = self.run.calls()[last + 1..]
            .iter()
            .find(|call| !call.is_sync());
        is_certain.then(|| Diagnosis {
            class: Some(Class::Atomicity),
            culprit: last,
            summary: match next {
                Some(next) => format!(
                    "a crash can come between {} and {}",
                    call.describe(),
                    next.describe()
                ),
                None => format!("a crash can come right after {}", call.describe()),
            },
            remedy: Some(remedy.to_owned()),
        })
    }

    fn missing_sync(&mut self, needed: &[usize]) -> Result<Option<Diagnosis>> {
        let of_names = needed
            .iter()
            .copied()
            .rfind(|&index| self.calls[index].changes_a_name());
        let of_bytes = needed
            .iter()
            .copied()
            .find(|&index| !self.calls[index].changes_a_name());
        let is_synced = |&index: &usize| {
            let call = &self.calls[index];
            let syncs = |sync: &Call| sync.is_sync() && sync.file == call.file;
            // The last call may still be under way.
            self.calls[index..self.calls.len() - 1].iter().any(syncs)
        };
        // A file whose name is lost has lost its synced bytes too.
        let of_bytes = of_bytes.filter(|index| of_names.is_none() || !is_synced(index));
        let Some(culprit) = of_bytes.or(of_names) else {
            return Ok(None);
        };
        let call = &self.calls[culprit];
        let syncs = match (
            of_bytes,
            of_names.map(|index| folder_of(&self.calls[index])),
        ) {
            (Some(_), Some(folder)) => format!("fsync {} and the folder {folder}", call.path),
            (None, Some(folder)) => format!("fsync the folder {folder}"),
            _ => format!("fsync {}", call.path),
        };
        let diagnosis = |class, summary, remedy| {
            Ok(Some(Diagnosis {
                class: Some(class),
                culprit,
                summary,
                remedy: Some(remedy),
            }))
        };

        let promised = self.marks.partition_point(|mark| mark.time < call.time);
        let is_recovery = matches!(self.run.plan, Plan::Recovery { .. });
        if let Some(mark) = self.marks.get(promised).filter(|_| !is_recovery)
            && self
                .checker
                .judge(self.state, &self.marks[..promised])?
                .is_none()
        {
            let class = if of_bytes.is_some() {
                Class::DataDurability
            } else {
                Class::FolderDurability
            };
            let mark = mark.text.as_deref().unwrap_or_default();
            let summary = format!(
                "{} was not on the disk at the mark {mark:?}",
                call.describe()
            );
            return diagnosis(
                class,
                summary,
                format!("{syncs} after this call, before the promise is made"),
            );
        }
        let overtaker = (culprit + 1..self.calls.len())
            .rfind(|&index| matches!(self.fates[index], Some(Fate::OnDisk | Fate::Torn)));
        match (overtaker, &call.action, self.fates[culprit]) {
            (Some(later), ..) => {
                let later = self.calls[later].describe();
                let summary = format!(
                    "{later} reached the disk, and the earlier {} did not",
                    call.describe()
                );
                diagnosis(
                    Class::Order,
                    summary,
                    format!("{syncs} after this call, before anything that relies on it"),
                )
            }
            (
                None,
                &Action::Write {
                    offset,
                    length,
                    old_size,
                    ..
                },
                Some(Fate::Torn),
            ) => {
                let summary = format!("only a part of {} reached the disk", call.describe());
                match offset + length > old_size {
                    true => diagnosis(Class::TornAppend, summary, "give each record a length and a checksum, and drop a bad tail when reading; or write a new file, fsync it and rename it".to_owned()),
                    false => diagnosis(Class::TornOverwrite, summary, "do not overwrite the only copy: log the new bytes first, or write a new file, fsync it and rename it".to_owned()),
                }
            }
            _ => Ok(frontier(self.fates).and_then(|last| self.atomicity(last))),
        }
    }
}

/// None where the evidence shows no call.
pub fn diagnose(
    checker: &mut Checker,
    state: &State,
    fates: &[Option<Fate>],
) -> Result<Option<Diagnosis>> {
    let recording = checker.recording;
    let run = &recording.runs[state.run];
    let mut evidence = Evidence {
        checker,
        state,
        run,
        calls: run.calls_before(state.point.at),
        fates,
        marks: recording.marks(state),
    };
    if let Some(diagnosis) = evidence.ignored_error() {
        return Ok(Some(diagnosis));
    }
    let (last, promised) = (
        frontier(fates),
        evidence.marks.last().map_or(0, |mark| mark.time),
    );
    let is_overdue = |&index: &usize| Some(index) <= last || evidence.calls[index].time < promised;
    let overdue: Vec<_> = missing(fates).filter(is_overdue).collect();
    match evidence.needed_of(&overdue)? {
        Some(needed) => evidence.missing_sync(&needed),
        // With lost calls that could not be made again, this is no proof.
        None if !overdue.is_empty() => Ok(None),
        None => Ok(last.and_then(|last| evidence.atomicity(last))),
    }
}
