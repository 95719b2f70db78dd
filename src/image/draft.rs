//! A sparse file that takes its name only once it is whole.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::fcntl::{AT_FDCWD, AtFlags};
use tempfile::TempPath;

use super::runs::for_each_run;
use crate::api::{Error, require};

const DRAFT_PREFIX: &str = ".tcmu-mem-save.";

pub struct Draft {
    pub file: File,
    /// None where the filesystem can keep a file without a name, of which a kill leaves nothing.
    temporary: Option<TempPath>,
    path: PathBuf,
    /// Of the file that it replaces.
    earlier: Option<fs::Metadata>,
}

fn folder_of(path: &Path) -> &Path {
    path.parent()
        .expect("an absolute path that is not a folder")
}

impl Draft {
    pub fn new(path: &Path) -> Result<Draft> {
        // Through a link it is the file that is replaced.
        let path = fs::canonicalize(path)
            .or_else(|_| std::path::absolute(path))
            .context("give the image's path")?;
        let earlier = fs::metadata(&path).ok();
        require!(
            earlier.as_ref().is_none_or(fs::Metadata::is_file),
            Invalid,
            "{path:?} is not a regular file; give the path of an image, or - and redirect the output"
        );
        // Until it is whole it must be ours to open again, and no one else's to read.
        let mode = if earlier.is_some() { 0o600 } else { 0o666 };
        let create = || -> std::io::Result<_> {
            let mut options = File::options();
            options.read(true).write(true).mode(mode);
            if let Ok(file) = options.custom_flags(libc::O_TMPFILE).open(folder_of(&path)) {
                return Ok((file, None));
            }
            let named = tempfile::Builder::new()
                .prefix(DRAFT_PREFIX)
                .permissions(fs::Permissions::from_mode(mode))
                .tempfile_in(folder_of(&path))?;
            let (file, temporary) = named.into_parts();
            Ok((file, Some(temporary)))
        };
        let (file, temporary) = create().map_err(|error| Error {
            message: format!(
                "cannot make a file in {:?}: {}",
                folder_of(&path),
                error.kind()
            ),
            ..Error::of_file(&error)
        })?;
        Ok(Draft {
            file,
            temporary,
            path,
            earlier,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn folder(&self) -> &Path {
        folder_of(&self.path)
    }

    pub fn failure(&self) -> String {
        format!("cannot save {:?}, which is left as it was", self.path)
    }

    pub fn set_len(&self, len: u64) -> Result<()> {
        self.file.set_len(len).with_context(|| self.failure())
    }

    /// Pages of zeros stay holes. `offset` is on a page boundary.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        for_each_run(offset, bytes, |offset, run| {
            self.file
                .write_all_at(run, offset)
                .with_context(|| self.failure())
        })
    }

    pub fn commit(mut self) -> Result<()> {
        let mut commit = || -> std::io::Result<()> {
            if let Some(earlier) = &self.earlier {
                // Not every filesystem has owners.
                let _ = fchown(&self.file, Some(earlier.uid()), Some(earlier.gid()));
                self.file.set_permissions(earlier.permissions())?;
            }
            self.file.sync_all()?;
            let unnamed = format!("/proc/self/fd/{}", self.file.as_raw_fd());
            let name = |path: &Path| {
                Ok(nix::unistd::linkat(
                    AT_FDCWD,
                    unnamed.as_str(),
                    AT_FDCWD,
                    path,
                    AtFlags::AT_SYMLINK_FOLLOW,
                )?)
            };
            let temporary = match self.temporary.take() {
                Some(temporary) => temporary,
                None => tempfile::Builder::new()
                    .prefix(DRAFT_PREFIX)
                    .make_in(folder_of(&self.path), name)?
                    .into_temp_path(),
            };
            Ok(temporary.persist(&self.path)?)
        };
        commit().with_context(|| self.failure())?;
        // The image is whole either way; this only hurries its name to the medium.
        let _ = File::open(folder_of(&self.path)).and_then(|folder| folder.sync_all());
        Ok(())
    }
}
