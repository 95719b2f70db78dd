//! A path to a disk that does not go through LIO.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::api::Transport;
use crate::engine::{Disk, Endpoint};
use crate::host::{BlockDevice, Labels};

/// A transport that the daemon serves itself. Each function gives None for what is another's.
pub trait Driver: Sync {
    fn plug(
        &self,
        transport: &Transport,
        labels: &Labels,
        disk: &Arc<Disk>,
    ) -> Option<Result<Arc<dyn Path>>>;

    /// The devices that any instance has made.
    fn labelled_devices(&self) -> Vec<Box<dyn Abandoned>>;

    /// Listens again where an earlier daemon did.
    fn reopen(&self, _endpoint: &Endpoint, _disk: &Arc<Disk>) -> Option<Result<Arc<dyn Path>>> {
        None
    }

    /// Performs a task in a helper process.
    fn help(&self, name: &str, task: &OsStr) -> Option<Result<()>>;
}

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

    /// Makes a user the owner of what it has in the filesystem, other than a block device.
    fn give_to(&self, _uid: u32) -> Result<()> {
        Ok(())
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
