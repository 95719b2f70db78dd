//! The kernel's announcements of added, removed and resized backstores.

use std::fmt::Display;

use neli::consts::nl::{NlmF, NlmFFlags};
use neli::consts::socket::NlFamily;
use neli::genl::{Genlmsghdr, Nlattr};
use neli::nl::{NlPayload, Nlmsghdr};
use neli::socket::NlSocketHandle;
use neli::types::GenlBuffer;

use crate::error::Error;

const FAMILY: &str = "TCM-USER";
const GROUP: &str = "config";
const VERSION: u8 = 2;

const ADDED: u8 = 1;
const REMOVED: u8 = 2;
const RECONFIGURED: u8 = 3;
const SET_FEATURES: u8 = 7;

const MINOR: u16 = 2;
const DEVICE_SIZE: u16 = 5;
const REPLIES_SUPPORTED: u16 = 9;

type Message = Genlmsghdr<u8, u16>;

/// An announcement. It may concern a backstore of any subtype.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A backstore is being enabled.
    Added {
        /// N of `/dev/uioN`.
        minor: u32,
    },
    /// A backstore is about to go.
    Removed {
        /// N of `/dev/uioN`.
        minor: u32,
    },
    /// `dev_size` is being written. The attribute still shows the old size.
    Resized {
        /// N of `/dev/uioN`.
        minor: u32,
        /// The new size in bytes.
        size: u64,
    },
    /// Announcements came faster than they were read, and some are lost: scan again.
    Overrun,
}

/// A subscription to [`Event`]s.
pub struct Events(NlSocketHandle);

fn failure(error: impl Display) -> Error {
    Error::Netlink(error.to_string())
}

fn connect() -> Result<NlSocketHandle, Error> {
    NlSocketHandle::connect(NlFamily::Generic, None, &[]).map_err(failure)
}

impl Events {
    /// Subscribes. The module `target_core_user` must be loaded.
    pub fn subscribe() -> Result<Events, Error> {
        let mut socket = connect()?;
        let group = socket
            .resolve_nl_mcast_group(FAMILY, GROUP)
            .map_err(failure)?;
        socket.add_mcast_membership(&[group]).map_err(failure)?;
        Ok(Events(socket))
    }

    /// Waits for the next event.
    pub fn next_event(&mut self) -> Result<Event, Error> {
        loop {
            match self.0.recv::<u16, Message>() {
                Ok(Some(message)) => {
                    if let Some(event) = message.nl_payload.get_payload().and_then(decode) {
                        return Ok(event);
                    }
                }
                Ok(None) => return Err(failure("the socket was closed")),
                // neli keeps only the text of an error, but errno is still the failed call's.
                Err(_) if nix::errno::Errno::last() == nix::errno::Errno::ENOBUFS => {
                    return Ok(Event::Overrun);
                }
                Err(error) => return Err(failure(error)),
            }
        }
    }
}

fn decode(message: &Message) -> Option<Event> {
    let attributes = message.get_attr_handle();
    let minor = attributes.get_attr_payload_as(MINOR).ok()?;
    match message.cmd {
        ADDED => Some(Event::Added { minor }),
        REMOVED => Some(Event::Removed { minor }),
        RECONFIGURED => Some(Event::Resized {
            minor,
            size: attributes.get_attr_payload_as(DEVICE_SIZE).ok()?,
        }),
        _ => None,
    }
}

/// Stops the kernel waiting for handlers to answer its announcements.
///
/// The setting is global and outlives the process that made it. While it is on, a dead handler hangs
/// every creation and deletion, and a live tcmu-runner vetoes the backstores of other handlers.
pub fn turn_replies_off() -> Result<(), Error> {
    let mut socket = connect()?;
    let family = socket.resolve_genl_family(FAMILY).map_err(failure)?;
    let mut attributes = GenlBuffer::new();
    attributes.push(Nlattr::new(false, false, REPLIES_SUPPORTED, 0u8).map_err(failure)?);
    let payload = NlPayload::Payload(Message::new(SET_FEATURES, VERSION, attributes));
    let flags = NlmFFlags::new(&[NlmF::Request, NlmF::Ack]);
    socket
        .send(Nlmsghdr::new(None, family, flags, None, None, payload))
        .map_err(failure)?;
    socket.recv::<u16, Message>().map(drop).map_err(failure)
}

/// Fails the creations and deletions that wait for an answer from a handler which is gone.
pub fn release_waiters() -> Result<(), Error> {
    let set = |parameter: &str, value: &str| {
        let path = std::path::Path::new("/sys/module/target_core_user/parameters").join(parameter);
        std::fs::write(&path, value).map_err(Error::at(&path))
    };
    set("block_netlink", "1")?;
    let released = set("reset_netlink", "1");
    set("block_netlink", "0").and(released)
}
