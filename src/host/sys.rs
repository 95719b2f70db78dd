//! The system calls that nix has no safe form of.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use nix::unistd::{ForkResult, Gid, Pid, Uid};

const PR_SET_IO_FLUSHER: libc::c_int = 57;

const SG_DXFER_NONE: i32 = -1;

/// `struct sg_io_hdr`.
#[repr(C)]
#[derive(Default)]
pub struct SgIoHeader {
    interface: i32,
    direction: i32,
    cdb_len: u8,
    sense_len: u8,
    iovec_count: u16,
    data_len: u32,
    data: usize,
    cdb: usize,
    sense: usize,
    timeout_ms: u32,
    rest: [u32; 11],
}

nix::ioctl_readwrite_bad!(sg_io, 0x2285, SgIoHeader);
nix::ioctl_none!(blkrrpart, 0x12, 95);
nix::ioctl_none!(blkflsbuf, 0x12, 97);
nix::ioctl_readwrite!(blkreportzone, 0x12, 130, [u64; 2]);
nix::ioctl_none!(md_stop_array, 9, 0x32);
nix::ioctl_read!(btrfs_start_sync, 0x94, 24, u64);
nix::ioctl_write_ptr!(btrfs_wait_sync, 0x94, 22, u64);

/// Keeps this thread's allocations, and those of threads that it starts, from waiting for writeback,
/// which may be to our own disks.
pub fn become_io_flusher() -> nix::Result<()> {
    // SAFETY: the option takes only integers.
    Errno::result(unsafe { libc::prctl(PR_SET_IO_FLUSHER, 1usize, 0usize, 0usize, 0usize) })
        .map(drop)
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

pub fn stop_array(array: &File) -> nix::Result<()> {
    // SAFETY: the request takes no argument.
    unsafe { md_stop_array(array.as_raw_fd()) }.map(drop)
}

/// Sends TEST UNIT READY to a SCSI device, and ignores its answer.
pub fn test_unit_ready(device: &File) -> nix::Result<()> {
    let cdb = [0u8; 6];
    let mut header = SgIoHeader {
        interface: b'S'.into(),
        direction: SG_DXFER_NONE,
        cdb_len: cdb.len() as u8,
        cdb: cdb.as_ptr().expose_provenance(),
        timeout_ms: 5000,
        ..SgIoHeader::default()
    };
    // SAFETY: the header names no buffer but the CDB, which is only read, and outlives the call.
    unsafe { sg_io(device.as_raw_fd(), &mut header) }.map(drop)
}

/// Commits btrfs's running transaction, without the writeback that `syncfs` begins with.
pub fn commit_btrfs(folder: &File) -> nix::Result<()> {
    let mut transaction = 0;
    // SAFETY: the kernel writes one number, for which `transaction` has room.
    unsafe { btrfs_start_sync(folder.as_raw_fd(), &mut transaction) }?;
    // SAFETY: the kernel reads that number.
    unsafe { btrfs_wait_sync(folder.as_raw_fd(), &transaction) }.map(drop)
}

/// Has the kernel ask the device about the zone at this byte.
pub fn report_zone(device: &File, offset: u64) -> nix::Result<()> {
    // The sector; a count of 1 with no flags; and room for that one zone.
    let mut report = [0u64; 10];
    let [a, b, c, d] = 1u32.to_ne_bytes();
    (report[0], report[1]) = (offset >> 9, u64::from_ne_bytes([a, b, c, d, 0, 0, 0, 0]));
    // SAFETY: the kernel writes the header and one zone of 64 bytes, for which `report` has room.
    unsafe { blkreportzone(device.as_raw_fd(), report.as_mut_ptr().cast()) }.map(drop)
}

/// Has the next exec close every descriptor but the standard ones. Returns whether any would have stayed open.
pub fn close_descriptors_on_exec() -> bool {
    let open = super::files::entries("/proc/self/fd");
    let numbers = open
        .iter()
        .filter_map(|link| super::files::file_name(link).parse().ok());
    let was_inherited = |&number: &i32| {
        // SAFETY: the calls take only integers, and close nothing that another part of this process owns.
        unsafe {
            libc::fcntl(number, libc::F_GETFD) == 0
                && libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) == 0
        }
    };
    numbers
        .filter(|&number| number > 2)
        .filter(was_inherited)
        .count()
        > 0
}

