//! Facts about this machine.

use anyhow::{Context, Result};

use super::files::read_attribute;

pub fn total_memory() -> Result<u64> {
    Ok(nix::sys::sysinfo::sysinfo()
        .context("cannot ask for the size of memory")?
        .ram_total())
}

/// Random hex digits, at most 32.
pub fn random_hex(digits: usize) -> String {
    uuid::Uuid::new_v4().simple().to_string()[..digits].to_owned()
}

/// The kernel makes nodes only in a devtmpfs. None if nothing is mounted on `/dev`.
pub fn dev_is_devtmpfs() -> Option<bool> {
    let mounts = read_attribute("/proc/self/mounts")?;
    let kind = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, "/dev", kind, ..] => Some(kind == "devtmpfs"),
        _ => None,
    };
    mounts.lines().rev().find_map(kind)
}

pub fn kernel_release() -> String {
    read_attribute("/proc/sys/kernel/osrelease").unwrap_or_default()
}

pub fn kernel_version() -> (u32, u32) {
    let release = kernel_release();
    let mut numbers = release
        .split(|letter: char| !letter.is_ascii_digit())
        .map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}
