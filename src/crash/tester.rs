//! The test from its start to its report.

use anyhow::{Context, Result, bail, ensure};

use super::blind_spots::warn_of_blind_spots;
use super::causes::Explainer;
use super::check::{Checker, Finding, Verdict};
use super::disks::{self, Disks};
use super::recording::{Plan, Recording, State};
use super::report::{CheckedState, Report, RunSummary};
use super::search::{Checked, Search, Searched};
use super::spec::{Chosen, CrashSpec};
use super::states::{in_turns, spread};
use super::{file, runs};
use crate::api::{Point, refuse};

/// A recovery is recorded for each so many states.
const STATES_PER_RECOVERY: u64 = 20;
/// With a filesystem, few of the disk's reorderings change a file, so more turns go to the other states.
const WHOLE_TURNS: usize = 3;

fn checker<'a>(spec: &'a CrashSpec, recording: &'a Recording) -> Checker<'a> {
    Checker {
        disks: Disks::new(spec, &spec.jobs[0]),
        recording,
    }
}

/// Runs the check on the disks as the program has left them, with no crash.
fn check_the_check(
    spec: &CrashSpec,
    recording: &Recording,
    end: &State,
) -> Result<Option<Finding>> {
    let mut checker = checker(spec, recording);
    let before = checker.disks.shortages()?;
    let Some(finding) = checker.judge(end, &recording.marks(end))? else {
        return Ok(None);
    };
    ensure!(checker.disks.shortages()? == before, SHORTAGE);
    if finding.verdict == Verdict::MountFailed {
        let start = State {
            run: 0,
            point: Point::default(),
        };
        if let Some(finding) = checker.open(&start)? {
            bail!(
                "the disk does not mount even as it was before the run: {}",
                finding.output
            );
        }
        checker.disks.unmount()?;
    }
    if let Some(126 | 127) = finding.status {
        let said = finding
            .server_log
            .filter(|_| finding.verdict == Verdict::ServerFailed);
        bail!(
            "the check cannot run: {} {}",
            finding.output,
            said.unwrap_or_default()
        );
    }
    Ok(Some(finding))
}

const SHORTAGE: &str =
    "memory was short while a state was checked; raise the limit, or check fewer states at once";

fn find_chosen(spec: &CrashSpec, recording: &Recording, chosen: &Chosen) -> Result<State> {
    let is_wanted = |plan: &Plan| match plan {
        Plan::Recovery { number, .. } => chosen.recovery == Some(*number),
        _ if chosen.recovery.is_some() => false,
        Plan::Fault(fault) => spec.faults == [*fault],
        Plan::Schedule(schedule) => spec.faults.is_empty() && *schedule == spec.schedules[0],
    };
    let run = recording.runs.iter().position(|run| is_wanted(&run.plan));
    let run = run.context(
        "the recording has no such run; leave the choice of a state out to see which it has",
    )?;
    let timeline = &recording.runs[run].timeline;
    let mut marks = timeline
        .marks_before(timeline.end())
        .filter(|mark| mark.text.as_ref() == Some(&chosen.at));
    // A number is an entry's, even if a mark has that text.
    let at = match (chosen.at.parse(), marks.next(), marks.next()) {
        (Ok(number), ..) => number,
        (_, Some(mark), None) => mark.number,
        (_, None, _) => refuse!(NotFound, "the program made no mark {:?}", chosen.at),
        (_, Some(first), Some(second)) => refuse!(
            Invalid,
            "entries {} and {} are both the mark {:?}; give a number",
            first.number,
            second.number,
            chosen.at
        ),
    };
    let point = Point {
        at,
        lost: chosen.lost.clone(),
    };
    ensure!(
        timeline.allows(&point),
        "no crash of this run can leave that state, so its writes differ from the earlier run's; check all states, or save a recording and check that"
    );
    Ok(State { run, point })
}

