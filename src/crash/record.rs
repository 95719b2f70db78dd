//! One run of the program, from the mount to the unmount.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use nix::fcntl::{FallocateFlags, fallocate};

use super::calls::Call;
use super::check::write_marks;
use super::disks::{Disks, tail};
use super::files::{self, Listing, MountPoints};
use super::isolation::Isolation;
use super::marks::Marks;
use super::recording::{Plan, Run, Version};
use super::rules::Rules;
use super::schedule::Scheduler;
use super::server::{self, Parent};
use super::spec::{Fault, FaultKind, Schedule, Script};
use super::timeline::{Entry, Timeline};
use super::trace::{Event, Scope, Tracer};
use crate::api::{EntryDetail, Log, LogRequest, Request};
use crate::host::{commit_journal, monotonic_time};

#[derive(Debug, thiserror::Error)]
#[error("the log is full, so the disk has refused writes")]
pub struct LogIsFull;

pub struct Task<'a> {
    pub plan: Plan,
    /// For a fault of a write or a flush: its disk, and how many pass there before it.
    pub strike: Option<(usize, u64)>,
    pub script: Option<&'a Script>,
    /// What `$MARKS` holds, in a recovery.
    pub marks: Option<Vec<&'a Entry>>,
    pub is_traced: bool,
    pub timeout: Option<Duration>,
}

pub struct Recorded {
    pub run: Run,
    /// Why the program has not succeeded.
    pub failure: Option<anyhow::Error>,
    pub has_hung: bool,
    pub has_struck: bool,
    pub has_used_ptrace: bool,
    /// The files as the program has left them.
    pub listing: Listing,
    pub warnings: Vec<String>,
}

/// Follows the events of a run.
struct Recorder<'a> {
    tracer: Tracer,
    scheduler: Scheduler<'a>,
    rules: Rules<'a>,
    points: &'a MountPoints,
    channel: Marks,
    marks: Vec<Entry>,
    calls: Vec<Call>,
    /// Only the default check needs them.
    versions: Option<Vec<Version>>,
    /// A server's start is not the program's run.
    has_begun: bool,
    /// How many more calls find space.
    space_left: Option<u64>,
    fillers: Vec<File>,
}

/// Takes all the space that there is, until the file is closed.
fn fill(point: &Path) -> Result<File> {
    let mut options = File::options();
    let file = options
        .write(true)
        .custom_flags(libc::O_TMPFILE)
        .open(point)?;
    let (mut size, mut step) = (0, 1 << 40);
    while step >= 512 {
        let room = nix::sys::statvfs::fstatvfs(&file)?;
        if step > (room.blocks_free() + 1) * room.fragment_size() {
            step /= 2;
            continue;
        }
        match fallocate(&file, FallocateFlags::empty(), size as i64, step as i64) {
            Ok(()) => size += step,
            Err(nix::Error::ENOSPC | nix::Error::EFBIG) => step /= 2,
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(file)
}

impl Recorder<'_> {
    fn take_marks(&mut self, is_the_end: bool) {
        let marks = self.channel.take(is_the_end);
        if let (Some(versions), Some(first)) = (&mut self.versions, marks.first()) {
            let files = files::digests(&self.points.list(), &HashSet::new());
            versions.push(Version {
                time: first.time,
                files,
            });
        }
        self.marks.extend(marks);
    }

    fn before(&mut self) -> Result<()> {
        let Some(call) = self.tracer.entering() else {
            return Ok(());
        };
        if call.takes_space()
            && let Some(left) = self.space_left
        {
            self.space_left = left.checked_sub(1);
            if left == 0 {
                let fillers: Result<_> = self.points.0.iter().map(|point| fill(point)).collect();
                self.fillers = fillers.context("cannot fill the filesystem")?;
            }
        }
        self.scheduler.before(call);
        if self.scheduler.races_with_writeback(call) {
            self.rules.slow_the_next_write()?;
        }
        // It is made only now, after whatever was done at its stop.
        call.time = monotonic_time();
        Ok(())
    }
}

impl Parent for Recorder<'_> {
    fn start(&mut self, command: Command) -> Result<i32> {
        self.tracer.start(command)
    }

    fn next_end(&mut self, deadline: Option<Instant>) -> Result<Option<(i32, ExitStatus)>> {
        loop {
            match self.tracer.next(deadline, self.channel.pipe())? {
                Event::Entering if self.has_begun => self.before()?,
                Event::Entering => {}
                Event::Returned(returned) => {
                    // The server's files may stay mapped or dirty.
                    self.scheduler
                        .after(&returned.call, &returned.file, self.has_begun);
                    self.calls.push(returned.call);
                }
                Event::Output => self.take_marks(false),
                Event::Ended(pid, status) => return Ok(Some((pid, status))),
                Event::TimedOut => return Ok(None),
            }
        }
    }
}

