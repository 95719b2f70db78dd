//! A LUN of any fabric that leads to a backstore, whoever made it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use uio::CORE;

use super::{LunLink, TARGET, alua, iscsi, loopback, remove};
use crate::api::PathState;
use crate::host::{
    BlockDevice, Helper, Labels, Task, entries, file_name, read_attribute, write_attribute,
};

#[derive(Debug, Clone, PartialEq)]
pub struct Export {
    pub backstore: PathBuf,
    /// `FABRIC/TARGET/tpgt_N`
    pub(super) group: PathBuf,
    pub(super) lun: u64,
}

fn named(folder: &Path, prefix: &'static str) -> impl Iterator<Item = PathBuf> + use<> {
    entries(folder)
        .into_iter()
        .filter(move |path| file_name(path).starts_with(prefix))
}

fn links_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    all.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()))
        .map(|entry| entry.path())
}

fn targets() -> impl Iterator<Item = PathBuf> {
    entries(TARGET)
        .into_iter()
        .filter(|fabric| fabric != Path::new(CORE))
        .flat_map(entries)
}

impl Export {
    pub fn all() -> Vec<Export> {
        let mut found = Vec::new();
        for group in targets().flat_map(|target| named(&target, "tpgt_")) {
            for lun in entries(group.join("lun")) {
                let export = || {
                    // The link is relative, and ends in the HBA and the backstore.
                    let original = fs::read_link(links_in(&lun).next()?).ok()?;
                    let backstore = Path::new(CORE)
                        .join(original.parent()?.file_name()?)
                        .join(original.file_name()?);
                    Some(Export {
                        backstore,
                        group: group.clone(),
                        lun: file_name(&lun).strip_prefix("lun_")?.parse().ok()?,
                    })
                };
                found.extend(export());
            }
        }
        found
    }

    pub(super) fn lun_folder(&self) -> PathBuf {
        self.group.join(format!("lun/lun_{}", self.lun))
    }

    pub(super) fn target(&self) -> &Path {
        self.group.parent().expect("a group is in a target")
    }

    /// `loop`, `iscsi`, or LIO's name for another fabric.
    pub fn transport(&self) -> String {
        match self.target().parent().map(file_name).unwrap_or_default() {
            fabric if fabric == loopback::FABRIC => "loop".to_owned(),
            fabric => fabric,
        }
    }

    /// The folder of the SCSI device that tcm_loop has made of it.
    pub fn scsi_device(&self) -> Option<PathBuf> {
        let address = read_attribute(self.group.join("address"))?;
        Some(format!("/sys/class/scsi_device/{address}:{}/device", self.lun).into())
    }

    pub fn device(&self) -> Option<BlockDevice> {
        Some(BlockDevice(file_name(
            entries(self.scsi_device()?.join("block")).first()?,
        )))
    }

    /// Its devices on this machine: tcm_loop's, or those of open-iscsi's sessions with it.
    pub fn local_devices(&self) -> Vec<BlockDevice> {
        let target = Some(file_name(self.target()));
        let sessions = entries("/sys/class/iscsi_session")
            .into_iter()
            .filter(|session| read_attribute(session.join("targetname")) == target);
        let units = sessions
            .flat_map(|session| named(&session.join("device"), "target"))
            .flat_map(entries);
        let disks = units
            .filter(|unit| file_name(unit).ends_with(&format!(":{}", self.lun)))
            .flat_map(|unit| entries(unit.join("block")));
        disks
            .map(|disk| BlockDevice(file_name(&disk)))
            .chain(self.device())
            .collect()
    }

    /// What users reach it by: a device, a URL, or failing those the target's name.
    pub fn address(&self) -> String {
        let target = file_name(self.target());
        let url = || {
            Some(format!(
                "iscsi://{}/{target}/{}",
                file_name(entries(self.group.join("np")).first()?),
                self.lun
            ))
        };
        self.device()
            .map(|device| device.path())
            .or_else(url)
            .unwrap_or(target)
    }

    /// An iSCSI initiator that is logged in.
    pub fn initiator(&self) -> Option<String> {
        let dynamic = read_attribute(self.group.join("dynamic_sessions"))
            .and_then(|names| Some(names.lines().next()?.trim_matches('\0').to_owned()));
        let logged_in = |acl: &PathBuf| {
            read_attribute(acl.join("info")).is_some_and(|info| info.contains("InitiatorName:"))
        };
        dynamic.filter(|name| !name.is_empty()).or_else(|| {
            entries(self.group.join("acls"))
                .into_iter()
                .find(logged_in)
                .map(|acl| file_name(&acl))
        })
    }

