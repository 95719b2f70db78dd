//! Real SCSI disks in RAM, for tests. This one gets a disk with a bad sector:
//!
//! ```no_run
#![doc = include_str!("../docs/examples/bad-sector.rs")]
//! ```
//!
//! The disk is removed when it is dropped, or when the test's process dies. Depend on the library alone like this:
//!
//! ```toml
//! [dev-dependencies]
//! tcmu-mem = { git = "<URL>", default-features = false }
//! ```
//!
//! A daemon serves the disks. [`Client`] starts one when it is needed, from the `tcmu-mem` program on `PATH`.
//! A block device needs root. Any user can have a disk that serves NBD clients, with [`DiskSpec::listen`].
//!
//! Start at [`DiskSpec`] for the kinds of disk, and at [`Disk`] for faults, snapshots and power cuts.
#![warn(missing_docs)]
#![allow(clippy::test_attr_in_doctest)]

// The program uses all of it. Only what is named below is kept from one release to the next.
#[doc(hidden)]
pub mod api;

#[doc(inline)]
pub use api::{Client, Disk, DiskSpec, Error, ErrorKind, Result, Rule, Via};
