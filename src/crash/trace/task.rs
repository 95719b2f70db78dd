//! Looking into a stopped thread: its memory, its descriptors and its paths.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io::{IoSliceMut, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::filter::Operand;
use crate::crash::files::PAGE;
use crate::host::read_attribute;

pub struct Task {
    pub id: i32,
    /// Of its process.
    pub pid: i32,
    pub program: String,
    pidfd: Option<OwnedFd>,
    /// The last that was asked for, which the next call nearly always wants too.
    link: RefCell<(i32, PathBuf)>,
}

pub struct OpenFile {
    pub metadata: Metadata,
    pub flags: i32,
    pub position: u64,
}

/// The value of a line such as `Tgid:  12` in procfs.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut lines = text.lines();
    lines.find_map(|line| Some(line.strip_prefix(name)?.trim()))
}

impl Task {
    pub fn new(id: i32, takes_descriptor: bool) -> Task {
        let open = |pid| pidfd_open(rustix::process::Pid::from_raw(pid)?, PidfdFlags::empty()).ok();
        // Only a process's first thread has one.
        let own = open(id);
        let leader = || {
            let status = read_attribute(format!("/proc/{id}/status"))?;
            field(&status, "Tgid:")?.parse().ok()
        };
        let pid = own.as_ref().map(|_| id).or_else(leader).unwrap_or(id);
        let pidfd = own.or_else(|| open(pid));
        Task {
            id,
            pid,
            program: read_attribute(format!("/proc/{pid}/comm")).unwrap_or_default(),
            pidfd: pidfd.filter(|_| takes_descriptor),
            link: RefCell::new((i32::MIN, PathBuf::new())),
        }
    }

    /// The bytes of these addresses and lengths, as far as they can be read.
    pub fn read_all(&self, pieces: &[(u64, u64)]) -> Vec<u8> {
        let remote = pieces.iter().map(|&(base, len)| RemoteIoVec {
            base: base as usize,
            len: len as usize,
        });
        let remote: Vec<_> = remote.collect();
        let mut bytes = vec![0; remote.iter().map(|piece| piece.len).sum()];
        let local = &mut [IoSliceMut::new(&mut bytes)];
        let len = process_vm_readv(Pid::from_raw(self.id), local, &remote).unwrap_or(0);
        bytes.truncate(len);
        bytes
    }

    /// Fills each buffer from its address, and returns how many bytes it could read.
    pub fn read_pair(&self, pair: [(u64, &mut [u8]); 2]) -> usize {
        let remote = pair.each_ref().map(|(base, bytes)| RemoteIoVec {
            base: *base as usize,
            len: bytes.len(),
        });
        let mut local = pair.map(|(_, bytes)| IoSliceMut::new(bytes));
        process_vm_readv(Pid::from_raw(self.id), &mut local, &remote).unwrap_or(0)
    }

    pub fn read_words(&self, address: u64, count: u64) -> Vec<u64> {
        let bytes = self.read_all(&[(address, 8 * count)]);
        let (words, _) = bytes.as_chunks();
        words.iter().copied().map(u64::from_ne_bytes).collect()
    }

    fn read_string(&self, mut address: u64) -> Option<Vec<u8>> {
        let mut text = Vec::new();
        while text.len() < libc::PATH_MAX as usize {
            let piece = self.read_all(&[(address, (PAGE - address % PAGE).min(256))]);
            address += piece.len() as u64;
            match piece.iter().position(|&byte| byte == 0) {
                Some(end) => return Some([&text, &piece[..end]].concat()),
                None if piece.is_empty() => break,
                None => text.extend(piece),
            }
        }
        None
    }

    /// A path that leads to the descriptor's file, whatever its name is.
    pub fn link(&self, descriptor: i32) -> PathBuf {
        let mut last = self.link.borrow_mut();
        if last.0 != descriptor {
            *last = (
                descriptor,
                format!("/proc/{}/fd/{descriptor}", self.id).into(),
            );
        }
        last.1.clone()
    }

    /// It opens nothing, since closing a file can start its writeback.
    pub fn open_file(&self, descriptor: i32) -> Option<OpenFile> {
        let duplicate = |pidfd| pidfd_getfd(pidfd, descriptor, PidfdGetfdFlags::empty()).ok();
        let own = self
            .pidfd
            .as_ref()
            .filter(|_| descriptor >= 0)
            .and_then(duplicate);
        if let Some(mut file) = own.map(fs::File::from) {
            return Some(OpenFile {
                metadata: file.metadata().ok()?,
                flags: fcntl(&file, FcntlArg::F_GETFL).ok()?,
                position: file.stream_position().unwrap_or(0),
            });
        }
        let info = read_attribute(format!("/proc/{}/fdinfo/{descriptor}", self.id))?;
        Some(OpenFile {
            metadata: fs::metadata(self.link(descriptor)).ok()?,
            flags: i32::from_str_radix(field(&info, "flags:")?, 8).ok()?,
            position: field(&info, "pos:")?.parse().ok()?,
        })
    }

    /// The absolute path that the arguments name. It need not exist, and its last link is followed on request.
    pub fn resolve(
        &self,
        operand: Operand,
        arguments: &[u64; 6],
        follows: bool,
    ) -> Option<PathBuf> {
        let (folder, text) = match operand {
            Operand::Descriptor(index) => (arguments[index] as i32, Vec::new()),
            Operand::Path(index) => (libc::AT_FDCWD, self.read_string(arguments[index])?),
            Operand::At(index) => (
                arguments[index] as i32,
                self.read_string(arguments[index + 1])?,
            ),
        };
        let given = Path::new(OsStr::from_bytes(&text));
        let path = match folder {
            _ if given.is_absolute() => match given.strip_prefix("/proc/self") {
                Ok(rest) => Path::new(&format!("/proc/{}", self.id)).join(rest),
                Err(_) => given.to_owned(),
            },
            libc::AT_FDCWD => fs::read_link(format!("/proc/{}/cwd", self.id))
                .ok()?
                .join(given),
            folder => fs::read_link(self.link(folder)).ok()?.join(given),
        };
        let followed = follows.then(|| path.canonicalize().ok()).flatten();
        followed.or_else(|| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?)))
    }
}