    /// The file that stands for its cable, with what it holds when that is out and in.
    fn cable(&self) -> (PathBuf, [&'static str; 2]) {
        match &*self.transport() {
            "loop" => (self.group.join("transport_status"), ["offline", "online"]),
            _ => (self.group.join("enable"), ["0", "1"]),
        }
    }

    fn is_down(&self) -> bool {
        let (file, [out, _]) = self.cable();
        read_attribute(file).as_deref() == Some(out)
    }

    pub fn shares_cable_with(&self, other: &Export) -> bool {
        self.group == other.group
    }

    /// The initiator keeps its device, whose commands fail until the cable is back.
    pub fn set_cable(&self, plugged: bool) -> Result<()> {
        let (file, words) = self.cable();
        if plugged == self.is_down() {
            // Ending an iSCSI session waits for its commands.
            Task::Write(vec![(file, words[usize::from(plugged)].to_owned())]).run()?;
        }
        Ok(())
    }

    pub fn state(&self) -> Option<PathState> {
        if self.is_down() {
            return Some(PathState::Down);
        }
        PathState::of_access_state(alua::state(&self.backstore)?)
    }

    /// Makes the local device fail its I/O at once, as if its cable were pulled.
    pub fn take_offline(&self) {
        let _ = self
            .scsi_device()
            .map(|device| write_attribute(device.join("state"), "offline"));
    }

    /// Removes the LUN, and the target if it is one of ours that has no other.
    pub fn remove(&self) -> Result<()> {
        let folder = self.lun_folder();
        for mapped in entries(self.group.join("acls"))
            .iter()
            .flat_map(|acl| named(acl, "lun_"))
        {
            if let Some(link) = links_in(&mapped)
                .find(|link| fs::canonicalize(link).is_ok_and(|original| original == folder))
            {
                remove(&link).and_then(|()| remove(&mapped))?;
            }
        }
        links_in(&folder)
            .try_for_each(|link| LunLink::change(self.backstore.clone(), link, false))?;
        remove(&folder)?;
        remove_if_ours_and_empty(self.target())
    }
}

/// Whether some instance has made the target, and it leads to no backstore.
fn is_ours_and_empty(target: &Path) -> bool {
    let name = file_name(target);
    let mut luns = named(target, "tpgt_").flat_map(|group| entries(group.join("lun")));
    loopback::WWN_PREFIXES
        .iter()
        .chain([&iscsi::IQN_PREFIX])
        .any(|prefix| name.starts_with(prefix))
        && luns.all(|lun| links_in(&lun).next().is_none())
}

/// Of every instance.
pub fn empty_targets() -> Vec<PathBuf> {
    targets()
        .filter(|target| is_ours_and_empty(target))
        .collect()
}

pub fn remove_if_ours_and_empty(target: &Path) -> Result<()> {
    if !is_ours_and_empty(target) {
        return Ok(());
    }
    let groups: Vec<_> = named(target, "tpgt_").collect();
    for group in &groups {
        // Ends the sessions of an iSCSI target. tcm_loop has no such file.
        let _ = write_attribute(group.join("enable"), "0");
        let acls = entries(group.join("acls"));
        let mapped = acls
            .iter()
            .flat_map(|acl| named(acl, "lun_"))
            .flat_map(|mapped| links_in(&mapped).chain([mapped]));
        let parts = mapped
            .chain(acls.clone())
            .chain(entries(group.join("np")))
            .chain(entries(group.join("lun")));
        parts
            .chain([group.clone()])
            .try_for_each(|part| remove(&part))?;
    }
    remove(target)
}

/// Removes the targets of ours that a kill, or targetcli's deletion of a backstore, has left without a LUN.
pub fn remove_empty_targets(labels: &Labels) {
    let is_own = |target: &PathBuf| {
        loopback::is_made_by(target, labels)
            || file_name(target).starts_with(&iscsi::iqn_prefix(labels))
    };
    for target in targets().filter(is_own) {
        if let Err(error) = remove_if_ours_and_empty(&target) {
            log::warn!("{error:#}");
        }
    }
}
