//! Which calls have left their effect in a recovered state, found by looking at its files; and making the lost
//! ones again, to learn which of them a pass needs.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, lchown};
use std::path::PathBuf;

use rangemap::RangeSet;
use serde::Serialize;

use super::calls::{Action, Call, Created, FileId};
use super::files::{Listed, Listing, MountPoints, PAGE, open_quietly};

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fate {
    /// Or a later call that has replaced its effect is.
    OnDisk,
    Lost,
    Torn,
    /// The files cannot tell.
    Unknown,
}

impl Fate {
    pub fn is_missing(self) -> bool {
        matches!(self, Fate::Lost | Fate::Torn)
    }
}

/// What the calls after the one at hand have shown.
#[derive(Default)]
struct Later {
    /// The bytes of each file that they have written or cut off.
    replaced: RangeSet<u64>,
    has_changed_bytes: bool,
    has_changed_name: bool,
    is_removed: bool,
}

/// `gaps` are the parts that nothing has written over since.
fn fate_of_write(
    file: &Listed,
    gaps: &[Range<u64>],
    write: Range<u64>,
    old_size: u64,
    bytes: Option<&[u8]>,
) -> Fate {
    let size = file.metadata.len();
    let (Some(bytes), Ok(opened)) = (bytes, open_quietly(&file.path)) else {
        return match gaps.first() {
            None => Fate::OnDisk,
            Some(gap) if size <= gap.start => Fate::Lost,
            Some(_) if size < write.end => Fate::Torn,
            Some(_) => Fate::Unknown,
        };
    };
    let (mut has_some, mut lacks_some) = (false, false);
    for gap in gaps {
        let mut start = gap.start;
        while start < gap.end {
            let end = gap.end.min((start + 1).next_multiple_of(PAGE));
            let written = &bytes[(start - write.start) as usize..(end - write.start) as usize];
            let mut found = vec![0; written.len()];
            let is_there = opened.read_exact_at(&mut found, start).is_ok() && found == written;
            has_some |= is_there && written.iter().any(|&byte| byte != 0);
            lacks_some |= !is_there;
            start = end;
        }
    }
    let has_grown = write.end > old_size && size > write.start.max(old_size);
    match (lacks_some, has_some || has_grown) {
        (false, _) => Fate::OnDisk,
        (true, true) => Fate::Torn,
        (true, false) => Fate::Lost,
    }
}

