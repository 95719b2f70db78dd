//! A disk as `/dev/nbdN`: the kernel's client on one end of some socket pairs, and a thread on the other end of each.
//!
//! The kernel keeps the device while no daemon runs, and its backend's name says which disk it is a path to.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nix::sys::socket::{setsockopt, sockopt};

use super::connection::{self, Socket};
use super::netlink;
use super::task::Resize;
use super::transmission::Terms;
use crate::engine::Disk;
use crate::host::{BlockDevice, Helper, entries, file_name, load_module};
use crate::transport::alarm::Alarm;
use crate::transport::path::{self, Path};
use crate::transport::thread::{Queues, spawn_queue};

const MARK_PREFIX: &str = "tcmu-mem:";
/// The kernel sends a dead daemon's requests again only at their timeout, so this is the pause of a restart.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
const KERNEL_DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const SOCKET_BUFFER_BYTES: usize = 4 << 20;
const RECONNECTION_PAUSE: Duration = Duration::from_millis(20);

fn block_device(index: u32) -> BlockDevice {
    BlockDevice(format!("nbd{index}"))
}

fn mark_of(disk: &Disk) -> String {
    format!("{MARK_PREFIX}{}", disk.id)
}

fn set_timeout(index: u32, timeout: Duration) -> Result<()> {
    block_device(index).tune(&[("io_timeout", &timeout.as_millis().to_string())])
}

/// Ours, and the kernel's.
fn socket_pair() -> Result<(Socket, Socket)> {
    let pair = Socket::pair()?;
    [&pair.0, &pair.1]
        .into_iter()
        .try_for_each(|socket| setsockopt(socket, sockopt::SndBufForce, &SOCKET_BUFFER_BYTES))?;
    Ok(pair)
}

pub struct Device {
    index: u32,
    mark: String,
    sockets: Queues,
}

/// A device that an earlier daemon has left.
pub struct Abandoned(u32);

pub fn abandoned() -> Vec<Abandoned> {
    let indexes = entries("/sys/block")
        .into_iter()
        .filter_map(|path| file_name(&path).strip_prefix("nbd")?.parse().ok());
    indexes
        .filter(|&index| {
            block_device(index)
                .attribute("backend")
                .is_some_and(|mark| mark.starts_with(MARK_PREFIX))
        })
        .map(Abandoned)
        .collect()
}

impl path::Abandoned for Abandoned {
    fn leads_to(&self, disk: &Disk) -> bool {
        block_device(self.0).attribute("backend") == Some(mark_of(disk))
    }

    fn resume(&self, disk: &Arc<Disk>) -> Result<Arc<dyn Path>> {
        // The kernel has a hardware queue for each socket that it uses, which is at most one for each CPU.
        let sockets = entries(block_device(self.0).sysfs().join("mq"))
            .into_iter()
            .map(|_| None);
        Ok(Arc::new(Device::serve(disk, self.0, sockets)?))
    }

    fn remove(&self) -> Result<()> {
        netlink::disconnect(self.0)
    }
}

impl Device {
    pub fn create(disk: &Arc<Disk>, sockets: u8) -> Result<Device> {
        load_module("nbd", "NBD client")?;
        let (ours, theirs): (Vec<_>, Vec<_>) =
            (0..sockets).map(|_| socket_pair()).collect::<Result<_>>()?;
        let index = netlink::connect(&disk.config(), &mark_of(disk), &theirs)?;
        let device = Device::serve(disk, index, ours.into_iter().map(Some))
            .inspect_err(|_| drop(netlink::disconnect(index)))?;
        // The default cuts large transfers into pieces of 128 KiB.
        let _ = block_device(index).tune(&[("max_sectors_kb", "1024")]);
        Ok(device)
    }

    /// A thread that is given no socket makes one.
    fn serve(
        disk: &Arc<Disk>,
        index: u32,
        sockets: impl Iterator<Item = Option<Socket>>,
    ) -> Result<Device> {
        let queues = Queues::default();
        for socket in sockets {
            let (disk, alarm) = (disk.clone(), Alarm::for_changes_of(disk)?);
            let own_alarm = alarm.clone();
            let serve = move || keep_connected(&disk, index, socket, &own_alarm);
            queues.add(alarm, spawn_queue(&format!("nbd{index}"), serve)?);
        }
        Ok(Device {
            index,
            mark: mark_of(disk),
            sockets: queues,
        })
    }
}

/// Returns when the device has been disconnected, by us or by anyone.
fn keep_connected(disk: &Disk, index: u32, mut socket: Option<Socket>, alarm: &Alarm) {
    let mark = mark_of(disk);
    while !alarm.is_stopping() && block_device(index).attribute("backend").as_ref() == Some(&mark) {
        let reconnect = || {
            socket_pair()
                .and_then(|(ours, theirs)| netlink::reconnect(index, &mark, theirs).map(|()| ours))
        };
        let Ok(socket) = socket.take().map_or_else(reconnect, Ok) else {
            return;
        };
        if connection::serve(
            &socket,
            disk,
            Terms {
                kernel: true,
                ..Terms::default()
            },
            alarm,
        )
        .unwrap_or(false)
        {
            return;
        }
        drop(socket);
        if !alarm.is_stopping() {
            std::thread::sleep(RECONNECTION_PAUSE);
        }
    }
}

impl Path for Device {
    fn transport(&self) -> &'static str {
        "nbd"
    }

    fn address(&self) -> String {
        block_device(self.index).path()
    }

    fn device(&self) -> Option<BlockDevice> {
        Some(block_device(self.index))
    }

    fn is_gone(&self) -> bool {
        self.sockets.have_ended()
    }

    fn grow(&self, size: u64) -> Result<()> {
        Resize {
            index: self.index,
            mark: self.mark.clone(),
            size,
        }
        .run()
    }

    /// A request that a rule holds must not time out first.
    fn expect_holds(&self, longest: Option<Duration>) {
        let timeout = longest.unwrap_or_default().max(REQUEST_TIMEOUT);
        if let Err(error) = set_timeout(self.index, timeout) {
            log::warn!("{error:#}");
        }
    }

    fn remove(&self) -> Result<()> {
        self.sockets.stop();
        // Its number may be another server's by now.
        if block_device(self.index).attribute("backend").as_ref() == Some(&self.mark) {
            netlink::disconnect(self.index)?;
            let _ = set_timeout(self.index, KERNEL_DEFAULT_TIMEOUT);
        }
        self.sockets.join();
        Ok(())
    }
}
