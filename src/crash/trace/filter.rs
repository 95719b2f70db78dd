//! The system calls at which the program is stopped, and the seccomp filter that lets the others pass.

use libc::sock_filter;

/// `AUDIT_ARCH_*`. None where the numbers below have not been tried.
pub const NATIVE_ARCH: Option<u32> = if cfg!(target_arch = "x86_64") {
    Some(0xC000_003E)
} else if cfg!(target_arch = "aarch64") {
    Some(0xC000_00B7)
} else {
    None
};

/// Which arguments name a file.
#[derive(Clone, Copy)]
pub enum Operand {
    Descriptor(usize),
    Path(usize),
    /// A folder's descriptor, and a path in the next.
    At(usize),
}

#[derive(Clone, Copy)]
pub enum OpenFlags {
    Argument(usize),
    /// First in the structure that the argument points to.
    Behind(usize),
    #[cfg_attr(
        not(target_arch = "x86_64"),
        expect(dead_code, reason = "only x86 has that call")
    )]
    Creat,
}

#[derive(Clone, Copy)]
pub enum Offset {
    /// The file's own position.
    Position,
    /// -1 stands for the position.
    Argument(usize),
    /// A null pointer stands for the position.
    Behind(usize),
}

/// Where a write's bytes come from.
#[derive(Clone, Copy)]
pub enum Data {
    Buffer,
    Vectors,
    /// A file, with the length in this argument.
    File(usize),
}

#[derive(Clone, Copy)]
pub enum Shape {
    Open(Operand, OpenFlags),
    Mkdir(Operand),
    Link(Operand),
    MakeOther(Operand),
    Rename(Operand, Operand),
    Remove(Operand),
    Truncate(Operand),
    Write(usize, Offset, Data),
    Allocate,
    /// `ioctl`, with a request that shares extents.
    Clone,
    SetAttribute(Operand),
    Map,
    Msync,
    Sync,
    Syncfs,
    SyncAll,
    WriteBack,
    /// I/O that makes no call of its own from now on, through this interface.
    Unseen(&'static str),
    Ptrace,
}

use Operand::{At, Descriptor, Path};
use Shape::*;

pub type Row = (libc::c_long, &'static str, Shape);

/// The likeliest first.
#[rustfmt::skip]
const CALLS: &[Row] = &[
    (libc::SYS_write, "write", Write(0, Offset::Position, Data::Buffer)),
    (libc::SYS_pwrite64, "pwrite", Write(0, Offset::Argument(3), Data::Buffer)),
    (libc::SYS_writev, "writev", Write(0, Offset::Position, Data::Vectors)),
    (libc::SYS_pwritev, "pwritev", Write(0, Offset::Argument(3), Data::Vectors)),
    (libc::SYS_pwritev2, "pwritev2", Write(0, Offset::Argument(3), Data::Vectors)),
    (SENDFILE, "sendfile", Write(0, Offset::Position, Data::File(3))),
    (libc::SYS_copy_file_range, "copy_file_range", Write(2, Offset::Behind(3), Data::File(4))),
    (libc::SYS_splice, "splice", Write(2, Offset::Behind(3), Data::File(4))),
    (libc::SYS_openat, "openat", Open(At(0), OpenFlags::Argument(2))),
    (libc::SYS_openat2, "openat2", Open(At(0), OpenFlags::Behind(2))),
    (libc::SYS_mmap, "mmap", Map),
    (libc::SYS_msync, "msync", Msync),
    (libc::SYS_fsync, "fsync", Sync),
    (libc::SYS_fdatasync, "fdatasync", Sync),
    (libc::SYS_syncfs, "syncfs", Syncfs),
    (libc::SYS_sync, "sync", SyncAll),
    (SYNC_FILE_RANGE, "sync_file_range", WriteBack),
    (libc::SYS_mkdirat, "mkdirat", Mkdir(At(0))),
    (libc::SYS_linkat, "linkat", Link(At(2))),
    (libc::SYS_symlinkat, "symlinkat", MakeOther(At(1))),
    (libc::SYS_mknodat, "mknodat", MakeOther(At(0))),
    (RENAMEAT, "renameat", Rename(At(0), At(2))),
    (libc::SYS_renameat2, "renameat2", Rename(At(0), At(2))),
    (libc::SYS_unlinkat, "unlinkat", Remove(At(0))),
    (libc::SYS_truncate, "truncate", Truncate(Path(0))),
    (libc::SYS_ftruncate, "ftruncate", Truncate(Descriptor(0))),
    (libc::SYS_fallocate, "fallocate", Allocate),
    (libc::SYS_ioctl, "ioctl", Clone),
    (libc::SYS_fchmod, "fchmod", SetAttribute(Descriptor(0))),
    (libc::SYS_fchmodat, "fchmodat", SetAttribute(At(0))),
    (libc::SYS_fchown, "fchown", SetAttribute(Descriptor(0))),
    (libc::SYS_fchownat, "fchownat", SetAttribute(At(0))),
    (libc::SYS_setxattr, "setxattr", SetAttribute(Path(0))),
    (libc::SYS_lsetxattr, "lsetxattr", SetAttribute(Path(0))),
    (libc::SYS_fsetxattr, "fsetxattr", SetAttribute(Descriptor(0))),
    (libc::SYS_io_uring_setup, "io_uring_setup", Unseen("io_uring")),
    (libc::SYS_io_setup, "io_setup", Unseen("Linux AIO")),
    (libc::SYS_ptrace, "ptrace", Ptrace),
];

#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const OLDER_CALLS: &[Row] = &[
    (libc::SYS_open, "open", Open(Path(0), OpenFlags::Argument(1))),
    (libc::SYS_creat, "creat", Open(Path(0), OpenFlags::Creat)),
    (libc::SYS_mkdir, "mkdir", Mkdir(Path(0))),
    (libc::SYS_link, "link", Link(Path(1))),
    (libc::SYS_symlink, "symlink", MakeOther(Path(1))),
    (libc::SYS_mknod, "mknod", MakeOther(Path(0))),
    (libc::SYS_rename, "rename", Rename(Path(0), Path(1))),
    (libc::SYS_unlink, "unlink", Remove(Path(0))),
    (libc::SYS_rmdir, "rmdir", Remove(Path(0))),
    (libc::SYS_chmod, "chmod", SetAttribute(Path(0))),
    (libc::SYS_chown, "chown", SetAttribute(Path(0))),
    (libc::SYS_lchown, "lchown", SetAttribute(Path(0))),
];
#[cfg(not(target_arch = "x86_64"))]
const OLDER_CALLS: &[Row] = &[];

// libc does not name these three on every target.
const IS_X86: bool = cfg!(target_arch = "x86_64");
const SENDFILE: libc::c_long = if IS_X86 { 40 } else { 71 };
const SYNC_FILE_RANGE: libc::c_long = if IS_X86 { 277 } else { 84 };
const RENAMEAT: libc::c_long = if IS_X86 { 264 } else { 38 };

fn rows() -> impl Iterator<Item = &'static Row> {
    CALLS.iter().chain(OLDER_CALLS)
}