/// Checks at most `most` states of these runs, which take turns. `end` comes before them, with its finding.
fn search_runs(
    (spec, recording): (&CrashSpec, &Recording),
    runs: &[usize],
    end: Option<(State, Option<Finding>)>,
    most: u64,
    on_checked: &dyn Fn(),
    searched: &mut Searched,
) -> Result<()> {
    let (faulty, others): (Vec<usize>, Vec<usize>) = runs
        .iter()
        .partition(|&&run| matches!(recording.runs[run].plan, Plan::Fault(_)));
    let faulty: Vec<_> = faulty
        .into_iter()
        .flat_map(|run| {
            let points = [recording.runs[run].end(), recording.runs[run].power_cut()];
            points.map(|point| State { run, point })
        })
        .collect();
    let all: Vec<_> = others
        .iter()
        .map(|&run| (run, recording.runs[run].states(spec.seed)))
        .collect();
    let turns = if spec.has_folder() { WHOLE_TURNS } else { 1 };
    let states = in_turns(
        all.iter()
            .map(|&(run, ref states)| states.points(turns).map(move |point| State { run, point })),
    );
    let count = all.iter().map(|(_, states)| states.count()).sum::<u64>()
        + faulty.len() as u64
        + u64::from(end.is_some());
    // Each fault that has been recorded is checked.
    let most = most.max(faulty.len() as u64 + u64::from(end.is_some()));
    let (end, first) = end.unzip();
    let search = Search {
        spec,
        recording,
        first,
        on_checked,
    };
    search.run(
        end.into_iter().chain(faulty).chain(states),
        count,
        most,
        searched,
    )
}

/// The passing states whose recoveries are crashed: those with files of their own, spread from the one that has
/// promised most.
fn states_to_recover(spec: &CrashSpec, recording: &Recording, checked: &[Checked]) -> Vec<State> {
    let passed = checked
        .iter()
        .filter(|checked| checked.finding.is_none() && checked.has_new_files);
    let mut passed: Vec<_> = passed.map(|checked| &checked.state).collect();
    passed.sort_by_cached_key(|state| {
        let calls = recording.runs[state.run].calls_before(state.point.at);
        (recording.marks(state).len(), calls.len(), state.point.at)
    });
    let most = (spec.states / STATES_PER_RECOVERY).max(2) as usize;
    spread(passed.len())
        .take(most)
        .map(|index| passed[index].clone())
        .collect()
}

/// Checks failures again with nothing else running. Returns how many could not be judged, which it removes.
fn confirm(
    spec: &CrashSpec,
    recording: &Recording,
    checked: &mut Vec<Checked>,
    warn: &mut dyn FnMut(String),
) -> Result<u64> {
    let (mut checker, mut unjudged) = (checker(spec, recording), Vec::new());
    // Returns whether its verdict has changed.
    let mut again = |checked: &mut Checked| -> Result<bool> {
        let before = checker.disks.shortages()?;
        let finding = checker.judge(&checked.state, &recording.marks(&checked.state))?;
        if finding.is_some() && checker.disks.shortages()? != before {
            unjudged.push(checked.place);
        }
        Ok(std::mem::replace(&mut checked.finding, finding).is_some() != checked.finding.is_some())
    };
    let (failed, passed): (Vec<_>, Vec<_>) = checked
        .iter_mut()
        .partition(|checked| checked.finding.is_some());
    let mut has_changed = false;
    for checked in failed {
        has_changed |= again(checked)?;
    }
    if has_changed && spec.jobs.len() > 1 {
        warn("a state failed beside other jobs and passed alone, so all were checked again alone; isolate the checks, or use one job".to_owned());
        // Checks that disturb each other can also pass on each other's account.
        passed
            .into_iter()
            .try_for_each(|checked| again(checked).map(drop))?;
    } else if has_changed {
        warn("a state failed once, and passed when it was checked again".to_owned());
    }
    checked.retain(|checked| !unjudged.contains(&checked.place));
    Ok(unjudged.len() as u64)
}

