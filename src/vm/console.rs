//! What the kernel and QEMU have said, for when a machine goes wrong.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use nix::sys::memfd::{MFdFlags, memfd_create};

const MOST_BYTES: u64 = 64 << 10;
const LINES: usize = 40;

/// A file with no name, which a child inherits. A kill leaves nothing behind, and no folder need be writable.
pub fn inherited_file(name: &str) -> io::Result<File> {
    Ok(memfd_create(name, MFdFlags::empty())?.into())
}

pub struct Log(String);

impl Log {
    pub fn end_of(file: &File) -> Log {
        let len = file.metadata().map_or(0, |file| file.len());
        let mut bytes = vec![0; len.min(MOST_BYTES) as usize];
        let _ = file.read_exact_at(&mut bytes, len.saturating_sub(MOST_BYTES));
        Log(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub fn last_lines(&self) -> Vec<&str> {
        let lines = self.0.lines().map(str::trim_end);
        let mut lines: Vec<_> = lines.filter(|line| !line.is_empty()).collect();
        lines.split_off(lines.len().saturating_sub(LINES))
    }

    /// The rest of the last line that has these words.
    pub fn after(&self, words: &str) -> Option<&str> {
        self.0.rsplit_once(words)?.1.lines().next().map(str::trim)
    }
}
