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
use super::{FORMAT, HOLE, Page, step};

const EXTENSION: &str = "json";

#[derive(Serialize, Deserialize)]
pub struct Manifest<Disk> {
    format: u32,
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

pub fn read<Disk: DeserializeOwned>(path: &Path) -> io::Result<Manifest<Disk>> {
    let damaged = |error| io::Error::other(format!("a manifest is damaged ({error})"));
    let value: Value = serde_json::from_slice(&fs::read(path)?).map_err(damaged)?;
    match value["format"].as_u64() {
        Some(version) if version != u64::from(FORMAT) => Err(unknown_format(version)),
        _ => serde_json::from_value(value).map_err(damaged),
    }
}

/// Removes a manifest, and its pool if no other disk is in it.
pub fn remove(path: &Path) -> io::Result<()> {
    let gone = |result: io::Result<()>| {
        result.or_else(|error| {
            if error.kind() == io::ErrorKind::NotFound {
                Ok(())
            } else {
                Err(error)
            }
        })
    };
    gone(fs::remove_file(path))?;
    step();
    let folder = path.parent().expect("a manifest is in a folder");
    gone(ids(folder).and_then(|ids| {
        if ids.is_empty() {
            fs::remove_dir_all(folder)
        } else {
            Ok(())
        }
    }))
}

impl Volume {
    pub fn is_on_file(&self) -> bool {
        self.manifest.is_some()
    }

    /// Records the volume, with whatever else describes its disk.
    pub fn save(&self, disk: &impl Serialize) -> io::Result<()> {
        let Some(path) = &self.manifest else {
            return Ok(());
        };
        let manifest = Manifest {
            format: FORMAT,
            anchor: self.anchor,
            snapshots: self.snapshots.clone(),
            disk,
        };
        let draft = path.with_extension("new");
        fs::write(&draft, serde_json::to_vec(&manifest)?)?;
        step();
        fs::rename(&draft, path)?;
        step();
        Ok(())
    }

    /// Frees the volume and its snapshots. What is left reads as zeros and must not be served.
    pub fn erase(&mut self) -> io::Result<()> {
        if let Some(path) = &self.manifest {
            remove(path)?;
        }
        self.manifest = None;
        let snapshots = std::mem::take(&mut self.snapshots);
        let mut editor = self.editor();
        for root in [Root::Live, Root::Flushed] {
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
