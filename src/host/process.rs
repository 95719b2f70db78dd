//! A process, told apart from a later one with its pid.

use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{read_attribute, sys};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Process {
    pub pid: i32,
    /// In clock ticks since boot.
    pub started: u64,
}

impl Process {
    pub fn with_pid(pid: i32) -> Option<Process> {
        let stat = read_attribute(format!("/proc/{pid}/stat"))?;
        // The name before the ')' may hold anything.
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        fields.next().filter(|&state| state != "Z")?;
        Some(Process {
            pid,
            started: fields.nth(18)?.parse().ok()?,
        })
    }

    pub fn is_alive(self) -> bool {
        Process::with_pid(self.pid) == Some(self)
    }

    pub fn wait_for_exit(self) {
        // Opened first and checked second, so that the descriptor is not another process's.
        let descriptor = sys::pidfd_open(self.pid);
        while self.is_alive() {
            let exited = descriptor
                .as_ref()
                .map_err(|errno| *errno)
                .and_then(|descriptor| {
                    poll(
                        &mut [PollFd::new(descriptor.as_fd(), PollFlags::POLLIN)],
                        PollTimeout::NONE,
                    )
                });
            match exited {
                Ok(_) => return,
                Err(Errno::EINTR) => {}
                Err(_) => std::thread::sleep(std::time::Duration::from_secs(1)),
            }
        }
    }
}
