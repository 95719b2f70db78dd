//! The commands. A result goes to standard output, and everything else to standard error.

mod args;
mod commands;
mod connect;
mod crash;
mod create;
mod doctor;
mod drive;
mod list;
mod log;
mod manual;
mod output;
mod parser;
mod reference;
mod run;
mod save;
mod scsi_debug;
mod stats;
mod status;
mod trace;
mod vm;

pub use commands::{InProcess, main};
pub use status::{exit_status, print_errors_as_json};
