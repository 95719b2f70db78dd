//! This machine: LIO, modules, udev, mounts, processes, block devices and who uses them. It knows no disk.

mod bus;
mod device;
mod files;
mod instance;
mod labels;
pub mod lio;
mod machine;
mod modules;
mod mount;
mod process;
pub mod sys;

pub use bus::{BUS_POLICY, BUS_POLICY_FILE};
pub use device::access;
pub use device::block::BlockDevice;
pub use device::links::Link;
pub use device::mounting::{Mount, Mounting, Step};
pub use device::nodes;
pub use device::own_namespace;
pub use device::release::{leaving_no_array, release};
pub use device::task::Task;
pub use device::uevent::{Uevents, udev_runs};
pub use device::usage::Usage;
pub use device::zones::ForgetPointers;
pub use files::{
    FileId, entries, file_name, has_errno, is_same_file, read_attribute, write_attribute,
};
pub use instance::folder;
pub use instance::runtime;
pub use labels::{Label, Labels, TAG_DIGITS};
pub use machine::{
    dev_is_devtmpfs, kernel_release, kernel_version, monotonic_time, random_hex, total_memory,
    ublk_oopses,
};
pub use modules::{can_load, find_program, load_module, system_tool};
pub use mount::filesystem::{Filesystem, commit_journal, file_extents, files_under};
pub use mount::namespaces::hold_mount_namespace;
pub use process::account::Account;
pub use process::descendants;
pub use process::helper::{HELPER_ARGUMENT, Helper};
pub use process::inherited;
pub use process::init;
pub use process::{KEEPER_NAME, Process, Role};
