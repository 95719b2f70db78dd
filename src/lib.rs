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

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("tcmu-mem needs 64-bit Linux");

// The layers are hidden. Only what is named at the end is kept from one release to the next.
#[doc(hidden)]
pub mod api;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod crash;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod daemon;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod engine;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod host;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod image;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod transport;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod vm;

#[doc(inline)]
pub use api::{
    Client, Disk, DiskSpec, Error, ErrorKind, Fs, PowerCycle, Result, Rule, Throttle, Via,
};
