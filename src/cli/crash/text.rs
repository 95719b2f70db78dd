//! The report of a crash test in words.

use crate::api::one_line;
use crate::cli::log::kind_name;
use crate::crash::{
    Cause, Class, Event, EventKind, Failure, Fate, Frame, LostWrite, Plan, Report, Verdict, count,
};

/// Of a failure's lost writes, and of the files that differ, the text names this many.
const MOST_LISTED: usize = 20;
const MOST_DIFFERENCES: usize = 8;

pub fn headline(failure: &Failure) -> String {
    match (failure.kind, failure.status) {
        (Verdict::MountFailed, _) => "the filesystem did not mount".to_owned(),
        (Verdict::ServerFailed, _) => "the server did not come up".to_owned(),
        (Verdict::CheckHung, _) => "the check hung".to_owned(),
        (Verdict::CheckFailed, Some(status)) => format!("the check exited with {status}"),
        (Verdict::CheckFailed, None) => "a signal ended the check".to_owned(),
    }
}

fn class_name(class: Class) -> &'static str {
    match class {
        Class::NoCrash => "no crash is needed",
        Class::Atomicity => "not atomic",
        Class::Order => "out of order",
        Class::TornAppend => "torn append",
        Class::TornOverwrite => "torn overwrite",
        Class::DataDurability => "data not durable",
        Class::FolderDurability => "name not durable",
        Class::IgnoredError => "error ignored",
    }
}

pub fn fate_name(fate: Option<Fate>) -> &'static str {
    match fate {
        Some(Fate::OnDisk) => "on disk",
        Some(Fate::Lost) => "lost",
        Some(Fate::Torn) => "torn",
        Some(Fate::Unknown) => "unknown",
        None => "",
    }
}

fn frame_text(frame: &Frame) -> String {
    match (&frame.file, frame.line) {
        (Some(file), Some(line)) => format!(
            "{} ({}:{line})",
            frame.function,
            file.rsplit('/').next().unwrap_or(file)
        ),
        _ => frame.function.clone(),
    }
}

fn lost_text(lost: &LostWrite, has_several_disks: bool) -> String {
    let part = if lost.torn { "part of " } else { "" };
    let disk = if has_several_disks {
        format!(" of disk {}", lost.disk)
    } else {
        String::new()
    };
    let (kind, entry, length, offset) =
        (kind_name(lost.kind), lost.entry, lost.length, lost.offset);
    let text = format!("{part}{kind} {entry}{disk}, {length} bytes at {offset}");
    lost.files
        .iter()
        .fold(text, |text, file| format!("{text}, {file}"))
}

pub fn event_text(event: &Event) -> String {
    match (event.kind, &event.process) {
        (EventKind::Mark, _) => format!("mark {:?}", event.text),
        (EventKind::Gap, _) => format!("… {}", event.text),
        (_, Some(process)) => format!("{process} {}", event.text),
        _ => event.text.clone(),
    }
}

fn crash_text(failure: &Failure) -> String {
    let mark = failure
        .mark
        .as_ref()
        .map_or("before any mark".to_owned(), |mark| {
            format!("after the mark {mark:?}")
        });
    let run = match &failure.plan {
        Plan::Schedule(schedule) => format!("the {schedule} schedule"),
        Plan::Fault(fault) => format!("the fault {fault}"),
        Plan::Recovery { of, .. } => {
            format!("the recovery from a first crash at entry {}", of.point.at)
        }
    };
    format!(
        "after entry {} of {}, {mark}, in {run}",
        failure.at, failure.entries
    )
}

/// What is wrong and where, each under its label.
pub fn diagnosis(failure: &Failure, cause: Option<&Cause>) -> Vec<(&'static str, String)> {
    let mut rows = Vec::new();
    if let Some(cause) = cause {
        let class = cause
            .class
            .map_or(String::new(), |class| format!("{}: ", class_name(class)));
        rows.extend(
            cause
                .summary
                .iter()
                .map(|summary| ("cause", format!("{class}{summary}"))),
        );
        if let Some(culprit) = &cause.culprit {
            rows.push(("call", format!("{} by {}", culprit.call, culprit.process)));
            let frames = culprit.stack.iter().enumerate();
            rows.extend(
                frames.map(|(index, frame)| {
                    (if index == 0 { "in" } else { "from" }, frame_text(frame))
                }),
            );
        }
        rows.extend(cause.remedy.iter().map(|remedy| ("remedy", remedy.clone())));
    }
    rows.push(("crash", crash_text(failure)));
    rows
}

fn call_lines(events: &[Event]) -> Vec<String> {
    if !events.iter().any(|event| event.kind == EventKind::Call) {
        return Vec::new();
    }
    let line = |event: &Event| match event.kind {
        EventKind::Crash => "------- the crash".to_owned(),
        _ => format!(
            "{:<7} {}{}",
            fate_name(event.fate),
            event_text(event),
            if event.is_culprit { "  <--" } else { "" }
        ),
    };
    events
        .iter()
        .filter(|event| event.kind != EventKind::Disk)
        .map(line)
        .collect()
}

