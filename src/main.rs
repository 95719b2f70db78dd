//! Real SCSI disks in RAM, served through Linux's LIO target. `docs/architecture.md` is the map.
//!
//! This file chooses what the process is: a command, the daemon, its launcher, or a helper process.

use std::ffi::OsStr;
use std::process::ExitCode;

use anyhow::{Result, bail};
use tcmu_mem::host::{self, Helper};
use tcmu_mem::transport::DRIVERS;
use tcmu_mem::{api, cli, daemon, vm};

fn help(name: &OsStr, task: &OsStr) -> Result<()> {
    cli::print_errors_as_json();
    match name.to_str() {
        Some(host::Task::NAME) => host::Task::main(task),
        Some(host::Mounting::NAME) => host::Mounting::main(task),
        Some(host::ForgetPointers::NAME) => host::ForgetPointers::main(task),
        Some(host::lio::LunLink::NAME) => host::lio::LunLink::main(task),

        Some(daemon::ReadImage::NAME) => daemon::ReadImage::main(task),
        other => match DRIVERS.iter().find_map(|driver| driver.help(other?, task)) {
            Some(outcome) => outcome,
            None => bail!("there is no helper named {name:?}"),
        },
    }
}

fn main() -> ExitCode {
    let done = |()| ExitCode::SUCCESS;
    cli::exit_status(match &std::env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [first, name, task] if first == host::HELPER_ARGUMENT => help(name, task).map(done),
        [first] if first == api::LAUNCH_ARGUMENT => daemon::launch().map(done),
        [first] if first == vm::INIT_ARGUMENT => vm::init().map(done),
        arguments if vm::is_modprobe() => vm::modprobe(arguments).map(done),
        _ => cli::main(&cli::InProcess {
            serve: daemon::serve,
            prune: daemon::prune,
            delete_without_daemon: daemon::delete_without_daemon,
        }),
    })
}
