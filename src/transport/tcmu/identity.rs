//! What a backstore's attributes add to a disk's configuration. An administrator can change them at any time
//! before the export, so they are read when they are needed.

use std::path::Path;
use std::time::Duration;

use scsi::{Identity, PortGroup};
use uio::Backstore;

use crate::engine::Config;
use crate::host::file_name;
use crate::host::lio::{self, alua};

const VENDOR: &str = "TCMU-MEM";
const PRODUCT: &str = "RAM disk";
const CD_PRODUCT: &str = "RAM CD-ROM";
const REVISION: &str = "0001";
/// What `cmd_time_out=0`, no timeout at all, counts as.
const ENDLESS: Duration = Duration::from_secs(24 * 60 * 60);

/// In a backstore's serial, this comes before a number that other disks may show too. The WWID has all of it, so
/// that multipath does not join them.
const SHOWN_SERIAL: &str = "+scsi_debug.";

pub fn with_shown_serial(unique: String, shown: Option<u32>) -> String {
    shown
        .map(|number| format!("{unique}{SHOWN_SERIAL}{number}"))
        .unwrap_or(unique)
}

/// What the serial number page has.
pub fn shown_serial(config: &Config, identity: &Identity) -> String {
    let own = identity
        .serial
        .split_once(SHOWN_SERIAL)
        .map_or(&*identity.serial, |(_, number)| number);
    config
        .options
        .serial
        .clone()
        .unwrap_or_else(|| own.to_owned())
}

pub fn is_reserved(backstore: &Backstore) -> bool {
    backstore
        .read("pr/res_holder")
        .is_ok_and(|holder| holder.contains("Reservation:"))
}

/// The options come first, then what was set under `wwn/`, then our own defaults.
pub fn identity(config: &Config, backstore: Option<&Backstore>) -> Identity {
    let attribute = |file: &str, lio_default: &str| {
        let text = backstore?.read(file).ok()?.trim().to_owned();
        (!text.is_empty() && text != lio_default).then_some(text)
    };
    let serial = || backstore?.serial().ok().filter(|serial| !serial.is_empty());
    let options = &config.options;
    Identity {
        vendor: options
            .vendor
            .clone()
            .or_else(|| attribute("wwn/vendor_id", "LIO-ORG"))
            .unwrap_or_else(|| VENDOR.into()),
        product: options
            .product
            .clone()
            .or_else(|| attribute("wwn/product_id", ""))
            .unwrap_or_else(|| {
                if options.device.is_cdrom() {
                    CD_PRODUCT
                } else {
                    PRODUCT
                }
                .into()
            }),
        revision: options
            .device
            .revision
            .clone()
            .or_else(|| attribute("wwn/revision", ""))
            .unwrap_or_else(|| REVISION.into()),
        // Disks that show a blank serial must not share a WWID, or multipathd would take them for one.
        serial: options
            .serial
            .clone()
            .filter(|serial| !serial.trim().is_empty())
            .or_else(serial)
            .unwrap_or_else(|| config.own_serial.clone()),
    }
}

/// The number of the backstore's own port group, and the states that LIO enforces on all of the disk's.
pub fn port_groups(config: &Config, backstore: &Backstore) -> (u16, Vec<PortGroup>) {
    let group = |id, folder: &Path| {
        PortGroup::new(
            id,
            alua::state(folder).unwrap_or(0),
            alua::was_altered(folder),
        )
    };
    let own = backstore.folder();
    if !config.options.device.alua {
        return (0, vec![group(0, &own)]);
    }
    let port = |folder: &Path| alua::split_port(&file_name(folder)).1;
    let all = lio::backstore::label_of(&own).map_or_else(
        || vec![own.clone()],
        |label| lio::backstore::labelled_with(&label.id),
    );
    let mut groups: Vec<_> = all
        .iter()
        .map(|folder| group(port(folder), folder))
        .collect();
    groups.sort_by_key(|group| group.id);
    (port(&own), groups)
}

#[cold]
pub fn timeout_of(backstore: &Backstore) -> Duration {
    backstore
        .read_number("attrib/cmd_time_out")
        .ok()
        .filter(|&seconds| seconds > 0)
        .map_or(ENDLESS, Duration::from_secs)
}
