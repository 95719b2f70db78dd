//! Making and removing `user:mem` backstores, and the label that ties one to its store.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use uio::{Backstore, CORE};

use super::{make_first_free, make_folder, prefer_targetcli_dbroot, remove, unlabelled};
use crate::api::{SUBTYPE, require};
use crate::host::{Label, Labels, entries, file_name, has_errno, read_attribute, write_attribute};

/// `udev_path` is free for us to use, and targetcli does not save it: a restored backstore is unlabelled.
const LABEL_FILE: &str = "udev_path";
/// Of any instance but the main one. The first release would take over a `mem` backstore of theirs.
pub const TAGGED_SUBTYPE: &str = "mem-other";
const SUBTYPES: [&str; 2] = [SUBTYPE, TAGGED_SUBTYPE];
/// targetcli wants an HBA for each backstore, and counts its own from 0.
const MAIN_HBAS: Range<u32> = 4096..u32::MAX;
const TAGGED_HBAS: Range<u32> = 1024..4096;
const MAX_CONFIG_LEN: usize = 255;
const MAX_TRANSFER_BYTES: u32 = 1 << 20;
/// The ring is kernel memory, and 1 MiB holds thousands of commands. Large blocks in the data area
/// save the kernel work on large transfers.
const TUNING: &str = "cmd_ring_size_mb=1,data_pages_per_blk=32,nl_reply_supported=-1";

/// None if the backstore is new.
pub fn label_of(folder: &Path) -> Option<Label> {
    Label::parse(&read_attribute(folder.join(LABEL_FILE))?)
}

pub fn label(folder: &Path, labels: &Labels, id: &str) -> Result<()> {
    write_attribute(folder.join(LABEL_FILE), &labels.label(id))
}

pub fn has_our_subtype(backstore: &Backstore) -> bool {
    SUBTYPES.contains(&backstore.subtype.as_str())
}

/// Those of every instance, and those that nobody has labelled yet.
pub fn enabled() -> Vec<Backstore> {
    let minors = entries("/sys/class/uio")
        .into_iter()
        .filter_map(|path| file_name(&path).strip_prefix("uio")?.parse().ok());
    let mut found: Vec<_> = minors
        .filter_map(Backstore::at_minor)
        .filter(has_our_subtype)
        .collect();
    found.sort_by_key(|backstore| backstore.minor);
    found
}

/// Only one process at a time can open its UIO device.
pub(super) fn open_unserved(backstore: &Backstore) -> Option<std::fs::File> {
    let name = format!("uio{}", backstore.minor);
    crate::host::nodes::provide(&name).ok()?;
    std::fs::File::open(Path::new("/dev").join(name)).ok()
}

pub fn is_unserved(backstore: &Backstore) -> bool {
    open_unserved(backstore).is_some()
}

fn hba_numbers(labels: &Labels) -> Range<u32> {
    if labels.tag().is_none() {
        MAIN_HBAS
    } else {
        TAGGED_HBAS
    }
}

fn hba_number(hba: &Path) -> Option<u32> {
    file_name(hba).strip_prefix("user_")?.parse().ok()
}

/// Those under the numbers of any instance that have no backstore.
pub fn empty_hbas() -> Vec<PathBuf> {
    let mut hbas = entries(CORE);
    hbas.retain(|hba| {
        hba_number(hba) >= Some(TAGGED_HBAS.start) && folders_in(hba).next().is_none()
    });
    hbas
}

pub(super) fn folders_in(hba: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    entries(hba).into_iter().filter(|path| path.is_dir())
}

/// Those under an instance's numbers that hold nothing configured, and nothing that may be another's.
pub(super) fn unfinished_hbas(labels: &Labels) -> Vec<PathBuf> {
    let is_unfinished = |folder: PathBuf| {
        is_blank(&folder) && (labels.tag().is_none() || label_of(&folder).is_none())
    };
    let mut hbas = entries(CORE);
    hbas.retain(|hba| {
        hba_number(hba).is_some_and(|number| hba_numbers(labels).contains(&number))
            && folders_in(hba).all(is_unfinished)
    });
    hbas
}

fn is_blank(folder: &Path) -> bool {
    read_attribute(folder.join("attrib/dev_config")).as_deref() == Some("")
}

