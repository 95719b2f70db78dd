//! A folder of LIO bears no tag just after it is made and just before it is removed, and a kill can leave it so.
//!
//! Daemons share a lock on LIO's root during those moments. Whoever has the lock alone knows that
//! what is unlabelled belongs to no living daemon.

use std::fs::{File, TryLockError};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::{TARGET, backstore, loopback, remove, remove_if_ours_and_empty};

/// Any user can lock the folder, so nobody waits for ever.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(5);

fn lock(try_lock: fn(&File) -> Result<(), TryLockError>) -> Option<File> {
    let root = File::open(TARGET).ok()?;
    let deadline = Instant::now() + LOCK_TIMEOUT;
    loop {
        match try_lock(&root) {
            Ok(()) => return Some(root),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => sleep(RETRY),
            Err(_) => return None,
        }
    }
}

/// Keeps `remove_unlabelled` away until the result is dropped.
pub(super) fn protect() -> Option<File> {
    lock(File::try_lock_shared)
}

/// Removes what kills of instances with a tag have left unlabelled. Without the lock it is left to `prune`.
pub fn remove_unlabelled() {
    if backstore::unlabelled_hbas().is_empty() && loopback::unlabelled_hosts().is_empty() {
        return;
    }
    let Some(_alone) = lock(File::try_lock) else {
        return;
    };
    for host in loopback::unlabelled_hosts() {
        let _ = remove_if_ours_and_empty(&host);
    }
    for hba in backstore::unlabelled_hbas() {
        for folder in backstore::folders_in(&hba) {
            let _ = remove(&folder);
        }
        let _ = remove(&hba);
    }
}
