//! Tests that cannot find what their user is likely to look for.

use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, ensure};

use super::recording::{Recording, Version};
use super::spec::{CrashSpec, Script};

/// A larger file in a check's command is its data, and not its program.
const MOST_PROGRAM_BYTES: u64 = 16 << 20;

/// Rust and Go put their strings end to end, so anything may follow it, and another of our variables may precede it.
fn has_word(text: &[u8]) -> bool {
    let words = text.windows(5).enumerate();
    words.filter(|(_, word)| word == b"MARKS").any(|(at, _)| {
        let before = &text[..at];
        !matches!(before.last(), Some(b'A'..=b'Z' | b'_'))
            || before.ends_with(b"MNT")
            || before.ends_with(b"DISK")
    })
}

/// In its command, or in a file that the command names.
fn mentions_marks(check: &Script) -> bool {
    let is_program = |word: &&String| {
        std::fs::metadata(word).is_ok_and(|file| file.is_file() && file.len() <= MOST_PROGRAM_BYTES)
    };
    let words = shlex::split(&check.text.to_string_lossy()).unwrap_or_default();
    let mut programs = words.iter().filter(is_program).flat_map(std::fs::read);
    has_word(check.text.as_bytes()) || programs.any(|bytes| has_word(&bytes))
}

/// Any state may be a version from the last mark on, so one that asks for nothing lets all pass.
fn of_the_default_check(
    spec: &CrashSpec,
    recording: &Recording,
    last_mark: Option<u64>,
) -> Result<Option<&'static str>> {
    let versions = &recording.runs[0].versions;
    ensure!(
        !versions.is_empty(),
        "the recording was made with a check, and has no versions of the folder; give a check"
    );
    let asks_nothing = |version: &Version| {
        version.files.keys().all(|name| {
            recording.untouched.contains(name) || recording.touched_by_faults.contains(name)
        })
    };
    if last_mark.is_none() && asks_nothing(&versions[0]) {
        // The user's own filesystem can still fail to mount or lose old files, and a server can fail to start.
        let awaits_server = spec
            .server
            .as_ref()
            .is_some_and(|server| server.ready.is_some());
        ensure!(
            spec.mkfs.is_some() || spec.mount.is_some() || awaits_server,
            "the program changed no file that was there before it, and made no mark, so any files of its own would pass; put the old files there first, make marks or give a check"
        );
        return Ok(Some(
            "the program changed no file that was there before it, and made no mark, so its own files are not checked",
        ));
    }
    let oldest = versions
        .iter()
        .rposition(|version| Some(version.time) <= last_mark);
    let warning = "at its last mark or at its end the program had no file of its own, so any files pass; give a check";
    Ok(versions[oldest.unwrap_or(0)..]
        .iter()
        .any(asks_nothing)
        .then_some(warning))
}

/// Refuses a test that can tell nothing at all.
pub fn warn_of_blind_spots(spec: &CrashSpec, recording: &mut Recording) -> Result<()> {
    let timeline = &recording.runs[0].timeline;
    let last_mark = timeline
        .marks_before(timeline.end())
        .last()
        .map(|mark| mark.time);
    let of_the_server = spec.server.as_ref().filter(|server| server.ready.is_none()).map(|_| {
        "nothing asks whether the server is ready, so one that does not come up on a state is no failure"
    });
    let of_the_check = match &spec.check {
        None => of_the_default_check(spec, recording, last_mark)?,
        Some(check) => (last_mark.is_none() && mentions_marks(check)).then_some(
            "the check reads $MARKS, and the program made no mark, so nothing was promised and durability is not tested",
        ),
    };
    let of_the_marks = (spec.marks_are_printed && last_mark.is_none()).then_some(
        "the program printed no line, so nothing was promised and durability is not tested",
    );
    for warning in [of_the_server, of_the_check.or(of_the_marks)]
        .into_iter()
        .flatten()
    {
        recording.warn(spec, warning.to_owned());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::has_word;

    #[test]
    fn marks_is_no_part_of_another_word() {
        for text in [
            "cat $MARKS",
            "os.environ['MARKS']",
            "not foundMARKSsaved",
            "MNTMARKS",
        ] {
            assert!(has_word(text.as_bytes()), "{text}");
        }
        for text in ["STDLIB_LANDMARKS", "$BOOKMARKS", "TCMU_MEM_MARKS"] {
            assert!(!has_word(text.as_bytes()), "{text}");
        }
    }
}
