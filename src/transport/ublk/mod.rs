//! Serving a disk as `/dev/ublkbN`: a thread and an io_uring for each queue.

mod abi;
mod batch;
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

use std::ffi::OsStr;
use std::sync::Arc;

use anyhow::Result;

use super::path::{Abandoned, Driver, Path};
use crate::api::Transport;
use crate::engine::Disk;
use crate::host::{Helper, Labels};
use device::Device;
use task::Task;

pub struct Ublk;

impl Driver for Ublk {
    fn plug(
        &self,
        transport: &Transport,
        labels: &Labels,
        disk: &Arc<Disk>,
    ) -> Option<Result<Arc<dyn Path>>> {
        matches!(transport, Transport::Ublk)
            .then(|| Device::create(labels, disk).map(|path| Arc::new(path) as _))
    }

    fn labelled_devices(&self) -> Vec<Box<dyn Abandoned>> {
        device::labelled()
            .into_iter()
            .map(|device| Box::new(device) as _)
            .collect()
    }

    fn help(&self, name: &str, task: &OsStr) -> Option<Result<()>> {
        (name == Task::NAME).then(|| Task::main(task))
    }
}