pub fn failure_lines(report: &Report, failure: &Failure, cause: Option<&Cause>) -> Vec<String> {
    let mut rows = diagnosis(failure, cause);
    if let Some(cause) = cause {
        let calls = call_lines(&cause.events).into_iter().enumerate();
        rows.extend(calls.map(|(index, line)| (if index == 0 { "calls" } else { "" }, line)));
        let differences = cause.differences.iter().take(MOST_DIFFERENCES);
        rows.extend(
            differences
                .map(|difference| ("files", format!("{} {}", difference.file, difference.how))),
        );
    }
    let lost = failure.lost.iter().take(MOST_LISTED);
    rows.extend(lost.map(|lost| ("lost", lost_text(lost, report.smallest.len() > 1))));
    match failure.lost.len() {
        0 if cause.is_some_and(|cause| cause.summary.is_some()) => {}
        0 => rows.push(("lost", "no write that the disk had been sent".to_owned())),
        1..=MOST_LISTED => {}
        all => rows.push((
            "lost",
            format!("{} more, which --json lists", all - MOST_LISTED),
        )),
    }
    rows.extend(
        failure
            .output
            .lines()
            .map(|line| ("output", line.to_owned())),
    );
    rows.extend(
        failure
            .server_log
            .iter()
            .flat_map(|log| log.lines())
            .map(|line| ("server", line.to_owned())),
    );
    let states = cause.map_or(String::new(), |cause| {
        format!(", in {}", count(cause.states, "state"))
    });
    let row = |(label, text): (&str, String)| {
        let label = if label.is_empty() {
            String::new()
        } else {
            format!("{label}:")
        };
        format!("  {label:<7} {}", one_line(&text))
    };
    let head = format!("FAILED: {}{states}", headline(failure));
    let again = format!("  again:  {}", failure.command);
    [head]
        .into_iter()
        .chain(rows.into_iter().map(row))
        .chain([again])
        .collect()
}

/// Each cause with its example. If none could be looked into, the first failure stands alone.
pub fn examples(report: &Report) -> impl Iterator<Item = (&Failure, Option<&Cause>)> {
    let failures = report
        .failures
        .iter()
        .take(report.causes.len().max(1))
        .enumerate();
    failures.map(|(index, failure)| (failure, report.causes.get(index)))
}

pub fn causes(report: &Report) -> Vec<String> {
    examples(report)
        .flat_map(|(failure, cause)| failure_lines(report, failure, cause))
        .collect()
}

fn explored(report: &Report) -> String {
    let (mut schedules, mut faults, mut recoveries) = (Vec::new(), 0, 0);
    for run in report.runs.iter().filter(|run| run.states > 0) {
        match run.plan {
            Plan::Schedule(_) if run.skipped_calls > 0 => schedules.push(format!(
                "{} (not at {})",
                run.name,
                count(run.skipped_calls, "call")
            )),
            Plan::Schedule(_) => schedules.push(run.name.clone()),
            Plan::Fault(_) => faults += 1,
            Plan::Recovery { .. } => recoveries += 1,
        }
    }
    let mut parts = vec![match (faults, schedules.len()) {
        (0, 0) => "no run".to_owned(),
        (0, 1) => format!("the schedule {}", schedules[0]),
        (0, _) => format!("the schedules {}", schedules.join(", ")),
        _ => format!("{} with a fault", count(faults, "run")),
    }];
    parts.extend((recoveries > 0).then(|| format!("second crashes after {recoveries} first ones")));
    parts.extend(report.runs[0].calls.map(|calls| count(calls, "call")));
    parts.push(count(report.distinct, "distinct state"));
    parts.extend(
        report
            .shard
            .map(|shard| format!("shard {} of {}", shard.index, shard.count)),
    );
    format!("explored: {}", parts.join("; "))
}

pub fn summary(report: &Report) -> [String; 2] {
    let (states, failed) = (report.states, report.failures.len());
    let verdict = match (
        failed,
        report
            .failures
            .iter()
            .filter(|failure| failure.cause.is_none())
            .count(),
    ) {
        (0, _) => format!("{states} of {states} states passed"),
        (_, 0) => format!(
            "{failed} of {states} states failed, from {}",
            count(report.causes.len() as u64, "cause")
        ),
        (_, rest) => format!("{failed} of {states} states failed, {rest} of them not looked into"),
    };
    let rest = match report.left_out {
        0 => "other runs and timings can leave other states".to_owned(),
        left_out => format!("these runs have up to {left_out} more, for a larger --states"),
    };
    [explored(report), format!("{verdict}; {rest}")]
}
