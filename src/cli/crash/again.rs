//! The command that checks one failing state again.

use std::ffi::OsString;
use std::path::Path;

use clap::CommandFactory;

use crate::cli::args::Cli;
use crate::crash::{Failure, Plan, Schedule};

/// They choose the states, or the output.
const REPLACED: [&str; 15] = [
    "at",
    "drop",
    "states",
    "jobs",
    "junit",
    "html",
    "save",
    "json",
    "keep",
    "schedules",
    "fail",
    "shard",
    "recovery",
    "depth",
    "save-recording",
];
/// A recording stands for these.
const RECORDED: [&str; 15] = [
    "setup",
    "run",
    "mkfs",
    "marks",
    "count",
    "fs",
    "from",
    "format",
    "allow-backing",
    "size",
    "block-size",
    "physical",
    "fault",
    "recording",
    "seed",
];

pub struct Again {
    words: Vec<String>,
    /// As it was given, for a state that no flag can name.
    whole: Vec<String>,
}

impl Again {
    /// `recording` is the one that has been saved or checked.
    pub fn new(given: impl Iterator<Item = OsString>, recording: Option<&Path>) -> Again {
        let mut whole: Vec<_> = given
            .map(|word| word.to_string_lossy().into_owned())
            .collect();
        // That path ends with the machine.
        if whole
            .first()
            .is_some_and(|program| program == crate::vm::PROGRAM)
        {
            whole[0] = "tcmu-mem".to_owned();
            whole.push("--vm".to_owned());
        }
        let definition = Cli::command();
        let flags = definition
            .find_subcommand("crash")
            .into_iter()
            .flat_map(clap::Command::get_arguments);
        let with_values: Vec<_> = flags
            .filter(|flag| flag.get_action().takes_values())
            .filter_map(|flag| flag.get_long())
            .collect();
        let (mut words, mut given) = (Vec::new(), whole.iter().cloned());
        while let Some(word) = given.next() {
            let flag = word.strip_prefix("--").unwrap_or_default();
            let value = with_values.contains(&flag).then(|| given.next()).flatten();
            let flag = flag.split('=').next().unwrap_or_default();
            if !(REPLACED.contains(&flag) || recording.is_some() && RECORDED.contains(&flag)) {
                words.extend([word].into_iter().chain(value));
            }
        }
        if let Some(path) = recording {
            words.extend([
                "--recording".to_owned(),
                path.to_string_lossy().into_owned(),
            ]);
        }
        Again { words, whole }
    }

    /// This command, made to check that state alone and to keep it.
    pub fn command_for(&self, failure: &Failure, has_unsaved_runs: bool) -> String {
        let join = |words: &[String]| {
            shlex::try_join(words.iter().map(String::as_str))
                .expect("no argument holds a zero byte")
        };
        let mut words = self.words.clone();
        let mut add = |flag: &str, value: String| words.extend([flag.to_owned(), value]);
        match &failure.plan {
            Plan::Schedule(Schedule::Lazy) => {}
            Plan::Schedule(schedule) => add("--schedules", schedule.to_string()),
            Plan::Fault(fault) => add("--fail", fault.to_string()),
            Plan::Recovery { number, .. } if !has_unsaved_runs => {
                add("--recovery", number.to_string())
            }
            Plan::Recovery { .. } => return join(&self.whole),
        }
        let point = &failure.state.point;
        words.extend(["--keep".to_owned(), "--at".to_owned(), point.at.to_string()]);
        if !point.lost.is_empty() {
            let lost: Vec<_> = point.lost.iter().map(ToString::to_string).collect();
            words.extend(["--drop".to_owned(), lost.join(",")]);
        }
        join(&words)
    }
}
