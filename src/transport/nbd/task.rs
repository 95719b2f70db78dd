//! The call to the kernel's NBD client that waits for I/O on the device.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::netlink;
use crate::host::Helper;

#[derive(Serialize, Deserialize)]
pub struct Resize {
    pub index: u32,
    pub label: String,
    pub size: u64,
}

impl Helper for Resize {
    const NAME: &str = "nbd-resize";

    fn perform(self) -> Result<()> {
        netlink::resize(self.index, &self.label, self.size)
    }
}
