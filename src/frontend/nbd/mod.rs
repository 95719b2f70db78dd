//! Serving a disk over NBD: to this machine's kernel, or to whoever connects to a socket.

mod connection;
mod device;
mod handshake;
mod listener;
mod netlink;
#[cfg(test)]
mod tests;
mod transmission;
mod wire;

pub use device::{Device, abandoned};
pub use listener::{Address, Listener};
pub use netlink::resize;
