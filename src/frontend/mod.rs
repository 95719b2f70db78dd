//! The ways in which commands reach a disk.

mod alarm;
mod block;
pub mod nbd;
pub mod tcmu;
pub mod ublk;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use alarm::Alarm;

use crate::disk::{Disk, Record};
use crate::host::BlockDevice;

/// How a TCMU queue trades latency for throughput.
#[derive(Debug, Clone, Copy)]
pub struct Pace {
    /// How long a queue watches for the next command before it sleeps.
    pub poll: Duration,
    /// Most commands to one doorbell.
    pub batch: usize,
}

/// A path to a disk that does not go through LIO. Dropping it leaves it for the next daemon.
pub trait Path: Send {
    fn way(&self) -> &'static str;

    /// What users reach it by: a device or a URL.
    fn address(&self) -> String;

    fn device(&self) -> Option<BlockDevice> {
        None
    }

    /// A user that its block device does not show.
    fn user(&self) -> Option<String> {
        None
    }

    /// Whether someone else has removed it.
    fn is_gone(&self) -> bool {
        false
    }

    fn check_can_grow(&self) -> Result<()> {
        Ok(())
    }

    fn grow(&self, _size: u64) -> Result<()> {
        Ok(())
    }

    /// Called when the disk's fault rules have changed.
    fn follow_faults(&self, _record: &Record) {}

    fn remove(&mut self) -> Result<()>;
}

/// A device of ours that the kernel has kept from an earlier daemon.
pub trait Abandoned: Send {
    fn leads_to(&self, disk: &Disk) -> bool;

    fn resume(&self, disk: &Arc<Disk>) -> Result<Box<dyn Path>>;

    /// Fails its I/O, which would otherwise wait for a disk that is gone.
    fn remove(&self) -> Result<()>;
}

pub fn abandoned() -> Vec<Box<dyn Abandoned>> {
    let nbd = nbd::abandoned()
        .into_iter()
        .map(|device| Box::new(device) as _);
    nbd.chain(
        ublk::abandoned()
            .into_iter()
            .map(|device| Box::new(device) as _),
    )
    .collect()
}

/// Queues keep large buffers off their stacks.
const STACK_SIZE: usize = 256 << 10;

/// Starts the thread of a queue.
fn spawn_queue(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> std::io::Result<std::thread::JoinHandle<()>> {
    std::thread::Builder::new()
        .name(name.to_owned())
        .stack_size(STACK_SIZE)
        .spawn(work)
}
