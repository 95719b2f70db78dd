//! How a new path reaches its disk.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use clap::ValueEnum;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::api::error::{Result, error, require};
use crate::api::limits::{MAX_NBD_SOCKETS, MAX_SOCKET_PATH_LEN};

const DEFAULT_NBD_SOCKETS: u8 = 2;

/// A transport.
#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
#[non_exhaustive]
pub enum Via {
    /// A SCSI disk of this machine, /dev/sdX
    Loop,
    /// An iSCSI target, given as an iscsi:// URL
    Iscsi,
    /// /dev/ublkbN: the fastest, and not SCSI
    Ublk,
    /// /dev/nbdN, or with --listen a socket for qemu and nbdcopy
    Nbd,
}

#[doc(hidden)]
impl From<Via> for Transport {
    fn from(via: Via) -> Transport {
        match via {
            Via::Loop => Transport::Loop,
            Via::Iscsi => Transport::Iscsi(IscsiAccess::default()),
            Via::Ublk => Transport::Ublk,
            Via::Nbd => Transport::NbdDevice {
                sockets: DEFAULT_NBD_SOCKETS,
            },
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Transport {
    #[default]
    Loop,
    Iscsi(IscsiAccess),
    Ublk,
    NbdDevice {
        sockets: u8,
    },
    NbdListener(NbdAddress),
}

/// What a transport's clients speak. The table of options says which can present each.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Interface {
    Scsi,
    Ublk,
    NbdDevice,
    NbdServer,
}

/// Whether a path has a block device on this machine, and how that comes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum DeviceOrigin {
    None,
    /// The kernel makes one before the path is plugged in.
    New,
    /// The SCSI disk driver makes one a moment later.
    Scanned,
    /// The path takes over one that exists.
    Reused,
}

/// What a transport can do.
#[derive(Debug, Clone, Copy)]
pub struct Abilities {
    /// As messages name it.
    pub name: &'static str,
    pub interface: Interface,
    pub needs_root: bool,
    pub device: DeviceOrigin,
    /// Several hosts, targets and LUNs.
    pub has_layouts: bool,
    /// It states sizes as SCSI does. Otherwise they are 32-bit bytes or powers of two, and zones are all alike.
    pub states_any_size: bool,
    /// What its longest transfer is a multiple of.
    pub transfer_unit: u64,
    pub shows_physical: bool,
}

impl Transport {
    pub fn abilities(&self) -> Abilities {
        let direct = |name, interface, device| Abilities {
            name,
            interface,
            needs_root: true,
            device,
            has_layouts: false,
            states_any_size: false,
            transfer_unit: 1,
            shows_physical: true,
        };
        let scsi = |name, device| Abilities {
            states_any_size: true,
            ..direct(name, Interface::Scsi, device)
        };
        match self {
            Transport::Loop => Abilities {
                has_layouts: true,
                ..scsi("tcm_loop", DeviceOrigin::Scanned)
            },
            Transport::Iscsi(_) => scsi("iSCSI", DeviceOrigin::None),
            Transport::Ublk => direct("ublk", Interface::Ublk, DeviceOrigin::New),
            Transport::NbdDevice { .. } => Abilities {
                transfer_unit: 1024,
                shows_physical: false,
                ..direct("/dev/nbdN", Interface::NbdDevice, DeviceOrigin::Reused)
            },
            Transport::NbdListener(_) => Abilities {
                needs_root: false,
                ..direct("NBD", Interface::NbdServer, DeviceOrigin::None)
            },
        }
    }

    pub fn validate(&self) -> Result<()> {
        match self {
            Transport::Loop | Transport::Ublk => Ok(()),
            Transport::Iscsi(access) => access.validate(),
            Transport::NbdDevice { sockets } => {
                require!(
                    (1..=MAX_NBD_SOCKETS).contains(sockets),
                    Invalid,
                    "an NBD device has 1 to {MAX_NBD_SOCKETS} sockets"
                );
                Ok(())
            }
            Transport::NbdListener(address) => address.validate(),
        }
    }
}

const ISCSI_PORT: u16 = 3260;
const MAX_IQN_LEN: usize = 223;
const MAX_CREDENTIAL_LEN: usize = 255;

/// Who may reach a target. It has no `Debug`, so that the secret cannot stray into a log.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IscsiAccess {
    pub portal: Option<SocketAddr>,
    pub allow: Vec<String>,
    /// User and secret.
    pub chap: Option<(String, String)>,
}

