//! What exists: the disks with their paths and owners, their recovery, and the requests that change them.

mod commands;
mod disks;
mod launch;
mod service;
mod state;

pub use disks::loading::ReadImage;
pub use disks::prune::prune;
pub use launch::launch;
pub use service::recovery::delete_without_daemon;
pub use service::serve;
