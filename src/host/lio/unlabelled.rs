//! A folder of LIO bears no tag just after it is made and just before it is removed, and a kill can leave it so.
//!
//! The daemons with a tag share their HBAs' numbers, and during those moments a lock on LIO's root. Whoever has
//! the lock alone knows that what is unlabelled belongs to no living daemon.

use std::fs::{File, TryLockError};
use std::time::{Duration, Instant};

use super::{TARGET, backstore, loopback, remove, remove_if_ours_and_empty};
use crate::host::Labels;
use crate::host::files::lock_unless;

/// Any user can lock the folder, so nobody waits for ever.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

fn lock(try_lock: fn(&File) -> Result<(), TryLockError>) -> Option<File> {
    let (root, began) = (File::open(TARGET).ok()?, Instant::now());
    lock_unless(&root, try_lock, || began.elapsed() > LOCK_TIMEOUT)
        .ok()?
        .then_some(root)
}

/// Keeps the other instances' `remove_unfinished` away until the result is dropped.
pub(super) fn protect(has_tag: bool) -> Option<File> {
    has_tag.then(|| lock(File::try_lock_shared))?
}

/// Removes what a kill can leave under this instance's numbers: an empty HBA or host, or a backstore that is only
/// a folder. Without the lock it is left to `prune`.
pub fn remove_unfinished(labels: &Labels) {
    let has_tag = labels.tag().is_some();
    let hosts = || {
        if has_tag {
            loopback::unlabelled_hosts()
        } else {
            Vec::new()
        }
    };
    if backstore::unfinished_hbas(labels).is_empty() && hosts().is_empty() {
        return;
    }
    let alone = has_tag.then(|| lock(File::try_lock));
    if matches!(alone, Some(None)) {
        return;
    }
    hosts()
        .iter()
        .for_each(|host| drop(remove_if_ours_and_empty(host)));
    for hba in backstore::unfinished_hbas(labels) {
        backstore::folders_in(&hba)
            .chain([hba])
            .for_each(|folder| drop(remove(&folder)));
    }
}