pub fn row(number: i64) -> Option<&'static Row> {
    rows().find(|row| row.0 == number)
}

/// It stops every call of another architecture, whose numbers mean something else.
pub fn program(arch: u32) -> Vec<sock_filter> {
    const FICLONE: u32 = 0x4004_9409;
    const FICLONERANGE: u32 = 0x4020_940d;
    let step = |code: u32, k: u32, jt: u8, jf: u8| sock_filter {
        code: code as u16,
        jt,
        jf,
        k,
    };
    let load = |offset: usize| {
        step(
            libc::BPF_LD | libc::BPF_W | libc::BPF_ABS,
            offset as u32,
            0,
            0,
        )
    };
    let equals = |value, yes, no| step(libc::BPF_JMP | libc::BPF_JEQ, value, yes, no);
    let stop = step(libc::BPF_RET, libc::SECCOMP_RET_TRACE, 0, 0);
    let pass = step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0);
    // The low half of an argument, in `seccomp_data`.
    let argument = |index: usize| load(16 + 8 * index);
    let with_any_of = |index: usize, bits: i32| {
        let test = step(libc::BPF_JMP | libc::BPF_JSET, bits as u32, 0, 1);
        vec![argument(index), test, stop, pass]
    };
    let mut program = vec![load(4), equals(arch, 1, 0), stop, load(0)];
    for &(number, _, shape) in rows() {
        let body = match shape {
            Open(_, OpenFlags::Argument(index)) => {
                with_any_of(index, libc::O_CREAT | libc::O_TRUNC)
            }
            Map => with_any_of(3, libc::MAP_SHARED),
            Clone => vec![
                argument(1),
                equals(FICLONE, 1, 0),
                equals(FICLONERANGE, 0, 1),
                stop,
                pass,
            ],
            _ => vec![stop],
        };
        program.push(equals(number as u32, 0, body.len() as u8));
        program.extend(body);
    }
    program.push(pass);
    program
}
