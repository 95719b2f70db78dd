//! Reading the files of a zip.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::path::PathBuf;

use anyhow::{Context, Result};
use zip::ZipArchive;
use zip::result::ZipError;

use super::archive::Chooser;
use super::decode::{Explained, damaged};
use crate::api::{Error, error};

/// A zip has its index at its end, so one that cannot seek passes through a file without a name.
pub fn spool(mut bytes: impl Read) -> Result<File> {
    let mut file =
        tempfile::tempfile().context("cannot make a temporary file for a zip; set TMPDIR")?;
    io::copy(&mut bytes, &mut file).context("cannot keep a zip in a temporary file")?;
    Ok(file)
}

pub fn load(file: impl Read + Seek, mut chooser: Chooser) -> Result<u64> {
    let name = chooser.name;
    let word = |error: ZipError| -> Error {
        match error {
            ZipError::Io(_) | ZipError::InvalidArchive(_) => {
                damaged(name, format_args!("zip: {error}"))
            }
            _ => error!(
                Unsupported,
                "tcmu-mem cannot read {name} ({error}); unpack it with '7z x', and load the image"
            ),
        }
    };
    let mut archive = ZipArchive::new(BufReader::with_capacity(1 << 18, file)).map_err(word)?;
    for index in 0..archive.len() {
        let listed = archive.by_index_raw(index).map_err(word)?;
        let (path, is_file) = (
            PathBuf::from(&*listed.name().map_err(word)?),
            listed.is_file(),
        );
        drop(listed);
        if is_file && chooser.looks_at(&path) {
            let member = archive.by_index(index).map_err(word)?;
            let unreadable = |error: &io::Error| damaged(name, format_args!("zip: {error}"));
            chooser.offer(path, member.size(), Explained(member, unreadable))?;
        }
    }
    chooser.finish()
}