/// Writes out the page cache, without the flush that the program may have forgotten.
pub fn release(disks: &mut Disks) -> Result<()> {
    disks.unmount()?;
    for disk in disks.all {
        disks.while_uncached(disk, || Ok(()))?;
        disks.spec.fs.forget(&disk.address);
    }
    Ok(())
}

fn fetch_logs(disks: &Disks) -> Result<Vec<(Log, Vec<EntryDetail>)>> {
    let fetch = |name: &String| {
        let log: Log = disks
            .spec
            .client
            .ask(&Request::Log { name: name.clone() })?;
        if log.was_full {
            bail!(LogIsFull);
        }
        let details = Request::OfLog(LogRequest::Details { name: name.clone() });
        Ok((log, disks.spec.client.ask(&details)?))
    };
    disks.all.iter().map(|disk| fetch(&disk.name)).collect()
}

/// The disks are loaded, and their logs are empty.
pub fn record(disks: &mut Disks, task: Task) -> Result<Recorded> {
    let (spec, is_recovery) = (disks.spec, task.marks.is_some());
    disks.mount()?;
    let (points, mounted) = (disks.points.clone(), disks.mounted());
    let isolates = spec.server.is_some() || is_recovery && spec.isolates;
    let isolation = isolates.then(|| Isolation::enter(spec)).transpose()?;
    let channel = Marks::new(spec)?;
    let scope = Scope {
        points: points.clone(),
        devices: disks
            .devices()
            .iter()
            .filter_map(|device| device.number())
            .collect(),
        filesystems: mounted
            .0
            .iter()
            .flat_map(std::fs::metadata)
            .map(|point| point.dev())
            .collect(),
        outputs: channel.outputs()?,
    };
    let schedule = match task.plan {
        Plan::Schedule(schedule) => schedule,
        Plan::Fault(_) => Schedule::Lazy,
        Plan::Recovery { .. } => Schedule::Eager,
    };
    // A recording may be checked later with no check. After a fault, that takes more than the run's own versions.
    let keeps_versions = !is_recovery
        && spec.has_folder()
        && (spec.check.is_none()
            || spec.save_recording.is_some() && spec.server.is_none() && spec.faults.is_empty());
    let mut recorder = Recorder {
        tracer: Tracer::new(scope, task.is_traced),
        scheduler: Scheduler::new(schedule, &mounted, spec.seed),
        rules: Rules::new(disks),
        points: &points,
        channel,
        marks: Vec::new(),
        calls: Vec::new(),
        versions: keeps_versions.then(Vec::new),
        has_begun: is_recovery,
        space_left: None,
        fillers: Vec::new(),
    };
    let add_version = |recorder: &mut Recorder, time| {
        if let Some(versions) = &mut recorder.versions {
            let files = files::digests(&points.list(), &HashSet::new());
            versions.push(Version { time, files });
        }
    };
    add_version(&mut recorder, 0);

    let (mut failure, mut server_log, mut began) = (None, None, 0);
    if let Some(server) = &spec.server {
        let mut command = disks.shell(&server.start);
        recorder.channel.connect(&mut command, false)?;
        let started = server::start(server, disks, &mut recorder, command)?;
        (failure, server_log) = (
            started.failure.map(|(why, _)| anyhow!(why)),
            Some(started.log),
        );
    }
    if !is_recovery && (spec.server.is_some() || !spec.faults.is_empty()) {
        began = monotonic_time();
    }
    let when_ready = (spec.server.is_some() && !is_recovery && spec.has_folder())
        .then(|| files::stamps(&points.list()));
    let (mut has_hung, mut has_struck) = (false, false);
    if let Some(script) = task.script.filter(|_| failure.is_none()) {
        recorder.rules.begin(&task.plan, task.strike)?;
        if let Plan::Fault(Fault {
            kind: FaultKind::Space,
            number: Some(number),
        }) = task.plan
        {
            recorder.space_left = Some(number - 1);
        }
        let mut command = disks.shell(script);
        match &task.marks {
            Some(marks) => {
                command.env("MARKS", write_marks(disks, marks)?);
                super::disks::capture(&mut command)?;
            }
            None => recorder.channel.connect(&mut command, true)?,
        }
        recorder.has_begun = true;
        let pid = recorder.start(command)?;
        let status =
            recorder.wait_for(pid, task.timeout.map(|timeout| Instant::now() + timeout))?;
        failure = match status {
            Some(status) if status.success() => None,
            Some(status) => Some(anyhow!("{} ended with {status}", script.label)),
            None => Some(anyhow!("{} hung", script.label)),
        };
        has_hung = status.is_none();
        disks.end_processes();
        has_struck = recorder.rules.clear()? || !recorder.fillers.is_empty();
    }
    disks.end_processes();
    recorder.take_marks(true);
    let ended = monotonic_time();
    recorder.fillers.clear();
    recorder.scheduler.finish();
    add_version(&mut recorder, u64::MAX);
    let listing = points.list();
    drop(isolation);

    // An unmount alone would write the data first, and so hide a missing fsync.
    let committed = mounted.0.iter().try_for_each(|point| commit_journal(point));
    let released = release(disks);
    let logs = fetch_logs(disks)?;
    released?;
    if failure.is_none() && !matches!(task.plan, Plan::Fault(_)) {
        committed?;
    }
    if let (Some(error), Some(log)) = (&mut failure, server_log) {
        *error = anyhow!("{error}; the server's log ends: {}", tail(&log)?);
    }

    let Recorder {
        tracer,
        scheduler,
        marks,
        mut calls,
        versions,
        ..
    } = recorder;
    let has_devices = !disks.devices().is_empty();
    let unseen = tracer.unseen().iter().filter(|_| has_devices).map(|interface| {
        format!("the program uses {interface}, whose I/O cannot be seen: no schedule acts on it, and no report names it")
    });
    let hindered = scheduler
        .error
        .map(|error| format!("the schedule {schedule} was not followed throughout: {error}"));
    let has_idled =
        matches!(task.plan, Plan::Schedule(_)) && when_ready == Some(files::stamps(&listing));
    let idle = has_idled.then(|| {
        "nothing changed under $MNT once the server was ready, so only its start is tested"
            .to_owned()
    });
    calls.sort_by_key(|call| call.time);
    Ok(Recorded {
        run: Run {
            timeline: Timeline::merge(logs, if is_recovery { Vec::new() } else { marks }),
            plan: task.plan,
            calls: (task.is_traced && has_devices).then_some(calls),
            stacks: tracer.stacks(),
            versions: versions.unwrap_or_default(),
            began,
            ended,
            has_succeeded: failure.is_none(),
            skipped_calls: scheduler.skipped,
            logs: Vec::new(),
        },
        failure,
        has_hung,
        has_struck,
        has_used_ptrace: tracer.has_seen_ptrace(),
        listing,
        warnings: unseen.chain(hindered).chain(idle).collect(),
    })
}
