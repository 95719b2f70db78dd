//! The files under the mount points: their names, their digests, and how two states of them differ.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File, Metadata};
use std::hash::{Hash, Hasher};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};
use twox_hash::XxHash3_64;

use super::calls::{FileId, count};
use crate::host::files_under;

pub const PAGE: u64 = 4096;
/// A difference quotes a file up to this size.
const MOST_QUOTED: u64 = 40;
const IN_A_PASS: &str = "in the nearest passing state";

/// One for each disk, and none for raw disks.
#[derive(Clone, Default)]
pub struct MountPoints(pub Vec<PathBuf>);

/// By their names.
pub type Listing = BTreeMap<String, Listed>;
/// The digest of each file that is not a folder.
pub type Digests = BTreeMap<String, u64>;

pub type Stamps = HashMap<String, (FileId, u64, i64, i64)>;

pub struct Listed {
    pub path: PathBuf,
    pub id: FileId,
    pub metadata: Metadata,
}

/// Enough of a file to say how another differs.
#[derive(PartialEq)]
pub struct Summary {
    size: u64,
    /// The digests of those that are not all zeros. None if it cannot be read.
    pages: Option<BTreeMap<u64, u64>>,
    /// A short file's bytes, or a link's target.
    quoted: Option<Vec<u8>>,
    is_folder: bool,
    mode: u32,
}

impl MountPoints {
    /// Under which of them a path is, and its name: `a/b`, or with several disks `2:a/b`.
    pub fn name_of(&self, path: &Path) -> Option<(usize, String)> {
        let mut all = self.0.iter().enumerate();
        let (index, rest) =
            all.find_map(|(index, point)| Some((index, path.strip_prefix(point).ok()?)))?;
        let mut name = match self.0.len() {
            1 => String::new(),
            _ => format!("{}:", index + 1),
        };
        for chunk in rest.as_os_str().as_bytes().utf8_chunks() {
            name += chunk.valid();
            name += &chunk.invalid().escape_ascii().to_string();
        }
        if rest.as_os_str().is_empty() {
            name.push('.');
        }
        Some((index, name))
    }

    /// None if a link leads out of the mount points, since a recording may come from anywhere.
    pub fn path_of(&self, name: &str) -> Option<PathBuf> {
        let (point, rest) = match &self.0[..] {
            [only] => (only, name),
            all => {
                let (number, rest) = name.split_once(':')?;
                (
                    all.get(number.parse::<usize>().ok()?.checked_sub(1)?)?,
                    rest,
                )
            }
        };
        let path = point.join(rest);
        let folder = path.parent()?.canonicalize().ok()?;
        folder
            .starts_with(point)
            .then_some(folder.join(path.file_name()?))
    }

    pub fn list(&self) -> Listing {
        let all = self.0.iter().flat_map(|point| files_under(point));
        all.filter_map(|(path, metadata)| {
            let (folder, name) = self.name_of(&path)?;
            let id = FileId::of(folder, &metadata);
            Some((name, Listed { path, id, metadata }))
        })
        .collect()
    }
}

/// Without a trace in the file's times.
pub fn open_quietly(path: &Path) -> io::Result<File> {
    let flags = libc::O_NOATIME | libc::O_NOFOLLOW | libc::O_NONBLOCK;
    File::options().read(true).custom_flags(flags).open(path)
}

impl Listed {
    /// Any change to a file or a folder shows in this.
    pub fn stamp(&self) -> (FileId, u64, i64, i64) {
        let file = &self.metadata;
        (self.id, file.len(), file.ctime(), file.ctime_nsec())
    }

    /// Visits the pages that are not all zeros, so that holes cost nothing and make no difference.
    fn read_pages(&self, mut visit: impl FnMut(u64, &[u8])) -> io::Result<()> {
        let size = self.metadata.len();
        if self.metadata.is_symlink() {
            visit(u64::MAX, fs::read_link(&self.path)?.as_os_str().as_bytes());
        }
        if !self.metadata.is_file() || size == 0 {
            return Ok(());
        }
        let file = open_quietly(&self.path)?;
        let (mut buffer, mut offset) = (vec![0; size.min(64 * PAGE) as usize], 0);
        while offset < size {
            let len = buffer.len().min((size - offset) as usize);
            file.read_exact_at(&mut buffer[..len], offset)?;
            for (page, bytes) in (offset / PAGE..).zip(buffer[..len].chunks(PAGE as usize)) {
                if bytes != &[0; PAGE as usize][..bytes.len()] {
                    visit(page, bytes);
                }
            }
            offset += len as u64;
            if offset < size {
                offset = match lseek(&file, offset as i64, Whence::SeekData) {
                    Ok(data) => data as u64 / PAGE * PAGE,
                    Err(Errno::ENXIO) => size,
                    Err(_) => offset,
                };
            }
        }
        Ok(())
    }

