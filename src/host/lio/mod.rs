//! LIO's configfs, driven directly: backstores, and their exports through tcm_loop and iSCSI.

pub mod alua;
pub mod backstore;
mod export;
pub mod iscsi;
pub mod loopback;
mod lun_link;
mod portal;
mod unlabelled;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};

pub use export::{Export, empty_targets, remove_empty_targets, remove_if_ours_and_empty};
pub use lun_link::LunLink;
pub use unlabelled::remove_unfinished;

use crate::host::{entries, load_module, read_attribute, write_attribute};

const CONFIGFS: &str = "/sys/kernel/config";
const TARGET: &str = "/sys/kernel/config/target";

/// Loads TCMU and mounts configfs.
pub fn prepare() -> Result<()> {
    load_module("target_core_user", "TCMU")?;
    if !Path::new(TARGET).exists() {
        let mounted = mount(
            Some("configfs"),
            CONFIGFS,
            Some("configfs"),
            MsFlags::empty(),
            None::<&str>,
        );
        if !Path::new(TARGET).exists() {
            mounted.with_context(|| format!("cannot mount configfs on {CONFIGFS}"))?;
        }
    }
    Ok(())
}

/// LIO's state folder cannot change once a backstore exists, and Debian's targetcli warns at every start
/// if it is not its own.
fn prefer_targetcli_dbroot() {
    const KERNEL_DEFAULT: &str = "/var/target";
    const DEBIAN: &str = "/etc/rtslib-fb-target";
    let dbroot = Path::new(TARGET).join("dbroot");
    let no_backstores = entries(uio::CORE)
        .iter()
        .all(|folder| folder.ends_with("alua"));
    if no_backstores
        && Path::new(DEBIAN).is_dir()
        && read_attribute(&dbroot).as_deref() == Some(KERNEL_DEFAULT)
    {
        let _ = write_attribute(dbroot, DEBIAN);
    }
}

/// Without these folders every reservation fails NOT READY. targetcli moves their parent on its first run.
pub fn make_reservation_folders() -> Result<()> {
    let root = PathBuf::from(
        read_attribute(Path::new(TARGET).join("dbroot")).context("cannot read LIO's dbroot")?,
    );
    ["pr", "alua"].iter().try_for_each(|folder| {
        fs::create_dir_all(root.join(folder)).with_context(|| {
            format!(
                "cannot make {}, so reservations will fail",
                root.join(folder).display()
            )
        })
    })
}

fn make_folder(path: &Path) -> Result<()> {
    fs::create_dir(path).with_context(|| format!("cannot make {}", path.display()))
}

/// Makes the first of the folders that does not exist yet.
fn make_first_free(candidates: impl Iterator<Item = PathBuf>) -> Result<PathBuf> {
    for path in candidates {
        match fs::create_dir(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => {
                return made
                    .with_context(|| format!("cannot make {}", path.display()))
                    .map(|()| path);
            }
        }
    }
    anyhow::bail!("LIO has no free name left")
}

/// Removes a folder or a link, unless someone else has.
fn remove(path: &Path) -> Result<()> {
    match if path.is_symlink() {
        fs::remove_file(path)
    } else {
        fs::remove_dir(path)
    } {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(error).context(format!("cannot remove {}", path.display()))
        }
        _ => Ok(()),
    }
}

fn link(original: &Path, link: &Path) -> Result<()> {
    std::os::unix::fs::symlink(original, link)
        .with_context(|| format!("cannot make {}", link.display()))
}

/// A fabric's folder, which exists only once someone has asked for it.
fn fabric(name: &str, module: &str, feature: &str) -> Result<PathBuf> {
    let folder = Path::new(TARGET).join(name);
    if !folder.exists() {
        load_module(module, feature)?;
        make_folder(&folder).or_else(|error| if folder.exists() { Ok(()) } else { Err(error) })?;
    }
    Ok(folder)
}
