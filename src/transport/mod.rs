//! The transports: each turns its wire format into requests, and their outcomes into replies.

mod alarm;
mod errno;
pub mod nbd;
mod path;

pub mod tcmu;
#[cfg(test)]
mod tests;
mod thread;
pub mod ublk;

pub use path::{Abandoned, Driver, Path};

/// Those that do not go through LIO.
pub static DRIVERS: [&dyn Driver; 2] = [&nbd::Nbd, &ublk::Ublk];
