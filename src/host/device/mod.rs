//! Block devices: their nodes, links, events and users.

pub mod access;
pub mod block;
mod kernel_log;
pub mod links;
pub mod mounting;
pub mod nodes;
pub mod own_namespace;
pub mod release;
pub mod task;
pub mod uevent;
pub mod usage;
pub mod zones;
