//! Serving a disk through a TCMU backstore: one thread for its one ring.

mod identity;
mod model;
mod queue;
mod target;
#[cfg(test)]
mod tests;
mod translate;
mod worker;

pub use identity::{identity, shown_serial, timeout_of, with_shown_serial};
#[cfg(test)]
pub use queue::Queue;
pub use worker::{Pace, Worker};
