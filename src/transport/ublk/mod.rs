//! Serving a disk as `/dev/ublkbN`: a thread and an io_uring for each queue.

mod abi;
mod control;
mod device;
mod label;
#[cfg(test)]
pub mod mock;
mod queue;
mod task;
mod uring;
mod worker;
mod zones;

pub use device::{Device, labelled};
pub use task::Task;
