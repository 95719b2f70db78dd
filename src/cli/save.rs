//! `save`: the daemon sends one instant, and this process writes the file.

use std::io;
use std::path::Path;

use anyhow::Result;

use super::connect::client;
use super::output::{ReaderGone, progress_bar, warn};
use crate::api::{DiskOrSnapshot, Format};
use crate::image::Output;

pub fn save(what: DiskOrSnapshot, path: &Path, format: Option<Format>) -> Result<()> {
    let daemon = client()?.connect()?;
    let saved = Output::new(path, format)?.save(daemon, what, &progress_bar("saving"), warn);
    saved.map_err(|error| match error.downcast_ref().map(io::Error::kind) {
        Some(io::ErrorKind::BrokenPipe) => ReaderGone.into(),
        _ => error,
    })
}
