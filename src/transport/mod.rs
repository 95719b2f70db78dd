//! The transports: each turns its wire format into requests, and their outcomes into replies.

mod alarm;
mod errno;
pub mod nbd;
mod path;
mod recovery;
pub mod tcmu;
#[cfg(test)]
mod tests;
mod thread;
pub mod ublk;

pub use path::{Abandoned, Path};
pub use recovery::labelled_devices;
