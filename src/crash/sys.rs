//! ptrace, seccomp, and the other calls of this layer that nix has no safe and portable form of.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use nix::errno::Errno;

pub const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;

const GET_SYSCALL_INFO: u32 = 0x420e;
const GETREGSET: u32 = 0x4204;
const SEIZE: u32 = 0x4206;

#[derive(Clone, Copy)]
pub enum Resume {
    /// With this signal, or 0.
    Run(i32),
    ToCallsEnd,
    /// It stays stopped until it gets SIGCONT.
    Listen,
}

/// The kernel's `ptrace_syscall_info`.
#[derive(Default)]
#[repr(C)]
pub struct SyscallInfo {
    _stop: u32,
    pub arch: u32,
    pub instruction: u64,
    pub stack: u64,
    /// At the call's end, its result.
    pub number: i64,
    pub arguments: [u64; 6],
    _filters_data: u64,
}

/// # Safety
/// Where the request takes `data` as an address, it is valid for what the kernel writes there.
unsafe fn ptrace(request: u32, task: i32, address: usize, data: usize) -> nix::Result<()> {
    let (request, task) = (request as usize, task as usize);
    // SAFETY: the caller vouches for `data`, and the rest are integers.
    Errno::result(unsafe { libc::syscall(libc::SYS_ptrace, request, task, address, data) })
        .map(drop)
}

/// Traces the process and all that it starts. They are killed if this process ends.
pub fn seize(pid: i32) -> nix::Result<()> {
    let options = libc::PTRACE_O_TRACESECCOMP
        | libc::PTRACE_O_TRACESYSGOOD
        | libc::PTRACE_O_TRACEFORK
        | libc::PTRACE_O_TRACEVFORK
        | libc::PTRACE_O_TRACECLONE
        | libc::PTRACE_O_TRACEEXEC
        | libc::PTRACE_O_EXITKILL;
    // SAFETY: the request takes only integers.
    unsafe { ptrace(SEIZE, pid, 0, options as usize) }
}

/// A task that has been killed meanwhile needs nothing.
pub fn resume(task: i32, how: Resume) {
    let (request, signal) = match how {
        Resume::Run(signal) => (7, signal),
        Resume::ToCallsEnd => (24, 0),
        Resume::Listen => (0x4208, 0),
    };
    // SAFETY: PTRACE_CONT, PTRACE_SYSCALL and PTRACE_LISTEN take only integers.
    let _ = unsafe { ptrace(request, task, 0, signal as usize) };
}

pub fn syscall_info(task: i32) -> nix::Result<SyscallInfo> {
    let mut info = SyscallInfo::default();
    let (size, place) = (size_of::<SyscallInfo>(), &raw mut info as usize);
    // SAFETY: the kernel writes at most `size` bytes, and any bytes are valid there.
    unsafe { ptrace(GET_SYSCALL_INFO, task, size, place) }.map(|()| info)
}

/// The general registers, in the order of this machine's `user_regs_struct`.
pub fn registers(task: i32) -> nix::Result<[u64; 34]> {
    const NT_PRSTATUS: usize = 1;
    let mut words = [0u64; 34];
    let mut buffer = libc::iovec {
        iov_base: words.as_mut_ptr().cast(),
        iov_len: size_of_val(&words),
    };
    // SAFETY: the kernel writes at most `iov_len` bytes to `words`, and the new length to `buffer`.
    unsafe { ptrace(GETREGSET, task, NT_PRSTATUS, &raw mut buffer as usize) }.map(|()| words)
}

/// A child or a traced task that has ended or stopped, with its status. nix's own refuses real-time signals.
pub fn wait_for_any(blocks: bool) -> nix::Result<Option<(i32, i32)>> {
    let (mut status, flags) = (0, libc::__WALL | if blocks { 0 } else { libc::WNOHANG });
    // SAFETY: the status is valid for the length of the call.
    let task = Errno::result(unsafe { libc::waitpid(-1, &mut status, flags) })?;
    Ok((task != 0).then_some((task, status)))
}

/// For this process and all that it starts.
pub fn install_filter(program: &[libc::sock_filter]) -> nix::Result<()> {
    let program = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.as_ptr().cast_mut(),
    };
    let mode = libc::SECCOMP_MODE_FILTER as usize;
    // SAFETY: the kernel only reads the program, which is valid for the length of the call.
    Errno::result(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }).map(drop)
}

/// Writes dirty pages to the disk and waits for that, with no commit and no flush.
pub fn write_back(file: &File, offset: u64, length: u64) -> nix::Result<()> {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE
        | libc::SYNC_FILE_RANGE_WRITE
        | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    let (offset, length) = (offset as i64, length as i64);
    // SAFETY: the call takes only integers.
    Errno::result(unsafe { libc::sync_file_range(file.as_raw_fd(), offset, length, flags) })
        .map(drop)
}

pub fn bring_loopback_up() -> std::io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    // An `ifreq`: the name in 16 bytes, and then the flags.
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..2].copy_from_slice(b"lo");
    request[16..18].copy_from_slice(&(libc::IFF_UP as i16).to_ne_bytes());
    // SAFETY: the kernel reads one `ifreq`, which `request` has the size of.
    let set = unsafe {
        libc::ioctl(
            socket.as_raw_fd(),
            libc::SIOCSIFFLAGS as _,
            request.as_ptr(),
        )
    };
    Ok(Errno::result(set).map(drop)?)
}
