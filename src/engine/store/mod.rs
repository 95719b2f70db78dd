//! Disks' bytes: pools of pages on tmpfs, with a copy-on-write tree for each disk and snapshot.
//!
//! Every change is ordered so that a kill at any instruction leaves a valid store. `docs/architecture.md`
//! describes the format.

mod allocator;
mod budget;
mod cache;
mod census;
mod compare;
mod contents;
mod copy;
mod cursor;
mod edit;
mod garbage;
mod journal;
mod log;
mod manifest;
mod mapping;
mod pool;
mod recover;
mod replay;
mod seal;
mod shortage;
mod snapshot;
mod survey;
#[cfg(test)]
mod tests;
mod tree;
mod volume;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use crate::api::limits::MAX_SIZE;
pub use budget::Budget;
pub use contents::Contents;
pub use cursor::Cursor;
pub use manifest::Description;
pub use mapping::{Pieces, Window};
pub use recover::{Found, Store};
pub use replay::Recording;
pub use shortage::{Shortage, explain};
pub use snapshot::Frozen;
pub use survey::Survey;
pub use volume::Volume;

/// The unit of allocation.
pub const PAGE_SIZE: u64 = 4096;
/// The version in every pool's header, and in a manifest that requires no feature.
pub const FORMAT: u32 = 1;

/// A page's number in its pool.
type Page = u32;
/// Page 0 is the pool's header, so in a tree it stands for a hole.
const HOLE: Page = 0;

/// A change that a panic cuts short can leak pages until the next start, but never frees one in use. So the
/// other queues and clones of the pool go on.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Marks a moment at which the files differ from the moment before. Tests reopen the store at each.
#[inline]
fn step() {
    #[cfg(test)]
    tests::at_step();
}
