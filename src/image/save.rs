//! A sparse image that takes its name only once it is whole.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{AT_FDCWD, AtFlags};
use tempfile::TempPath;

use super::runs::for_each_run;

const DRAFT_PREFIX: &str = ".tcmu-mem-save.";

pub struct Draft {
    file: File,
    /// None where the filesystem can keep a file without a name, of which a kill leaves nothing.
    temporary: Option<TempPath>,
    path: PathBuf,
}

fn folder_of(path: &Path) -> &Path {
    path.parent()
        .expect("an absolute path that is not a folder")
}

impl Draft {
    pub fn new(path: &Path) -> Result<Draft> {
        ensure!(
            path != Path::new("-"),
            "an image is saved to a file, not to standard output; give a path"
        );
        // Through a link it is the file that is replaced.
        let path = fs::canonicalize(path)
            .or_else(|_| std::path::absolute(path))
            .context("give the image's path")?;
        let earlier = fs::metadata(&path).ok();
        ensure!(
            earlier.as_ref().is_none_or(fs::Metadata::is_file),
            "{path:?} is not a regular file; give the path of an image"
        );
        let create = || -> std::io::Result<_> {
            let (file, temporary) = match File::options()
                .write(true)
                .custom_flags(libc::O_TMPFILE)
                .open(folder_of(&path))
            {
                Ok(file) => (file, None),
                Err(_) => {
                    let named = tempfile::Builder::new()
                        .prefix(DRAFT_PREFIX)
                        .permissions(fs::Permissions::from_mode(0o666))
                        .tempfile_in(folder_of(&path))?;
                    let (file, temporary) = named.into_parts();
                    (file, Some(temporary))
                }
            };
            if let Some(earlier) = &earlier {
                // Not every filesystem has owners.
                let _ = std::os::unix::fs::fchown(&file, Some(earlier.uid()), Some(earlier.gid()));
                file.set_permissions(earlier.permissions())?;
            }
            Ok((file, temporary))
        };
        let (file, temporary) = create().map_err(|error| {
            anyhow::anyhow!(
                "cannot make a file in {:?}: {}",
                folder_of(&path),
                error.kind()
            )
        })?;
        Ok(Draft {
            file,
            temporary,
            path,
        })
    }

    fn failure(&self) -> String {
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
