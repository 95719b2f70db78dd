//! The access state that LIO enforces on a backstore's paths: that of its default port group.

use std::path::Path;

use anyhow::Result;

use crate::api::PathState;
use crate::host::{read_attribute, write_attribute};

const GROUP: &str = "alua/default_tg_pt_gp";

pub fn state(backstore: &Path) -> Option<u8> {
    read_attribute(backstore.join(GROUP).join("alua_access_state"))?
        .parse()
        .ok()
}

pub fn was_altered(backstore: &Path) -> bool {
    read_attribute(backstore.join(GROUP).join("alua_access_status"))
        .is_some_and(|status| status != "None")
}

/// LIO tells the backstore's initiators with a unit attention. The cable's states change nothing here.
pub fn set_state(backstore: &Path, state: PathState) -> Result<()> {
    let Some(code) = state.access_state() else {
        return Ok(());
    };
    let group = backstore.join(GROUP);
    // By default LIO holds each command on a non-optimized path for 100 ms.
    write_attribute(group.join("nonop_delay_msecs"), "0")?;
    write_attribute(group.join("alua_access_state"), &code.to_string())
}

/// Linux waits minutes for a transition to end, and an unmount or an unplug would wait with it.
pub fn end_transition(backstore: &Path, next: PathState) {
    if state(backstore) == PathState::Transitioning.access_state() {
        let _ = set_state(backstore, next);
    }
}

/// The backstores of a disk that has one for each path are `NAME`, `NAME:2` and so on.
pub fn port_name(disk: &str, port: u16) -> String {
    match port {
        1 => disk.to_owned(),
        _ => format!("{disk}:{port}"),
    }
}

/// The inverse of `port_name`. The name may end in an instance's tag.
pub fn split_port(name: &str) -> (&str, u16) {
    let numbered = name.rsplit_once(':').and_then(|(disk, rest)| {
        let port = rest.split('.').next()?.parse().ok()?;
        (port > 1).then_some((disk, port))
    });
    numbered.unwrap_or((name, 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ports_number_comes_back_from_its_name() {
        assert_eq!(
            [1, 2, 256].map(|port| split_port(&port_name("d.2", port)).1),
            [1, 2, 256]
        );
        assert_eq!(split_port("d.2:3.12345"), ("d.2", 3));
        assert_eq!(split_port("a:b"), ("a:b", 1));
    }
}
