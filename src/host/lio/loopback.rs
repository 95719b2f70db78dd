//! A path to a backstore through tcm_loop: a SCSI host of its own with one LUN.

use std::path::Path;

use anyhow::Result;

use super::{Export, fabric, make_first_free, make_folder};
use crate::host::{Helper, Task, load_module, random_hex, write_attribute};

pub const FABRIC: &str = "loopback";
/// LIO's company id, as targetcli insists, and three digits by which we know our own targets.
pub const WWN_PREFIX: &str = "naa.5001405e3e";

/// Returns once the kernel has scanned the LUN, which needs the backstore to be served. The block device
/// follows a moment later. On failure nothing is left.
pub fn export(backstore: &Path) -> Result<Export> {
    let fabric = fabric(FABRIC, "tcm_loop", "tcm_loop")?;
    load_module("sd_mod", "SCSI disk driver")?;
    let wwn = || format!("{WWN_PREFIX}{}", random_hex(6));
    let target = make_first_free(std::iter::repeat_with(|| fabric.join(wwn())))?;
    let export = Export {
        backstore: backstore.to_owned(),
        group: target.join("tpgt_1"),
        lun: 0,
    };
    let set_up = || {
        make_folder(&export.group)?;
        write_attribute(export.group.join("nexus"), &wwn())?;
        make_folder(&export.lun_folder())?;
        Task::Link {
            original: backstore.to_owned(),
            link: export.lun_folder().join("disk"),
        }
        .run()
    };
    set_up()
        .inspect_err(|_| drop(export.remove()))
        .map(|()| export)
}
