//! Choosing where an iSCSI target listens.
//!
//! LIO gives a target an existing portal of the same address and port, even one that listens in another
//! network namespace.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use super::TARGET;
use crate::api::{IscsiAccess, refuse};
use crate::host::{entries, file_name};

const ATTEMPTS: usize = 20;
const PAUSE: Duration = Duration::from_millis(10);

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
fn choose(access: &IscsiAccess) -> Result<Option<SocketAddr>> {
    let (portal, existing) = (access.portal(), lio_portals());
    if is_usable(portal, &existing)? {
        return Ok(Some(portal));
    }
    if access.portal.is_some() {
        return Ok(None);
    }
    let other = TcpListener::bind((portal.ip(), 0))
        .and_then(|free| free.local_addr())
        .context("there is no free port")?;
    Ok(is_usable(other, &existing)?.then_some(other))
}

/// Gives the portal group its portal.
pub fn listen(group: &Path, access: &IscsiAccess) -> Result<()> {
    // Between our look and LIO's bind anyone may take the port, if only for a look of their own.
    for _ in 0..ATTEMPTS {
        if let Some(portal) = choose(access)?
            && std::fs::create_dir(group.join("np").join(portal.to_string())).is_ok()
        {
            return Ok(());
        }
        std::thread::sleep(PAUSE);
    }
    refuse!(
        InUse,
        "cannot listen on {}: the port is taken; choose another with `portal`",
        access.portal()
    )
}
