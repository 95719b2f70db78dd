//! A path to a backstore through tcm_loop: a SCSI host of its own with one LUN.

use std::path::Path;

use anyhow::Result;

use super::{Export, LunLink, fabric, make_first_free, make_folder};
use crate::host::{Marks, file_name, load_module, random_hex, read_attribute, write_attribute};

pub const FABRIC: &str = "loopback";
/// LIO's company id, as targetcli insists, and three digits by which we know our own targets: those of
/// the main instance, and those of the others.
pub const WWN_PREFIXES: [&str; 2] = ["naa.5001405e3e", "naa.5001405e3f"];

/// A name has no room for an instance's tag beside enough random digits, so the initiator's name has the tag.
fn nexus_of(tag: &str) -> String {
    format!("{}{tag:0>6}", WWN_PREFIXES[1])
}

pub(super) fn is_made_by(target: &Path, marks: &Marks) -> bool {
    match marks.tag() {
        None => file_name(target).starts_with(WWN_PREFIXES[0]),
        Some(tag) => read_attribute(target.join("tpgt_1/nexus")) == Some(nexus_of(tag)),
    }
}

/// Returns once the kernel has scanned the LUN, which needs the backstore to be served. The block device
/// follows a moment later. On failure nothing is left.
pub fn export(marks: &Marks, backstore: &Path) -> Result<Export> {
    let fabric = fabric(FABRIC, "tcm_loop", "tcm_loop")?;
    load_module("sd_mod", "SCSI disk driver")?;
    let wwn = || {
        format!(
            "{}{}",
            WWN_PREFIXES[usize::from(marks.tag().is_some())],
            random_hex(6)
        )
    };
    let target = make_first_free(std::iter::repeat_with(|| fabric.join(wwn())))?;
    let export = Export {
        backstore: backstore.to_owned(),
        group: target.join("tpgt_1"),
        lun: 0,
    };
    let set_up = || {
        make_folder(&export.group)?;
        write_attribute(
            export.group.join("nexus"),
            &marks.tag().map_or_else(wwn, nexus_of),
        )?;
        make_folder(&export.lun_folder())?;
        LunLink::change(backstore.to_owned(), export.lun_folder().join("disk"), true)
    };
    set_up()
        .inspect_err(|_| drop(export.remove()))
        .map(|()| export)
}
