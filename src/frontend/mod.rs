//! The ways in which commands reach a disk.

pub mod tcmu;

use std::time::Duration;

/// How every queue trades latency for throughput.
#[derive(Debug, Clone, Copy)]
pub struct Pace {
    /// How long a queue watches for the next command before it sleeps.
    pub poll: Duration,
    /// Most commands to one doorbell.
    pub batch: usize,
}

/// Queues keep large buffers off their stacks.
const STACK_SIZE: usize = 256 << 10;

/// Starts the thread of a queue.
pub fn spawn_queue(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> std::io::Result<std::thread::JoinHandle<()>> {
    std::thread::Builder::new()
        .name(name.to_owned())
        .stack_size(STACK_SIZE)
        .spawn(work)
}
