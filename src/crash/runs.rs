//! Which runs are recorded: one for each schedule, for each fault, or for each of some recoveries.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::chown;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::disks::Disks;
use super::files::{Digests, Stamps, stamps};
use super::isolation::Isolation;
use super::record::{self, LogIsFull, Recorded, Task};
use super::recording::{Plan, Recording, Run, State};
use super::spec::{Attached, CrashSpec, Fault, FaultKind, Schedule, Script};
use super::states::{in_turns, spread};
use super::timeline::Entry;
use super::trace::Tracer;
use crate::api::{
    DiskOrSnapshot, DiskSpec, LogKind, LogRequest, Origin, Point, Request, Source, Via,
};

/// Each run keeps a disk without a path for each of the test's, and an instance has at most a thousand.
const MOST_LOGS: u64 = 500;
/// A run with a fault has hung once it takes so many times as long as one without, and a check's time more.
const PATIENCE: u32 = 10;

/// What the program had said by then. None stands for its end.
type Said = Option<Vec<Option<String>>>;

fn marks_by(run: &Run, time: u64) -> Said {
    let marks = run
        .timeline
        .marks_before(run.timeline.end())
        .filter(|mark| mark.time <= time);
    (time != u64::MAX).then(|| marks.map(|mark| mark.text.clone()).collect())
}

fn versions_by_marks(run: &Run) -> HashMap<Said, Digests> {
    run.versions
        .iter()
        .map(|version| (marks_by(run, version.time), version.files.clone()))
        .collect()
}

/// Makes disks without a path that can hold the logs of a run, and returns their names.
pub fn make_logs(spec: &CrashSpec, run: usize) -> Result<Vec<String>> {
    let make = |disk: &Attached| {
        let mut log = DiskSpec {
            name: format!("{}-log{run}", disk.name),
            source: Source::Clone(DiskOrSnapshot {
                name: disk.name.clone(),
                tag: None,
            }),
            transport: Via::Nbd.into(),
            paths: 0,
            owned: true,
            ..DiskSpec::default()
        };
        (log.options.device.record, log.options.origin) = (true, Some(Origin::Run));
        let name = log.name.clone();
        spec.client
            .ask::<Vec<String>>(&Request::Create(Box::new(log)))?;
        Ok(name)
    };
    spec.disks.iter().map(make).collect()
}

impl Recording {
    /// Says it once, at once, and keeps it for the report.
    pub fn warn(&mut self, spec: &CrashSpec, warning: String) {
        if !self.warnings.contains(&warning) {
            (spec.client.on_warning)(&warning);
            self.warnings.push(warning);
        }
    }

    /// Moves the disks' logs aside, so that they can record again.
    fn add(&mut self, spec: &CrashSpec, mut recorded: Recorded) -> Result<()> {
        recorded.run.logs = make_logs(spec, self.runs.len())?;
        for (disk, log) in spec.disks.iter().zip(&recorded.run.logs) {
            let (source, name) = (disk.name.clone(), log.clone());
            spec.client
                .ask::<()>(&Request::OfLog(LogRequest::Copy { source, name }))?;
        }
        self.runs.push(recorded.run);
        recorded
            .warnings
            .into_iter()
            .for_each(|warning| self.warn(spec, warning));
        Ok(())
    }
}

struct Program<'a> {
    disks: Disks<'a>,
    script: &'a Script,
    recording: Recording,
    /// Of the files as the set-up has left them.
    before: Stamps,
    is_traced: bool,
}

