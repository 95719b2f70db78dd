//! The small files and folders of sysfs, configfs and procfs.

use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};

/// Reads a one-line file of sysfs, configfs or procfs.
pub fn read_attribute(path: impl AsRef<Path>) -> Option<String> {
    Some(
        String::from_utf8_lossy(&std::fs::read(path).ok()?)
            .trim()
            .to_owned(),
    )
}

pub fn write_attribute(path: impl AsRef<Path>, value: &str) -> Result<()> {
    let path = path.as_ref();
    let file = std::fs::File::options().write(true).open(path);
    file.and_then(|mut file| std::io::Write::write_all(&mut file, value.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// What a folder holds, in order. A folder that is gone holds nothing.
pub fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut paths: Vec<_> = std::fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    // All have one parent, and comparing by components is slow.
    paths.sort_unstable_by(|one, other| one.as_os_str().cmp(other.as_os_str()));
    paths
}

pub fn file_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// False if either is missing.
pub fn is_same_file(one: impl AsRef<Path>, other: impl AsRef<Path>) -> bool {
    let id = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    id(one.as_ref()).is_some_and(|one| Some(one) == id(other.as_ref()))
}

/// Tells a file from a later one of its name: its device, its inode and, as inodes are reused, its birth.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct FileId(pub [u64; 3]);

impl FileId {
    /// It follows no link.
    pub fn of(path: impl AsRef<Path>) -> Option<FileId> {
        let file = path.as_ref().symlink_metadata().ok()?;
        let birth = file
            .created()
            .ok()
            .and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Some(FileId([
            file.dev(),
            file.ino(),
            birth.unwrap_or_default().as_nanos() as u64,
        ]))
    }

    pub fn is_at(self, path: impl AsRef<Path>) -> bool {
        FileId::of(path) == Some(self)
    }

    /// Leaves any other file there alone.
    pub fn remove_at(self, path: impl AsRef<Path>) {
        if self.is_at(&path) {
            let _ = std::fs::remove_file(path);
        }
    }
}

/// Tries for a lock until `gives_up` says so, and returns whether it has it.
pub(super) fn lock_unless(
    file: &File,
    try_lock: fn(&File) -> Result<(), TryLockError>,
    gives_up: impl Fn() -> bool,
) -> std::io::Result<bool> {
    loop {
        match try_lock(file) {
            Ok(()) => return Ok(true),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if gives_up() => return Ok(false),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(5)),
        }
    }
}

/// Whether an I/O error with this number lies under the error's contexts.
pub fn has_errno(error: &anyhow::Error, errno: i32) -> bool {
    error.downcast_ref().and_then(std::io::Error::raw_os_error) == Some(errno)
}
