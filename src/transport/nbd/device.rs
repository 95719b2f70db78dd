//! A disk as `/dev/nbdN`: the kernel's client on one end of some socket pairs, and a thread on the other end of each.
//!
//! The kernel keeps the device while no daemon runs, and its backend's name says which disk it is a path to.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::socket::{setsockopt, sockopt};

use super::connection::{self, Socket};
use super::netlink;
use super::receivers;
use super::task::Resize;
use super::transmission::Terms;
use crate::engine::Disk;
use crate::host::{BlockDevice, Helper, Label, Labels, entries, file_name, load_module};
use crate::transport::alarm::Alarm;
use crate::transport::path::{self, Path};
use crate::transport::thread::{Queues, spawn_queue};

/// The kernel sends a dead daemon's requests again only at their timeout, so this is the pause of a restart.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
const KERNEL_DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const SOCKET_BUFFER_BYTES: usize = 4 << 20;
const RECONNECTION_PAUSE: Duration = Duration::from_millis(20);
/// Beside one for each socket, since a try may leave the kernel only one more idle worker.
const SPARE_TRIES: u8 = 8;

fn block_device(index: u32) -> BlockDevice {
    BlockDevice(format!("nbd{index}"))
}

fn bears(index: u32, label: &str) -> bool {
    block_device(index).attribute("backend").as_deref() == Some(label)
}

/// The kernel has a hardware queue for each socket that it uses, which is at most one for each CPU.
fn count_sockets(index: u32) -> usize {
    entries(block_device(index).sysfs().join("mq")).len()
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

/// Returns the device's index, and our ends of its sockets.
fn connect(disk: &Disk, label: &str, sockets: u8) -> Result<(u32, Vec<Socket>)> {
    for _ in 0..sockets + SPARE_TRIES {
        let (ours, theirs): (Vec<_>, Vec<_>) =
            (0..sockets).map(|_| socket_pair()).collect::<Result<_>>()?;
        let index = netlink::connect(&disk.config(), label, &theirs)?;
        let started = receivers::have_started(&ours, &theirs);
        if matches!(started, Ok(true)) {
            return Ok((index, ours));
        }
        if bears(index, label) {
            netlink::disconnect(index)?;
            announce_disconnection(index);
        }
        started.context("cannot connect an NBD device")?;
        log::info!(
            "{}: the kernel is not reading every socket of nbd{index}; connecting again",
            disk.name()
        );
    }
    bail!(
        "the kernel has not started to read an NBD device's sockets; try again when the machine is less busy"
    )
}

/// The kernel announces none while the device is open, and the links to it have to go.
fn announce_disconnection(index: u32) {
    let _ = block_device(index).set("uevent", "change");
}

pub struct Device {
    index: u32,
    label: String,
    sockets: Queues,
}

pub struct Abandoned {
    index: u32,
    backend: String,
    label: Label,
}

pub fn labelled() -> Vec<Abandoned> {
    let found = |path: std::path::PathBuf| {
        let index = file_name(&path).strip_prefix("nbd")?.parse().ok()?;
        let backend = block_device(index).attribute("backend")?;
        Some(Abandoned {
            index,
            label: Label::parse(&backend)?,
            backend,
        })
    };
    entries("/sys/block")
        .into_iter()
        .filter_map(found)
        .collect()
}

impl path::Abandoned for Abandoned {
    fn device(&self) -> BlockDevice {
        block_device(self.index)
    }

    fn is_made_by(&self, labels: &Labels) -> bool {
        labels.has_made(&self.label)
    }

    /// The kernel keeps a new socket only in the place of a dead one, and closes any other.
    fn is_unserved(&self) -> bool {
        let offer = |_| {
            let (mut ours, theirs) = Socket::pair().ok()?;
            netlink::reconnect(self.index, &self.backend, theirs).ok()?;
            ours.set_nonblocking(true).ok()?;
            (!matches!(ours.read(&mut [0]), Ok(0))).then_some(ours)
        };
        bears(self.index, &self.backend)
            && (0..count_sockets(self.index))
                .map(offer)
                .collect::<Option<Vec<_>>>()
                .is_some()
    }

    fn leads_to(&self, disk: &Disk) -> bool {
        self.label.id == disk.id
    }

    fn resume(&self, disk: &Arc<Disk>) -> Result<Arc<dyn Path>> {
        let sockets = (0..count_sockets(self.index)).map(|_| None);
        Ok(Arc::new(Device::serve(
            disk,
            self.index,
            &self.backend,
            sockets,
        )?))
    }

    fn remove(&self) -> Result<()> {
        Device {
            index: self.index,
            label: self.backend.clone(),
            sockets: Queues::default(),
        }
        .remove()
    }
}

impl Device {
    pub fn create(labels: &Labels, disk: &Arc<Disk>, sockets: u8) -> Result<Device> {
        load_module("nbd", "NBD client")?;
        let label = labels.label(&disk.id);
        let (index, ours) = connect(disk, &label, sockets)?;
        let device = Device::serve(disk, index, &label, ours.into_iter().map(Some))
            .inspect_err(|_| drop(netlink::disconnect(index)))?;
        // The default cuts large transfers into pieces of 128 KiB.
        let stated = disk.config().options.device.max_transfer;
        let kib = stated.map_or(1024, |size| size >> 10).to_string();
        match block_device(index).tune(&[("max_sectors_kb", &kib)]) {
            Err(error) if stated.is_some() => device.remove().and(Err(error)),
            _ => Ok(device),
        }
    }

    /// The sockets are those of `connect`. A thread that is given none makes one.
    fn serve(
        disk: &Arc<Disk>,
        index: u32,
        label: &str,
        sockets: impl Iterator<Item = Option<Socket>>,
    ) -> Result<Device> {
        let queues = Queues::default();
        for socket in sockets {
            let (disk, alarm) = (disk.clone(), Alarm::for_changes_of(disk)?);
            let (own_alarm, label) = (alarm.clone(), label.to_owned());
            let serve = move || {
                keep_connected(&disk, index, &label, socket, &own_alarm);
                if !own_alarm.is_stopping() {
                    own_alarm.stop();
                    announce_disconnection(index);
                }
            };
            queues.add(alarm, spawn_queue(&format!("nbd{index}"), serve)?);
        }
        Ok(Device {
            index,
            label: label.to_owned(),
            sockets: queues,
        })
    }
}

/// Returns when the device has been disconnected, by us or by anyone.
fn keep_connected(disk: &Disk, index: u32, label: &str, mut socket: Option<Socket>, alarm: &Alarm) {
    while !alarm.is_stopping() && bears(index, label) {
        let reconnect = || {
            socket_pair()
                .and_then(|(ours, theirs)| netlink::reconnect(index, label, theirs).map(|()| ours))
        };
        let sent_ahead = socket.as_ref().map_or(0, |_| receivers::SENT_AHEAD.len());
        let Ok(socket) = socket.take().map_or_else(reconnect, Ok) else {
            return;
        };
        if connection::serve(
            &socket,
            disk,
            Terms {
                kernel: true,
                sent_ahead,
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
        self.sockets.have_ended() || !bears(self.index, &self.label)
    }

    fn grow(&self, size: u64) -> Result<()> {
        Resize {
            index: self.index,
            label: self.label.clone(),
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
        if bears(self.index, &self.label) {
            netlink::disconnect(self.index)?;
            let _ = set_timeout(self.index, KERNEL_DEFAULT_TIMEOUT);
        }
        self.sockets.join();
        Ok(())
    }
}