/// Returns the stamps of the files that it leaves.
fn set_up(disks: &mut Disks) -> Result<Stamps> {
    let spec = disks.spec;
    disks.format()?;
    disks.mount()?;
    if let Some(user) = &spec.user {
        for point in disks.mounted().0 {
            chown(point, Some(user.uid.as_raw()), Some(user.gid.as_raw()))
                .context("cannot give $MNT to the user")?;
        }
    }
    if let Some(setup) = &spec.setup {
        let _isolation = spec
            .server
            .as_ref()
            .map(|_| Isolation::enter(spec))
            .transpose()?;
        let status = disks.shell(setup).stdout(std::io::stderr()).status();
        disks.end_processes();
        let status = status.context("cannot run sh")?;
        ensure!(status.success(), "{} ended with {status}", setup.label);
    }
    let before = stamps(&disks.points.list());
    record::release(disks)?;
    for disk in disks.all {
        let name = disk.name.clone();
        spec.client.ask::<()>(&Request::RestartLog { name })?;
    }
    Ok(before)
}

impl Program<'_> {
    fn record(
        &mut self,
        plan: Plan,
        strike: Option<(usize, u64)>,
        timeout: Option<Duration>,
    ) -> Result<Recorded> {
        if let Some(first) = self.recording.runs.first() {
            self.disks.load(first, &Point::default())?;
        }
        let has_fault = matches!(plan, Plan::Fault(_));
        let task = Task {
            plan,
            strike,
            script: Some(self.script),
            marks: None,
            is_traced: self.is_traced,
            timeout,
        };
        let recorded = record::record(&mut self.disks, task)?;
        self.recording.untouched.retain(|name| {
            let stamp = recorded.listing.get(name).map(|file| file.stamp());
            let is_untouched = stamp == self.before.get(name).copied();
            if has_fault && !is_untouched {
                self.recording.touched_by_faults.insert(name.clone());
            }
            is_untouched
        });
        Ok(recorded)
    }

    /// Goes on without the program's calls, unless the test needs them.
    fn do_without_calls(&mut self, cause: &str) -> Result<()> {
        let spec = self.disks.spec;
        let fills = spec
            .faults
            .iter()
            .any(|fault| fault.kind == FaultKind::Space);
        ensure!(
            !spec.marks_are_printed && !fills && spec.schedules.contains(&Schedule::Lazy),
            "the program cannot be stopped at its calls, which this test needs: {cause}"
        );
        let untried = spec
            .schedules
            .iter()
            .filter(|&&schedule| schedule != Schedule::Lazy);
        let untried: Vec<_> = untried.map(Schedule::to_string).collect();
        let untried = match untried.is_empty() {
            true => String::new(),
            false => format!(
                ", and these schedules were not tried: {}",
                untried.join(", ")
            ),
        };
        let warning = format!(
            "the program cannot be stopped at its calls ({cause}), so no report names one{untried}"
        );
        self.recording.warn(spec, warning);
        self.is_traced = false;
        Ok(())
    }

    fn record_first(&mut self) -> Result<()> {
        let spec = self.disks.spec;
        if self.is_traced
            && let Err(error) = Tracer::try_out()
        {
            self.do_without_calls(&format!("{error:#}"))?;
        }
        let plan = Plan::Schedule(spec.schedules[0]);
        let mut recorded = self.record(plan.clone(), None, None)?;
        if recorded.failure.is_some() && recorded.has_used_ptrace {
            self.do_without_calls("it uses ptrace itself, and has failed")?;
            recorded.run.logs = spec.disks.iter().map(|disk| disk.name.clone()).collect();
            self.disks.load(&recorded.run, &Point::default())?;
            recorded = self.record(plan, None, None)?;
        }
        if let Some(failure) = recorded.failure {
            return Err(failure);
        }
        let (label, entries) = (self.script.label, &recorded.run.timeline.entries);
        // The log cannot tell of a folder, since mounting writes too.
        match spec.has_folder() {
            true => ensure!(
                stamps(&recorded.listing) != self.before,
                "{label} changed nothing under $MNT"
            ),
            false => ensure!(
                entries.iter().any(Entry::changes_data),
                "{label} wrote nothing to $DISK"
            ),
        }
        let has_marks = entries.iter().any(|entry| entry.kind == LogKind::Mark);
        let is_logged = |entry: &Entry| entry.kind == LogKind::Mark && entry.logged_as.is_some();
        let unknown_versions = if has_marks && !self.is_traced {
            Some(
                "the folder's version at a mark cannot be taken unless the program can be stopped; give a check",
            )
        } else {
            entries.iter().any(is_logged).then_some("a mark was made without $TCMU_MEM_MARKS, as under sudo, so the folder's version at it is not known; keep that variable, or give a check")
        };
        if let Some(cause) = unknown_versions {
            ensure!(spec.check.is_some(), cause);
            recorded.run.versions.clear();
        }
        self.recording.add(spec, recorded)
    }

    /// Scripts that were written for one run may not bear a second.
    fn record_schedules(&mut self, timeout: Duration) -> Result<()> {
        let spec = self.disks.spec;
        for &schedule in spec.schedules[1..]
            .iter()
            .filter(|_| self.is_traced)
            .collect::<Vec<_>>()
        {
            let failure = match self.record(Plan::Schedule(schedule), None, Some(timeout)) {
                Ok(Recorded {
                    failure: Some(failure),
                    ..
                }) => failure,
                Ok(recorded) if stamps(&recorded.listing) == self.before => {
                    anyhow::anyhow!("{} changed nothing under $MNT", self.script.label)
                }
                Ok(recorded) => {
                    self.recording.add(spec, recorded)?;
                    continue;
                }
                Err(error) if error.is::<LogIsFull>() => error,
                Err(error) => return Err(error),
            };
            self.recording.warn(
                spec,
                format!("the schedule {schedule} was not tried: {failure:#}"),
            );
        }
        Ok(())
    }

    /// Where the run without a fault could have had one of this kind: a disk and a place there, or a call.
    fn fault_points(&self, kind: FaultKind) -> Vec<Option<(usize, u64)>> {
        let first = &self.recording.runs[0];
        let is_during = |time| (first.began..first.ended).contains(&time);
        if kind == FaultKind::Space {
            let calls = first.calls().iter();
            return calls
                .filter(|call| call.takes_space() && is_during(call.time))
                .map(|_| None)
                .collect();
        }
        let on_disk = |disk: usize| {
            let struck = first.timeline.entries.iter().filter(move |entry| {
                let is_flush = entry.kind == LogKind::Flush;
                entry.disk == disk
                    && is_during(entry.time)
                    && if kind == FaultKind::Flush {
                        is_flush
                    } else {
                        entry.changes_data()
                    }
            });
            (0..).zip(struck).map(move |(place, _)| Some((disk, place)))
        };
        (0..first.timeline.disks).flat_map(on_disk).collect()
    }

    fn record_faults(&mut self, timeout: Duration) -> Result<()> {
        let spec = self.disks.spec;
        let mut kinds = Vec::new();
        for &fault in &spec.faults {
            let points = self.fault_points(fault.kind);
            let chosen = spread(points.len()).map(|index| (index as u64 + 1, points[index]));
            let chosen =
                chosen.filter(|(number, _)| fault.number.is_none_or(|only| only == *number));
            let chosen: Vec<_> = chosen
                .map(|(number, strike)| {
                    (
                        Fault {
                            number: Some(number),
                            ..fault
                        },
                        strike,
                    )
                })
                .collect();
            if chosen.is_empty() {
                self.recording.warn(
                    spec,
                    format!("the fault {fault} has no point to strike at while the program runs"),
                );
            }
            kinds.push(chosen.into_iter());
        }
        let faults: Vec<_> = in_turns(kinds).collect();
        // What a fault has kept the program from writing is no version to go by, if the right one is known.
        let mut right = HashMap::new();
        if spec.check.is_none() {
            let again = self.record(Plan::Schedule(Schedule::Lazy), None, Some(timeout))?;
            let again = versions_by_marks(&again.run);
            right = versions_by_marks(&self.recording.runs[0]);
            right.retain(|marks, files| again.get(marks) == Some(files));
            if !right.contains_key(&None) {
                let warning = "the program leaves other bytes on each run, so whatever it leaves after a fault counts as a whole version; give a check";
                self.recording.warn(spec, warning.to_owned());
            }
        }
        // Each gives two states, and recoveries get half of all.
        let shares = if spec.crashes_recovery { 4 } else { 2 };
        let most = (spec.states / shares).clamp(1, MOST_LOGS / spec.disks.len() as u64);
        self.recording.untried_faults = faults.len() as u64;
        for (fault, strike) in faults.into_iter().take(most as usize) {
            let mut recorded = self.record(Plan::Fault(fault), strike, Some(timeout))?;
            if recorded.has_hung {
                self.recording.warn(
                    spec,
                    format!(
                        "{} hung after the fault {fault}, and was killed",
                        self.script.label
                    ),
                );
            }
            let (mut versions, mut has_own_version) =
                (std::mem::take(&mut recorded.run.versions), false);
            versions.retain_mut(|version| {
                match right.get(&marks_by(&recorded.run, version.time)) {
                    Some(files) => {
                        version.files.clone_from(files);
                        true
                    }
                    // A filesystem that has shut down shows no file, and any state has all of no files.
                    None if version.files.is_empty() => version.time == 0,
                    None => {
                        has_own_version |= (1..u64::MAX).contains(&version.time);
                        true
                    }
                }
            });
            if has_own_version {
                let warning = "after a fault the program made a mark that it does not make otherwise, or with other files, so whatever it had left then counts as a whole version; give a check";
                self.recording.warn(spec, warning.to_owned());
            }
            recorded.run.versions = versions;
            // Runs differ a little, so a late point may not come again.
            if recorded.has_struck {
                self.recording.untried_faults -= 1;
                self.recording.add(spec, recorded)?;
            }
        }
        if self.recording.runs.len() == 1 {
            bail!(
                "no fault has struck while {} ran; a program that does not sync meets no failed write",
                self.script.label
            );
        }
        Ok(())
    }
}

