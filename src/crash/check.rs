//! Judging one state: mounting it, starting its server, and running the check.

use std::collections::HashSet;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::time::Instant;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::disks::{Disks, NotMounted, capture, tail};
use super::files::{self, Digests};
use super::isolation::Isolation;
use super::recording::{Recording, State, Version};
use super::server::{self, Parent};
use super::timeline::Entry;
use super::trace::{Event, Scope, Tracer};

/// The default check names so many versions that a state is not.
const MOST_VERSIONS_NAMED: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    CheckFailed,
    CheckHung,
    MountFailed,
    ServerFailed,
}

/// How a state has failed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Finding {
    pub verdict: Verdict,
    /// The exit status of what has failed, unless a signal has ended it.
    pub status: Option<i32>,
    pub output: String,
    pub server_log: Option<String>,
}

impl Parent for Tracer {
    fn start(&mut self, command: Command) -> Result<i32> {
        Tracer::start(self, command)
    }

    fn next_end(&mut self, deadline: Option<Instant>) -> Result<Option<(i32, ExitStatus)>> {
        loop {
            match self.next(deadline, None)? {
                Event::Ended(pid, status) => return Ok(Some((pid, status))),
                Event::TimedOut => return Ok(None),
                _ => {}
            }
        }
    }
}

/// Returns the file for `$MARKS`.
pub fn write_marks(disks: &Disks, marks: &[&Entry]) -> Result<PathBuf> {
    let file = disks
        .spec
        .scratch
        .join(format!("{}.marks", disks.all[0].name));
    let lines = marks.iter().filter_map(|mark| mark.text.as_deref());
    std::fs::write(
        &file,
        String::from_iter(lines.flat_map(|line| [line, "\n"])),
    )?;
    std::fs::set_permissions(&file, PermissionsExt::from_mode(0o644))?;
    Ok(file)
}

/// None if the files have all of one version that is not older than the last mark.
fn compare_versions(versions: &[Version], marks: &[&Entry], files: &Digests) -> Option<String> {
    let promised = marks.last().map_or(0, |mark| mark.time);
    let oldest = versions
        .iter()
        .map(|version| version.time)
        .filter(|&time| time <= promised)
        .max();
    let mut complaints = Vec::new();
    for version in versions
        .iter()
        .filter(|version| Some(version.time) >= oldest)
    {
        let mut all = version.files.iter();
        let (name, _) = all.find(|&(name, digest)| files.get(name) != Some(digest))?;
        let when = match version.time {
            0 => "at the start",
            u64::MAX => "at the end",
            time if Some(time) == oldest => "at the last mark",
            _ => "at a later mark",
        };
        let how = if files.contains_key(name) {
            "has other bytes"
        } else {
            "is missing"
        };
        complaints.push(format!("not as {when}: {name} {how}"));
    }
    complaints.truncate(MOST_VERSIONS_NAMED);
    Some(complaints.join("\n"))
}

pub struct Checker<'a> {
    pub disks: Disks<'a>,
    pub recording: &'a Recording,
}

impl Checker<'_> {
    /// Has the filesystem recover what is loaded. None if it has.
    pub fn mount(&mut self) -> Result<Option<Finding>> {
        let Err(error) = self.disks.mount() else {
            return Ok(None);
        };
        self.disks.unmount()?;
        Ok(Some(Finding {
            verdict: Verdict::MountFailed,
            status: None,
            output: error.downcast::<NotMounted>()?.0,
            server_log: None,
        }))
    }

    /// Of the files that are mounted. None for a raw disk.
    pub fn fingerprint(&self) -> Option<u64> {
        let listing = self
            .disks
            .spec
            .has_folder()
            .then(|| self.disks.points.list())?;
        Some(files::fingerprint(
            &listing,
            &files::digests(&listing, &self.recording.untouched),
        ))
    }

    fn run_commands(&self, marks: &[&Entry]) -> Result<Option<Finding>> {
        let (disks, spec) = (&self.disks, self.disks.spec);
        let (mut parent, mut server_log, mut failure) =
            (Tracer::new(Scope::default(), false), None, None);
        if let Some(server) = &spec.server {
            let mut command = disks.shell(&server.start);
            command.process_group(0);
            let started = server::start(server, disks, &mut parent, command)?;
            server_log = Some(started.log);
            failure = started
                .failure
                .map(|(why, status)| (Verdict::ServerFailed, status, why));
        }
        if let Some(check) = spec.check.as_ref().filter(|_| failure.is_none()) {
            let mut shell = disks.shell(check);
            let output = capture(
                shell
                    .env("MARKS", write_marks(disks, marks)?)
                    .process_group(0),
            )?;
            let pid = parent.start(shell)?;
            failure = match parent.wait_for(pid, Some(Instant::now() + spec.check_timeout))? {
                Some(status) if status.success() => None,
                Some(status) => Some((Verdict::CheckFailed, status.code(), tail(&output)?)),
                None => Some((Verdict::CheckHung, None, tail(&output)?)),
            };
        }
        let Some((verdict, status, output)) = failure else {
            return Ok(None);
        };
        let server_log = server_log.as_ref().map(tail).transpose()?;
        Ok(Some(Finding {
            verdict,
            status,
            output,
            server_log,
        }))
    }

    /// Judges what is mounted, as a state with these marks, and unmounts it. None is a pass.
    pub fn check(&mut self, state: &State, marks: &[&Entry]) -> Result<Option<Finding>> {
        let spec = self.disks.spec;
        let mut finding = Ok(None);
        if spec.check.is_none() {
            let versions = &self.recording.runs[self.recording.first_crash(state).run].versions;
            let files = files::digests(&self.disks.points.list(), &HashSet::new());
            finding = Ok(
                compare_versions(versions, marks, &files).map(|output| Finding {
                    verdict: Verdict::CheckFailed,
                    status: Some(1),
                    output,
                    server_log: None,
                }),
            );
        }
        if matches!(finding, Ok(None)) {
            let _isolation = spec.isolates.then(|| Isolation::enter(spec)).transpose()?;
            finding = self.run_commands(marks);
            // A server that is left behind must not see the next state, or write to it.
            self.disks.end_processes();
        }
        self.disks.unmount()?;
        finding
    }

    /// Loads and mounts a state. None if it has mounted.
    pub fn open(&mut self, state: &State) -> Result<Option<Finding>> {
        self.disks
            .load(&self.recording.runs[state.run], &state.point)?;
        self.mount()
    }

    /// None is a pass.
    pub fn judge(&mut self, state: &State, marks: &[&Entry]) -> Result<Option<Finding>> {
        match self.open(state)? {
            None => self.check(state, marks),
            finding => Ok(finding),
        }
    }
}
