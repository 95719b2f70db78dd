//! From a stopped thread's arguments and result to a `Call`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Metadata};
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::filter::{self, Data, NATIVE_ARCH, Offset, OpenFlags, Operand, Shape};
use super::task::{OpenFile, Task};
use crate::crash::calls::{Action, Call, Created, FileId};
use crate::crash::files::MountPoints;
use crate::crash::sys::SyscallInfo;
use crate::host::monotonic_time;

/// Of one run's written bytes, so many are kept.
const MOST_KEPT: u64 = 64 << 20;
const MOST_READ_AHEAD: u64 = 16 << 10;
const OTHER_MOUNT: &str = "another mount of its filesystem than $MNT";
/// The block layer has an errno for each kind of failure, and a filesystem passes it on.
const DISK_ERRORS: [i32; 10] = [
    libc::EIO,
    libc::EREMOTEIO,
    libc::ENODATA,
    libc::ETIMEDOUT,
    libc::ENOLINK,
    libc::EUCLEAN,
    libc::EBADMSG,
    libc::ENOSPC,
    libc::EDQUOT,
    libc::EROFS,
];

/// What is under test.
#[derive(Default)]
pub struct Scope {
    pub points: MountPoints,
    /// The disks' device numbers.
    pub devices: Vec<u64>,
    /// Those of the filesystems at the mount points.
    pub filesystems: Vec<u64>,
    /// The device and the inode of each file whose lines are marks.
    pub outputs: Vec<(u64, u64)>,
}

/// A call that has been made, and has not returned.
pub struct Entered {
    pub call: Call,
    /// Leads to its file while the thread is stopped at its end.
    pub file: PathBuf,
    /// The addresses and lengths of a write's bytes.
    buffers: Vec<(u64, u64)>,
    /// Those bytes, if they were read as the call began.
    early: Vec<u8>,
}

impl Entered {
    /// Fills `top` from an address, as far as it can. A short write's bytes come along, which saves a system call at its end.
    pub fn read_ahead<'a>(&mut self, task: &Task, address: u64, top: &'a mut [u8]) -> &'a [u8] {
        let (buffer, len) = match self.buffers[..] {
            [(buffer, len @ ..=MOST_READ_AHEAD)] => (buffer, len as usize),
            _ => (0, 0),
        };
        self.early.resize(len, 0);
        let read = task.read_pair([(buffer, &mut self.early), (address, top)]);
        self.early.truncate(read);
        &top[..read.saturating_sub(len)]
    }
}

pub enum Decoded {
    Call(Box<Entered>),
    /// A write to one of the scope's outputs.
    Output,
}

#[derive(Default)]
pub struct Decoder {
    pub scope: Scope,
    /// The interfaces whose I/O cannot be seen.
    pub unseen: BTreeSet<&'static str>,
    pub has_used_ptrace: bool,
    /// By device and inode, until any name changes.
    names: BTreeMap<(u64, u64), Option<(usize, String)>>,
    mappings: Vec<(Range<u64>, String, FileId)>,
    kept_bytes: u64,
}

/// A file under test: its name, its identity and a path to it.
type Target = (String, FileId, PathBuf);

impl Decoder {
    fn by_descriptor(&mut self, task: &Task, descriptor: i32, file: &Metadata) -> Option<Target> {
        let link = task.link(descriptor);
        if file.file_type().is_block_device() {
            let devices = &self.scope.devices;
            let name = match devices.iter().position(|&device| device == file.rdev())? {
                _ if devices.len() == 1 => "$DISK".to_owned(),
                index => format!("disk {}", index + 1),
            };
            return Some((name, FileId::of(usize::MAX, file), link));
        }
        if !file.is_file() && !file.is_dir() {
            return None;
        }
        let name = || self.scope.points.name_of(&fs::read_link(&link).ok()?);
        let named = self
            .names
            .entry((file.dev(), file.ino()))
            .or_insert_with(name);
        if named.is_none() && self.scope.filesystems.contains(&file.dev()) {
            self.unseen.insert(OTHER_MOUNT);
        }
        let (folder, name) = named.clone()?;
        Some((name, FileId::of(folder, file), link))
    }

    /// Also the file, if it exists.
    fn by_path(&self, path: &Path) -> Option<(Target, Option<Metadata>)> {
        let (folder, name) = self.scope.points.name_of(path)?;
        let file = fs::symlink_metadata(path).ok();
        let id = file.as_ref().map(|file| FileId::of(folder, file));
        Some(((name, id.unwrap_or_default(), path.to_owned()), file))
    }

