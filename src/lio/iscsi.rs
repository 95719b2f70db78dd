//! A path to a backstore over iSCSI: a target of its own with one LUN.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::{Export, fabric, link, make_first_free, make_folder};
use crate::host::write_attribute;

/// `.invalid` is nobody's domain.
pub const IQN_PREFIX: &str = "iqn.2026-12.invalid.tcmu-mem:";
const PORT: u16 = 3260;
const MAX_IQN_LEN: usize = 223;
const MAX_CREDENTIAL_LEN: usize = 255;

/// Who may reach a target. It has no `Debug`, so that the secret cannot stray into a log.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Admission {
    pub portal: Option<SocketAddr>,
    pub allow: Vec<String>,
    /// User and secret.
    pub chap: Option<(String, String)>,
}

pub fn parse_portal(text: &str) -> Result<SocketAddr> {
    let without_port = || {
        text.trim_matches(['[', ']'])
            .parse::<IpAddr>()
            .map(|address| SocketAddr::new(address, PORT))
    };
    let portal = text
        .parse()
        .or_else(|_| without_port())
        .ok()
        .filter(|portal| portal.port() != 0);
    portal.ok_or_else(|| {
        anyhow!("write an IP address with or without a port, as 192.0.2.7 or [::1]:3261")
    })
}

pub fn parse_iqn(text: &str) -> Result<String> {
    let plain = text.len() <= MAX_IQN_LEN
        && text
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || ".-:_".contains(letter));
    ensure!(
        plain
            && ["iqn.", "eui.", "naa."]
                .iter()
                .any(|kind| text.starts_with(kind)),
        "write the initiator's name, as in its /etc/iscsi/initiatorname.iscsi"
    );
    Ok(text.to_owned())
}

impl Admission {
    fn portal(&self) -> SocketAddr {
        self.portal.unwrap_or((Ipv4Addr::LOCALHOST, PORT).into())
    }

    pub fn check(&self) -> Result<()> {
        let portal = self.portal();
        ensure!(
            portal.ip().is_loopback() || !self.allow.is_empty() || self.chap.is_some(),
            "anyone who can reach {portal} could use the disk; add --allow IQN, or --chap-user with a secret"
        );
        for (what, text) in self
            .chap
            .iter()
            .flat_map(|(user, secret)| [("user", user), ("secret", secret)])
        {
            let fits =
                (1..=MAX_CREDENTIAL_LEN).contains(&text.len()) && !text.contains(char::is_control);
            // LIO takes that word to mean that there is none.
            ensure!(
                fits && !text.starts_with("NULL"),
                "a CHAP {what} is one line of 1 to {MAX_CREDENTIAL_LEN} bytes that does not start with NULL"
            );
        }
        self.allow
            .iter()
            .try_for_each(|iqn| parse_iqn(iqn).map(drop))
    }

    fn write_credentials(&self, folder: &Path) -> Result<()> {
        let Some((user, secret)) = &self.chap else {
            return Ok(());
        };
        write_attribute(folder.join("auth/userid"), user)?;
        write_attribute(folder.join("auth/password"), secret)
    }
}

/// The target's name holds the disk's name and some of its id, so that it is the same after a replug and
/// differs between machines. On failure nothing is left.
pub fn export(backstore: &Path, name: &str, id: &str, admission: &Admission) -> Result<Export> {
    admission.check()?;
    let portal = admission.portal();
    // LIO itself takes any address, and would then be out of everyone's reach.
    let mut any_port = portal;
    any_port.set_port(0);
    ensure!(
        UdpSocket::bind(any_port).is_ok(),
        "cannot listen on {portal}: the address is not this machine's; choose another with --portal"
    );
    let fabric = fabric("iscsi", "iscsi_target_mod", "iSCSI target")?;
    let name = name
        .to_ascii_lowercase()
        .replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
    let target = make_first_free(
        (1..).map(|path| fabric.join(format!("{IQN_PREFIX}{name}.{id:.8}.{path}"))),
    )?;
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
        let open = admission.allow.is_empty();
        let attributes = [
            ("authentication", admission.chap.is_some()),
            ("demo_mode_write_protect", false),
            ("generate_node_acls", open),
        ];
        for (attribute, on) in attributes {
            write_attribute(
                group.join("attrib").join(attribute),
                if on { "1" } else { "0" },
            )?;
        }
        admission.write_credentials(group)?;
        for acl in admission
            .allow
            .iter()
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
            .map(|iqn| group.join("acls").join(iqn))
        {
            make_folder(&acl)?;
            make_folder(&acl.join("lun_0"))?;
            link(&export.lun_folder(), &acl.join("lun_0/disk"))?;
            admission.write_credentials(&acl)?;
        }
        std::fs::create_dir(group.join("np").join(portal.to_string()))
            .ok()
            .with_context(|| {
                format!(
                    "cannot listen on {portal}: the port is taken; choose another with --portal"
                )
            })?;
        write_attribute(group.join("enable"), "1")
    };
    set_up()
        .inspect_err(|_| drop(export.remove()))
        .map(|()| export)
}
