//! The small files and folders of sysfs, configfs and procfs.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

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
    paths.sort();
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

/// procfs writes a space, a tab, a newline or a backslash in a path as three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|&byte| byte == b'\\');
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

/// The fields of each line of a file such as `/proc/mounts`.
pub(super) fn table(text: &[u8]) -> Vec<Vec<PathBuf>> {
    let fields = |line: &[u8]| {
        line.split(u8::is_ascii_whitespace)
            .filter(|field| !field.is_empty())
            .map(unescape)
            .collect()
    };
    text.split(|&byte| byte == b'\n').map(fields).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mount_point_may_hold_spaces_and_backslashes() {
        assert_eq!(
            super::unescape(br"/mnt/a\040b\134040"),
            std::path::Path::new(r"/mnt/a b\040")
        );
    }
}
