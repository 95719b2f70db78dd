//! Making, mounting and looking into the filesystems that a crash test uses.

use std::fs::{self, File, FileTimes, Metadata};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use fiemap::{Fiemap, FiemapExtentFlags};
use nix::mount::MsFlags;
use nix::sys::statfs::{BTRFS_SUPER_MAGIC, XFS_SUPER_MAGIC, fstatfs};
use serde::{Deserialize, Serialize};

use crate::host::files::entries;
use crate::host::machine::kernel_version;
use crate::host::modules::system_tool;
use crate::host::sys;

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Filesystem {
    Ext4,
    Xfs,
    Btrfs,
    /// The commands get the raw device alone
    None,
}

fn run(command: &mut Command, package: &str) -> Result<()> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output = command.stderr(Stdio::piped()).output();
    let output = output
        .with_context(|| format!("cannot run {program}, which is in the package {package}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        complaint.split_whitespace().collect::<Vec<_>>().join(" ")
    );
    Ok(())
}

impl Filesystem {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn format(self, device: &str) -> Result<()> {
        let (package, options): (_, &[_]) = match self {
            // Otherwise the kernel goes on writing inode tables under the test.
            Filesystem::Ext4 => ("e2fsprogs", &["-b", "4096", "-E", "lazy_itable_init=0"]),
            Filesystem::Xfs => ("xfsprogs", &[]),
            Filesystem::Btrfs => ("btrfs-progs", &[]),
            Filesystem::None => return Ok(()),
        };
        run(
            system_tool(&format!("mkfs.{}", self.name()))
                .args(options)
                .args(["-q", device]),
            package,
        )
    }

    pub fn mount(self, device: &str, point: &Path, options: Option<&str>) -> Result<()> {
        if self == Filesystem::None {
            return Ok(());
        }
        // Clones have one UUID.
        let own = (self == Filesystem::Xfs).then_some("nouuid");
        if options.is_none() {
            let mounted = nix::mount::mount(
                Some(device),
                point,
                Some(&*self.name()),
                MsFlags::empty(),
                own,
            );
            return mounted.with_context(|| format!("cannot mount {device} as {}", self.name()));
        }
        // It knows which options are flags.
        let mut mount = system_tool("mount");
        mount.args([
            "--no-mtab",
            "--internal-only",
            "--no-canonicalize",
            "--read-write",
            "-t",
            &self.name(),
        ]);
        for option in options.into_iter().chain(own) {
            mount.args(["-o", option]);
        }
        run(mount.arg(device).arg(point), "mount")
    }

    /// An older btrfs remembers a device, and refuses an earlier state of it on another.
    pub fn forget(self, device: &str) {
        if self == Filesystem::Btrfs && kernel_version() < (6, 7) {
            let _ = system_tool("btrfs")
                .args(["device", "scan", "--forget", device])
                .status();
        }
    }

    /// btrfs gives FIEMAP addresses of its own.
    pub fn maps_files_to_the_device(self) -> bool {
        matches!(self, Filesystem::Ext4 | Filesystem::Xfs)
    }
}

/// Commits the metadata and writes back no delayed data, as the filesystem's own timer would.
pub fn commit_journal(point: &Path) -> Result<()> {
    let commit = || {
        let root = File::open(point)?;
        match fstatfs(&root)?.filesystem_type() {
            BTRFS_SUPER_MAGIC => return Ok(sys::commit_btrfs(&root)?),
            // xfs forces its log only as far as the folder's last change, so the folder gets one.
            XFS_SUPER_MAGIC => {
                root.set_times(FileTimes::new().set_accessed(root.metadata()?.accessed()?))?
            }
            // The fsync of a folder commits all of ext4's running transaction.
            _ => {}
        }
        root.sync_all()
    };
    commit().context("cannot commit the filesystem's journal")
}

/// All that is on the filesystem at `root`, in one order.
pub fn files_under(root: &Path) -> Vec<(PathBuf, Metadata)> {
    let (mut found, mut paths) = (Vec::new(), vec![root.to_owned()]);
    while let Some(path) = paths.pop() {
        let Ok(file) = fs::symlink_metadata(&path) else {
            continue;
        };
        if file.is_dir() {
            paths.extend(entries(&path));
        }
        found.push((path, file));
    }
    found.sort_by(|one, other| (one.1.ino(), &one.0).cmp(&(other.1.ino(), &other.0)));
    found
}

/// The bytes of the device that each file and folder has, with its path from `root`.
pub fn file_extents(root: &Path) -> Vec<(PathBuf, Range<u64>)> {
    let nowhere = FiemapExtentFlags::UNKNOWN | FiemapExtentFlags::DATA_INLINE;
    let mut found = Vec::new();
    for (path, _) in files_under(root)
        .iter()
        .filter(|(_, file)| file.is_file() || file.is_dir())
    {
        let Ok(file) = File::options()
            .read(true)
            .custom_flags(libc::O_NOFOLLOW)
            .open(path)
        else {
            continue;
        };
        let name = Path::new("/").join(path.strip_prefix(root).unwrap_or(path));
        for extent in Fiemap::new(file)
            .map_while(Result::ok)
            .filter(|extent| !extent.fe_flags.intersects(nowhere))
        {
            found.push((
                name.clone(),
                extent.fe_physical..extent.fe_physical + extent.fe_length,
            ));
        }
    }
    found
}
