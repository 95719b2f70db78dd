//! What an instance has on this machine: its folder, its lock and its labels.

pub mod folder;
pub mod labels;
pub mod runtime;
