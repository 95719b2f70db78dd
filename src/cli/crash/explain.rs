//! From a failing state to what its reader needs: the marks, the lost writes and their files.

use std::ffi::OsString;
use std::ops::Range;

use anyhow::Result;

use super::bench::{Bench, Finding};
use super::report::{Failure, LostWrite};
use super::states::marks_before;
use crate::api::{Log, Point};
use crate::host::file_extents;

/// They choose the states, or the output, and each but the last two takes a value.
const REPLACED_FLAGS: [&str; 9] = [
    "--at", "--drop", "--states", "--seed", "--jobs", "--junit", "--save", "--json", "--keep",
];

fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start < other.end && other.start < one.end
}

/// This command, made to check that state alone and to keep it.
fn command_for(point: &Point, mut given: impl Iterator<Item = OsString>) -> String {
    let mut words = Vec::new();
    while let Some(word) = given.next() {
        let word = word.to_string_lossy().into_owned();
        match REPLACED_FLAGS
            .iter()
            .position(|flag| word.split('=').next() == Some(flag))
        {
            Some(index) if index + 2 < REPLACED_FLAGS.len() && !word.contains('=') => {
                drop(given.next())
            }
            Some(_) => {}
            None => words.push(word),
        }
    }
    words.extend(["--keep".to_owned(), "--at".to_owned(), point.at.to_string()]);
    if !point.lost.is_empty() {
        let lost: Vec<_> = point.lost.iter().map(ToString::to_string).collect();
        words.extend(["--drop".to_owned(), lost.join(",")]);
    }
    shlex::try_join(words.iter().map(String::as_str)).expect("no argument holds a zero byte")
}

pub fn describe(log: &Log, point: &Point, finding: Finding, shrunk: bool) -> Failure {
    let lost = point.lost.iter().map(|lost| {
        let entry = &log.entries[lost.entry as usize - 1];
        let bytes = lost.bytes(entry);
        LostWrite {
            entry: entry.number,
            kind: entry.kind,
            offset: bytes.start,
            length: bytes.end - bytes.start,
            torn: bytes != entry.bytes(),
            files: Vec::new(),
        }
    });
    Failure {
        kind: finding.verdict,
        status: finding.status,
        output: finding.output,
        at: point.at,
        mark: marks_before(log, point.at)
            .last()
            .map(|&mark| mark.to_owned()),
        lost: lost.collect(),
        shrunk,
        command: command_for(point, std::env::args_os()),
    }
}

/// Asks the filesystem as it would be at the crash had nothing been lost. A file's blocks are often written
/// before the journal says whose they are, so it also asks the final one, about bytes that stayed as they were.
pub fn name_files(bench: &Bench, source: &str, log: &Log, failure: &mut Failure) -> Result<()> {
    for at in [failure.at, log.entries.len() as u64] {
        let is_open = |lost: &&mut LostWrite| {
            let later = &log.entries[failure.at as usize..at as usize];
            lost.files.is_empty()
                && !later
                    .iter()
                    .any(|entry| overlap(&entry.bytes(), &lost.bytes()))
        };
        let open: Vec<_> = failure.lost.iter_mut().filter(is_open).collect();
        if open.is_empty() || !bench.arguments.fs.maps_files_to_the_device() {
            continue;
        }
        bench.load(
            source,
            &Point {
                at,
                lost: Vec::new(),
            },
        )?;
        if bench.mount().is_err() {
            continue;
        }
        let extents = file_extents(&bench.mount_point);
        bench.unmount()?;
        for lost in open {
            let owners = extents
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
