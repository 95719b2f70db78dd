//! The kernel's tables of mounts and of swap devices.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use procfs_core::process::MountInfo;

pub struct Mount {
    /// `MAJOR:MINOR`. btrfs gives its mounts numbers of their own.
    pub number: String,
    pub root: PathBuf,
    pub point: PathBuf,
    pub kind: String,
    pub source: PathBuf,
}

/// The kernel writes white space and backslashes as three octal digits. The parser wants text, so every
/// byte that is not ASCII is written so too.
fn as_text(table: &[u8]) -> String {
    let mut text = String::with_capacity(table.len());
    for &byte in table {
        match byte {
            b'\n' | b' '..=b'~' | b'\t' => text.push(byte.into()),
            _ => text += &format!("\\{byte:03o}"),
        }
    }
    text
}

fn unescape(field: &str) -> PathBuf {
    let mut pieces = field.as_bytes().split(|&byte| byte == b'\\');
    let mut bytes = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at(piece.len().min(3));
        bytes.push(digits.iter().fold(0u8, |value, digit| {
            value.wrapping_mul(8).wrapping_add(digit & 7)
        }));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

/// In the order of mounting.
pub fn mounts(mountinfo: &[u8]) -> Vec<Mount> {
    let mount = |info: MountInfo| Mount {
        number: info.majmin,
        root: unescape(&info.root),
        point: unescape(&info.mount_point.to_string_lossy()),
        kind: info.fs_type,
        source: unescape(&info.mount_source.unwrap_or_default()),
    };
    as_text(mountinfo)
        .lines()
        .filter_map(|line| MountInfo::from_line(line).ok())
        .map(mount)
        .collect()
}

pub fn swaps() -> Vec<PathBuf> {
    let text = as_text(&std::fs::read("/proc/swaps").unwrap_or_default());
    text.lines()
        .skip(1)
        .filter_map(|line| line.split_whitespace().next())
        .map(unescape)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_may_hold_any_bytes() {
        let found = mounts(
            b"36 35 8:1 / /mnt/a\\040b\\134040\xFF\xC2\xA0 rw shared:1 - ext4 /dev/sda1 rw\n",
        );
        assert_eq!(
            found[0].point.as_os_str().as_encoded_bytes(),
            b"/mnt/a b\\040\xFF\xC2\xA0"
        );
        assert_eq!(
            (&*found[0].number, found[0].source.to_str()),
            ("8:1", Some("/dev/sda1"))
        );
    }
}
