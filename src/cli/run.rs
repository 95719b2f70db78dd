//! `run`: disks that last as long as one command.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use super::args::RunArgs;
use super::connect::client;
use super::create::create;
use super::output::warn;
use crate::api::{DiskOrSnapshot, DiskSpec, Origin, Request, Source, parse_serial};
use crate::host::{random_hex, sys};

const PASSED_ON: [Signal; 6] = [
    Signal::SIGTERM,
    Signal::SIGINT,
    Signal::SIGHUP,
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];
/// As shells report a command that is not there, and one that cannot run.
const NOT_FOUND: u8 = 127;
const CANNOT_RUN: u8 = 126;

#[derive(Default)]
struct Disks {
    names: Vec<String>,
    paths: Vec<String>,
}

/// Until the command starts, a signal simply ends us, and the daemon removes the disks.
pub fn run(arguments: RunArgs) -> Result<ExitCode> {
    let mut model = arguments
        .disk
        .describe(format!("run-{}", random_hex(8)), arguments.clone)?;
    (model.owned, model.options.origin) = (true, Some(Origin::Run));
    let mut disks = Disks::default();
    let status = make_disks(model, arguments.count, &mut disks)
        .and_then(|()| supervise(&arguments.command, &disks));
    if disks.names.is_empty() {
        return status.map(ExitCode::from);
    }
    // A daemon that was killed meanwhile has to be replaced, since only a daemon can remove them.
    let removed = client()?
        .connect_or_start()
        .and_then(|connection| connection.ask_and_close::<()>(&Request::DeleteOwned));
    match (status?, removed.context("cannot remove the disks")) {
        (0, removed) => removed.map(|()| ExitCode::SUCCESS),
        (status, removed) => {
            removed.unwrap_or_else(|error| warn(&format!("{error:#}")));
            Ok(status.into())
        }
    }
}

fn make_disks(model: DiskSpec, count: u16, disks: &mut Disks) -> Result<()> {
    for number in 1..=count {
        let mut spec = model.clone();
        if count > 1 {
            spec.name = format!("{}-{number}", model.name);
            // With one serial, multipath would take them for one disk.
            spec.options.serial = spec
                .options
                .serial
                .map(|serial| parse_serial(&format!("{serial}-{number}")))
                .transpose()
                .context("bad --serial")?;
        }
        // An image is read once, since a pipe allows no more, and the disks share its memory.
        if let Some(first) = disks.names.first().filter(|_| model.options.from.is_some()) {
            (spec.options.from, spec.source) = (
                None,
                Source::Clone(DiskOrSnapshot {
                    name: first.clone(),
                    tag: None,
                }),
            );
        }
        let name = spec.name.clone();
        disks.paths.extend(create(spec)?);
        disks.names.push(name);
    }
    Ok(())
}

/// Runs the command, passes signals on to it, and returns its status as a shell would.
fn supervise(words: &[OsString], disks: &Disks) -> Result<u8> {
    let watched = SigSet::from_iter(PASSED_ON.into_iter().chain([Signal::SIGCHLD]));
    watched.thread_block()?;
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC)?;
    let mut command = Command::new(&words[0]);
    command
        .args(&words[1..])
        .env("DISK", disks.paths.first().map_or("", String::as_str))
        .env("DISKS", disks.paths.join(" "));
    command
        .env("DISK_NAME", &disks.names[0])
        .env("DISK_NAMES", disks.names.join(" "));
    // If we are killed the disk goes, and the command must not write to whichever disk gets its device name next.
    let mut child = match sys::tie_to_this_thread(&mut command).spawn() {
        Ok(child) => child,
        Err(error) => {
            warn(&format!("cannot run {:?}: {error}", words[0]));
            return Ok(if error.kind() == ErrorKind::NotFound {
                NOT_FOUND
            } else {
                CANNOT_RUN
            });
        }
    };
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status
                .code()
                .or(status.signal().map(|signal| 128 + signal))
                .unwrap_or(1) as u8);
        }
        let Some(received) = signals.read_signal()? else {
            continue;
        };
        // What a terminal sends has reached the command already.
        match Signal::try_from(received.ssi_signo as i32) {
            Ok(signal)
                if signal != Signal::SIGCHLD
                    && (received.ssi_code != libc::SI_KERNEL || signal == Signal::SIGHUP) =>
            {
                let _ = kill(Pid::from_raw(child.id() as i32), signal);
            }
            _ => {}
        }
    }
}
