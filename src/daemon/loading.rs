//! Filling a disk from the `from=` image of its cfgstring.

use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use indicatif::ProgressBar;

use super::events::spawn;
use crate::api::require;
use crate::engine::Disk;
use crate::image::Image;

/// Opening a pipe could wait for ever.
pub fn open_image(path: &Path) -> Result<Image> {
    let kind = std::fs::metadata(path)
        .with_context(|| format!("cannot open the image {path:?}"))?
        .file_type();
    require!(
        !kind.is_fifo(),
        Invalid,
        "the image {path:?} is a pipe; use 'tcmu-mem create --from'"
    );
    Image::open(path, ProgressBar::hidden())
}

fn load(disk: &Disk) -> Result<()> {
    let path = disk.config().options.from.context("it has no image")?;
    disk.discard_all()?;
    let len = open_image(&path)?.read(|offset, bytes| Ok(disk.load(offset, bytes)?))?;
    Ok(disk.finish_loading(len)?)
}

/// The disk answers "becoming ready" meanwhile.
pub fn load_in_background(disk: Arc<Disk>) -> Result<()> {
    spawn("load", move || match load(&disk) {
        Ok(()) => log::info!("{}: its image is loaded", disk.name()),
        Err(error) => {
            log::error!("{}: not ready: {error:#}", disk.name());
            let _ = disk.fail(format!(
                "{error:#}; then delete the disk and create it again"
            ));
        }
    })
}
