//! The file that makes a disk exist. It is replaced by rename, so it is always whole.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::pool::unknown_format;
use super::snapshot::Snapshot;
use super::tree::ROOT_LEVEL;
use super::volume::{Root, Volume};
use super::{FORMAT, HOLE, MAX_SIZE, Page, journal, lock, step};

const EXTENSION: &str = "json";
const DRAFT_EXTENSION: &str = "new";
/// Format 1 with `requires`. The first release reads format 1 alone, and overlooks unknown fields there.
const FORMAT_WITH_FEATURES: u32 = 2;

/// Whatever describes a disk beside its volume.
pub trait Description: Serialize + DeserializeOwned {
    /// Whether this release has the feature.
    fn knows(_feature: &str) -> bool {
        false
    }

    /// Those that a release must know to serve this disk.
    fn requires(&self) -> Vec<&'static str> {
        Vec::new()
    }

    /// Says what is wrong with one that has been read.
    fn check(&self) -> Result<(), String> {
        Ok(())
    }
}

#[cfg(test)]
impl Description for () {}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest<Disk> {
    format: u32,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    requires: Vec<String>,
    pub anchor: Page,
    pub snapshots: Vec<Snapshot>,
    pub disk: Disk,
}

pub fn path(folder: &Path, id: &str) -> PathBuf {
    folder.join(format!("{id}.{EXTENSION}"))
}

/// The ids of the disks in a pool's folder.
pub fn ids(folder: &Path) -> io::Result<Vec<String>> {
    let mut ids = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path
            .extension()
            .is_some_and(|extension| extension == EXTENSION)
        {
            ids.extend(
                path.file_stem()
                    .map(|stem| stem.to_string_lossy().into_owned()),
            );
        }
    }
    ids.sort();
    Ok(ids)
}

/// Removes what a kill leaves: a draft that was not renamed, and the journal of a manifest that is gone.
pub fn remove_drafts(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let has = |extension: &str| path.extension() == Some(extension.as_ref());
        if has(DRAFT_EXTENSION)
            || has(journal::EXTENSION) && !path.with_extension(EXTENSION).exists()
        {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

pub fn read<Disk: Description>(path: &Path) -> io::Result<Manifest<Disk>> {
    let damaged = |error: String| io::Error::other(format!("a manifest is damaged ({error})"));
    let value: Value =
        serde_json::from_slice(&fs::read(path)?).map_err(|error| damaged(error.to_string()))?;
    let is_known = |version: &u64| {
        [FORMAT, FORMAT_WITH_FEATURES]
            .map(u64::from)
            .contains(version)
    };
    if let Some(version) = value["format"]
        .as_u64()
        .filter(|version| !is_known(version))
    {
        return Err(unknown_format(version));
    }
    let mut required = value["requires"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str);
    if let Some(feature) = required.find(|feature| !Disk::knows(feature)) {
        return Err(io::Error::other(format!(
            "it requires the feature {feature:?}, which this release does not have"
        )));
    }
    let manifest: Manifest<Disk> =
        serde_json::from_value(value).map_err(|error| damaged(error.to_string()))?;
    if let Some(snapshot) = manifest
        .snapshots
        .iter()
        .find(|snapshot| snapshot.size > MAX_SIZE)
    {
        return Err(damaged(format!(
            "no snapshot has a size of {}",
            snapshot.size
        )));
    }
    manifest.disk.check().map_err(damaged).map(|()| manifest)
}

/// Removes a manifest, and its pool if `is_last` says so afterwards. It fails only if the disk is still there.
pub fn remove(path: &Path, is_last: impl FnOnce(&Path) -> bool) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => step(),
    }
    // The next start removes whatever stays.
    let folder = path.parent().expect("a manifest is in a folder");
    let _ = match is_last(folder) {
        true => fs::remove_dir_all(folder),
        false => fs::remove_file(journal::path(path)),
    };
    Ok(())
}

impl Volume {
    pub fn is_on_file(&self) -> bool {
        self.manifest.is_some()
    }

    pub fn manifest_exists(&self) -> bool {
        self.manifest.as_deref().is_some_and(Path::exists)
    }

    /// Records the volume, with whatever else describes its disk.
    pub fn save(&mut self, disk: &impl Description) -> io::Result<()> {
        let Some(path) = &self.manifest else {
            return Ok(());
        };
        let requires: Vec<_> = disk.requires().into_iter().map(str::to_owned).collect();
        let manifest = Manifest {
            format: if requires.is_empty() {
                FORMAT
            } else {
                FORMAT_WITH_FEATURES
            },
            requires,
            anchor: self.anchor,
            snapshots: self.snapshots.clone(),
            disk,
        };
        let draft = path.with_extension(DRAFT_EXTENSION);
        fs::write(&draft, serde_json::to_vec(&manifest)?)?;
        step();
        fs::rename(&draft, path)?;
        step();
        self.clear_journal();
        Ok(())
    }

    /// Frees the volume and its snapshots. What is left reads as zeros and must not be served.
    pub fn erase(&mut self) -> io::Result<()> {
        if let Some(path) = &self.manifest {
            let mut members = lock(&self.pool.members);
            remove(path, |_| *members == 1)?;
            *members -= 1;
        }
        self.manifest = None;
        let snapshots = std::mem::take(&mut self.snapshots);
        let mut editor = self.editor();
        for root in [Root::Live, Root::Flushed, Root::LogBase, Root::Log] {
            editor.replace(self.slot(root), HOLE, ROOT_LEVEL);
        }
        snapshots
            .iter()
            .for_each(|snapshot| editor.allocator.release(snapshot.root, ROOT_LEVEL));
        editor.allocator.trim();
        drop(editor);
        self.pages = 0;
        Ok(())
    }
}

impl Drop for Volume {
    /// A volume on file keeps its pages. An erased one has only its anchor left to give back.
    fn drop(&mut self) {
        if self.manifest.is_none() {
            let mut allocator = self.pool.allocator();
            allocator.release(self.anchor, 0);
            allocator.trim();
        }
    }
}
