//! Filesystems, and the namespaces that they are mounted in.

pub mod filesystem;
pub mod namespaces;
pub mod table;
