//! What the flags of `crash` come to, and which of them do not go together.

use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;

use crate::api::{DiskSpec, NbdAddress, Origin, Transport, require};
use crate::cli::args::CrashArgs;
use crate::cli::output::warn;
use crate::cli::status::BadUsage;
use crate::crash::{FaultKind, Header, Schedule};
use crate::host::{Filesystem, kernel_version, random_hex};

/// xfs takes no less than 300 MiB.
const DEFAULT_SIZE: u64 = 512 << 20;
const DEFAULT_BLOCK_SIZE: u32 = 4096;
const MOST_JOBS_UNASKED: usize = 4;

pub fn has_folder(arguments: &CrashArgs) -> bool {
    arguments.fs != Filesystem::None || arguments.mount.is_some()
}

fn check(arguments: &CrashArgs, spec: &DiskSpec) -> crate::api::Result<()> {
    spec.validate()?;
    let (has_folder, is_chosen) = (has_folder(arguments), arguments.point.at.is_some());
    let is_remote = matches!(
        spec.transport,
        Transport::Iscsi(_) | Transport::NbdListener(_)
    );
    let is_on_network = matches!(
        spec.transport,
        Transport::Iscsi(_) | Transport::NbdListener(NbdAddress::Tcp(_))
    );
    let faults = &arguments.fail;
    let mistakes = [
        (
            spec.places().len() != 1 || arguments.disk.disks() != 1,
            "a crash test's disks have one path each; leave out what asks for more, and give --count for more disks",
        ),
        (
            arguments.save.as_deref() == Some(Path::new("-")),
            "standard output is for the report; give --save a file",
        ),
        (
            !has_folder && arguments.mount_options.is_some(),
            "--fs none mounts nothing; leave --mount-options out",
        ),
        (
            has_folder && is_remote,
            "a filesystem needs a block device; add --fs none, or choose another transport",
        ),
        (
            !has_folder && arguments.check.is_none(),
            "--fs none has no folder whose versions could be compared; give --check",
        ),
        (
            !has_folder && faults.iter().any(|fault| fault.kind == FaultKind::Space),
            "--fs none has no filesystem to fill; leave space out of --fail",
        ),
        (
            !has_folder
                && arguments
                    .schedules
                    .iter()
                    .any(|&schedule| schedule != Schedule::Lazy),
            "--fs none has no filesystem to schedule; leave --schedules out",
        ),
        (
            is_on_network && (arguments.isolate || arguments.server.is_some()),
            "an isolated command cannot reach a disk on the network; give --listen a socket's path, or choose another transport",
        ),
        (
            arguments.mount.is_some() && !arguments.disk.faults.is_empty(),
            "with --mount the states are checked on the disks that record, so --fault would strike the checks; use --fail",
        ),
        (
            is_chosen && arguments.schedules.len() > 1,
            "--at counts the entries of one run; give --schedules one name",
        ),
        (
            is_chosen && (faults.len() > 1 || faults.iter().any(|fault| fault.number.is_none())),
            "--at counts the entries of one run; give --fail one point, as in write:3",
        ),
        (
            arguments.shard.is_some() && arguments.recording.is_none(),
            "no two runs are alike, so shards need one recording; make it with --save-recording, and give --recording",
        ),
    ];
    let mistake = mistakes.iter().find(|(is_made, _)| *is_made);
    require!(
        mistake.is_none(),
        Invalid,
        "{}",
        mistake.map_or("", |mistake| mistake.1)
    );
    Ok(())
}

/// Takes the disks and the filesystem from a recording, which names no command and no mount option for us.
fn follow(arguments: &mut CrashArgs, header: Header, warns: bool) -> crate::api::Result<()> {
    require!(
        !header.has_own_mount || arguments.mount.is_some(),
        Invalid,
        "the recording was made with --mount, and holds no command; give --mount again"
    );
    if let Some(options) = header
        .mount_options
        .filter(|_| warns && arguments.mount_options.is_none())
    {
        warn(&format!(
            "the recording was made with --mount-options {options:?}, which apply only if you give them again"
        ));
    }
    (arguments.fs, arguments.count) = (header.fs, header.disks);
    let disk = &mut arguments.disk;
    (disk.size, disk.block_size) = (Some(header.size), Some(header.block_size));
    disk.options.physical = Some(header.physical);
    Ok(())
}

/// The disks that record.
pub fn describe(arguments: &mut CrashArgs, warns: bool) -> Result<DiskSpec> {
    if let Some(path) = &arguments.recording {
        let header = Header::read(path)?;
        follow(arguments, header, warns).map_err(BadUsage)?;
    }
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
    check(arguments, &spec).map_err(BadUsage)?;
    Ok(spec)
}

/// The lazy one comes first, since it changes least about the program's run.
pub fn schedules(arguments: &CrashArgs) -> Vec<Schedule> {
    let has_one_run =
        arguments.point.at.is_some() || !arguments.fail.is_empty() || !has_folder(arguments);
    let is_wanted = |schedule: &Schedule| match &arguments.schedules[..] {
        [] => !has_one_run || *schedule == Schedule::Lazy,
        given => given.contains(schedule),
    };
    Schedule::value_variants()
        .iter()
        .copied()
        .filter(is_wanted)
        .collect()
}

pub fn count_jobs(arguments: &CrashArgs) -> usize {
    if arguments.fs == Filesystem::Btrfs && kernel_version() < (6, 7) {
        if arguments.jobs > Some(1) {
            warn(
                "before Linux 6.7 btrfs cannot mount two disks with one UUID, so states are checked one at a time",
            );
        }
        return 1;
    }
    let unasked = match arguments.mount {
        // The names of volume groups and arrays are the whole machine's.
        Some(_) => 1,
        None => std::thread::available_parallelism()
            .map_or(1, usize::from)
            .min(MOST_JOBS_UNASKED),
    };
    let states = if arguments.point.at.is_some() {
        1
    } else {
        arguments.states
    };
    states.min(arguments.jobs.map_or(unasked as u64, u64::from)) as usize
}
