//! Choosing where an iSCSI target listens.
//!
//! LIO gives a target an existing portal of the same address and port, even one that listens in another
//! network namespace.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;

use anyhow::{Context, Result};

use super::TARGET;
use crate::api::{IscsiAccess, refuse};
use crate::host::{entries, file_name};

const ATTEMPTS: usize = 20;

fn lio_portals() -> Vec<SocketAddr> {
    let groups = entries(Path::new(TARGET).join("iscsi"))
        .into_iter()
        .flat_map(entries);
    groups
        .flat_map(|group| entries(group.join("np")))
        .filter_map(|portal| file_name(&portal).parse().ok())
        .collect()
}

/// Either nobody listens there, or LIO does so in this namespace and on no wider address.
fn is_usable(portal: SocketAddr, existing: &[SocketAddr]) -> Result<bool> {
    let is_wider = |other: &SocketAddr| {
        *other != portal && other.port() == portal.port() && other.ip().is_unspecified()
    };
    match TcpListener::bind(portal).map_err(|error| error.kind()) {
        Ok(_) => Ok(!existing.contains(&portal)),
        Err(ErrorKind::AddrInUse) => {
            Ok(existing.contains(&portal) && !existing.iter().any(is_wider))
        }
        // LIO itself takes any address, and would then be out of everyone's reach.
        Err(_) => refuse!(
            Invalid,
            "cannot listen on {portal}: the address is not this machine's; choose another with `portal`"
        ),
    }
}

/// The portal that was asked for, or the default one, or if that is taken another port on loopback.
pub fn choose(access: &IscsiAccess) -> Result<SocketAddr> {
    let (mut portal, existing) = (access.portal(), lio_portals());
    for _ in 0..ATTEMPTS {
        if is_usable(portal, &existing)? {
            return Ok(portal);
        }
        if access.portal.is_some() {
            break;
        }
        portal = TcpListener::bind((portal.ip(), 0))
            .and_then(|free| free.local_addr())
            .context("there is no free port")?;
    }
    Err(taken(portal).into())
}

pub fn taken(portal: SocketAddr) -> crate::api::Error {
    crate::api::error!(
        InUse,
        "cannot listen on {portal}: the port is taken; choose another with `portal`"
    )
}
