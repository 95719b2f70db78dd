//! From a failing state to what its reader needs: the lost writes, their files, and the events around the crash.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::Result;

use super::calls::{Call, count};
use super::check::{Checker, Finding};
use super::fates::Fate;
use super::recording::{Recording, Run, State};
use super::report::{Culprit, Event, EventKind, Failure, LostWrite};
use super::timeline::Entry;
use crate::api::{LogKind, Point};
use crate::host::file_extents;

/// How many calls, and how many entries, are shown before the crash and after it.
const CALLS_SHOWN: (usize, usize) = (6, 2);
const ENTRIES_SHOWN: (usize, usize) = (16, 4);
const MOST_LOST_SHOWN: usize = 20;

fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start < other.end && other.start < one.end
}

fn process_of(call: &Call) -> String {
    format!("{}[{}]", call.program, call.pid)
}

pub fn culprit(run: &Run, index: usize) -> Culprit {
    let call = &run.calls()[index];
    Culprit {
        call: call.describe(),
        file: call.path.clone(),
        process: process_of(call),
        stack: call
            .stack
            .map(|stack| run.stacks[stack].clone())
            .unwrap_or_default(),
    }
}

pub fn failure(recording: &Recording, state: &State, finding: Finding, shrunk: bool) -> Failure {
    let run = &recording.runs[state.run];
    let lost = state.point.lost.iter().map(|lost| {
        let entry = run.timeline.entry(lost.entry);
        let bytes = entry.lost_bytes(lost);
        let call = run
            .calls_before(entry.number)
            .last()
            .filter(|_| entry.time < run.ended);
        LostWrite {
            entry: entry.number,
            kind: entry.kind,
            disk: entry.disk + 1,
            offset: bytes.start,
            length: bytes.end - bytes.start,
            torn: bytes != entry.bytes(),
            files: Vec::new(),
            call: call.map(Call::describe),
        }
    });
    Failure {
        kind: finding.verdict,
        status: finding.status,
        output: finding.output,
        server_log: finding.server_log,
        run: run.plan.to_string(),
        at: state.point.at,
        mark: recording
            .marks(state)
            .last()
            .and_then(|mark| mark.text.clone()),
        lost: lost.collect(),
        shrunk,
        cause: None,
        command: String::new(),
        state: state.clone(),
        plan: run.plan.clone(),
        entries: run.timeline.end(),
    }
}

/// Asks the filesystem as it would be at the crash had nothing been lost. A file's blocks are often written
/// before the journal says whose they are, so it also asks the final one, about bytes that stayed as they were.
pub fn name_files(checker: &mut Checker, failure: &mut Failure) -> Result<()> {
    let (spec, run) = (checker.disks.spec, failure.state.run);
    if spec.mount.is_some() || !spec.fs.maps_files_to_the_device() {
        return Ok(());
    }
    let entries = &checker.recording.runs[run].timeline.entries;
    for at in [failure.at, entries.len() as u64] {
        let is_open = |lost: &&mut LostWrite| {
            let mut later = entries[failure.at as usize..at as usize].iter();
            lost.files.is_empty()
                && !later.any(|entry| {
                    entry.disk + 1 == lost.disk && overlap(&entry.bytes(), &lost.bytes())
                })
        };
        let open: Vec<_> = failure.lost.iter_mut().filter(is_open).collect();
        let point = Point {
            at,
            lost: Vec::new(),
        };
        if open.is_empty() || checker.open(&State { run, point })?.is_some() {
            continue;
        }
        let extents: Vec<_> = checker
            .disks
            .points
            .0
            .iter()
            .map(|point| file_extents(point))
            .collect();
        checker.disks.unmount()?;
        for lost in open {
            let owners = extents[lost.disk - 1]
                .iter()
                .filter(|(_, bytes)| overlap(bytes, &lost.bytes()));
            lost.files = owners
                .map(|(path, _)| path.to_string_lossy().into_owned())
                .collect();
            lost.files.dedup();
        }
    }
    Ok(())
}