    fn find(
        &mut self,
        task: &Task,
        operand: Operand,
        arguments: &[u64; 6],
        follows: bool,
    ) -> Option<(Target, Option<Metadata>)> {
        let Operand::Descriptor(index) = operand else {
            let path = task.resolve(operand, arguments, follows)?;
            let found = self.by_path(&path);
            if found.is_none()
                && let Some(Ok(folder)) = path.parent().map(fs::metadata)
                && self.scope.filesystems.contains(&folder.dev())
            {
                self.unseen.insert(OTHER_MOUNT);
            }
            return found;
        };
        let descriptor = arguments[index] as i32;
        let file = task.open_file(descriptor)?.metadata;
        Some((self.by_descriptor(task, descriptor, &file)?, Some(file)))
    }

    /// None for a call that does nothing to what is under test.
    pub fn enter(&mut self, task: &Task, info: &SyscallInfo) -> Option<Decoded> {
        if Some(info.arch) != NATIVE_ARCH {
            self.unseen.insert("32-bit system calls");
            return None;
        }
        let (&(_, name, shape), arguments) = (filter::row(info.number)?, &info.arguments);
        let (first, mut buffers) = (Operand::Descriptor(0), Vec::new());
        let mut plain = |operand, follows, action| {
            Some((self.find(task, operand, arguments, follows)?.0, action))
        };
        let ((path, id, file), action) = match shape {
            Shape::Mkdir(operand) => plain(operand, false, Action::Create(Created::Folder))?,
            Shape::Link(operand) => plain(operand, false, Action::Create(Created::Link))?,
            Shape::MakeOther(operand) => plain(operand, false, Action::Create(Created::Other))?,
            Shape::Remove(operand) => plain(operand, false, Action::Remove)?,
            Shape::SetAttribute(operand) => plain(operand, true, Action::SetAttribute)?,
            Shape::Allocate | Shape::Clone => plain(first, true, Action::Allocate)?,
            Shape::Sync => plain(first, true, Action::Sync)?,
            Shape::Syncfs => plain(first, true, Action::SyncAll)?,
            Shape::WriteBack => plain(first, true, Action::WriteBack)?,
            Shape::SyncAll => (Target::default(), Action::SyncAll),
            Shape::Open(operand, flags) => {
                let flags = match flags {
                    OpenFlags::Argument(index) => arguments[index] as i32,
                    OpenFlags::Behind(index) => {
                        *task.read_words(arguments[index], 1).first()? as i32
                    }
                    OpenFlags::Creat => libc::O_CREAT | libc::O_TRUNC,
                };
                match self.find(task, operand, arguments, true)? {
                    (target, None) if flags & libc::O_CREAT != 0 => {
                        (target, Action::Create(Created::File))
                    }
                    (target, Some(file)) if flags & libc::O_TRUNC != 0 && file.len() > 0 => (
                        target,
                        Action::Truncate {
                            from: file.len(),
                            to: 0,
                        },
                    ),
                    _ => return None,
                }
            }
            Shape::Truncate(operand) => {
                let (target, file) = self.find(task, operand, arguments, true)?;
                let (from, to) = (file?.len(), arguments[1]);
                (from != to).then_some((target, Action::Truncate { from, to }))?
            }
            Shape::Rename(from, to) => {
                let ((path, id, _), _) = self.find(task, from, arguments, false)?;
                let ((to, old, file), existing) = self.find(task, to, arguments, false)?;
                let replaced = existing.map(|_| old);
                ((path, id, file), Action::Rename { to, replaced })
            }
            Shape::Write(index, offset, data) => {
                let descriptor = arguments[index] as i32;
                let open = task.open_file(descriptor)?;
                if self
                    .scope
                    .outputs
                    .contains(&(open.metadata.dev(), open.metadata.ino()))
                {
                    return Some(Decoded::Output);
                }
                let target = self.by_descriptor(task, descriptor, &open.metadata)?;
                let flags = if name == "pwritev2" {
                    arguments[5] as i32
                } else {
                    0
                };
                (
                    target,
                    write(task, arguments, &open, (offset, data, flags), &mut buffers),
                )
            }
            Shape::Map => {
                let descriptor = arguments[4] as i32;
                let is_of_file = arguments[3] as i32 & libc::MAP_ANONYMOUS == 0;
                let open = is_of_file.then(|| task.open_file(descriptor))??;
                let target = self.by_descriptor(task, descriptor, &open.metadata)?;
                let (offset, length) = (arguments[5], arguments[1]);
                let can_write = open.flags & libc::O_ACCMODE == libc::O_RDWR;
                can_write.then_some((target, Action::Map { offset, length }))?
            }
            Shape::Msync => {
                let mut latest = self.mappings.iter().rev();
                let (_, path, id) = latest.find(|mapping| mapping.0.contains(&arguments[0]))?;
                let waits = arguments[2] as i32 & libc::MS_SYNC != 0;
                let action = if waits {
                    Action::Sync
                } else {
                    Action::WriteBack
                };
                ((path.clone(), *id, PathBuf::new()), action)
            }
            Shape::Unseen(interface) => {
                self.unseen.insert(interface);
                return None;
            }
            Shape::Ptrace => {
                self.has_used_ptrace = true;
                return None;
            }
        };
        let call = Call {
            time: monotonic_time(),
            pid: task.pid,
            program: task.program.clone(),
            name: name.to_owned(),
            path,
            file: id,
            action,
            errno: None,
            stack: None,
        };
        Some(Decoded::Call(Box::new(Entered {
            call,
            file,
            buffers,
            early: Vec::new(),
        })))
    }

