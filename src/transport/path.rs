//! A path to a disk that does not go through LIO.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::engine::Disk;
use crate::host::{BlockDevice, Labels};

/// Dropping it leaves it for the next daemon.
pub trait Path: Send + Sync {
    /// As `--via` names it.
    fn transport(&self) -> &'static str;

    /// What users reach it by: a device or a URL.
    fn address(&self) -> String;

    fn device(&self) -> Option<BlockDevice> {
        None
    }

    /// A user that its block device does not show.
    fn user(&self) -> Option<String> {
        None
    }

    /// Whether it has been removed, by us or by anyone.
    fn is_gone(&self) -> bool {
        false
    }

    fn check_can_grow(&self) -> Result<()> {
        Ok(())
    }

    fn grow(&self, _size: u64) -> Result<()> {
        Ok(())
    }

    /// Says for how long a request may be held from now on, if at all.
    fn expect_holds(&self, _longest: Option<Duration>) {}

    fn remove(&self) -> Result<()>;
}

/// A device that the kernel has from another daemon: an earlier one, or another instance's.
pub trait Abandoned: Send {
    fn device(&self) -> BlockDevice;

    fn is_made_by(&self, labels: &Labels) -> bool;

    /// Whether it has no server at this moment.
    fn is_unserved(&self) -> bool;

    fn leads_to(&self, disk: &Disk) -> bool;

    fn resume(&self, disk: &Arc<Disk>) -> Result<Arc<dyn Path>>;

    /// Fails its I/O, which would otherwise wait for a disk that is gone.
    fn remove(&self) -> Result<()>;
}
