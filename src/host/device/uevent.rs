//! Events of block devices, from the kernel or from udev once it has dealt with them.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, setsockopt,
    socket, sockopt,
};

use crate::host::BlockDevice;

const KERNEL_GROUP: u32 = 1;
const UDEV_GROUP: u32 = 2;
/// Room for the events of many disks made at once.
const BACKLOG_BYTES: usize = 16 << 20;

pub struct Uevents(OwnedFd);

pub struct Uevent {
    pub removed: bool,
    /// The device's folder in sysfs.
    pub path: PathBuf,
    /// What whoever asked for the event has labelled it with.
    token: Option<String>,
}

/// In this network namespace, which its events do not leave. Its socket's file may be seen from another,
/// and outlives it.
pub fn udev_runs() -> bool {
    const SOCKET: &str = "/run/udev/control";
    Path::new(SOCKET).exists()
        && crate::host::files::read_attribute("/proc/self/net/unix")
            .is_none_or(|sockets| sockets.lines().any(|line| line.ends_with(SOCKET)))
}

impl Uevents {
    pub fn from_kernel() -> Result<Uevents> {
        Uevents::subscribe(KERNEL_GROUP)
    }

    fn subscribe(group: u32) -> Result<Uevents> {
        let socket = socket(
            AddressFamily::Netlink,
            SockType::Datagram,
            SockFlag::SOCK_CLOEXEC,
            SockProtocol::NetlinkKObjectUEvent,
        );
        let subscribed = socket.and_then(|socket| {
            bind(socket.as_raw_fd(), &NetlinkAddr::new(0, group)).map(|()| socket)
        });
        let socket = subscribed.context("cannot listen for device events")?;
        // With the default size a burst loses events, which only makes a wait longer.
        let _ = setsockopt(&socket, sockopt::RcvBufForce, &BACKLOG_BYTES);
        Ok(Uevents(socket))
    }

    /// Those that say that a device is ready: udev's, where it runs.
    pub fn when_ready() -> Result<Uevents> {
        Uevents::subscribe(if udev_runs() {
            UDEV_GROUP
        } else {
            KERNEL_GROUP
        })
    }

    /// The next event of a block device. None at the deadline.
    pub fn next_event(&self, deadline: Option<Instant>) -> Option<Uevent> {
        let mut message = [0; 8192];
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let timeout = left.map_or(PollTimeout::NONE, |left| {
                left.try_into().unwrap_or(PollTimeout::MAX)
            });
            let received = match poll(
                &mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)],
                timeout,
            ) {
                Ok(0) => return None,
                Ok(_) => recv(self.0.as_raw_fd(), &mut message, MsgFlags::MSG_DONTWAIT),
                Err(errno) => Err(errno),
            };
            let len = match received {
                Ok(len) => len,
                Err(Errno::EINTR | Errno::EAGAIN | Errno::ENOBUFS) => continue,
                Err(_) => return None,
            };
            let text = String::from_utf8_lossy(&message[..len]);
            // udev's binary header runs straight into its first property.
            let property = |key: &str| {
                text.split('\0')
                    .find_map(|item| Some(item.split_once(key)?.1.to_owned()))
            };
            if let (Some("block"), Some(action), Some(path)) = (
                property("SUBSYSTEM=").as_deref(),
                property("ACTION="),
                property("DEVPATH="),
            ) {
                return Some(Uevent {
                    removed: action == "remove",
                    path: format!("/sys{path}").into(),
                    token: property("SYNTH_UUID="),
                });
            }
        }
    }

    /// Waits for an event of a new device, and of each of its partitions.
    pub fn await_device(&self, device: &BlockDevice, deadline: Instant) -> bool {
        let mut seen = Vec::new();
        // The partitions are there by the time that their disk is announced.
        while !device
            .with_partitions()
            .iter()
            .all(|part| seen.iter().any(|path: &PathBuf| path.ends_with(&part.0)))
        {
            match self.next_event(Some(deadline)) {
                Some(event) if event.removed => seen.retain(|path| *path != event.path),
                Some(event) => seen.push(event.path),
                None => return false,
            }
        }
        true
    }

    /// Has udev look at a device again, and waits until it has. Earlier events of the device come first.
    pub fn announce_change(device: &BlockDevice, deadline: Instant) -> Result<()> {
        let (events, token) = (Uevents::when_ready()?, uuid::Uuid::new_v4().to_string());
        device.set("uevent", &format!("change {token}"))?;
        while events
            .next_event(Some(deadline))
            .is_some_and(|event| event.token.as_ref() != Some(&token))
        {}
        Ok(())
    }
}
