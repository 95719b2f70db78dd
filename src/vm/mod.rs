//! A throw-away virtual machine that runs one command on this machine's files.
//!
//! QEMU boots a stock kernel with this program as its first process, which `guest` is.

mod cache;
mod channel;
mod console;
mod guest;
mod initramfs;
mod job;
mod kernel;
mod machine;
mod qemu;
mod relay;
mod spec;
mod sys;
mod terminal;

pub use guest::{init, is_modprobe, modprobe};
pub use job::{INIT_ARGUMENT, PROGRAM};
pub use machine::run;
pub use qemu::{find_qemu, has_kvm};
pub use relay::end_by;
pub use spec::{LEAST_MEMORY, Observer, VmSpec};
