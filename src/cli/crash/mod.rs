//! `crash`: from flags to a `CrashSpec`, and from its report to text and files.
//!
//! It is a `run` whose disks are those that record and a clone of each for each job, and whose command is this
//! program again, as the tester. So however it ends, its processes, mounts and disks go.

mod again;
mod html;
mod junit;
mod results;
mod text;
mod usage;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::Result;
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use self::results::{Outputs, clone_spec};
use super::args::CrashArgs;
use super::connect::{ask, client};
use super::create::{Disks, create_each};
use super::output::counter_bar;
use super::run::{self, Ending};
use super::status::{BadUsage, print_error};
use crate::api::{Cache, DiskSpec, LogRequest, Origin, Request, require};
use crate::crash::{
    self, Attached, Chosen, CrashSpec, HANDOVER_VARIABLE, LogIsFull, Script, Server,
};
use crate::host::{Account, random_hex};

const NOTHING_TESTED: u8 = 3;

#[derive(Serialize, Deserialize)]
struct Handover {
    disks: Vec<Attached>,
    jobs: Vec<Vec<Attached>>,
    scratch: PathBuf,
}

/// Makes the disks, and returns the command that tests with them.
fn prepare(
    arguments: &CrashArgs,
    model: &DiskSpec,
    user: Option<&Account>,
    scratch: &Path,
    made: &mut Disks,
) -> Result<Command> {
    let newest = Request::OfLog(LogRequest::Details {
        name: String::new(),
    });
    let count = usize::from(arguments.count);
    run::make_disks(model, arguments.count, made)?;
    require!(
        client()?.connect()?.protocol() >= newest.needs_protocol(),
        Protocol,
        "the daemon is of an earlier release; restart it, which only pauses its disks"
    );
    // A clone would have the same UUIDs as the disk beside it, which LVM and md refuse.
    let shared = usize::from(arguments.mount.is_some());
    let jobs = usage::count_jobs(arguments);
    for job in shared + 1..=jobs {
        for index in 0..count {
            let suffix = if count > 1 {
                format!("{job}-{}", index + 1)
            } else {
                job.to_string()
            };
            let mut spec = clone_spec(model, &made.names[index], &suffix);
            (spec.owned, spec.options.origin, spec.options.cache) =
                (true, Some(Origin::Run), Some(Cache::None));
            create_each(&spec, 1, made)?;
        }
    }
    user.map(|user| run::grant(made, user)).transpose()?;
    let all = made.names.iter().cloned().zip(made.paths.iter().cloned());
    let all: Vec<_> = all
        .map(|(name, address)| Attached { name, address })
        .collect();
    let handover = Handover {
        disks: all[..count].to_vec(),
        jobs: all
            .chunks(count)
            .skip(1 - shared)
            .map(<[_]>::to_vec)
            .collect(),
        scratch: scratch.to_owned(),
    };
    // This path works even when an upgrade has replaced the program's file.
    let (mut tester, mut words) = (Command::new("/proc/self/exe"), std::env::args_os());
    tester.arg0(words.next().unwrap_or_default()).args(words);
    tester.env(HANDOVER_VARIABLE, serde_json::to_string(&handover)?);
    Ok(tester)
}

fn spec_of(arguments: &CrashArgs, user: Option<Account>, handover: Handover) -> Result<CrashSpec> {
    let script = |label, text: &Option<OsString>| text.clone().map(|text| Script { label, text });
    let ready = script("--ready", &arguments.ready);
    Ok(CrashSpec {
        client: client()?,
        scratch: handover.scratch,
        disks: handover.disks,
        jobs: handover.jobs,
        fs: arguments.fs,
        is_formatted: arguments.disk.options.from.is_some(),
        mkfs: script("--mkfs", &arguments.mkfs),
        mount: script("--mount", &arguments.mount),
        mount_options: arguments.mount_options.clone(),
        user,
        setup: script("--setup", &arguments.setup),
        server: script("--server", &arguments.server).map(|start| Server { start, ready }),
        run: script("--run", &arguments.run),
        recording: arguments.recording.clone(),
        save_recording: arguments.save_recording.clone(),
        check: script("--check", &arguments.check),
        check_timeout: arguments.check_timeout,
        isolates: arguments.isolate || arguments.server.is_some(),
        marks_are_printed: arguments.marks.is_some(),
        schedules: usage::schedules(arguments),
        faults: arguments.fail.clone(),
        crashes_recovery: arguments.depth > 1,
        states: arguments.states,
        seed: arguments.seed,
        chosen: arguments.point.at.clone().map(|at| Chosen {
            at,
            lost: arguments.point.lost.clone(),
            recovery: arguments.recovery,
        }),
        shard: arguments.shard,
    })
}

/// In the tester's process, whose disks are ready.
fn test(arguments: &CrashArgs, model: &DiskSpec, spec: &CrashSpec) -> Result<ExitCode> {
    let outputs = Outputs::open(arguments)?;
    let bar = counter_bar("checking states", arguments.states);
    let report = crash::test(spec, &|| bar.inc(1));
    drop(bar);
    let status = report.map(|report| outputs.deliver(model, spec, report));
    // The logs of the runs are this process's, and the daemon would remove them only after it has gone.
    let _ = ask::<()>(&Request::DeleteOwned);
    status.map_err(|error| match error.is::<LogIsFull>() {
        true => anyhow::anyhow!("{error}; raise --limit or 'serve --limit', or write less"),
        false => error,
    })
}

fn start(mut arguments: CrashArgs) -> Result<ExitCode> {
    let handover = std::env::var(HANDOVER_VARIABLE).ok();
    let model = usage::describe(&mut arguments, handover.is_none())?;
    let user = arguments
        .user
        .as_deref()
        .map(run::find_account)
        .transpose()?;
    if let Some(handover) = handover {
        let spec = spec_of(&arguments, user, serde_json::from_str(&handover)?)?;
        return test(&arguments, &model, &spec);
    }
    // The tester makes it, and both of `run`'s processes remove it, so one may be killed.
    let temporary = std::env::temp_dir();
    let temporary = temporary.canonicalize().unwrap_or(temporary);
    let scratch = temporary.join(format!("tcmu-mem-crash-{}", random_hex(12)));
    // With a folder, the user has no need of the device.
    let grantee = user
        .as_ref()
        .filter(|_| geteuid().is_root() && !usage::has_folder(&arguments));
    let ending = Ending {
        takes_nodes_back: grantee.is_some(),
        keeps_on_failure: false,
    };
    let status = run::with_disks(ending, |disks| {
        prepare(&arguments, &model, grantee, &scratch, disks)
    });
    let _ = std::fs::remove_dir_all(scratch);
    status
}

pub fn crash(arguments: CrashArgs) -> Result<ExitCode> {
    match start(arguments) {
        Err(error) if !error.is::<BadUsage>() => {
            print_error(&error.context("nothing was tested"));
            Ok(NOTHING_TESTED.into())
        }
        outcome => outcome,
    }
}