/// Returns the disks as the program has left them, and how that has failed.
fn explore(
    spec: &CrashSpec,
    recording: &mut Recording,
    on_checked: &dyn Fn(),
    searched: &mut Searched,
    early_end: &mut Option<anyhow::Error>,
) -> Result<(State, Option<Finding>)> {
    let end = State {
        run: 0,
        point: recording.runs[0].end(),
    };
    let finding = check_the_check(spec, recording, &end)?;
    if let Some(chosen) = &spec.chosen {
        let state = find_chosen(spec, recording, chosen)?;
        let search = Search {
            spec,
            recording,
            first: None,
            on_checked,
        };
        search.run([state].into_iter(), 1, 1, searched)?;
        return Ok((end, finding));
    }
    let runs_of = |recording: &Recording, recoveries: bool| -> Vec<usize> {
        let is_wanted = |&run: &usize| match recording.runs[run].plan {
            Plan::Recovery { .. } => recoveries,
            Plan::Fault(fault) => {
                !recoveries
                    && (spec.faults.is_empty()
                        || spec.faults.iter().any(|wanted| wanted.covers(fault)))
            }
            Plan::Schedule(schedule) => {
                !recoveries && !recording.has_faults && spec.schedules.contains(&schedule)
            }
        };
        (0..recording.runs.len()).filter(is_wanted).collect()
    };
    for wanted in spec.faults.iter().filter(|_| spec.run.is_none()) {
        let has_it = |run: &super::recording::Run| matches!(run.plan, Plan::Fault(fault) if wanted.covers(fault));
        ensure!(
            recording.runs.iter().any(has_it),
            "the recording has no run with the fault {wanted}; record it with that fault"
        );
    }
    for schedule in spec.schedules.iter().filter(|_| spec.run.is_none()) {
        let has_it = |run: &super::recording::Run| matches!(run.plan, Plan::Schedule(own) if own == *schedule);
        if !recording.has_faults && !recording.runs.iter().any(has_it) {
            recording.warn(
                spec,
                format!("the schedule {schedule} was not tried: the recording has no such run"),
            );
        }
    }
    let runs = runs_of(recording, false);
    ensure!(
        !runs.is_empty(),
        "the recording has no run with that schedule or fault"
    );
    let most = if spec.crashes_recovery {
        spec.states.div_ceil(2)
    } else {
        spec.states
    };
    let first = Some((end.clone(), finding.clone()));
    let mut outcome = search_runs((spec, recording), &runs, first, most, on_checked, searched);
    if spec.crashes_recovery && outcome.is_ok() {
        if runs_of(recording, true).is_empty() {
            ensure!(
                spec.shard.is_none(),
                "each shard would record other recoveries; save a recording that has them, and shard that"
            );
            let states = states_to_recover(spec, recording, &searched.checked);
            runs::record_recoveries(spec, recording, states)?;
        }
        let (runs, most) = (
            runs_of(recording, true),
            spec.states.saturating_sub(searched.taken),
        );
        ensure!(
            !runs.is_empty()
                || searched
                    .checked
                    .iter()
                    .any(|checked| checked.finding.is_some()),
            "no recovery could be recorded, so no second crash was checked"
        );
        outcome = search_runs((spec, recording), &runs, None, most, on_checked, searched);
    }
    match outcome {
        // A failure that has been found stands.
        Err(error)
            if searched
                .checked
                .iter()
                .any(|checked| checked.finding.is_some()) =>
        {
            recording.warn(spec, format!("the test has ended early: {error:#}"));
            *early_end = Some(error);
        }
        outcome => outcome?,
    }
    Ok((end, finding))
}

