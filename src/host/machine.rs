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

/// Whether that release is known to oops, and never answer, when a ublk device is added.
pub fn ublk_oopses(release: &str) -> bool {
    let version = release.split(|letter: char| letter != '.' && !letter.is_ascii_digit());
    match version.take(1).collect::<String>().as_str() {
        "6.18.4" | "6.18.5" => true,
        // It is not known which of these builds have the fix.
        "6.17.0" => release.contains("-azure"),
        _ => false,
    }
}

/// In nanoseconds. It is the same for all processes, whichever time namespace they are in.
pub fn monotonic_time() -> u64 {
    static OFFSET: std::sync::OnceLock<i64> = std::sync::OnceLock::new();
    let offset = OFFSET.get_or_init(|| {
        let text = read_attribute("/proc/self/timens_offsets").unwrap_or_default();
        let mut numbers = text
            .split_whitespace()
            .skip(1)
            .map(|word| word.parse().unwrap_or(0i64));
        numbers.next().unwrap_or(0) * 1_000_000_000 + numbers.next().unwrap_or(0)
    });
    let now = nix::time::ClockId::CLOCK_MONOTONIC.now();
    let now = std::time::Duration::from(now.expect("every Linux has this clock"));
    (now.as_nanos() as u64).wrapping_add_signed(-offset)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_kernels_whose_ublk_oopses_are_named() {
        let broken = ["6.18.4", "6.18.5-arch1-1", "6.17.0-1015-azure"];
        let sound = ["6.18.6", "6.18.45", "6.17.0-8-generic", "6.8.0-1052-azure"];
        assert!(broken.into_iter().all(super::ublk_oopses));
        assert!(!sound.into_iter().any(super::ublk_oopses));
    }
}
