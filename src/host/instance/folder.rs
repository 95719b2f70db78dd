//! An instance's folder, which is for its owner alone, and the tmpfs of its store.

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use nix::unistd::geteuid;

use crate::api::{INSTANCE_VARIABLE, Instance, refuse, require};
use crate::host::files::{entries, file_name};
use crate::host::machine::{kernel_version, random_hex};

/// For a store whose folder is not in memory, where no tmpfs may be mounted.
const SHARED_MEMORY: &str = "/dev/shm";

const APART_PREFIX: &str = "tcmu-mem-store.";

fn make_private(folder: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)
        .with_context(|| format!("cannot make {}", folder.display()))
}

/// Never takes over a folder that has another use: it would be closed to others, and its `store` emptied.
pub fn make_folder(instance: &Instance) -> Result<()> {
    let folder = instance.folder();
    make_private(folder)?;
    let found = fs::metadata(folder)?;
    if found.uid() != geteuid().as_raw() {
        return Err(instance.not_yours().into());
    }
    let ours = [
        instance.socket(),
        instance.lock(),
        instance.log(),
        instance.store(),
        instance.tag(),
    ];
    let is_sticky = found.mode() & 0o1000 != 0;
    let can_close = found.mode() & 0o077 == 0
        || !is_sticky && entries(folder).iter().all(|path| ours.contains(path));
    let store_is_ours = instance.tag().exists() || entries(instance.store()).is_empty();
    require!(
        instance.is_roots_default() || can_close && store_is_ours,
        Invalid,
        "{folder:?} is in use for other files; set {INSTANCE_VARIABLE} to a new folder"
    );
    fs::set_permissions(folder, Permissions::from_mode(0o700))
        .with_context(|| format!("cannot close {} to others", folder.display()))?;
    // While it was open, someone may have put a link there for us to write through.
    let is_foreign = |path: &&PathBuf| {
        path.symlink_metadata()
            .is_ok_and(|file| file.uid() != found.uid())
    };
    match ours.iter().find(is_foreign) {
        Some(path) => refuse!(
            PermissionDenied,
            "{path:?} is another user's; remove it, or set {INSTANCE_VARIABLE} to a new folder"
        ),
        None => Ok(()),
    }
}

fn is_tmpfs(path: &Path) -> bool {
    statfs(path).is_ok_and(|found| found.filesystem_type() == TMPFS_MAGIC)
}

fn mount_tmpfs(store: &Path) -> nix::Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC | MsFlags::MS_NOATIME;
    let with = |options: &str| mount(Some("tcmu-mem"), store, Some("tmpfs"), flags, Some(options));
    let usual = "size=100%,mode=0700";
    // Asking an older kernel for noswap would put an error in its log.
    let noswap = if kernel_version() >= (6, 4) {
        with(&format!("{usual},noswap"))
    } else {
        Err(Errno::EINVAL)
    };
    noswap.or_else(|_| with(usual))
}

/// Puts the store in memory, where it outlives the daemon. A tmpfs of our own is not bound by the size of
/// `/run`. Without the right to mount one, the store stays in a folder that is in memory already.
pub fn prepare_store(instance: &Instance) -> Result<()> {
    let store = instance.store();
    if store.is_symlink() {
        // After a reboot its target is gone, and the name may be someone else's.
        if fs::metadata(&store)
            .is_ok_and(|found| found.uid() == geteuid().as_raw() && found.mode() & 0o077 == 0)
        {
            return Ok(());
        }
        fs::remove_file(&store)?;
    }
    make_private(&store)?;
    let is_mounted = fs::metadata(&store)?.dev() != fs::metadata(instance.folder())?.dev();
    if is_mounted || !entries(&store).is_empty() || mount_tmpfs(&store).is_ok() || is_tmpfs(&store)
    {
        return Ok(());
    }
    require!(
        is_tmpfs(Path::new(SHARED_MEMORY)),
        Unsupported,
        "no tmpfs can be mounted on {store:?}, and {SHARED_MEMORY} is none; set {INSTANCE_VARIABLE} to a folder on a tmpfs"
    );
    let elsewhere = Path::new(SHARED_MEMORY).join(format!("{APART_PREFIX}{}", random_hex(12)));
    let link = || {
        DirBuilder::new().mode(0o700).create(&elsewhere)?;
        fs::remove_dir(&store)?;
        std::os::unix::fs::symlink(&elsewhere, &store)
    };
    link().with_context(|| format!("cannot make {}", elsewhere.display()))
}

/// Undoes `prepare_store` for a store that holds no disk.
pub fn release_store(instance: &Instance) {
    let store = instance.store();
    match fs::read_link(&store) {
        Ok(elsewhere) => drop(fs::remove_dir(elsewhere).and_then(|()| fs::remove_file(&store))),
        Err(_) => drop(umount2(&store, MntFlags::MNT_DETACH)),
    }
}

/// For a store that lay apart from its instance's folder, which is gone. `store` is where it really is.
pub fn release_orphaned_store(store: &Path) {
    let is_apart = store.parent() == Path::new(SHARED_MEMORY).canonicalize().ok().as_deref();
    if is_apart && file_name(store).starts_with(APART_PREFIX) {
        let _ = fs::remove_dir(store);
    }
}
