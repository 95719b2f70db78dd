//! `vm`, and the `--vm` of other commands.

use std::cell::RefCell;
use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Arg, ArgAction, ArgMatches, Args, value_parser};
use indicatif::ProgressBar;

use super::output::{progress_bar, warn};
use super::status::print_error;
use crate::api::{self, human_size, one_line, parse_size, require};
use crate::vm::{self, LEAST_MEMORY, Observer, VmSpec};

/// As `env` and `timeout` report a failure of their own.
const MACHINE_FAILED: u8 = 125;
const WITH_FLAG: [&str; 2] = ["run", "crash"];

pub const HELP: &str = "\
Examples:
  tcmu-mem vm -- pytest
  go test -exec 'tcmu-mem vm --' ./...

Exit status:
  The command's, or 125 if the machine failed, and 2 on bad usage.";

#[derive(Args, Default)]
pub struct VmArgs {
    /// A kernel's package, a build tree, or an installed release [default: an installed one, or the distribution's]
    #[arg(long, value_name = "KERNEL")]
    kernel: Option<OsString>,
    /// Number of CPUs [default: up to 4 with KVM, and 1 when emulated]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=255))]
    cpus: Option<u16>,
    /// The machine's memory, of which disks may take half [default: 2G]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    memory: Option<u64>,
    /// Keep what is written in this folder, as in the current one; may be repeated
    #[arg(long, value_name = "FOLDER")]
    writable: Vec<PathBuf>,
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn parse_memory(text: &str) -> api::Result<u64> {
    let size = parse_size(text)?;
    require!(
        size >= LEAST_MEMORY,
        Invalid,
        "a machine needs at least {}; write a size such as 2G",
        human_size(LEAST_MEMORY)
    );
    Ok(size)
}

/// `--vm`, if that command has it.
pub fn flag(command: &str) -> Option<Arg> {
    let flag = Arg::new("vm").long("vm").action(ArgAction::SetTrue);
    (WITH_FLAG.contains(&command))
        .then(|| flag.help("Do it in a throw-away virtual machine, which needs no root"))
}

/// With `--vm`, the machine that runs this command line without it.
pub fn from_flag(matches: &ArgMatches) -> Option<VmArgs> {
    let (name, matches) = matches.subcommand()?;
    if !WITH_FLAG.contains(&name) || !matches.get_flag("vm") {
        return None;
    }
    let mut command: Vec<_> = std::env::args_os().collect();
    command[0] = vm::PROGRAM.into();
    command.remove(command.iter().position(|word| word == "--vm")?);
    Some(VmArgs {
        command,
        ..VmArgs::default()
    })
}

#[derive(Default)]
struct Screen(RefCell<Option<ProgressBar>>);

impl Observer for Screen {
    fn note(&self, message: &str) {
        warn(message);
    }

    fn progress(&self, doing: &'static str, done: u64, total: u64) {
        let bar = self.0.take().unwrap_or_else(|| progress_bar(doing));
        bar.set_length(total);
        bar.set_position(done);
        self.0.replace((done < total).then_some(bar));
    }

    fn console(&self, lines: &[&str]) {
        for line in lines {
            let _ = writeln!(std::io::stderr(), "console: {}", one_line(line));
        }
    }
}

pub fn run(arguments: VmArgs) -> ExitCode {
    let spec = VmSpec {
        kernel: arguments.kernel,
        cpus: arguments.cpus,
        memory: arguments.memory,
        writable: arguments.writable,
        command: arguments.command,
    };
    match vm::run(&spec, &Screen::default()) {
        Ok(status) => {
            let signal = status.signal().inspect(|&signal| vm::end_by(signal));
            let code = signal.map(|signal| 128 + signal).or(status.code());
            code.map_or(MACHINE_FAILED, |code| code as u8).into()
        }
        Err(error) => {
            print_error(&error);
            MACHINE_FAILED.into()
        }
    }
}