pub fn parse_portal(text: &str) -> Result<SocketAddr> {
    let without_port = || {
        text.trim_matches(['[', ']'])
            .parse::<IpAddr>()
            .map(|address| SocketAddr::new(address, ISCSI_PORT))
    };
    let portal = text
        .parse()
        .or_else(|_| without_port())
        .ok()
        .filter(|portal| portal.port() != 0);
    portal.ok_or_else(|| {
        error!(
            Invalid,
            "write an IP address with or without a port, as 192.0.2.7 or [::1]:3261"
        )
    })
}

/// LIO puts an initiator's `iqn.` name in lower case before it compares it.
pub fn parse_iqn(text: &str) -> Result<String> {
    let lower = text.to_ascii_lowercase();
    let text = if lower.starts_with("iqn.") {
        &lower
    } else {
        text
    };
    let plain = text.len() <= MAX_IQN_LEN
        && text
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || ".-:_".contains(letter));
    require!(
        plain
            && ["iqn.", "eui.", "naa."]
                .iter()
                .any(|kind| text.starts_with(kind)),
        Invalid,
        "write the initiator's name, as in its /etc/iscsi/initiatorname.iscsi"
    );
    Ok(text.to_owned())
}

impl IscsiAccess {
    pub fn portal(&self) -> SocketAddr {
        self.portal
            .unwrap_or((Ipv4Addr::LOCALHOST, ISCSI_PORT).into())
    }

    pub fn validate(&self) -> Result<()> {
        let portal = self.portal();
        require!(
            portal.ip().is_loopback() || !self.allow.is_empty() || self.chap.is_some(),
            Invalid,
            "anyone who can reach {portal} could use the disk; add `allow=IQN`, or `chap-user` with a secret"
        );
        for (what, text) in self
            .chap
            .iter()
            .flat_map(|(user, secret)| [("user", user), ("secret", secret)])
        {
            let fits =
                (1..=MAX_CREDENTIAL_LEN).contains(&text.len()) && !text.contains(char::is_control);
            // LIO takes that word to mean that there is none.
            require!(
                fits && !text.starts_with("NULL"),
                Invalid,
                "a CHAP {what} is one line of 1 to {MAX_CREDENTIAL_LEN} bytes that does not start with NULL"
            );
        }
        self.allow
            .iter()
            .try_for_each(|iqn| parse_iqn(iqn).map(drop))
    }
}

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'.')
    .remove(b'-')
    .remove(b'_');

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NbdAddress {
    Unix(PathBuf),
    Tcp(SocketAddr),
}

impl NbdAddress {
    pub fn parse(text: &str) -> Result<NbdAddress> {
        if let Some(path) = text
            .strip_prefix("unix:")
            .or((text.contains('/') || text.ends_with(".sock")).then_some(text))
        {
            let path =
                std::path::absolute(path).map_err(|_| error!(Invalid, "give the socket's path"))?;
            let address = NbdAddress::Unix(path);
            return address.validate().map(|()| address);
        }
        let on_loopback = || {
            text.trim_start_matches("localhost")
                .trim_start_matches(':')
                .parse()
                .map(|port: u16| (Ipv4Addr::LOCALHOST, port).into())
        };
        text.parse()
            .or_else(|_| on_loopback())
            .map(NbdAddress::Tcp)
            .map_err(|_| {
                error!(
                    Invalid,
                    "write a socket's path, a PORT or ADDRESS:PORT, as ./disk.sock or 10809"
                )
            })
    }

    fn validate(&self) -> Result<()> {
        if let NbdAddress::Unix(path) = self {
            require!(
                path.is_absolute(),
                Invalid,
                "give the socket's absolute path"
            );
            require!(
                path.as_os_str().len() <= MAX_SOCKET_PATH_LEN,
                Invalid,
                "a socket's whole path has at most {MAX_SOCKET_PATH_LEN} bytes"
            );
        }
        Ok(())
    }

    pub fn is_local(&self) -> bool {
        !matches!(self, NbdAddress::Tcp(address) if !address.ip().is_loopback())
    }
}

/// As a URL.
impl fmt::Display for NbdAddress {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            NbdAddress::Unix(path) => write!(
                out,
                "nbd+unix:///?socket={}",
                utf8_percent_encode(&path.to_string_lossy(), ESCAPED)
            ),
            NbdAddress::Tcp(address) => write!(out, "nbd://{address}"),
        }
    }
}
