//! The control socket between commands and the daemon. Both ends are this program, so the protocol is private.

pub mod client;
mod connection;
mod protocol;

pub use connection::{Connection, Frame, Hangup};
pub use protocol::*;
