//! A process, told apart from a later one with its pid.

pub mod account;
pub mod descendants;
pub mod helper;
pub mod inherited;
pub mod init;

use std::ffi::CStr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use self::helper::HELPER_ARGUMENT;
use super::sys;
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
        let stat = read_attribute(format!("/proc/{pid}/stat"))?;
        // The name before the ')' may hold anything.
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        Some(Stat {
            is_zombie: fields.next()? == "Z",
            parent: fields.next()?.parse().ok()?,
            process: Process {
                pid,
                started: fields.nth(17)?.parse().ok()?,
            },
        })
    }
}

impl Process {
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

    /// False if it has gone, or is another user's.
    pub fn kill(self) -> bool {
        // Opened first and checked second, so that the descriptor is not another process's.
        let descriptor = sys::pidfd_open(self.pid);
        self.stat().is_some()
            && match descriptor {
                Ok(descriptor) => sys::pidfd_kill(&descriptor),
                Err(_) => kill(Pid::from_raw(self.pid), Signal::SIGKILL),
            }
            .is_ok()
    }

    pub fn is_alive(self) -> bool {
        Process::with_pid(self.pid) == Some(self)
    }

    /// Whether its first thread has ended, and another has not.
    pub fn is_exiting(self) -> bool {
        self.stat().is_some_and(|stat| stat.is_zombie)
            && entries(format!("/proc/{}/task", self.pid)).len() > 1
    }

    pub fn wait_for_exit(self) {
        while !self.ends_within(Duration::from_secs(24 * 60 * 60)) {}
    }

    pub fn ends_within(self, timeout: Duration) -> bool {
        // Opened first and checked second, so that the descriptor is not another process's.
        let (descriptor, deadline) = (sys::pidfd_open(self.pid), Instant::now() + timeout);
        while self.is_alive() {
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return false;
            }
            let ready = descriptor
                .as_ref()
                .map_err(|errno| *errno)
                .and_then(|descriptor| {
                    poll(
                        &mut [PollFd::new(descriptor.as_fd(), PollFlags::POLLIN)],
                        left.try_into().unwrap_or(PollTimeout::MAX),
                    )
                });
            match ready {
                Ok(1..) => break,
                Ok(_) | Err(Errno::EINTR) => {}
                Err(_) => std::thread::sleep(left.min(Duration::from_millis(100))),
            }
        }
        true
    }
}
