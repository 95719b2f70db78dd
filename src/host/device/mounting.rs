//! Mounting and unmounting a disk's own filesystem, in a helper process that sees the files as the client does.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::mount::{MntFlags, umount2};
use nix::sched::{CloneFlags, setns};
use serde::{Deserialize, Serialize};

use super::kernel_log::KernelLog;
use crate::api::{Error, Fs, refuse, require};
use crate::host::mount::{namespaces, table};
use crate::host::{
    BlockDevice, FileId, Filesystem, Helper, Process, Role, Task, entries, file_name, is_same_file,
};

/// For whoever only glances at the folder, as df does.
const GLANCE: Duration = Duration::from_millis(300);
/// A process that makes the folder busy may have left it before it is looked for, so the search is repeated.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(2);
/// For killed processes to end, and for the last of a detached mount to go.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub fs: Fs,
    pub options: Option<String>,
    pub point: PathBuf,
    /// The inode of the mount namespace that it was last mounted in.
    pub namespace: u64,
    /// The folder, if it was made for this.
    pub made: Option<FileId>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Step {
    Format,
    Mount,
    /// Makes a user and a group the owners of its top folder.
    Give(u32, u32),
    /// Refuses what would keep `Unmount` from working. With `kill` the folder may have users.
    Check {
        kill: bool,
    },
    Unmount {
        kill: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Mounting {
    pub client: i32,
    pub device: String,
    pub mount: Mount,
    pub steps: Vec<Step>,
    /// What else the user can do about a process that uses the folder.
    pub remedy: String,
}

impl Helper for Mounting {
    const NAME: &str = "mounting";

    fn perform(self) -> Result<()> {
        self.enter()
            .context("cannot enter the command's mount namespace")?;
        self.steps.iter().try_for_each(|step| match *step {
            Step::Format => self.format(),
            Step::Mount => self.mount(),
            Step::Give(user, group) => self.give(user, group),
            Step::Check { kill } => self.check(kill),
            Step::Unmount { kill } => self.unmount(kill),
        })
    }
}

/// Repeats a call for as long as it finds the mount busy.
fn while_busy(longest: Duration, mut call: impl FnMut() -> nix::Result<()>) -> nix::Result<()> {
    let began = Instant::now();
    loop {
        match call() {
            Err(Errno::EBUSY) if began.elapsed() < longest => {
                std::thread::sleep(Duration::from_millis(10))
            }
            outcome => return outcome,
        }
    }
}

impl Mounting {
    fn enter(&self) -> Result<()> {
        let of_client = |file| Path::new("/proc").join(self.client.to_string()).join(file);
        if !is_same_file(of_client("ns/mnt"), "/proc/self/ns/mnt")
            || !is_same_file(of_client("root"), "/")
        {
            let root = File::open(of_client("root"))?;
            setns(File::open(of_client("ns/mnt"))?, CloneFlags::CLONE_NEWNS)?;
            nix::unistd::fchdir(root)?;
            nix::unistd::chroot(".")?;
        }
        Ok(())
    }

    fn device(&self) -> BlockDevice {
        BlockDevice(self.device.clone())
    }

    fn filesystem(&self) -> Filesystem {
        match self.mount.fs {
            Fs::Ext4 => Filesystem::Ext4,
            Fs::Xfs => Filesystem::Xfs,
            Fs::Btrfs => Filesystem::Btrfs,
        }
    }

    fn names(&self) -> Vec<namespaces::Names> {
        vec![(
            self.device().attribute("dev").unwrap_or_default(),
            self.device().path(),
        )]
    }

    /// With no link in it, as the kernel's tables have it.
    fn point(&self) -> Result<PathBuf> {
        let point = &self.mount.point;
        point.canonicalize().map_err(|error| {
            Error::of_file(&error)
                .during(format!("cannot find the folder {point:?}"))
                .into()
        })
    }

    fn is_mounted(&self, point: &Path) -> Result<bool> {
        let mounts = table::mounts(&fs::read("/proc/self/mountinfo")?);
        let top = mounts.iter().rfind(|mount| mount.point == point);
        require!(
            top.is_none_or(|mount| mount.is_on(&self.names())),
            InUse,
            "another filesystem is mounted on {point:?}; unmount that first"
        );
        Ok(top.is_some())
    }

    fn format(&self) -> Result<()> {
        self.device().make_nodes()?;
        self.filesystem().format(&self.device().path())
    }

    fn mount(&self) -> Result<()> {
        let (device, point, log) = (self.device(), self.point()?, KernelLog::open());
        if self.is_mounted(&point)? {
            return Ok(());
        }
        require!(
            entries(&point).is_empty(),
            InUse,
            "{point:?} has files that were written while nothing was mounted there, which a mount would hide; stop what wrote them, and remove them"
        );
        device.make_nodes()?;
        self.filesystem().forget(&device.path());
        let is_read_only = device.attribute("ro").as_deref() == Some("1");
        let options: Vec<_> = (is_read_only.then_some("ro").into_iter())
            .chain(self.mount.options.as_deref())
            .collect();
        let options = (!options.is_empty()).then(|| options.join(","));
        self.filesystem()
            .mount(&device.path(), &point, options.as_deref())
            .map_err(|error| match log.about(&device.0) {
                Some(said) => anyhow::anyhow!("{error:#}; the kernel says: {said}"),
                None => error,
            })
    }

    fn give(&self, user: u32, group: u32) -> Result<()> {
        let point = &self.mount.point;
        // It has to outlast a power cut.
        match chown(point, Some(user), Some(group)).and_then(|()| File::open(point)?.sync_all()) {
            Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => Ok(()),
            given => given.with_context(|| format!("cannot give {point:?} to its user")),
        }
    }

    /// Whether it is a daemon, or has started the command.
    fn is_spared(&self, user: Process) -> bool {
        let mut callers = Process::with_pid(self.client)
            .into_iter()
            .flat_map(Process::lineage);
        callers.any(|caller| caller == user) || user.role() == Some(Role::Daemon)
    }

    /// Those that have a file or their current folder there, or have mapped one.
    fn users(&self, point: &Path) -> Vec<Process> {
        let device = point.metadata().ok().map(|folder| folder.dev());
        // An xfs that has shut down fails every stat.
        let is_ours = |link: &Path, process: &Path| match link.metadata() {
            Ok(file) => Some(file.dev()) == device,
            Err(_) => namespaces::has_mounted(process, point, &self.names()),
        };
        let uses = |process: &PathBuf| {
            let links = ["cwd", "root", "exe"].map(|link| process.join(link));
            let mut links = links
                .into_iter()
                .chain(entries(process.join("fd")))
                .chain(entries(process.join("map_files")));
            // The name comes first, since looking at any other file could wait on a dead filesystem.
            links.any(|link| {
                fs::read_link(&link).is_ok_and(|file| file.starts_with(point))
                    && is_ours(&link, process)
            })
        };
        let all = entries("/proc");
        let mut pids: Vec<i32> = all
            .iter()
            .flat_map(|process| file_name(process).parse())
            .collect();
        // The newest are the likeliest to end before their turn.
        pids.sort_unstable_by_key(|&pid| Reverse(pid));
        let users = pids
            .into_iter()
            .filter(|pid| uses(&format!("/proc/{pid}").into()));
        let mut users: Vec<_> = users.filter_map(Process::with_pid).collect();
        users.reverse();
        users
    }

    fn in_use(&self, point: &Path, user: Option<Process>, remedy: &str) -> anyhow::Error {
        let user = user.map_or(
            "a mount, a loop device or swap".to_owned(),
            |user| match user.name() {
                Some(name) => format!("{name:?} (pid {})", user.pid),
                None => format!("a short-lived process (pid {})", user.pid),
            },
        );
        crate::api::error!(InUse, "{point:?} is in use by {user}; {remedy}").into()
    }

    fn check(&self, kill: bool) -> Result<()> {
        let point = self.point()?;
        // A namespace that was made meanwhile has a copy at the same place, which nobody asked for.
        let points = namespaces::points_of(&self.names());
        if let Some(other) = points
            .iter()
            .find(|other| !other.ends_with(point.strip_prefix("/").unwrap_or(&point)))
        {
            refuse!(
                InUse,
                "{} is mounted on {other:?} too; unmount that first",
                self.device().path()
            );
        }
        if !self.is_mounted(&point)? {
            return Ok(());
        }
        // Any look at the folder clears the mark of expiry, so this call never unmounts. It only tells if it could.
        let probe = || {
            let _ = point.metadata();
            umount2(&point, MntFlags::MNT_EXPIRE)
        };
        let (began, mut patience) = (Instant::now(), if kill { Duration::ZERO } else { GLANCE });
        let (is_busy, users) = loop {
            let is_busy = while_busy(patience, probe) == Err(Errno::EBUSY);
            // The probe does not see the users of a copy.
            let users = if is_busy || points.len() > 1 {
                self.users(&point)
            } else {
                Vec::new()
            };
            if !is_busy || !users.is_empty() || began.elapsed() > SEARCH_TIMEOUT {
                break (is_busy, users);
            }
            patience = GLANCE;
        };
        match (
            users.iter().find(|&&user| self.is_spared(user)),
            users.first(),
        ) {
            (Some(&user), _) => Err(self.in_use(
                &point,
                Some(user),
                "close its files there, and leave the folder",
            )),
            (None, Some(_)) if kill => Ok(()),
            (None, Some(&user)) => Err(self.in_use(
                &point,
                Some(user),
                &format!("end that first{}", self.remedy),
            )),
            (None, None) if is_busy => Err(self.in_use(&point, None, "end that first")),
            (None, None) => Ok(()),
        }
    }

    fn unmount(&self, kill: bool) -> Result<()> {
        let point = self.point()?;
        if self.is_mounted(&point)? {
            let unmount = || {
                let users = if kill { self.users(&point) } else { Vec::new() };
                users
                    .into_iter()
                    .filter(|&user| !self.is_spared(user))
                    .for_each(|user| _ = user.kill());
                // If a parent starts them again, the folder is free only for moments, which a search is too slow for.
                while_busy(GLANCE, || umount2(&point, MntFlags::empty()))
            };
            match while_busy(if kill { RELEASE_TIMEOUT } else { GLANCE }, unmount) {
                Err(Errno::EBUSY) => {
                    return Err(self.in_use(&point, self.users(&point).pop(), "end that first"));
                }
                outcome => outcome.with_context(|| format!("cannot unmount {point:?}"))?,
            }
        }
        // While a copy of the mount lives, the next mount would find its caches.
        let is_claimed = || {
            Task::RequireUnclaimed(vec![(self.device().path().into(), self.device().path())])
                .perform()
        };
        let release = || {
            is_claimed().map_err(|_| {
                for namespace in namespaces::holding(&self.names()) {
                    let _ = Task::UnmountIn {
                        namespace,
                        devices: self.names(),
                    }
                    .run();
                }
                Errno::EBUSY
            })
        };
        while_busy(RELEASE_TIMEOUT, release).or_else(|_| is_claimed())
    }
}
