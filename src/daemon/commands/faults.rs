//! Fault rules and throttles. No command here waits for the disk's other commands.

use crate::api::{Connection, Result, Rule, Throttle, ThrottleOptions};
use crate::daemon::state::entry::Entry;
use crate::host::lio::Export;
use crate::transport::tcmu::timeout_of;

/// In seconds, as sd sets it.
const LINUX_TIMEOUT: u32 = 30;

fn set_timeouts(entry: &Entry, will_hold: bool) {
    let state = entry.disk.state();
    let longest = (will_hold || state.can_hold()).then(|| state.config().timeout());
    drop(state);
    entry
        .direct_paths()
        .iter()
        .for_each(|path| path.expect_holds(longest));
}

/// Keeps Linux from aborting commands that are only meant to be slow. A timeout that the user has set stays.
fn lengthen_scsi_timeouts(entry: &Entry) {
    let seconds = entry.disk.config().timeout_seconds;
    if seconds <= LINUX_TIMEOUT {
        return;
    }
    for device in entry.scsi_devices(&Export::all()) {
        if device.attribute("device/timeout") == Some(LINUX_TIMEOUT.to_string())
            && let Err(error) = device.set("device/timeout", &seconds.to_string())
        {
            log::warn!("{error:#}");
        }
    }
}

/// Tells the disk's paths whether it may hold a request.
pub fn tell_paths(entry: &Entry) {
    let _order = entry.timeouts.lock();
    set_timeouts(entry, false);
    let state = entry.disk.state();
    let is_slow = state.is_throttled() || state.metadata().faults.has_stall();
    drop(state);
    if is_slow {
        lengthen_scsi_timeouts(entry);
    }
}

/// Warns the client of a rule that will not do what it is likely to expect.
pub fn add(connection: &mut Connection, entry: &Entry, rule: Rule) -> Result<u64> {
    let warnings = rule.warnings(&entry.disk.config().options);
    let id = install(entry, rule.can_hold(), rule.is_stall(), || {
        entry.disk.add_fault(rule)
    })?;
    warnings
        .into_iter()
        .for_each(|warning| connection.warn(warning));
    Ok(id)
}

pub fn throttle(entry: &Entry, change: &Throttle) -> Result<ThrottleOptions> {
    if *change == Throttle::default() {
        return Ok(entry.disk.config().options.throttle);
    }
    let is_on = change
        .applied_to(entry.disk.config().options.throttle)
        .is_on();
    if !is_on {
        return entry
            .disk
            .change_throttle(change)
            .inspect(|_| tell_paths(entry));
    }
    install(entry, true, true, || entry.disk.change_throttle(change))
}

fn install<T>(
    entry: &Entry,
    will_hold: bool,
    is_slow: bool,
    change: impl FnOnce() -> Result<T>,
) -> Result<T> {
    // targetcli may have changed it since the disk was made.
    if let Some(seconds) = entry
        .backstore()
        .map(|backstore| timeout_of(&backstore).as_secs() as u32)
        && seconds != entry.disk.config().timeout_seconds
    {
        entry
            .disk
            .edit(|metadata| metadata.config.timeout_seconds = seconds)?;
    }
    let _order = entry.timeouts.lock();
    // The paths hear first: changing a device's timeout waits for whatever would be held by then.
    set_timeouts(entry, will_hold);
    let changed = change().inspect_err(|_| set_timeouts(entry, false))?;
    if is_slow {
        lengthen_scsi_timeouts(entry);
    }
    Ok(changed)
}

pub fn clear(entry: &Entry, id: Option<u64>) -> Result<()> {
    entry.disk.clear_faults(id).map(|()| tell_paths(entry))
}