/// For each call that was made before the crash. None for one that changes nothing that can be looked for.
pub fn fates(calls: &[Call], listing: &Listing) -> Vec<Option<Fate>> {
    let by_id: HashMap<FileId, &Listed> = listing.values().map(|file| (file.id, file)).collect();
    let is_at = |name: &str, id| listing.get(name).is_some_and(|file| file.id == id);
    // A file that was made and removed with no sync in between looks the same whether both were lost or neither.
    let (mut fleeting, mut unsynced, mut mapped) = (HashSet::new(), HashSet::new(), HashSet::new());
    for call in calls {
        match call.action {
            Action::Create(_) => drop(unsynced.insert(call.file)),
            Action::Remove if unsynced.contains(&call.file) => drop(fleeting.insert(call.file)),
            Action::Map { .. } => drop(mapped.insert(call.file)),
            _ if call.is_sync() => unsynced.clear(),
            _ => {}
        }
    }
    let mut all_later = HashMap::<FileId, Later>::new();
    let mut fate_of = |call: &Call| {
        if call.errno.is_some() {
            return None;
        }
        if let Action::Rename {
            replaced: Some(replaced),
            ..
        } = call.action
        {
            all_later.entry(replaced).or_default().is_removed = true;
        }
        let (later, file) = (
            all_later.entry(call.file).or_default(),
            by_id.get(&call.file),
        );
        let reached = |is_there| if is_there { Fate::OnDisk } else { Fate::Lost };
        let fate = match (&call.action, file) {
            (Action::Remove, _) => {
                later.is_removed = true;
                match file.is_none() && fleeting.contains(&call.file) {
                    true => Fate::Unknown,
                    false => reached(!is_at(&call.path, call.file)),
                }
            }
            (
                Action::Create(_)
                | Action::Rename { .. }
                | Action::Truncate { .. }
                | Action::Write { .. },
                None,
            ) => {
                if later.is_removed {
                    Fate::Unknown
                } else {
                    Fate::Lost
                }
            }
            (Action::Create(Created::Link), _) => {
                reached(later.has_changed_name && !later.is_removed || is_at(&call.path, call.file))
            }
            (Action::Create(_), _) => Fate::OnDisk,
            (Action::Rename { to, .. }, _) => {
                reached(later.has_changed_name || is_at(to, call.file))
            }
            (&Action::Truncate { from, to }, Some(file)) => {
                let fate = reached(file.metadata.len() != from || later.has_changed_bytes);
                if fate == Fate::OnDisk && to < u64::MAX {
                    later.replaced.insert(to..u64::MAX);
                }
                fate
            }
            (
                &Action::Write {
                    offset,
                    length,
                    old_size,
                    ref bytes,
                    ..
                },
                Some(file),
            ) => {
                let write = offset..offset.checked_add(length).filter(|_| length > 0)?;
                let gaps: Vec<_> = later.replaced.gaps(&write).collect();
                let bytes = bytes
                    .as_deref()
                    .filter(|bytes| bytes.len() as u64 == length);
                let fate = fate_of_write(file, &gaps, write.clone(), old_size, bytes);
                if fate != Fate::Lost {
                    later.replaced.insert(write);
                }
                if fate.is_missing() && mapped.contains(&call.file) {
                    Fate::Unknown
                } else {
                    fate
                }
            }
            (Action::Allocate | Action::Map { .. }, _) => Fate::Unknown,
            _ => return None,
        };
        match call.changes_a_name() {
            true => later.has_changed_name |= fate == Fate::OnDisk,
            false => later.has_changed_bytes |= matches!(fate, Fate::OnDisk | Fate::Torn),
        }
        Some(fate)
    };
    let mut fates: Vec<_> = calls.iter().rev().map(&mut fate_of).collect();
    fates.reverse();
    fates
}

/// Makes these calls again, in order, on what is mounted. None if one cannot be made there.
pub fn redo(calls: &[&Call], points: &MountPoints) -> Option<()> {
    let listing = points.list().into_values();
    let mut paths: HashMap<FileId, PathBuf> = listing.map(|file| (file.id, file.path)).collect();
    let open = |path: &PathBuf| {
        fs::symlink_metadata(path)
            .ok()
            .filter(fs::Metadata::is_file)?;
        File::options()
            .write(true)
            .custom_flags(libc::O_NOFOLLOW)
            .open(path)
            .ok()
    };
    for call in calls {
        match &call.action {
            Action::Create(kind) => {
                let path = points.path_of(&call.path)?;
                match kind {
                    Created::File => File::create_new(&path).map(drop).ok()?,
                    Created::Folder => fs::create_dir(&path).ok()?,
                    Created::Link => fs::hard_link(paths.get(&call.file)?, &path).ok()?,
                    Created::Other => return None,
                }
                let folder = fs::metadata(path.parent()?).ok()?;
                let _ = lchown(&path, Some(folder.uid()), Some(folder.gid()));
                paths.insert(call.file, path);
            }
            Action::Rename { to, .. } => {
                let (from, to) = (paths.get(&call.file)?.clone(), points.path_of(to)?);
                fs::rename(&from, &to).ok()?;
                paths.retain(|_, path| *path != to);
                for path in paths.values_mut() {
                    if let Ok(rest) = path.strip_prefix(&from) {
                        *path = to.iter().chain(rest).collect();
                    }
                }
            }
            Action::Remove => {
                let path = points.path_of(&call.path)?;
                fs::remove_file(&path)
                    .or_else(|_| fs::remove_dir(&path))
                    .ok()?;
                paths.retain(|_, other| *other != path);
            }
            Action::Truncate { to, .. } => open(paths.get(&call.file)?)?.set_len(*to).ok()?,
            Action::Write { offset, bytes, .. } => open(paths.get(&call.file)?)?
                .write_all_at(bytes.as_ref()?, *offset)
                .ok()?,
            _ => {}
        }
    }
    Some(())
}
