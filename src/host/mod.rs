//! This machine: LIO, modules, udev, mounts, processes, block devices and who uses them. It knows no disk.

mod block;
mod bus;
mod files;
pub mod folder;
mod helper;
mod links;
pub mod lio;
mod machine;
mod marks;
mod modules;
mod process;
mod release;
pub mod runtime;
pub mod sys;
mod task;
mod uevent;
mod usage;

pub use block::BlockDevice;
pub use bus::{BUS_POLICY, BUS_POLICY_FILE};
pub use files::{entries, file_name, read_attribute, write_attribute};
pub use helper::{HELPER_ARGUMENT, Helper};
pub use links::Link;
pub use machine::{kernel_version, random_hex, total_memory};
pub use marks::{Mark, Marks, TAG_DIGITS};
pub use modules::{can_load, load_module};
pub use process::Process;
pub use release::release;
pub use task::Task;
pub use uevent::{Uevents, udev_runs};
pub use usage::Usage;