fn entry_text(entry: &Entry, disks: usize, lost: Option<&LostWrite>) -> String {
    let mut text = format!(
        "{} {}",
        format!("{:?}", entry.kind).to_lowercase(),
        entry.number
    );
    if disks > 1 {
        text += &format!(" of disk {}", entry.disk + 1);
    }
    if entry.changes_data() {
        text += &format!(", {} at {}", count(entry.length, "byte"), entry.offset);
    }
    if entry.fua {
        text += ", FUA";
    }
    let files = lost.iter().flat_map(|lost| &lost.files);
    files.fold(text, |text, file| format!("{text}, {file}"))
}

/// The places within `before` and `after` of `place`, among `len`.
fn around(place: usize, (before, after): (usize, usize), len: usize) -> Range<usize> {
    place.saturating_sub(before)..len.min(place + after)
}

/// The calls, the marks and the disk's entries around the crash and around the call to fix, in their order.
pub fn events(
    run: &Run,
    failure: &Failure,
    fates: &[Option<Fate>],
    culprit: Option<usize>,
) -> Vec<Event> {
    let (calls, entries, at) = (run.calls(), &run.timeline.entries, failure.at as usize);
    let crash = run.timeline.time_of(failure.at);
    let event = |kind, time, text| {
        (
            time,
            Event {
                kind,
                microseconds: 0,
                text,
                process: None,
                fate: None,
                is_culprit: false,
            },
        )
    };
    let mut events = Vec::new();

    let mut shown = BTreeSet::from_iter(around(
        run.calls_before(failure.at).len(),
        CALLS_SHOWN,
        calls.len(),
    ));
    shown.extend(
        culprit
            .into_iter()
            .flat_map(|culprit| around(culprit, (1, 2), calls.len())),
    );
    shown.extend(super::diagnose::frontier(fates));
    let mut next = 0;
    for &index in &shown {
        let call = &calls[index];
        if index > next {
            events.push(event(
                EventKind::Gap,
                call.time,
                count((index - next) as u64, "call"),
            ));
        }
        let (time, plain) = event(EventKind::Call, call.time, call.describe());
        let (process, fate) = (Some(process_of(call)), fates.get(index).copied().flatten());
        events.push((
            time,
            Event {
                process,
                fate,
                is_culprit: culprit == Some(index),
                ..plain
            },
        ));
        next = index + 1;
    }

    let lost = &failure.lost;
    let mut shown = BTreeSet::from_iter(around(at, ENTRIES_SHOWN, entries.len()));
    shown.extend(
        lost.iter()
            .take(MOST_LOST_SHOWN)
            .map(|lost| lost.entry as usize - 1),
    );
    shown.extend(
        run.timeline
            .marks_before(failure.at)
            .last()
            .map(|mark| mark.number as usize - 1),
    );
    for entry in shown.into_iter().map(|index| &entries[index]) {
        if entry.kind == LogKind::Mark {
            events.push(event(
                EventKind::Mark,
                entry.time,
                entry.text.clone().unwrap_or_default(),
            ));
            continue;
        }
        let lost = lost.iter().find(|lost| lost.entry == entry.number);
        let (time, plain) = event(
            EventKind::Disk,
            entry.time,
            entry_text(entry, run.timeline.disks, lost),
        );
        let fate = match lost {
            Some(lost) if lost.torn => Some(Fate::Torn),
            Some(_) => Some(Fate::Lost),
            None => (entry.changes_data() && entry.number <= failure.at).then_some(Fate::OnDisk),
        };
        events.push((time, Event { fate, ..plain }));
    }
    // Marks of one instant may lie on both sides of the crash.
    let later_marks = entries[at..]
        .iter()
        .take(ENTRIES_SHOWN.1)
        .filter(|entry| entry.time == crash)
        .count();
    events.sort_by_key(|(time, _)| *time);
    let place = events.partition_point(|(time, _)| *time <= crash) - later_marks;
    events.insert(place, event(EventKind::Crash, crash, "crash".to_owned()));

    let firsts = [
        calls.first().map(|call| call.time),
        entries.first().map(|entry| entry.time),
    ];
    let start = firsts.into_iter().flatten().min().unwrap_or(0);
    let timed = |(time, event): (u64, Event)| Event {
        microseconds: time.saturating_sub(start) / 1000,
        ..event
    };
    events.into_iter().map(timed).collect()
}
