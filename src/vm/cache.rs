//! The user's cache of kernels. An entry appears whole, by rename, and never changes afterwards.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, access, geteuid};

use crate::api::refuse;

/// The entry of the distribution's kernel.
pub const STOCK: &str = if cfg!(target_arch = "x86_64") {
    "stock-x86_64"
} else {
    "stock-aarch64"
};

pub struct Cache(PathBuf);

fn folder_in(variable: &str) -> Option<PathBuf> {
    let folder = PathBuf::from(std::env::var_os(variable)?);
    folder.is_absolute().then_some(folder)
}

fn can_write(folder: &Path) -> bool {
    access(folder, AccessFlags::W_OK).is_ok()
}

/// Whoever could write there could choose our kernel.
fn is_ours_alone(folder: &Path) -> bool {
    let _ = DirBuilder::new().mode(0o700).create(folder);
    folder.symlink_metadata().is_ok_and(|found| {
        found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o022 == 0
    })
}

impl Cache {
    /// A user with no home, or with a read-only one, gets a folder among the temporary files.
    pub fn open() -> Result<Cache> {
        if let Some(chosen) = folder_in("XDG_CACHE_HOME") {
            let folder = chosen.join("tcmu-mem/vm");
            fs::create_dir_all(&folder).with_context(|| {
                format!("cannot make {folder:?}; set XDG_CACHE_HOME to a folder that you can write")
            })?;
            return Ok(Cache(folder));
        }
        let home = folder_in("HOME")
            .filter(|home| {
                home.metadata()
                    .is_ok_and(|home| home.uid() == geteuid().as_raw())
            })
            .map(|home| home.join(".cache/tcmu-mem/vm"))
            .filter(|folder| fs::create_dir_all(folder).is_ok())
            // A container's image may bring the kernel with it.
            .filter(|folder| can_write(folder) || folder.join(STOCK).exists());
        let temporary = || {
            ["/var/tmp".into(), std::env::temp_dir()]
                .into_iter()
                .map(|parent: PathBuf| parent.join(format!("tcmu-mem-vm-{}", geteuid())))
                .find(|folder| is_ours_alone(folder) && can_write(folder))
        };
        match home.or_else(temporary) {
            Some(folder) => Ok(Cache(std::path::absolute(folder)?)),
            None => refuse!(
                PermissionDenied,
                "there is nowhere to keep a kernel; set XDG_CACHE_HOME to a folder that you can write"
            ),
        }
    }

    /// The entry of that name. Of the jobs that lack it, one calls `fill` with an empty folder and the rest wait.
    pub fn entry(&self, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let entry = self.0.join(name);
        if entry.exists() {
            return Ok(entry);
        }
        let failed = || format!("cannot write to the cache {:?}", self.0);
        let lock = File::create(self.0.join(format!("{name}.lock"))).with_context(failed)?;
        lock.lock().with_context(failed)?;
        if !entry.exists() {
            // A job that was killed has left its own.
            let draft = self.0.join(format!("{name}.new"));
            let _ = fs::remove_dir_all(&draft);
            fs::create_dir(&draft).with_context(failed)?;
            fill(&draft).inspect_err(|_| drop(fs::remove_dir_all(&draft)))?;
            nix::unistd::syncfs(&lock).with_context(failed)?;
            fs::rename(&draft, &entry).with_context(failed)?;
        }
        Ok(entry)
    }

    /// True for the first job that asks, and for all if it cannot be noted.
    pub fn is_first_to(&self, deed: &str) -> bool {
        let file = self.0.join(deed);
        File::create_new(&file).is_ok() || !file.exists()
    }
}
