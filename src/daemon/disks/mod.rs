//! How disks come and go, with their backstores, links and owners.

pub mod adoption;
pub mod folders;
pub mod links;
pub mod loading;
pub mod owners;
pub mod prune;
pub mod removal;
pub mod rings;
pub mod stale;
