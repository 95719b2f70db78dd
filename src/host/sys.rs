//! The system calls that nix has no safe form of.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};

const PR_SET_IO_FLUSHER: libc::c_int = 57;

nix::ioctl_none!(blkrrpart, 0x12, 95);
nix::ioctl_none!(blkflsbuf, 0x12, 97);

/// Keeps this thread's allocations, and those of threads that it starts, from waiting for writeback,
/// which may be to our own disks.
pub fn become_io_flusher() -> nix::Result<()> {
    // SAFETY: the option takes only integers.
    Errno::result(unsafe { libc::prctl(PR_SET_IO_FLUSHER, 1usize, 0usize, 0usize, 0usize) })
        .map(drop)
}

pub fn pidfd_open(pid: i32) -> nix::Result<OwnedFd> {
    // SAFETY: the call takes only integers.
    let descriptor = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
    // SAFETY: the call has just returned this descriptor, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) })
}

/// Writes out a block device's page cache and drops it.
pub fn drop_page_cache(device: &File) -> nix::Result<()> {
    // SAFETY: the request takes no argument.
    unsafe { blkflsbuf(device.as_raw_fd()) }.map(drop)
}

pub fn reread_partitions(device: &File) -> nix::Result<()> {
    // SAFETY: the request takes no argument.
    unsafe { blkrrpart(device.as_raw_fd()) }.map(drop)
}

/// The command gets a session of its own, and none of the descriptors that this process inherited:
/// whoever waits for one of those to close must not wait for a daemon.
pub fn detach(command: &mut Command) -> &mut Command {
    let prepare = || -> io::Result<()> {
        // SAFETY: the call takes only integers. Kernels before 5.11 refuse it, and the descriptors stay.
        unsafe {
            libc::syscall(
                libc::SYS_close_range,
                3,
                u32::MAX,
                libc::CLOSE_RANGE_CLOEXEC,
            )
        };
        Ok(nix::unistd::setsid().map(drop)?)
    };
    // SAFETY: the closure makes only system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(prepare) }
}

/// The command starts with no signal blocked, and is killed when this thread ends.
pub fn tie_to_this_thread(command: &mut Command) -> &mut Command {
    let prepare = || -> io::Result<()> {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: the closure makes only system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(prepare) }
}

pub fn swapoff(path: &std::ffi::CStr) -> nix::Result<()> {
    // SAFETY: the path is a valid C string for the length of the call.
    Errno::result(unsafe { libc::swapoff(path.as_ptr()) }).map(drop)
}
