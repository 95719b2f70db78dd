//! A loopback network, IPC and temporary folders of one's own, for as long as a server or a check runs.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, setns, unshare};

use super::spec::CrashSpec;
use super::sys;
use crate::host::{entries, file_name};

const COVERED: [&str; 3] = ["/tmp", "/run", "/dev/shm"];

/// Dropping it brings this process back.
pub struct Isolation {
    namespaces: [File; 2],
    covered: Vec<PathBuf>,
}

impl Isolation {
    /// This process has a mount namespace of its own.
    pub fn enter(spec: &CrashSpec) -> Result<Isolation> {
        Isolation::make(spec).context("cannot isolate a command")
    }

    fn make(spec: &CrashSpec) -> Result<Isolation> {
        let mut isolation = Isolation {
            namespaces: [
                File::open("/proc/self/ns/net")?,
                File::open("/proc/self/ns/ipc")?,
            ],
            covered: Vec::new(),
        };
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWIPC)?;
        sys::bring_loopback_up()?;

        let covered: Vec<_> = COVERED.iter().flat_map(fs::canonicalize).collect();
        let program = spec.client.program.parent().map(Path::to_owned);
        let needed = [
            std::env::current_dir().ok(),
            program,
            Some(spec.client.instance.folder().into()),
            Some(spec.scratch.clone()),
        ];
        let is_hidden = |path: &PathBuf| {
            covered
                .iter()
                .any(|top| path.starts_with(top) && path != top)
        };
        let open = |path: PathBuf| {
            let mut options = File::options();
            Some((
                options
                    .read(true)
                    .custom_flags(libc::O_PATH)
                    .open(&path)
                    .ok()?,
                path,
            ))
        };
        let mut kept: Vec<_> = needed
            .into_iter()
            .flatten()
            .flat_map(fs::canonicalize)
            .filter(is_hidden)
            .filter_map(open)
            .collect();
        kept.sort_by(|one, other| one.1.cmp(&other.1));
        kept.dedup_by(|inner, outer| inner.1.starts_with(&outer.1));
        // A packaged server expects its folder in /run.
        let with_metadata = |path: PathBuf| Some((fs::symlink_metadata(&path).ok()?, path));
        let folders = entries("/run").into_iter().filter_map(with_metadata);
        let folders: Vec<_> = folders.filter(|(folder, _)| folder.is_dir()).collect();

        // Once covered, this copy of another disk's folder could not be taken away, and would hold up its power cycle.
        for (_, path) in &folders {
            if file_name(path).starts_with("tcmu-mem-")
                && !kept.iter().any(|(_, needed)| needed.starts_with(path))
            {
                let _ = umount2(path, MntFlags::MNT_DETACH);
            }
        }
        for top in covered {
            let mode = format!("mode={:o}", fs::metadata(&top)?.mode() & 0o7777);
            mount(
                Some("tmpfs"),
                &top,
                Some("tmpfs"),
                MsFlags::MS_NOSUID,
                Some(&*mode),
            )?;
            isolation.covered.push(top);
        }
        for (folder, path) in folders {
            fs::create_dir_all(&path)?;
            chown(&path, Some(folder.uid()), Some(folder.gid()))?;
            fs::set_permissions(&path, folder.permissions())?;
        }
        for (folder, path) in kept {
            fs::create_dir_all(&path)?;
            let source = format!("/proc/self/fd/{}", folder.as_raw_fd());
            mount(
                Some(&*source),
                &path,
                None::<&str>,
                MsFlags::MS_BIND | MsFlags::MS_REC,
                None::<&str>,
            )?;
        }
        Ok(isolation)
    }
}

impl Drop for Isolation {
    fn drop(&mut self) {
        for top in self.covered.iter().rev() {
            let _ = umount2(top, MntFlags::MNT_DETACH);
        }
        for namespace in &self.namespaces {
            let _ = setns(namespace, CloneFlags::empty());
        }
    }
}