pub fn record_program(spec: &CrashSpec, script: &Script) -> Result<Recording> {
    let mut disks = Disks::new(spec, &spec.disks);
    let before = set_up(&mut disks)?;
    let recording = Recording {
        untouched: before.keys().cloned().collect::<HashSet<_>>(),
        has_faults: !spec.faults.is_empty(),
        ..Recording::default()
    };
    // Through a socket, the program makes no call on a disk.
    let is_traced = spec.marks_are_printed || !disks.devices().is_empty();
    let mut program = Program {
        disks,
        script,
        recording,
        before,
        is_traced,
    };
    let began = Instant::now();
    program.record_first()?;
    let timeout = spec.check_timeout + PATIENCE * began.elapsed();
    match spec.faults.is_empty() {
        // A schedule's commits take their own time.
        true => program.record_schedules(PATIENCE * timeout)?,
        false => program.record_faults(timeout)?,
    }
    Ok(program.recording)
}

/// Records what the mount, the server and the check do to each of these states.
pub fn record_recoveries(
    spec: &CrashSpec,
    recording: &mut Recording,
    states: Vec<State>,
) -> Result<()> {
    let mut disks = Disks::new(spec, &spec.disks);
    let is_traced = !disks.devices().is_empty()
        && recording.runs[0].calls.is_some()
        && Tracer::try_out().is_ok();
    for (number, of) in (1..).zip(states) {
        disks.load(&recording.runs[of.run], &of.point)?;
        let task = Task {
            marks: Some(recording.marks(&of)),
            plan: Plan::Recovery { number, of },
            strike: None,
            script: spec.check.as_ref(),
            is_traced,
            timeout: Some(PATIENCE * spec.check_timeout),
        };
        let mut recorded = record::record(&mut disks, task)?;
        match recorded.failure.take() {
            Some(failure) => recording.warn(
                spec,
                format!(
                    "a recovery was not crashed, since it failed when it was recorded: {failure:#}"
                ),
            ),
            None => recording.add(spec, recorded)?,
        }
    }
    // A recovery may change any file.
    recording.untouched.retain(|name| {
        let mut calls = recording.runs.iter().flat_map(Run::calls);
        calls.all(|call| call.path != *name)
    });
    Ok(())
}
