//! Serving a disk over NBD: to this machine's kernel, or to whoever connects to a socket.

mod client;
mod connection;
mod device;
mod handshake;
mod listener;
mod netlink;
mod receivers;
mod task;
#[cfg(any(test, feature = "_fuzzing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod transmission;
mod wire;

use std::ffi::OsStr;
use std::sync::Arc;

use anyhow::Result;

use super::path::{Abandoned, Driver, Path};
use crate::api::Transport;
use crate::engine::{Disk, Endpoint};
use crate::host::{Helper, Labels};
pub use client::Client;
use device::Device;
use listener::Listener;
use task::Resize;

pub struct Nbd;

impl Driver for Nbd {
    fn plug(
        &self,
        transport: &Transport,
        labels: &Labels,
        disk: &Arc<Disk>,
    ) -> Option<Result<Arc<dyn Path>>> {
        Some(match transport {
            Transport::NbdDevice { sockets } => {
                Device::create(labels, disk, *sockets).map(|path| Arc::new(path) as _)
            }
            Transport::NbdListener(address) => {
                Listener::create(disk, address).map(|path| Arc::new(path) as _)
            }
            _ => return None,
        })
    }

    fn labelled_devices(&self) -> Vec<Box<dyn Abandoned>> {
        device::labelled()
            .into_iter()
            .map(|device| Box::new(device) as _)
            .collect()
    }

    fn reopen(&self, endpoint: &Endpoint, disk: &Arc<Disk>) -> Option<Result<Arc<dyn Path>>> {
        (endpoint.transport == listener::TRANSPORT)
            .then(|| Listener::reopen(disk, endpoint).map(|path| Arc::new(path) as _))
    }

    fn help(&self, name: &str, task: &OsStr) -> Option<Result<()>> {
        (name == Resize::NAME).then(|| Resize::main(task))
    }
}
