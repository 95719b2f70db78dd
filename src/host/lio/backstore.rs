//! Making and removing `user:mem` backstores, and the mark that ties one to its store.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use uio::{Backstore, CORE};

use super::{make_first_free, make_folder, prefer_targetcli_dbroot, remove};
use crate::api::SUBTYPE;
use crate::host::{entries, file_name, read_attribute, write_attribute};

/// `udev_path` is free for us to use, and targetcli does not save it: a restored backstore is unmarked.
const MARK_FILE: &str = "udev_path";
const MARK_PREFIX: &str = "tcmu-mem:";
/// targetcli wants an HBA for each backstore, and counts its own from 0.
const FIRST_HBA: u32 = 4096;
const MAX_TRANSFER_BYTES: u32 = 1 << 20;
/// The ring is kernel memory, and 1 MiB holds thousands of commands. Large blocks in the data area
/// save the kernel work on large transfers.
const TUNING: &str = "cmd_ring_size_mb=1,data_pages_per_blk=32,nl_reply_supported=-1";

fn id_in(mark: &str) -> Option<String> {
    mark.trim().strip_prefix(MARK_PREFIX).map(str::to_owned)
}

/// The id of the disk that a backstore leads to. None if it is new.
pub fn mark_of(backstore: &Backstore) -> Result<Option<String>> {
    Ok(id_in(&backstore.read(MARK_FILE)?))
}

pub fn mark(folder: &Path, id: &str) -> Result<()> {
    write_attribute(folder.join(MARK_FILE), &format!("{MARK_PREFIX}{id}"))
}

fn user_backstores() -> impl Iterator<Item = PathBuf> {
    let hbas = entries(CORE)
        .into_iter()
        .filter(|hba| file_name(hba).starts_with("user_"));
    hbas.flat_map(entries).filter(|path| path.is_dir())
}

/// The folder of every marked backstore, enabled or not, by its disk's id.
pub fn marked() -> HashMap<String, PathBuf> {
    user_backstores()
        .filter_map(|folder| Some((id_in(&read_attribute(folder.join(MARK_FILE))?)?, folder)))
        .collect()
}

/// Whether a user backstore of any handler has the name. targetcli cannot tell two such apart.
pub fn is_taken(name: &str) -> bool {
    entries(CORE)
        .iter()
        .any(|hba| file_name(hba).starts_with("user_") && hba.join(name).is_dir())
}

pub struct NewBackstore<'a> {
    pub name: &'a str,
    /// What to mark it with.
    pub id: &'a str,
    pub cfgstring: &'a str,
    pub size: u64,
    pub block_size: u32,
    pub timeout_seconds: u32,
    pub serial: &'a str,
}

/// Makes and enables a backstore. On failure nothing is left.
pub fn create(new: &NewBackstore) -> Result<Backstore> {
    let &NewBackstore {
        id,
        cfgstring,
        size,
        block_size,
        ..
    } = new;
    prefer_targetcli_dbroot();
    let hba = make_first_free(
        (FIRST_HBA..).map(|number| Path::new(CORE).join(format!("user_{number}"))),
    )?;
    let folder = hba.join(new.name);
    let set_up = || {
        make_folder(&folder)?;
        mark(&folder, id)?;
        let geometry = format!(
            "dev_size={size},hw_block_size={block_size},hw_max_sectors={}",
            MAX_TRANSFER_BYTES / block_size
        );
        write_attribute(
            folder.join("control"),
            &format!("dev_config={SUBTYPE}/{cfgstring},{geometry},{TUNING}"),
        )?;
        write_attribute(
            folder.join("attrib/cmd_time_out"),
            &new.timeout_seconds.to_string(),
        )?;
        write_attribute(folder.join("enable"), "1")?;
        write_attribute(folder.join("wwn/vpd_unit_serial"), new.serial)?;
        uio::scan(SUBTYPE)
            .into_iter()
            .find(|backstore| backstore.folder() == folder)
            .context("the new backstore has no UIO device")
    };
    set_up().inspect_err(|_| drop(delete(&folder)))
}

/// Removes what a kill can leave under our HBA numbers: an empty HBA, or a backstore that is only a folder.
pub fn remove_unfinished() {
    let number = |hba: &Path| file_name(hba).strip_prefix("user_")?.parse::<u32>().ok();
    for hba in entries(CORE) {
        if number(&hba) < Some(FIRST_HBA) {
            continue;
        }
        for folder in entries(&hba) {
            if read_attribute(folder.join("attrib/dev_config")).as_deref() == Some("") {
                let _ = delete(&folder);
            }
        }
        // The kernel refuses this while the HBA has a backstore.
        let _ = remove(&hba);
    }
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
    remove(folder)?;
    let _ = folder.parent().map(remove);
    Ok(())
}
