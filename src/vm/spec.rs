//! What a machine is asked to do, and whom it tells of its progress.

use std::ffi::OsString;
use std::path::PathBuf;

/// A distribution's kernel does not boot in much less.
pub const LEAST_MEMORY: u64 = 256 << 20;

#[derive(Default)]
pub struct VmSpec {
    /// A package, a folder of packages, a build tree, or the release of an installed kernel.
    pub kernel: Option<OsString>,
    pub cpus: Option<u16>,
    pub memory: Option<u64>,
    /// Beside the current folder.
    pub writable: Vec<PathBuf>,
    pub command: Vec<OsString>,
}

pub trait Observer {
    fn note(&self, message: &str);
    /// Of a step that takes a while, in bytes. It is over when `done` reaches `total`.
    fn progress(&self, doing: &'static str, done: u64, total: u64);
    /// The last lines of the kernel's console, which explain the message that follows.
    fn console(&self, lines: &[&str]);
}
