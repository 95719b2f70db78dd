//! Linux keeps a copy of a zoned device's write pointers, and fails a write that disagrees with it.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::host::process::helper::Helper;
use crate::host::sys;

const MOST_ATTENTIONS: usize = 5;

/// Linux distrusts its copy only after a write to the zone has failed, and takes the pointer from the next
/// report. So this writes to each zone, while the disk refuses every write, and then asks about it.
#[derive(Serialize, Deserialize)]
pub struct ForgetPointers {
    pub device: PathBuf,
    pub block_size: usize,
    /// Of the zones, in bytes.
    pub starts: Vec<u64>,
}

impl Helper for ForgetPointers {
    const NAME: &str = "zones";

    fn dies_with_caller(&self) -> bool {
        true
    }

    fn perform(self) -> Result<()> {
        let device = File::options()
            .read(true)
            .write(!self.starts.is_empty())
            .custom_flags(libc::O_DIRECT)
            .open(&self.device)?;
        // Linux fails a report that meets a unit attention, and the next mount with it.
        let _ = (0..MOST_ATTENTIONS).any(|_| sys::report_zone(&device, 0).is_ok());
        let room = vec![0; 2 * self.block_size];
        let block = &room[room.as_ptr().align_offset(self.block_size)..][..self.block_size];
        for start in self.starts {
            // Past the first block, so that it fails in an empty zone too if the daemon restarts meanwhile.
            let written = device.write_at(block, start + self.block_size as u64);
            ensure!(
                written.is_err(),
                "the zone at byte {start} has taken a write"
            );
            sys::report_zone(&device, start).context("cannot report its zones")?;
        }
        Ok(())
    }
}
