//! A process, told apart from a later one with its pid.

pub mod account;
pub mod descendants;
pub mod helper;
pub mod inherited;
pub mod init;

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs_core::FromRead;
use rustix::process::{PidfdFlags, pidfd_open, pidfd_send_signal};

use self::helper::HELPER_ARGUMENT;

use crate::api::LAUNCH_ARGUMENT;
use crate::host::files::{entries, file_name, is_same_file, read_attribute};

pub const KEEPER_NAME: &CStr = c"tcmu-mem-keeper";

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Process {
    pub pid: i32,
    /// In clock ticks since boot.
    pub started: u64,
}

/// What a process of this program is.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    /// Or its monitor, or a helper process.
    Daemon,
    Run,
    /// The child of a `run` that owns its disks.
    Keeper,
}

pub(super) struct Stat {
    pub process: Process,
    pub parent: i32,
    is_zombie: bool,
}

impl Stat {
    pub fn of(pid: i32) -> Option<Stat> {
        let stat = procfs_core::process::Stat::from_file(format!("/proc/{pid}/stat")).ok()?;
        Some(Stat {
            is_zombie: stat.state == 'Z',
            parent: stat.ppid,
            process: Process {
                pid,
                started: stat.starttime,
            },
        })
    }
}

impl Process {
    pub fn current() -> Option<Process> {
        Process::with_pid(std::process::id() as i32)
    }

    pub fn with_pid(pid: i32) -> Option<Process> {
        Stat::of(pid)
            .filter(|stat| !stat.is_zombie)
            .map(|stat| stat.process)
    }

    /// Also as a zombie, whose other threads may live on.
    fn stat(self) -> Option<Stat> {
        Stat::of(self.pid).filter(|stat| stat.process == self)
    }

    pub fn parent(self) -> Option<Process> {
        Process::with_pid(self.stat()?.parent)
    }

    /// Itself, its parent, and so on.
    pub fn lineage(self) -> impl Iterator<Item = Process> {
        std::iter::successors(Some(self), |process| process.parent())
    }

    pub fn name(self) -> Option<String> {
        read_attribute(format!("/proc/{}/comm", self.pid))
    }

    /// None for another program.
    pub fn role(self) -> Option<Role> {
        let file = |name: &str| format!("/proc/{}/{name}", self.pid);
        // It may be of another release, or its file may have been replaced.
        let program = file_name(&std::fs::read_link(file("exe")).ok()?);
        if !program.starts_with("tcmu-mem") && !is_same_file(file("exe"), "/proc/self/exe") {
            return None;
        }
        match read_attribute(file("cmdline"))?.split('\0').nth(1)? {
            "serve" | LAUNCH_ARGUMENT | HELPER_ARGUMENT => Some(Role::Daemon),
            "run" | "crash"
                if read_attribute(file("comm"))?.as_bytes() == KEEPER_NAME.to_bytes() =>
            {
                Some(Role::Keeper)
            }
            "run" | "crash" => Some(Role::Run),
            _ => None,
        }
    }

    /// Take it first and check the process second, so that it is not another's.
    fn pidfd(self) -> Option<OwnedFd> {
        pidfd_open(
            rustix::process::Pid::from_raw(self.pid)?,
            PidfdFlags::empty(),
        )
        .ok()
    }

    /// False if it has gone, or is another user's.
    pub fn kill(self) -> bool {
        let descriptor = self.pidfd();
        self.stat().is_some()
            && match descriptor {
                Some(descriptor) => {
                    pidfd_send_signal(descriptor, rustix::process::Signal::KILL).is_ok()
                }
                None => kill(Pid::from_raw(self.pid), Signal::SIGKILL).is_ok(),
            }
    }

    pub fn is_alive(self) -> bool {
        Process::with_pid(self.pid) == Some(self)
    }

    /// Whether its first thread has ended, and another has not.
    pub fn is_exiting(self) -> bool {
        self.stat().is_some_and(|stat| stat.is_zombie)
            && entries(format!("/proc/{}/task", self.pid)).len() > 1
    }

    /// False if `cancel` becomes readable, or is hung up on, first.
    pub fn ends_before(self, cancel: BorrowedFd) -> bool {
        self.await_end(None, Some(cancel))
    }

    pub fn ends_within(self, timeout: Duration) -> bool {
        self.await_end(Some(Instant::now() + timeout), None)
    }

    fn await_end(self, deadline: Option<Instant>, cancel: Option<BorrowedFd>) -> bool {
        let descriptor = self.pidfd();
        // Without a pidfd it looks this often.
        let longest = if descriptor.is_some() {
            Duration::MAX
        } else {
            Duration::from_millis(100)
        };
        let all = descriptor.iter().map(AsFd::as_fd).chain(cancel);
        let mut watched: Vec<_> = all
            .map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN))
            .collect();
        while self.is_alive() {
            let left = deadline.map_or(Duration::MAX, |deadline| {
                deadline.saturating_duration_since(Instant::now())
            });
            if left.is_zero() {
                return false;
            }
            match poll(
                &mut watched,
                left.min(longest).try_into().unwrap_or(PollTimeout::MAX),
            ) {
                Ok(1..) => return descriptor.is_some() && watched[0].any() == Some(true),
                Ok(_) | Err(Errno::EINTR) => {}
                Err(_) => std::thread::sleep(left.min(Duration::from_millis(100))),
            }
        }
        true
    }
}
