//! `run`: disks that last as long as one command.

mod keeper;

use std::io::ErrorKind;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use nix::unistd::geteuid;

use self::keeper::{KILL_TIMEOUT, Keeper, Side};
use super::args::RunArgs;
use super::connect::client;
use super::create::{Disks, create_each};
use super::output::warn;
use super::status::BadUsage;
use crate::api::{self, DiskSpec, Error, Origin, Request, require};
use crate::host::{Account, BlockDevice, access, descendants, random_hex, sys};

/// As shells report a command that is not there, and one that cannot run.
const NOT_FOUND: u8 = 127;
const CANNOT_RUN: u8 = 126;
/// How many daemons may die under one request, which could be what kills them.
const MOST_RESTARTS: u32 = 3;

pub fn run(arguments: RunArgs) -> Result<ExitCode> {
    let mut template = arguments
        .disk
        .describe(format!("run-{}", random_hex(8)), arguments.clone.clone())?;
    template = arguments.folder.add_to(template)?;
    (template.owned, template.options.origin) = (true, Some(Origin::Run));
    let account = arguments.user.as_deref().map(find_account).transpose()?;
    let owner = account.as_ref().filter(|_| template.folder.fs.is_some());
    template.folder.owner = owner.map(|account| (account.uid.as_raw(), account.gid.as_raw()));
    let ending = Ending {
        takes_nodes_back: account.is_some() && geteuid().is_root(),
        keeps_on_failure: arguments.keep_on_failure,
    };
    with_disks(ending, |disks| {
        if account.is_some() || arguments.keep_on_failure {
            require!(
                client()?.connect_or_start()?.protocol() >= Request::KeepOwned.needs_protocol(),
                Protocol,
                "the daemon is of an earlier release, without --user and --keep-on-failure; restart it, which only pauses its disks"
            );
        }
        make_disks(&template, arguments.count * arguments.disk.disks(), disks)?;
        prepare(&arguments, account.as_ref(), disks)
    })
}

/// What becomes of the disks before they are removed, or in place of that.
#[derive(Default)]
pub struct Ending {
    pub takes_nodes_back: bool,
    pub keeps_on_failure: bool,
}

/// Runs the command that `prepare` returns, and then removes the disks that it has made. This process has one
/// thread. It returns in two processes, of which the caller's has only the status.
pub fn with_disks(
    ending: Ending,
    prepare: impl FnOnce(&mut Disks) -> Result<Command>,
) -> Result<ExitCode> {
    let keeper = match keeper::split()? {
        Side::Front(status) => return Ok(status.into()),
        Side::Keeper(keeper) => keeper,
    };
    let mut disks = Disks::default();
    let status = prepare(&mut disks).and_then(|command| supervise(&keeper, command));
    if disks.names.is_empty() {
        return status.map(|_| ExitCode::FAILURE);
    }
    // None of them may write to whichever disk gets these device names next.
    let stuck = descendants::kill_all(&[], KILL_TIMEOUT);
    if ending.takes_nodes_back {
        set_owner(&disks, 0).unwrap_or_else(|error| warn(&format!("{error:#}")));
    }
    let finished = if ending.keeps_on_failure && matches!(status, Ok(Some(1..))) {
        keep(&disks)
    } else {
        ask_any_daemon(&Request::DeleteOwned).context("cannot remove the disks")
    };
    if !stuck.is_empty() {
        for process in descendants::kill_all(&[], KILL_TIMEOUT) {
            warn(&format!(
                "process {} of the command has not ended; it is another user's, or waits in the kernel",
                process.pid
            ));
        }
    }
    match status?.unwrap_or(1) {
        0 => finished.map(|()| ExitCode::SUCCESS),
        status => {
            finished.unwrap_or_else(|error| warn(&format!("{error:#}")));
            Ok(status.into())
        }
    }
}

pub fn find_account(user: &str) -> Result<Account> {
    let account = Account::find(user).map_err(|error| BadUsage(Error::from_chain(&*error)))?;
    require!(
        geteuid().is_root() || geteuid() == account.uid,
        PermissionDenied,
        "only root can run a command as another user; run it with sudo, or leave --user out"
    );
    Ok(account)
}

/// The death of a daemon is not the job's failure, so a step that it cuts short is taken again.
fn across_restarts(mut step: impl FnMut(u32) -> Result<()>) -> Result<()> {
    for restarts in 0..MOST_RESTARTS {
        match step(restarts) {
            Err(error) if Error::from_chain(&*error).kind == api::ErrorKind::Disconnected => {}
            outcome => return outcome,
        }
    }
    step(MOST_RESTARTS)
}

fn ask_any_daemon(request: &Request) -> Result<()> {
    across_restarts(|_| Ok(client()?.connect_or_start()?.ask_and_close(request)?))
}

fn keep(disks: &Disks) -> Result<()> {
    ask_any_daemon(&Request::KeepOwned).context("cannot keep the disks")?;
    for name in &disks.names {
        warn(&format!(
            "kept {name}; remove it with 'tcmu-mem delete --force {name}'"
        ));
    }
    Ok(())
}

pub fn make_disks(template: &DiskSpec, count: u16, disks: &mut Disks) -> Result<()> {
    // A pipe cannot be read a second time.
    let from = template.options.from.as_deref();
    if from.is_some_and(|image| image.as_os_str() == "-" || !image.is_file()) {
        return create_each(template, count, disks);
    }
    across_restarts(|restarts| {
        if restarts > 0 {
            ask_any_daemon(&Request::DeleteOwned)?;
            *disks = Disks::default();
        }
        create_each(template, count, disks)
    })
}

/// Our `/dev` need not be the daemon's.
fn set_owner(disks: &Disks, uid: u32) -> Result<()> {
    let mut devices = disks.paths.iter().filter_map(|path| BlockDevice::at(path));
    devices.try_for_each(|device| access::set_owner(&device, uid))
}

/// Gives a user the nodes of the disks.
pub fn grant(disks: &Disks, account: &Account) -> Result<()> {
    let uid = account.uid.as_raw();
    ask_any_daemon(&Request::GrantOwned { uid })?;
    set_owner(disks, uid)
}

fn prepare(arguments: &RunArgs, account: Option<&Account>, disks: &Disks) -> Result<Command> {
    let mut command = Command::new(&arguments.command[0]);
    command
        .args(&arguments.command[1..])
        .env("DISK", disks.paths.first().map_or("", String::as_str))
        .env("DISKS", disks.paths.join(" "))
        .env("DISK_NAME", &disks.names[0])
        .env("DISK_NAMES", disks.names.join(" "));
    if let Some(first) = disks.folders.first() {
        command
            .env("MNT", first)
            .env("MNTS", disks.folders.join(" "));
    }
    let Some(account) = account else {
        return Ok(command);
    };
    command
        .env("HOME", &account.home)
        .env("USER", &account.name)
        .env("LOGNAME", &account.name);
    if geteuid().is_root() {
        grant(disks, account)?;
        sys::run_as(
            &mut command,
            account.uid,
            account.gid,
            account.groups.clone(),
        );
    }
    Ok(command)
}

/// The command's status, or None if `run` was killed first.
fn supervise(keeper: &Keeper, mut command: Command) -> Result<Option<u8>> {
    match keeper.spawn(&mut command) {
        Ok(child) => keeper.wait(&child),
        Err(error) => {
            warn(&format!("cannot run {:?}: {error}", command.get_program()));
            Ok(Some(match error.kind() {
                ErrorKind::NotFound => NOT_FOUND,
                _ => CANNOT_RUN,
            }))
        }
    }
}
