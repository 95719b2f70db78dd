//! The handler's side of TCMU, the user backstore of Linux's LIO target. It knows nothing of SCSI.
//!
//! Subscribe to [`netlink::Events`], then [`scan`] for [`Backstore`]s of your subtype. [`Device::open`]
//! takes one over; its [`Ring`] yields commands and takes their completions, and one
//! [`Device::ring_doorbell`] hands a whole batch back to the kernel.
//!
//! ```no_run
//! # fn main() -> Result<(), uio::Error> {
//! let backstore = uio::wait_for("example")?;
//! let mut device = uio::Device::open(&backstore)?;
//! while device.wait(None)? != uio::Wake::Removed {
//!     device.serve_batch(64, |_cdb, buffer, _sense| buffer.finish(uio::Status::Good))?;
//! }
//! # Ok(())
//! # }
//! ```
#![deny(missing_docs)]

mod abi;
mod backoff;
mod buffer;
mod configfs;
mod device;
mod error;
mod gathering;
pub mod mock;
pub mod netlink;
mod outstanding;
mod polling;
mod priority;
mod region;
mod ring;

pub use abi::{CDB_LEN, SENSE_LEN};
pub use buffer::Buffer;
pub use configfs::{Backstore, CORE, Geometry, scan, wait_for};
pub use device::{Device, Wake, Waker};
pub use error::{Corruption, Error};
pub use gathering::Gathering;
pub use polling::Polling;
pub use priority::Priority;
pub use ring::{Command, Completion, Entry, Ring, Status, TaskManagement};