/// This process has one thread, and is left in a mount namespace of its own. The disks that the report names
/// belong to it.
pub fn test(spec: &CrashSpec, on_checked: &dyn Fn()) -> Result<Report> {
    spec.save_recording
        .as_deref()
        .map(file::draft_of)
        .transpose()?;
    disks::make_folder(&spec.scratch)?;
    disks::mount_points(spec)
        .0
        .iter()
        .try_for_each(|point| disks::make_folder(point))?;
    disks::enter_namespace(spec)?;
    let mut recording = match (&spec.run, &spec.recording) {
        (Some(script), _) => runs::record_program(spec, script)?,
        (None, path) => {
            let recording = file::load(spec, path.as_deref().context("there is nothing to test")?)?;
            recording
                .warnings
                .iter()
                .for_each(|warning| (spec.client.on_warning)(warning));
            recording
        }
    };
    let save = |recording: &Recording| {
        let saved = spec
            .save_recording
            .as_ref()
            .map(|path| file::save(spec, recording, path));
        saved.transpose().context("cannot save the recording")
    };
    save(&recording)?;
    let (recorded_runs, recorded_warnings) = (recording.runs.len(), recording.warnings.len());
    warn_of_blind_spots(spec, &mut recording)?;

    let shortages = || {
        spec.jobs
            .iter()
            .map(|all| Disks::new(spec, all).shortages())
            .sum::<Result<u64>>()
    };
    let (before, mut searched) = (shortages()?, Searched::default());
    let mut early_end = None;
    let (end, end_finding) = explore(
        spec,
        &mut recording,
        on_checked,
        &mut searched,
        &mut early_end,
    )?;
    // These are of this check, and the recording may get another.
    let mut later_warnings = recording.warnings.split_off(recorded_warnings);
    let has_unsaved_runs = recording.runs.len() > recorded_runs && save(&recording)?.is_none();
    let mut warn = |warning: String| {
        (spec.client.on_warning)(&warning);
        later_warnings.push(warning);
    };
    let (mut checked, mut unjudged) = (searched.checked, 0);
    // udev works beside a stack's commands, as another job would.
    if spec.jobs.len() > 1 || spec.mount.is_some() || shortages()? != before {
        unjudged = confirm(spec, &recording, &mut checked, &mut warn)?;
    }
    if let Some(error) =
        early_end.filter(|_| checked.iter().all(|checked| checked.finding.is_none()))
    {
        return Err(error);
    }
    if unjudged > 0 {
        ensure!(
            checked.iter().any(|checked| checked.finding.is_some()),
            SHORTAGE
        );
        warn(format!("{unjudged} states were not judged: {SHORTAGE}"));
    }
    let mut explainer = Explainer {
        checker: &mut checker(spec, &recording),
        checked: &checked,
        end: (&end, end_finding.as_ref()),
    };
    let (causes, failures) = explainer.run(&mut warn);

    let summary = |(index, run): (usize, &super::recording::Run)| RunSummary {
        name: run.plan.to_string(),
        entries: run.timeline.end(),
        calls: run.calls.as_ref().map(|calls| calls.len() as u64),
        skipped_calls: run.skipped_calls,
        states: checked
            .iter()
            .filter(|checked| checked.state.run == index)
            .count() as u64,
        plan: run.plan.clone(),
    };
    let listed = |(index, checked): (usize, &Checked)| CheckedState {
        number: checked.place + 1,
        run: recording.runs[checked.state.run].plan.to_string(),
        at: checked.state.point.at,
        lost: checked.state.point.lost.len(),
        failure: failures.iter().position(|(place, _)| *place == index),
    };
    let smallest = failures.first().map(|(_, failure)| {
        let (run, point) = (&recording.runs[failure.state.run], &failure.state.point);
        let logs = run.logs.iter().cloned().enumerate();
        logs.map(|(disk, log)| (log, run.timeline.on_disk(point, disk)))
            .collect()
    });
    Ok(Report {
        states: checked.len() as u64,
        distinct: checked
            .iter()
            .filter(|checked| checked.has_new_files)
            .count() as u64,
        left_out: searched.left_out + 2 * recording.untried_faults,
        duplicates: searched.duplicates,
        unjudged,
        entries: recording.runs[0].timeline.end(),
        seed: spec.seed,
        shard: spec.shard,
        runs: recording.runs.iter().enumerate().map(summary).collect(),
        warnings: [recording.warnings.clone(), later_warnings].concat(),
        checked: checked.iter().enumerate().map(listed).collect(),
        has_unsaved_runs,
        smallest: smallest.unwrap_or_default(),
        causes,
        failures: failures.into_iter().map(|(_, failure)| failure).collect(),
    })
}
