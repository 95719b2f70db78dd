//! Telling this machine's kernel that write pointers have moved without it.

use std::time::Instant;

use anyhow::{Context, Result};

use super::paths::DEVICE_TIMEOUT;
use crate::daemon::state::entry::Entry;
use crate::host::lio::Export;
use crate::host::{ForgetPointers, Helper, Uevents};

/// For after a rollback or a power cut.
pub fn refresh_pointers(entry: &Entry) -> Result<()> {
    let config = entry.disk.config();
    if config.options.model.zoned.is_none() {
        return Ok(());
    }
    let _lock = entry.lock()?;
    let devices = entry.local_devices(&Export::all());
    entry.disk.with_moved_zones(|starts| {
        let outcomes = devices.iter().map(|device| {
            let task = ForgetPointers {
                device: device.path().into(),
                block_size: config.block_size as usize,
                starts: starts
                    .iter()
                    .copied()
                    .filter(|_| !config.options.read_only)
                    .collect(),
            };
            task.run().with_context(|| {
                format!(
                    "Linux keeps the old write pointers of {}; detach it and attach it again",
                    device.path()
                )
            })?;
            Uevents::announce_change(device, Instant::now() + DEVICE_TIMEOUT)
        });
        // A path that is down must not keep the others from their turn.
        outcomes.collect::<Vec<_>>().into_iter().collect()
    })
}