    fn digest(&self) -> u64 {
        let mut hash = XxHash3_64::new();
        let read =
            self.read_pages(|page, bytes| (page, XxHash3_64::oneshot(bytes)).hash(&mut hash));
        (self.metadata.len(), read.is_ok()).hash(&mut hash);
        hash.finish()
    }

    fn summary(&self) -> Summary {
        let (mut pages, file) = (BTreeMap::new(), &self.metadata);
        let read =
            self.read_pages(|page, bytes| pages.extend([(page, XxHash3_64::oneshot(bytes))]));
        let quoted = || {
            if file.is_symlink() {
                return Some(
                    fs::read_link(&self.path)
                        .ok()?
                        .as_os_str()
                        .as_bytes()
                        .to_vec(),
                );
            }
            let mut bytes = Vec::new();
            let is_short = file.is_file() && file.len() <= MOST_QUOTED;
            let mut short = is_short.then(|| open_quietly(&self.path))?.ok()?;
            short.read_to_end(&mut bytes).ok().map(|_| bytes)
        };
        Summary {
            size: if file.is_dir() { 0 } else { file.len() },
            pages: read.ok().map(|()| pages),
            quoted: quoted(),
            is_folder: file.is_dir(),
            mode: file.mode() & 0o7777,
        }
    }
}

pub fn stamps(listing: &Listing) -> Stamps {
    let all = listing.iter();
    all.map(|(name, file)| (name.clone(), file.stamp()))
        .collect()
}

/// Those that are named in `skipped` are not read.
pub fn digests(listing: &Listing, skipped: &HashSet<String>) -> Digests {
    let files = listing.iter().filter(|(_, file)| !file.metadata.is_dir());
    let digest = |name, file: &Listed| match skipped.contains(name) {
        true => file.metadata.len(),
        false => file.digest(),
    };
    files
        .map(|(name, file)| (name.clone(), digest(name, file)))
        .collect()
}

/// Equal for states with the same names, modes, owners and bytes.
pub fn fingerprint(listing: &Listing, digests: &Digests) -> u64 {
    let mut hash = XxHash3_64::new();
    for (name, Listed { metadata, .. }) in listing {
        (name, metadata.mode(), metadata.uid(), digests.get(name)).hash(&mut hash);
    }
    hash.finish()
}

pub fn summaries(listing: &Listing) -> BTreeMap<String, Summary> {
    let all = listing.iter();
    all.map(|(name, file)| (name.clone(), file.summary()))
        .collect()
}

impl Summary {
    fn describe(&self) -> String {
        match (&self.pages, &self.quoted) {
            _ if self.is_folder => "a folder".to_owned(),
            (None, _) => "unreadable".to_owned(),
            _ if self.size == 0 => "empty".to_owned(),
            (Some(pages), _) if pages.is_empty() => count(self.size, "zero byte"),
            (_, Some(bytes)) => format!("\"{}\"", bytes.escape_ascii()),
            _ => count(self.size, "byte"),
        }
    }

    fn contrast(&self, passing: &Summary) -> String {
        let (ours, theirs) = (self.describe(), passing.describe());
        let (Some(own), Some(other), true) = (&self.pages, &passing.pages, ours == theirs) else {
            return format!("is {ours}, and {theirs} {IN_A_PASS}");
        };
        let differs = |page: &&u64| own.get(page) != other.get(page);
        let pages: HashSet<_> = own.keys().chain(other.keys()).filter(differs).collect();
        match pages.iter().min() {
            None => format!(
                "has the mode {:o}, and {:o} {IN_A_PASS}",
                self.mode, passing.mode
            ),
            Some(first) => format!(
                "has other bytes than {IN_A_PASS}, in {} from byte {}",
                count(pages.len() as u64, "page"),
                first.saturating_mul(PAGE)
            ),
        }
    }
}

/// Each file that differs, and how.
pub fn differences(
    failing: &BTreeMap<String, Summary>,
    passing: &BTreeMap<String, Summary>,
) -> Vec<(String, String)> {
    let changed = passing.iter().filter_map(|(name, theirs)| {
        let how = match failing.get(name) {
            None => format!("is missing, and {} {IN_A_PASS}", theirs.describe()),
            Some(ours) if ours == theirs => return None,
            Some(ours) => ours.contrast(theirs),
        };
        Some((name.clone(), how))
    });
    let extra = failing
        .iter()
        .filter(|(name, _)| !passing.contains_key(*name));
    let extra = extra.map(|(name, ours)| {
        (
            name.clone(),
            format!("is {}, and missing {IN_A_PASS}", ours.describe()),
        )
    });
    changed.chain(extra).collect()
}
