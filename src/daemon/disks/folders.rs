//! A disk's own filesystem, which the daemon mounts where its client sees it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::api::{DiskSpec, Error, error, refuse, require};
use crate::daemon::state::entry::Entry;
use crate::host::lio::Export;
use crate::host::{BlockDevice, FileId, Helper, Mount, Mounting, Process, Step, Usage};

fn namespace_of(client: Process) -> Result<u64> {
    Ok(fs::metadata(format!("/proc/{}/ns/mnt", client.pid))?.ino())
}

/// A path of the client's, as the daemon reaches it.
fn seen_by(client: Process, path: &Path) -> Result<PathBuf> {
    if namespace_of(client)? == fs::metadata("/proc/self/ns/mnt")?.ino() {
        return Ok(path.to_owned());
    }
    Ok(Path::new(&format!("/proc/{}/root", client.pid)).join(path.strip_prefix("/")?))
}

/// Does nothing for a disk with no filesystem. The caller has the disk's lock.
pub fn take_steps(entry: &Entry, client: Process, steps: &[Step]) -> Result<()> {
    take_steps_or(entry, client, steps, ", or add `kill`")
}

/// The last step of a command that has changed the disk, as `done` says.
pub fn mount_again(entry: &Entry, client: Process, done: &str) -> Result<()> {
    take_steps(entry, client, &[Step::Mount]).map_err(|cause| {
        let name = entry.disk.name();
        error!(
            NotMounted,
            "{name:?} {done}, but its filesystem does not mount: {cause:#}"
        )
        .into()
    })
}

fn take_steps_or(entry: &Entry, client: Process, steps: &[Step], remedy: &str) -> Result<()> {
    let Some(mut mount) = entry.disk.metadata().mount else {
        return Ok(());
    };
    let (name, devices) = (entry.disk.name(), entry.devices(&Export::all()));
    if mount.namespace != namespace_of(client)? {
        // A mount made here would not show there, and that job would go on writing to an empty folder.
        require!(
            Usage::now().mounted(&devices).is_none(),
            InUse,
            "{name:?} was mounted in another mount namespace; run the command there"
        );
        mount.namespace = namespace_of(client)?;
        entry
            .disk
            .edit(|metadata| metadata.mount = Some(mount.clone()))?;
    }
    let mounted = Usage::now();
    let device = devices
        .iter()
        .find(|device| {
            !mounted
                .mount_points(std::slice::from_ref(device))
                .is_empty()
        })
        .or(devices.first());
    let device = device.ok_or_else(|| {
        error!(
            NotReady,
            "{name:?} has no device to mount; run 'tcmu-mem attach' first"
        )
    })?;
    Mounting {
        client: client.pid,
        device: device.0.clone(),
        mount,
        steps: steps.to_vec(),
        remedy: remedy.to_owned(),
    }
    .run()
}

/// Refuses a folder that has another use, before anything is made.
pub fn check(spec: &DiskSpec, client: Process) -> Result<()> {
    let Some(at) = &spec.folder.at else {
        return Ok(());
    };
    let folder = seen_by(client, at)?;
    match fs::read_dir(&folder).map(|mut files| files.next()) {
        Err(error)
            if error.kind() == std::io::ErrorKind::NotFound
                && folder.parent().is_some_and(Path::is_dir) =>
        {
            Ok(())
        }
        Err(error) => Err(Error::of_file(&error)
            .during(format!("cannot use the folder {at:?}"))
            .into()),
        Ok(first) => {
            let is_mount = folder.metadata()?.dev() != folder.join("..").metadata()?.dev();
            require!(
                first.is_none() && !is_mount,
                InUse,
                "{at:?} has files or a filesystem, which a mount would hide; choose an empty folder"
            );
            Ok(())
        }
    }
}

pub fn make(entry: &Entry, spec: &DiskSpec, client: Process) -> Result<()> {
    let Some((fs, point)) = spec.folder.fs.zip(spec.folder.point(&entry.disk.id)) else {
        return Ok(());
    };
    let _lock = entry.lock()?;
    let folder = seen_by(client, &point)?;
    let made = match fs::create_dir(&folder) {
        Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => None,
        made => made
            .map(|()| FileId::of(&folder))
            .with_context(|| format!("cannot make {point:?}"))?,
    };
    let mount = Mount {
        fs,
        options: spec.folder.options.clone(),
        point,
        namespace: namespace_of(client)?,
        made,
    };
    entry.disk.edit(|metadata| metadata.mount = Some(mount))?;
    let give = spec
        .folder
        .owner
        .map(|(user, group)| Step::Give(user, group));
    let steps = [
        spec.starts_empty().then_some(Step::Format),
        Some(Step::Mount),
        give,
    ];
    take_steps(
        entry,
        client,
        &steps.into_iter().flatten().collect::<Vec<_>>(),
    )
}

/// Runs a command that needs the filesystem unmounted. An unmount makes every write durable, so whatever
/// `other_user` finds is refused before it.
pub fn unmount_for<T>(
    entry: &Entry,
    client: Option<Process>,
    remedy: &str,
    other_user: fn(&[BlockDevice]) -> Option<String>,
    command: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let devices = entry
        .disk
        .metadata()
        .mount
        .map(|_| entry.devices(&Export::all()));
    let mounted = devices.filter(|devices| Usage::now().mounted(devices).is_some());
    let Some((client, devices)) = client.zip(mounted) else {
        return command();
    };
    if let Some(user) = other_user(&devices) {
        refuse!(
            InUse,
            "{:?} is in use: {user}; end that first{remedy}",
            entry.disk.name()
        );
    }
    take_steps_or(
        entry,
        client,
        &[Step::Check { kill: false }, Step::Unmount { kill: false }],
        remedy,
    )?;
    command().inspect_err(|_| {
        if let Err(error) = take_steps(entry, client, &[Step::Mount]) {
            log::error!("{}: {error:#}", entry.disk.name());
        }
    })
}

/// For a disk that is going. A folder that was there before stays.
pub fn remove(entry: &Entry) {
    if let Some(Mount {
        point,
        made: Some(made),
        ..
    }) = entry.disk.metadata().mount
        && made.is_at(&point)
    {
        let _ = fs::remove_dir(point);
    }
}
