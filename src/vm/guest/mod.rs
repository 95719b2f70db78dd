//! What this program does inside the machine.

mod command;
mod init;
mod modprobe;
mod root;
mod streams;

pub use init::init;
pub use modprobe::{is_modprobe, modprobe};
