//! Real SCSI disks in RAM, served through Linux's LIO target. `docs/architecture.md` is the map.

mod cli;
mod config;
mod control;
mod daemon;
mod disk;
mod fault;
mod frontend;
mod host;
mod image;
mod lio;
mod store;

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("tcmu-mem needs 64-bit Linux");

fn main() -> std::process::ExitCode {
    cli::main()
}