/// Returns the child's pid, and None in the child. It refuses in a process with threads.
pub fn fork() -> io::Result<Option<Pid>> {
    if super::files::entries("/proc/self/task").len() > 1 {
        return Err(io::Error::other("a process with threads cannot fork"));
    }
    // SAFETY: the default action runs no code of ours. Were it ignored, no child could be waited for.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    // SAFETY: there is one thread, so the child inherits no lock that another holds.
    Ok(match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}

/// A child that has ended, if any has. nix's own loses one that a real-time signal has ended.
pub fn reap() -> nix::Result<Option<(Pid, ExitStatus)>> {
    let mut status = 0;
    // SAFETY: the status is valid for the length of the call.
    let pid = Errno::result(unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) })?;
    Ok((pid != 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status))))
}

/// Gives each signal its default action, but for SIGPIPE, which Rust's I/O expects to be ignored.
pub fn reset_signals() {
    for signal in (1..=libc::SIGRTMAX()).filter(|&signal| signal != libc::SIGPIPE) {
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

/// Undoes `nice`, `chrt` and `ionice`, as far as this user may.
pub fn reset_priorities() {
    const IOPRIO_WHO_PROCESS: libc::c_int = 1;
    let priority: libc::c_int = 0;
    // SAFETY: the calls take integers, and a `sched_param`, which to the kernel is one int.
    unsafe {
        libc::syscall(
            libc::SYS_sched_setscheduler,
            0,
            libc::SCHED_OTHER,
            &priority,
        );
        libc::setpriority(libc::PRIO_PROCESS, 0, 0);
        libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, 0);
    }
}

/// Call it before `tie_to_this_thread`, since a change of user undoes that.
pub fn run_as(command: &mut Command, uid: Uid, gid: Gid, groups: Vec<Gid>) -> &mut Command {
    let prepare = move || -> io::Result<()> {
        nix::unistd::setgroups(&groups)?;
        nix::unistd::setgid(gid)?;
        Ok(nix::unistd::setuid(uid)?)
    };
    // SAFETY: the closure makes only system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(prepare) }
}

/// Once it is forked, the command sends a byte and waits for one.
pub fn pause_before_exec(command: &mut Command, mut socket: UnixStream) -> &mut Command {
    let prepare = move || {
        socket
            .write_all(&[0])
            .and_then(|()| socket.read_exact(&mut [0]))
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

/// Passes a descriptor with one byte. The other end must be waiting in `receive_descriptor`, since a plain
/// read would drop it.
pub fn send_descriptor(socket: &UnixStream, descriptor: BorrowedFd) -> nix::Result<()> {
    sendmsg::<()>(
        socket.as_raw_fd(),
        &[io::IoSlice::new(&[0])],
        &[ControlMessage::ScmRights(&[descriptor.as_raw_fd()])],
        MsgFlags::MSG_NOSIGNAL,
        None,
    )
    .map(drop)
}

/// None if the other end has gone, or has sent none.
pub fn receive_descriptor(socket: &UnixStream) -> Option<OwnedFd> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!([RawFd; 1]));
    let mut pieces = [io::IoSliceMut::new(&mut byte)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut pieces, Some(&mut space), flags).ok()?;
    let ControlMessageOwned::ScmRights(numbers) = message.cmsgs().ok()?.next()? else {
        return None;
    };
    // SAFETY: the call has just installed these descriptors, and nothing else owns them.
    let own = |number| unsafe { OwnedFd::from_raw_fd(number) };
    numbers.into_iter().map(own).reduce(|first, _| first)
}

pub fn swapoff(path: &std::ffi::CStr) -> nix::Result<()> {
    // SAFETY: the path is a valid C string for the length of the call.
    Errno::result(unsafe { libc::swapoff(path.as_ptr()) }).map(drop)
}