fn user_backstores() -> impl Iterator<Item = PathBuf> {
    let hbas = entries(CORE)
        .into_iter()
        .filter(|hba| file_name(hba).starts_with("user_"));
    hbas.flat_map(|hba| folders_in(&hba))
}

/// Every labelled backstore, enabled or not: its disk's id and its folder.
pub fn labelled() -> impl Iterator<Item = (String, PathBuf)> {
    user_backstores().filter_map(|folder| Some((label_of(&folder)?.id, folder)))
}

pub fn labelled_with(id: &str) -> Vec<PathBuf> {
    labelled()
        .filter_map(|(disk, folder)| (disk == id).then_some(folder))
        .collect()
}

/// Whether a user backstore of any handler has the name. targetcli cannot tell two such apart.
pub fn is_taken(name: &str) -> bool {
    entries(CORE)
        .iter()
        .any(|hba| file_name(hba).starts_with("user_") && hba.join(name).is_dir())
}

pub struct NewBackstore<'a> {
    /// Without the instance's tag.
    pub name: &'a str,
    /// What to label it with.
    pub id: &'a str,
    pub cfgstring: &'a str,
    pub size: u64,
    pub block_size: u32,
    pub timeout_seconds: u32,
    pub serial: &'a str,
}

/// The kernel frees a UIO device's minor before its name in sysfs, so anyone's removal may be in the way. Each
/// refusal puts a stack trace into the kernel's log, so the pauses grow.
fn enable(folder: &Path) -> Result<()> {
    let mut pauses = (0..8).map(|doublings| Duration::from_millis(40 << doublings));
    loop {
        match (write_attribute(folder.join("enable"), "1"), pauses.next()) {
            (Err(error), Some(pause)) if has_errno(&error, libc::EEXIST) => {
                std::thread::sleep(pause)
            }
            (enabled, _) => return enabled,
        }
    }
}

/// Makes and enables a backstore. On failure nothing is left.
pub fn create(labels: &Labels, new: &NewBackstore) -> Result<Backstore> {
    let &NewBackstore {
        id,
        cfgstring,
        size,
        block_size,
        ..
    } = new;
    let subtype = SUBTYPES[usize::from(labels.tag().is_some())];
    // The kernel would cut it short in silence.
    let most = MAX_CONFIG_LEN - subtype.len() - 1;
    require!(
        cfgstring.len() <= most,
        Limit,
        "the options take {} bytes once encoded, and the kernel keeps {most}; shorten the serial or the image's path",
        cfgstring.len()
    );
    prefer_targetcli_dbroot();
    let protection = unlabelled::protect(labels.tag().is_some());
    let hba = make_first_free(
        hba_numbers(labels).map(|number| Path::new(CORE).join(format!("user_{number}"))),
    )?;
    let folder = hba.join(labels.backstore_name(new.name));
    let set_up = || {
        make_folder(&folder)?;
        label(&folder, labels, id)?;
        drop(protection);
        let geometry = format!(
            "dev_size={size},hw_block_size={block_size},hw_max_sectors={}",
            MAX_TRANSFER_BYTES / block_size
        );
        write_attribute(
            folder.join("control"),
            &format!("dev_config={subtype}/{cfgstring},{geometry},{TUNING}"),
        )?;
        write_attribute(
            folder.join("attrib/cmd_time_out"),
            &new.timeout_seconds.to_string(),
        )?;
        enable(&folder)?;
        write_attribute(folder.join("wwn/vpd_unit_serial"), new.serial)?;
        uio::scan(subtype)
            .into_iter()
            .find(|backstore| backstore.folder() == folder)
            .context("the new backstore has no UIO device")
    };
    set_up().inspect_err(|_| drop(delete(&folder)))
}

/// Removes a backstore that has no export, and its HBA if that is then empty.
pub fn delete(folder: &Path) -> Result<()> {
    // With this the kernel waits for no handler's answer, whatever a dead tcmu-runner has asked for.
    let _ = write_attribute(folder.join("attrib/nl_reply_supported"), "-1");
    let port_groups = entries(folder.join("alua"));
    port_groups
        .iter()
        .filter(|group| !group.ends_with("default_tg_pt_gp"))
        .try_for_each(|group| remove(group))?;
    let hba = folder.parent().and_then(hba_number);
    let _protection = unlabelled::protect(hba.is_some_and(|number| TAGGED_HBAS.contains(&number)));
    remove(folder)?;
    let _ = folder.parent().map(remove);
    Ok(())
}
