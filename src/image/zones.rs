//! The file beside a zoned disk's image that has its write pointers.

use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::draft::Draft;
use crate::api::SavedZones;

const FORMAT: u32 = 1;
/// More than the most zones take.
const MAX_LEN: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Saved {
    tcmu_mem_zones: u32,
    zones: SavedZones,
}

/// `image` has no link in it.
fn beside(image: &Path) -> PathBuf {
    let mut path = image.as_os_str().to_owned();
    path.push(".zones");
    path.into()
}

/// The error is a warning.
pub fn read(image: &Path) -> Result<Option<SavedZones>, String> {
    let Some(path) = image
        .canonicalize()
        .ok()
        .map(|image| beside(&image))
        .filter(|path| path.is_file())
    else {
        return Ok(None);
    };
    let parse = || -> io::Result<Saved> {
        Ok(serde_json::from_reader(BufReader::new(
            std::fs::File::open(&path)?.take(MAX_LEN),
        ))?)
    };
    match parse() {
        Ok(Saved {
            tcmu_mem_zones: FORMAT,
            zones,
        }) => Ok(Some(zones)),
        Ok(_) => Err(format!(
            "{path:?} is from a later release, so its write pointers are not used"
        )),
        Err(error) => Err(format!(
            "{path:?} cannot be read as write pointers ({error}), so it is not used"
        )),
    }
}

/// Gives the image its name. No kill leaves it beside the pointers of another.
pub fn commit_with(image: Draft, zones: Option<SavedZones>) -> Result<()> {
    let path = beside(image.path());
    let draft = |zones| -> Result<Draft> {
        let draft = Draft::new(&path)?;
        draft.write(
            0,
            &serde_json::to_vec(&Saved {
                tcmu_mem_zones: FORMAT,
                zones,
            })?,
        )?;
        Ok(draft)
    };
    let pointers = zones.map(draft).transpose()?;
    let earlier = read(image.path()).ok().flatten().map(draft).transpose()?;
    if earlier.is_some() {
        // So that the earlier image is without its pointers only for a moment.
        image.file.sync_all().with_context(|| image.failure())?;
        std::fs::remove_file(&path).with_context(|| image.failure())?;
    }
    // The earlier image stays if this fails, and gets its pointers back.
    image
        .commit()
        .inspect_err(|_| drop(earlier.map(Draft::commit)))?;
    pointers.map_or(Ok(()), Draft::commit)
}
