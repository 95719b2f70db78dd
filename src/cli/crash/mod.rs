//! `crash`: records a program once, and checks the states that a power cut could have left.
//!
//! It is a `run` whose disks are the recording one and a clone for each job, and whose command is this
//! program again, as the tester. So however it ends, its processes, mounts and disks go.

mod bench;
mod explain;
mod record;
mod report;
mod search;
mod shrink;
mod states;
mod tester;
#[cfg(test)]
mod tests;

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::Result;

use self::bench::HANDOVER_VARIABLE;
use self::tester::{Handover, clone_spec};
use super::args::CrashArgs;
use super::create::{Disks, create_each};
use super::output::warn;
use super::run::{self, Ending};
use super::status::{BadUsage, print_error};
use crate::api::{Cache, DiskSpec, Origin, Transport, require};
use crate::host::{Filesystem, kernel_version, random_hex};

const NOTHING_TESTED: u8 = 3;
/// xfs takes no less than 300 MiB.
const DEFAULT_SIZE: u64 = 512 << 20;
const DEFAULT_BLOCK_SIZE: u32 = 4096;
const MOST_JOBS_UNASKED: usize = 4;

fn check_usage(arguments: &CrashArgs, spec: &DiskSpec) -> crate::api::Result<()> {
    spec.validate()?;
    require!(
        spec.places().len() == 1 && arguments.disk.disks() == 1,
        Invalid,
        "a crash test has one disk with one path; leave out what asks for more"
    );
    require!(
        arguments.save.as_deref() != Some(Path::new("-")),
        Invalid,
        "standard output is for the report; give --save a file"
    );
    require!(
        arguments.fs != Filesystem::None || arguments.mount_options.is_none(),
        Invalid,
        "--fs none mounts nothing; leave --mount-options out"
    );
    require!(
        arguments.fs == Filesystem::None
            || !matches!(
                spec.transport,
                Transport::Iscsi(_) | Transport::NbdListener(_)
            ),
        Invalid,
        "a filesystem needs a block device; add --fs none, or choose another transport"
    );
    Ok(())
}

fn describe(arguments: &mut CrashArgs) -> Result<DiskSpec> {
    let disk = &mut arguments.disk;
    disk.options.device.record = true;
    if disk.scsi_debug.is_none() {
        disk.block_size.get_or_insert(DEFAULT_BLOCK_SIZE);
        disk.size = disk
            .size
            .or(disk.options.from.is_none().then_some(DEFAULT_SIZE));
    }
    let mut spec = disk.describe(format!("crash-{}", random_hex(8)), None)?;
    (spec.owned, spec.options.origin) = (true, Some(Origin::Run));
    check_usage(arguments, &spec).map_err(BadUsage)?;
    Ok(spec)
}

fn count_jobs(arguments: &CrashArgs) -> u64 {
    let cpus = || {
        std::thread::available_parallelism()
            .map_or(1, usize::from)
            .min(MOST_JOBS_UNASKED) as u16
    };
    let jobs = arguments.jobs.unwrap_or_else(cpus);
    if arguments.fs == Filesystem::Btrfs && kernel_version() < (6, 7) {
        if arguments.jobs > Some(1) {
            warn(
                "before Linux 6.7 btrfs cannot mount two disks with one UUID, so states are checked one at a time",
            );
        }
        return 1;
    }
    let states = if arguments.point.at.is_some() {
        1
    } else {
        arguments.states
    };
    states.min(jobs.into())
}

/// Makes the disks, and returns the command that tests with them.
fn prepare(
    arguments: &CrashArgs,
    model: &DiskSpec,
    scratch: &Path,
    disks: &mut Disks,
) -> Result<Command> {
    run::make_disks(model, 1, disks)?;
    for job in 1..=count_jobs(arguments) {
        let mut spec = clone_spec(model, &model.name, &job.to_string());
        (spec.owned, spec.options.origin, spec.options.cache) =
            (true, Some(Origin::Run), Some(Cache::None));
        create_each(&spec, 1, disks)?;
    }
    let handover = Handover {
        disks: disks
            .names
            .iter()
            .cloned()
            .zip(disks.paths.iter().cloned())
            .collect(),
        scratch: scratch.to_owned(),
    };
    // This path works even when an upgrade has replaced the program's file.
    let (mut tester, mut words) = (Command::new("/proc/self/exe"), std::env::args_os());
    tester.arg0(words.next().unwrap_or_default()).args(words);
    tester.env(HANDOVER_VARIABLE, serde_json::to_string(&handover)?);
    Ok(tester)
}

fn test(mut arguments: CrashArgs) -> Result<ExitCode> {
    let model = describe(&mut arguments)?;
    if let Ok(handover) = std::env::var(HANDOVER_VARIABLE) {
        return tester::test(&arguments, &model, serde_json::from_str(&handover)?);
    }
    // The tester makes it, and both of `run`'s processes remove it, so one may be killed.
    let scratch = std::env::temp_dir().join(format!("tcmu-mem-crash-{}", random_hex(12)));
    let status = run::conduct(Ending::default(), |disks| {
        prepare(&arguments, &model, &scratch, disks)
    });
    let _ = std::fs::remove_dir_all(scratch);
    status
}

pub fn crash(arguments: CrashArgs) -> Result<ExitCode> {
    match test(arguments) {
        Err(error) if !error.is::<BadUsage>() => {
            print_error(&error.context("nothing was tested"));
            Ok(NOTHING_TESTED.into())
        }
        outcome => outcome,
    }
}
