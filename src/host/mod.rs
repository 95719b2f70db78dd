//! The machine around the daemon: processes, modules, block devices and who uses them.

mod block;
mod errand;
mod links;
mod modules;
mod process;
mod release;
pub mod runtime;
pub mod sys;
mod uevent;
mod usage;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub use block::BlockDevice;
pub use errand::{ERRAND_ARGUMENT, Errand};
pub use links::Link;
pub use modules::{can_load, load_module};
pub use process::Process;
pub use release::release;
pub use uevent::{Uevents, udev_runs};
pub use usage::Usage;

pub fn require_root() -> Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "this needs root; run it with sudo"
    );
    Ok(())
}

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
    paths.sort();
    paths
}

pub fn file_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

pub fn total_memory() -> Result<u64> {
    Ok(nix::sys::sysinfo::sysinfo()
        .context("cannot ask for the size of memory")?
        .ram_total())
}

/// Random hex digits, at most 32.
pub fn random_hex(digits: usize) -> String {
    uuid::Uuid::new_v4().simple().to_string()[..digits].to_owned()
}