    /// None if it has failed for a reason that is not the disk's, and so has done nothing.
    pub fn leave(
        &mut self,
        task: &Task,
        mut entered: Box<Entered>,
        result: i64,
    ) -> Option<Box<Entered>> {
        let call = &mut entered.call;
        if (-4095..0).contains(&result) {
            call.errno = Some(-result as i32);
            return DISK_ERRORS.contains(&(-result as i32)).then_some(entered);
        }
        if call.changes_a_name() {
            self.names.clear();
        }
        match &mut call.action {
            Action::Create(_) => call.file = self.id_at(&entered.file).unwrap_or_default(),
            Action::Write { length, bytes, .. } => {
                *length = u64::try_from(result).ok().filter(|&written| written > 0)?;
                if !entered.buffers.is_empty() && self.kept_bytes + *length <= MOST_KEPT {
                    let mut left = *length;
                    for (_, len) in &mut entered.buffers {
                        *len = left.min(*len);
                        left -= *len;
                    }
                    self.kept_bytes += *length;
                    let mut read = std::mem::take(&mut entered.early);
                    read.truncate(*length as usize);
                    if (read.len() as u64) < *length {
                        read = task.read_all(&entered.buffers);
                    }
                    *bytes = Some(read).filter(|read| read.len() as u64 == *length);
                }
            }
            Action::Map { length, .. } => {
                let addresses = result as u64..(result as u64).saturating_add(*length);
                self.mappings
                    .push((addresses, call.path.clone(), call.file));
            }
            _ => {}
        }
        Some(entered)
    }

    fn id_at(&self, path: &Path) -> Option<FileId> {
        Some(self.by_path(path)?.0.1)
    }
}

fn write(
    task: &Task,
    arguments: &[u64; 6],
    open: &OpenFile,
    (offset, data, flags): (Offset, Data, i32),
    buffers: &mut Vec<(u64, u64)>,
) -> Action {
    const MOST_VECTORS: u64 = 1024;
    let given = match offset {
        Offset::Position => None,
        Offset::Argument(index) => Some(arguments[index]).filter(|&offset| offset != u64::MAX),
        Offset::Behind(index) => task.read_words(arguments[index], 1).first().copied(),
    };
    let mut length = 0;
    match data {
        Data::Buffer => buffers.push((arguments[1], arguments[2])),
        Data::Vectors => {
            let words = task.read_words(arguments[1], 2 * arguments[2].min(MOST_VECTORS));
            buffers.extend(words.chunks_exact(2).map(|pair| (pair[0], pair[1])));
        }
        Data::File(index) => length = arguments[index],
    }
    let old_size = open.metadata.len();
    let appends = open.flags & libc::O_APPEND != 0 || flags & libc::RWF_APPEND != 0;
    Action::Write {
        offset: if appends {
            old_size
        } else {
            given.unwrap_or(open.position)
        },
        length: buffers
            .iter()
            .fold(length, |sum, buffer| sum.saturating_add(buffer.1)),
        old_size,
        is_synced: open.flags & libc::O_DSYNC != 0
            || flags & (libc::RWF_DSYNC | libc::RWF_SYNC) != 0,
        bytes: None,
    }
}
