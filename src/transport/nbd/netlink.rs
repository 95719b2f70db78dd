//! Telling the kernel's NBD client about our sockets, through generic netlink.

use std::os::fd::AsRawFd;

use anyhow::{Context, Result, anyhow};
use neli::consts::nl::{NlmF, NlmFFlags};
use neli::consts::socket::NlFamily;
use neli::err::NlError;
use neli::genl::{Genlmsghdr, Nlattr};
use neli::nl::{NlPayload, Nlmsghdr};
use neli::socket::NlSocketHandle;
use neli::types::Buffer;
use neli::{Size, ToBytes};

use super::connection::Socket;
use super::wire::transmission_flags;
use crate::engine::Config;

const CONNECT: u8 = 1;
const DISCONNECT: u8 = 2;
const RECONFIGURE: u8 = 3;

const INDEX: u16 = 1;
const SIZE: u16 = 2;
const BLOCK_SIZE: u16 = 3;
const TIMEOUT: u16 = 4;
const SERVER_FLAGS: u16 = 5;
const SOCKETS: u16 = 7;
const DEAD_CONNECTION_TIMEOUT: u16 = 8;
const BACKEND: u16 = 10;
const SOCKET_ITEM: u16 = 1;
const SOCKET_DESCRIPTOR: u16 = 1;

type Attribute = Nlattr<u16, Buffer>;
type Message = Genlmsghdr<u8, u16>;

fn attribute(kind: u16, value: impl Size + ToBytes) -> Attribute {
    Nlattr::new(false, false, kind, value).expect("numbers and text can always be written")
}

fn nest(kind: u16, children: impl IntoIterator<Item = Attribute>) -> Attribute {
    let mut parent =
        Nlattr::new(true, false, kind, Buffer::new()).expect("nothing can always be written");
    children.into_iter().for_each(|child| {
        parent
            .add_nested_attribute(&child)
            .expect("an attribute can always be written")
    });
    parent
}

fn socket_list(sockets: &[Socket]) -> Attribute {
    nest(
        SOCKETS,
        sockets.iter().map(|socket| {
            nest(
                SOCKET_ITEM,
                [attribute(SOCKET_DESCRIPTOR, socket.as_raw_fd() as u32)],
            )
        }),
    )
}

/// Returns the index in the kernel's reply, if there is one.
fn call(command: u8, attributes: impl IntoIterator<Item = Attribute>) -> Result<Option<u32>> {
    let mut socket = NlSocketHandle::connect(NlFamily::Generic, None, &[])?;
    let family = socket
        .resolve_genl_family("nbd")
        .map_err(|_| anyhow!("the module nbd is not loaded"))?;
    let payload = NlPayload::Payload(Message::new(command, 1, attributes.into_iter().collect()));
    // A connection is answered anyway, and the other commands only if we ask.
    let flags = NlmFFlags::new(if command == CONNECT {
        &[NlmF::Request]
    } else {
        &[NlmF::Request, NlmF::Ack]
    });
    socket
        .send(Nlmsghdr::new(None, family, flags, None, None, payload))
        .map_err(|error| anyhow!("{error}"))?;
    match socket.recv::<u16, Message>() {
        Ok(reply) => Ok(reply.and_then(|reply| {
            reply
                .nl_payload
                .get_payload()?
                .get_attr_handle()
                .get_attr_payload_as(INDEX)
                .ok()
        })),
        Err(NlError::Nlmsgerr(refusal)) => {
            Err(std::io::Error::from_raw_os_error(-refusal.error).into())
        }
        Err(error) => Err(anyhow!("{error}")),
    }
}

/// Returns N of the free `/dev/nbdN` that the kernel has chosen.
pub fn connect(config: &Config, label: &str, sockets: &[Socket]) -> Result<u32> {
    let numbers = [
        (SIZE, config.size),
        (BLOCK_SIZE, config.block_size.into()),
        // With any other value a timeout would also close the socket of a device that has only one.
        (TIMEOUT, 0),
        (
            SERVER_FLAGS,
            transmission_flags(config, config.options.is_volatile()).into(),
        ),
        (DEAD_CONNECTION_TIMEOUT, config.timeout_seconds.into()),
    ];
    let attributes = numbers
        .into_iter()
        .map(|(kind, value)| attribute(kind, value))
        .chain([attribute(BACKEND, label), socket_list(sockets)]);
    call(CONNECT, attributes)
        .and_then(|index| index.context("the kernel names no device"))
        .context("cannot connect an NBD device")
}

/// Replaces one dead socket. If none is dead the kernel drops the new one.
pub fn reconnect(index: u32, label: &str, socket: Socket) -> Result<()> {
    call(
        RECONFIGURE,
        [
            attribute(INDEX, index),
            attribute(BACKEND, label),
            socket_list(&[socket]),
        ],
    )
    .map(drop)
}

pub fn resize(index: u32, label: &str, size: u64) -> Result<()> {
    call(
        RECONFIGURE,
        [
            attribute(INDEX, index),
            attribute(BACKEND, label),
            attribute(SIZE, size),
        ],
    )
    .map(drop)
    .context("cannot resize the NBD device")
}

pub fn disconnect(index: u32) -> Result<()> {
    call(DISCONNECT, [attribute(INDEX, index)])
        .map(drop)
        .context("cannot disconnect the NBD device")
}
