//! What the daemon's threads share.

pub mod context;
pub mod entry;
pub mod events;
pub mod registry;
