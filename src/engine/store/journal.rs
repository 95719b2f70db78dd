//! Small changes to a manifest, appended to a file beside it, so that each costs only its own length.
//!
//! A kill can leave a journal that the manifest has absorbed already, so an entry must be harmless a second time.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use byteorder::{ByteOrder, LittleEndian};

use super::step;
use super::volume::Volume;

pub const EXTENSION: &str = "journal";
/// It divides a page, so no entry is written in part.
const ENTRY_LEN: usize = 32;

pub type JournalEntry = [u64; 4];

pub(super) fn path(manifest: &Path) -> PathBuf {
    manifest.with_extension(EXTENSION)
}

impl Volume {
    pub fn journal_len(&self) -> u64 {
        self.journal_len
    }

    pub fn append_to_journal(&mut self, entry: JournalEntry) -> io::Result<()> {
        let Some(manifest) = &self.manifest else {
            return Ok(());
        };
        let mut bytes = [0; ENTRY_LEN];
        LittleEndian::write_u64_into(&entry, &mut bytes);
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(path(manifest))?;
        file.write_all_at(&bytes, self.journal_len * ENTRY_LEN as u64)?;
        step();
        self.journal_len += 1;
        Ok(())
    }

    /// What an earlier daemon has appended.
    pub fn open_journal(&mut self) -> io::Result<Vec<JournalEntry>> {
        let bytes = match self.manifest.as_deref().map(path).map(fs::read) {
            Some(Err(error)) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            bytes => bytes.transpose()?.unwrap_or_default(),
        };
        let entry =
            |bytes: &[u8]| std::array::from_fn(|word| LittleEndian::read_u64(&bytes[8 * word..]));
        self.journal_len = (bytes.len() / ENTRY_LEN) as u64;
        Ok(bytes.chunks_exact(ENTRY_LEN).map(entry).collect())
    }

    /// For when the manifest has absorbed it.
    pub(super) fn clear_journal(&mut self) {
        if self.journal_len > 0
            && self
                .manifest
                .as_deref()
                .is_some_and(|manifest| fs::remove_file(path(manifest)).is_ok())
        {
            self.journal_len = 0;
        }
    }
}
