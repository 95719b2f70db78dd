//! `run` is two processes, so that one is left to end the command's tree when the other is killed.
//!
//! The front is the one that the caller knows, and passes signals on. Its child, the keeper, owns the disks
//! and is the command's parent. It leaves the caller's session, while the command stays there.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use anyhow::Result;
use nix::sys::prctl::{set_child_subreaper, set_name, set_pdeathsig};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpid, getppid, setsid};

use crate::host::{KEEPER_NAME, descendants, sys};

const WATCHED: [Signal; 7] = [
    Signal::SIGCHLD,
    Signal::SIGTERM,
    Signal::SIGINT,
    Signal::SIGHUP,
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];
/// A killed process that outlasts this waits in the kernel, perhaps for a request that a fault rule holds.
/// It runs no code again, and removing the disk ends its wait.
pub const KILL_TIMEOUT: Duration = Duration::from_secs(2);

pub enum Side {
    /// The keeper has ended, with this status.
    Front(u8),
    Keeper(Keeper),
}

pub struct Keeper {
    front: Pid,
}

/// This process has one thread.
pub fn split() -> Result<Side> {
    // A shell may have started these before it became `run`.
    let (front, earlier) = (getpid(), descendants::children());
    let mask = SigSet::from_iter(WATCHED).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    set_child_subreaper(true)?;
    let Some(keeper) = sys::fork()? else {
        // Until the command starts, a signal simply ends us both, and the daemon removes the disks.
        set_pdeathsig(Signal::SIGKILL)?;
        if getppid() != front {
            raise(Signal::SIGKILL)?;
        }
        set_name(KEEPER_NAME)?;
        mask.thread_set_mask()?;
        return Ok(Side::Keeper(Keeper { front }));
    };
    let ending = await_child(keeper, || true)?;
    if let Some(signal) = ending.and_then(|status| status.signal()) {
        // The daemon keeps the disks until we have gone too.
        descendants::kill_all(&earlier, KILL_TIMEOUT);
        mask.thread_set_mask()?;
        let _ = Signal::try_from(signal).and_then(raise);
    }
    Ok(Side::Front(ending.map_or(1, shell_status)))
}

impl Keeper {
    pub fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        SigSet::from_iter(WATCHED).thread_block()?;
        set_child_subreaper(true)?;
        set_pdeathsig(Signal::SIGCHLD)?;
        // We leave the process group after the fork, or the command would leave with us, and before the
        // exec, or the command could be running when a kill of the group takes us too.
        let (mut ours, theirs) = UnixStream::pair()?;
        let hang_up = ours.try_clone()?;
        sys::pause_before_exec(sys::tie_to_this_thread(command), theirs);
        std::thread::scope(|scope| {
            scope.spawn(move || {
                ours.read_exact(&mut [0])?;
                let _ = setsid();
                ours.write_all(&[0])
            });
            let child = command.spawn();
            hang_up.shutdown(std::net::Shutdown::Both)?;
            child
        })
    }

    /// The command's status as a shell would give it, or None as soon as the front has been killed.
    pub fn wait(&self, command: &Child) -> Result<Option<u8>> {
        let front_lives = || getppid() == self.front;
        let ending = await_child(Pid::from_raw(command.id() as i32), front_lives)?;
        Ok(ending.map(shell_status))
    }
}

fn shell_status(status: ExitStatus) -> u8 {
    let by_signal = status.signal().map(|signal| 128 + signal);
    status.code().or(by_signal).unwrap_or(1) as u8
}

/// Passes signals on to the child and reaps orphans, until the child ends or `wanted` fails.
fn await_child(child: Pid, wanted: impl Fn() -> bool) -> Result<Option<ExitStatus>> {
    let signals = SignalFd::with_flags(&SigSet::from_iter(WATCHED), SfdFlags::SFD_CLOEXEC)?;
    while wanted() {
        match sys::reap()? {
            Some((pid, status)) if pid == child => return Ok(Some(status)),
            Some(_) => continue,
            None => {}
        }
        let Some(received) = signals.read_signal()? else {
            continue;
        };
        let signal = Signal::try_from(received.ssi_signo as i32)?;
        // What a terminal sends has reached the command already.
        if signal != Signal::SIGCHLD
            && (received.ssi_code != libc::SI_KERNEL || signal == Signal::SIGHUP)
        {
            let _ = kill(child, signal);
        }
    }
    Ok(None)
}
