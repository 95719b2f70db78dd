//! What exists: the disks with their paths and owners, their recovery, and the requests that change them.

mod adoption;
mod bus;
mod clients;
mod contents;
mod context;
mod create;
mod entry;
mod events;
mod faults;
mod launch;
mod links;
mod loading;
mod media;
mod owners;
mod paths;
mod ports;
mod prune;
mod recovery;
mod registry;
mod removal;
mod reports;
mod requests;
mod rings;
mod serve;
mod sleep;
mod zones;

pub use launch::launch;
pub use loading::ReadImage;
pub use prune::prune;
pub use recovery::delete_without_daemon;
pub use serve::serve;
