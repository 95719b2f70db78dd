//! Serving a disk over NBD: to this machine's kernel, or to whoever connects to a socket.

mod client;
mod connection;
mod device;
mod handshake;
mod listener;
mod netlink;
mod task;
#[cfg(any(test, fuzzing))]
pub mod testing;
#[cfg(test)]
mod tests;
mod transmission;
mod wire;

pub use client::Client;
pub use device::{Device, labelled};
pub use listener::Listener;
pub use task::Resize;
