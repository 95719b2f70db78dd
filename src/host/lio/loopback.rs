//! A path to a backstore through tcm_loop: a LUN, as a rule on a SCSI host of its own.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Export, LunLink, TARGET, fabric, make_first_free, make_folder, unlabelled};
use crate::api::Place;
use crate::host::{
    Labels, entries, file_name, load_module, random_hex, read_attribute, write_attribute,
};

pub const FABRIC: &str = "loopback";
/// LIO's company id, as targetcli insists, and three digits by which we know our own targets: those of
/// the main instance, and those of the others.
pub const WWN_PREFIXES: [&str; 2] = ["naa.5001405e3e", "naa.5001405e3f"];

/// A name has no room for an instance's tag beside enough random digits, so the initiator's name has the tag.
fn nexus_of(tag: &str) -> String {
    format!("{}{tag:0>6}", WWN_PREFIXES[1])
}

pub(super) fn is_made_by(target: &Path, labels: &Labels) -> bool {
    match labels.tag() {
        None => file_name(target).starts_with(WWN_PREFIXES[0]),
        Some(tag) => entries(target)
            .iter()
            .any(|group| read_attribute(group.join("nexus")) == Some(nexus_of(tag))),
    }
}

/// Those of the instances with a tag that have no initiator's name to tell whose they are.
pub(super) fn unlabelled_hosts() -> Vec<PathBuf> {
    let mut hosts = entries(Path::new(TARGET).join(FABRIC));
    hosts.retain(|host| {
        file_name(host).starts_with(WWN_PREFIXES[1])
            && entries(host)
                .iter()
                .all(|group| read_attribute(group.join("nexus")).is_none())
    });
    hosts
}

/// Returns once the kernel has scanned the LUN, which needs the backstore to be served. The block device
/// follows a moment later. On failure nothing is left. A place that is not on a new host is on that of `previous`.
pub fn export(
    labels: &Labels,
    backstore: &Path,
    place: Place,
    previous: Option<&Export>,
) -> Result<Export> {
    let fabric = fabric(FABRIC, "tcm_loop", "tcm_loop")?;
    load_module("sd_mod", "SCSI disk driver")?;
    let wwn = || {
        format!(
            "{}{}",
            WWN_PREFIXES[usize::from(labels.tag().is_some())],
            random_hex(6)
        )
    };
    let protection = unlabelled::protect(labels.tag().is_some());
    // To LIO a host is a target, and a target one of its portal groups.
    let host = match previous.filter(|_| !place.on_new_host) {
        Some(previous) => previous.target().to_owned(),
        None => make_first_free(std::iter::repeat_with(|| fabric.join(wwn())))?,
    };
    let export = Export {
        backstore: backstore.to_owned(),
        group: host.join(format!("tpgt_{}", place.target)),
        lun: place.lun.into(),
    };
    let set_up = || {
        if !export.group.exists() {
            make_folder(&export.group)?;
            write_attribute(
                export.group.join("nexus"),
                &labels.tag().map_or_else(wwn, nexus_of),
            )?;
        }
        drop(protection);
        make_folder(&export.lun_folder())?;
        LunLink::change(backstore.to_owned(), export.lun_folder().join("disk"), true)
    };
    set_up()
        .inspect_err(|_| drop(export.remove()))
        .map(|()| export)
}
