//! A path to a backstore over iSCSI: a target of its own with one LUN.

use std::path::Path;

use anyhow::Result;

use super::{Export, fabric, link, make_first_free, make_folder, portal};
use crate::api::{IscsiAccess, parse_iqn};
use crate::host::{Labels, write_attribute};

/// `.invalid` is nobody's domain.
pub const IQN_PREFIX: &str = "iqn.2026-12.invalid.tcmu-mem";

pub(super) fn iqn_prefix(labels: &Labels) -> String {
    labels.tag().map_or_else(
        || format!("{IQN_PREFIX}:"),
        |tag| format!("{IQN_PREFIX}.{tag}:"),
    )
}

fn write_credentials(access: &IscsiAccess, folder: &Path) -> Result<()> {
    let Some((user, secret)) = &access.chap else {
        return Ok(());
    };
    write_attribute(folder.join("auth/userid"), user)?;
    write_attribute(folder.join("auth/password"), secret)
}

/// The target's name holds the disk's name and some of its id, so that it is the same after a replug and
/// differs between machines. On failure nothing is left.
pub fn export(
    labels: &Labels,
    backstore: &Path,
    name: &str,
    id: &str,
    access: &IscsiAccess,
) -> Result<Export> {
    let prefix = iqn_prefix(labels);
    let fabric = fabric("iscsi", "iscsi_target_mod", "iSCSI target")?;
    let name = name
        .to_ascii_lowercase()
        .replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
    let target =
        make_first_free((1..).map(|path| fabric.join(format!("{prefix}{name}.{id:.8}.{path}"))))?;
    let export = Export {
        backstore: backstore.to_owned(),
        group: target.join("tpgt_1"),
        lun: 0,
    };
    let group = &export.group;
    let set_up = || {
        make_folder(group)?;
        make_folder(&export.lun_folder())?;
        link(backstore, &export.lun_folder().join("disk"))?;
        let open = access.allow.is_empty();
        let attributes = [
            ("authentication", access.chap.is_some()),
            ("demo_mode_write_protect", false),
            ("generate_node_acls", open),
        ];
        for (attribute, on) in attributes {
            write_attribute(
                group.join("attrib").join(attribute),
                if on { "1" } else { "0" },
            )?;
        }
        write_credentials(access, group)?;
        let allowed = access.allow.iter().map(|iqn| parse_iqn(iqn));
        for iqn in allowed.collect::<Result<std::collections::BTreeSet<_>, _>>()? {
            let acl = group.join("acls").join(iqn);
            make_folder(&acl)?;
            make_folder(&acl.join("lun_0"))?;
            link(&export.lun_folder(), &acl.join("lun_0/disk"))?;
            write_credentials(access, &acl)?;
        }
        portal::listen(group, access)?;
        write_attribute(group.join("enable"), "1")
    };
    set_up()
        .inspect_err(|_| drop(export.remove()))
        .map(|()| export)
}
