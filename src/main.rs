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

fn main() -> std::process::ExitCode {
    cli::main()
}
