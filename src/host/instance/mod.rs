//! What an instance has on this machine: its folder and its lock.

pub mod folder;
pub mod runtime;
