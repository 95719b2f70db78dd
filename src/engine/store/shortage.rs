//! Why the store has refused memory. An initiator hears "no space" in any case, but a person needs the cause.

use std::cell::Cell;
use std::sync::Once;

use scsi::StoreError;

#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub enum Shortage {
    #[error("the disk is at its memory limit; raise its `limit`")]
    DiskLimit,
    #[error(
        "the daemon is at its memory limit; delete a disk, or raise the `limit` of 'tcmu-mem serve'"
    )]
    DaemonLimit,
    #[error(
        "the tmpfs that holds the store is full, or the daemon may not use more of it; free some memory, or enlarge the tmpfs"
    )]
    Tmpfs,
    #[error(
        "the daemon has run out of address space, of which each disk takes a gibibyte or more; raise its 'ulimit -v', or vm.max_map_count"
    )]
    AddressSpace,
    #[error("a disk and its clones hold at most 16T together; load an image in place of a clone")]
    PoolSize,
}

thread_local! {
    /// As errno does, it carries what `StoreError` has no room for.
    static LAST: Cell<Shortage> = const { Cell::new(Shortage::DaemonLimit) };
}

impl Shortage {
    /// The cause of this thread's last `StoreError::NoSpace`.
    pub fn last() -> Shortage {
        LAST.get()
    }
}

impl From<Shortage> for StoreError {
    #[cold]
    fn from(shortage: Shortage) -> StoreError {
        static WARNED: [Once; 5] = [const { Once::new() }; 5];
        // Nobody has asked for these limits, and a write's errno cannot name them.
        if !matches!(shortage, Shortage::DiskLimit | Shortage::DaemonLimit) {
            WARNED[shortage as usize].call_once(|| log::warn!("{shortage}"));
        }
        LAST.set(shortage);
        StoreError::NoSpace
    }
}

/// For an error that this thread has just got.
pub fn explain(error: StoreError) -> crate::api::Error {
    match error {
        StoreError::NoSpace => crate::api::error!(Limit, "{}", Shortage::last()),
        StoreError::Failed => crate::api::error!(System, "{error}"),
    }
}
