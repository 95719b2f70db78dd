//! Adding and clearing fault rules. Neither waits for the disk's other commands.

use crate::api::{Connection, Result, Rule};
use crate::daemon::state::entry::Entry;
use crate::transport::tcmu::timeout_of;

fn set_timeouts(entry: &Entry, will_hold: bool) {
    let state = entry.disk.state();
    let longest =
        (will_hold || state.metadata().faults.can_hold()).then(|| state.config().timeout());
    drop(state);
    entry
        .direct_paths()
        .iter()
        .for_each(|path| path.expect_holds(longest));
}

/// Tells the disk's paths whether its rules may hold a request.
pub fn tell_paths(entry: &Entry) {
    let _order = entry.timeouts.lock();
    set_timeouts(entry, false);
}

/// Warns the client of a rule that will not do what it is likely to expect.
pub fn add(connection: &mut Connection, entry: &Entry, rule: Rule) -> Result<u64> {
    let warnings = rule.warnings(&entry.disk.config().options);
    let id = install(entry, rule)?;
    warnings
        .into_iter()
        .for_each(|warning| connection.warn(warning));
    Ok(id)
}

fn install(entry: &Entry, rule: Rule) -> Result<u64> {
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
    // The paths hear first: changing a device's timeout waits for whatever the rule would hold by then.
    set_timeouts(entry, rule.can_hold());
    entry
        .disk
        .add_fault(rule)
        .inspect_err(|_| set_timeouts(entry, false))
}

pub fn clear(entry: &Entry, id: Option<u64>) -> Result<()> {
    entry.disk.clear_faults(id).map(|()| tell_paths(entry))
}
