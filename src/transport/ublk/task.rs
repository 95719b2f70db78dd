//! The calls to ublk that wait for I/O on the device.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::control::Control;
use crate::host::Helper;

#[derive(Serialize, Deserialize)]
pub enum Task {
    Start { number: u32, pid: u32 },
    Stop { number: u32 },
}

impl Helper for Task {
    const NAME: &str = "ublk";

    /// The kernel does not check that a device's queues are alive before it reads from them.
    fn dies_with_caller(&self) -> bool {
        matches!(self, Task::Start { .. })
    }

    fn perform(self) -> Result<()> {
        match self {
            Task::Start { number, pid } => Control::open()?.start(number, pid),
            Task::Stop { number } => Control::open()?.stop(number),
        }
    }
}
