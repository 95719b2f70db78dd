//! From the command line to the code of each command.

use std::process::ExitCode;

use anyhow::Result;

use super::args::{Command, FaultCommand};
use super::connect::{ask, client};
use super::output::{print_lines, warn};
use super::scsi_debug::stand_ins;
use super::status::BadUsage;
use super::{crash, create, doctor, drive, list, log, manual, parser, run, save, stats, trace};
use crate::api::{Cut, DiskOrSnapshot, Instance, Keep, PowerCycle, Request, Settings, refuse};
use crate::host::BUS_POLICY;

/// Takes the name of what has been removed.
type Report<'a> = &'a mut dyn FnMut(String) -> Result<()>;

/// The commands that this process serves itself, and not as a client.
pub struct InProcess {
    pub serve: fn(&Settings) -> Result<()>,
    /// Returns false if a daemon has come up.
    pub delete_without_daemon: fn(&Instance, &DiskOrSnapshot) -> Result<bool>,
    pub prune: fn(bool, Report) -> Result<()>,
}

pub fn main(in_process: &InProcess) -> Result<ExitCode> {
    let outcome = execute(parser::parse()?.command, in_process);
    // The daemon does not see the nodes that commands have made in another `/dev`.
    crate::host::nodes::refresh();
    outcome
}

fn execute(command: Command, in_process: &InProcess) -> Result<ExitCode> {
    match command {
        Command::Run(arguments) => return run::run(arguments),
        Command::Crash(arguments) => return crash::crash(*arguments),
        Command::Vm(arguments) => return Ok(super::vm::run(arguments)),
        Command::Doctor {
            json,
            bus_policy: false,
        } => return doctor::examine(json),
        Command::Doctor {
            bus_policy: true, ..
        } => print_lines(BUS_POLICY.lines())?,
        Command::Serve(settings) => (in_process.serve)(&settings)?,
        Command::Create {
            name,
            disk,
            folder,
            json,
        } => create::create_and_print(
            &folder.add_to(disk.describe(name, None)?)?,
            disk.disks(),
            json,
        )?,
        Command::Clone {
            source,
            new,
            point,
            disk,
            folder,
            json,
        } => {
            let mut spec = folder.add_to(disk.describe(new, Some(source.clone()))?)?;
            spec.point = point.find(&source.name)?;
            spec.validate().map_err(BadUsage)?;
            create::create_and_print(&spec, disk.disks(), json)?
        }
        Command::Mark { text, disk } => log::mark(text, disk)?,
        Command::Log { name, json } => log::show(&name, json)?,
        Command::Diff { one, other, json } => log::diff(one, other, json)?,
        Command::List { json } => list::disks(json)?,
        Command::Attach {
            name,
            transport,
            json,
        } => create::attach(name, transport.describe()?, json)?,
        Command::Prune { dry_run } => (in_process.prune)(dry_run, &mut |name| print_lines([name]))?,
        Command::Detach { name, device } => ask(&Request::Detach { name, device })?,
        Command::Path {
            name,
            device,
            state,
        } => ask(&Request::Path {
            name,
            device,
            state,
        })?,
        Command::StandIns { folder } => {
            print_lines([stand_ins::install(&folder)?.display().to_string()])?
        }
        Command::Resize { name, size } => ask(&Request::Resize { name, size })?,
        Command::Delete { what, force } => delete(what, force, in_process)?,
        Command::Snapshot(arguments) => {
            let (name, tag) = arguments.split()?;
            ask(&Request::Snapshot { name, tag })?
        }
        Command::Rollback(arguments) => {
            let (name, tag) = arguments.split()?;
            ask(&Request::Rollback { name, tag })?
        }
        Command::Save { what, file, format } => save::save(what, &file, format)?,
        Command::Eject { name, force } => ask(&Request::Eject { name, force })?,
        Command::Insert { name, from, image } => drive::insert(name, from.as_deref(), image)?,
        Command::Health { name, change, json } => drive::health(name, change, json)?,
        Command::Throttle { name, change, json } => drive::throttle(name, change, json)?,
        Command::Fault(FaultCommand::Add { name, rule }) => {
            let rule = rule.try_into().map_err(BadUsage)?;
            print_lines([ask::<u64>(&Request::FaultAdd { name, rule })?])?;
        }
        Command::Fault(FaultCommand::List { name, json }) => list::faults(name, json)?,
        Command::Fault(FaultCommand::Clear { name, id }) => ask(&Request::FaultClear { name, id })?,
        Command::PowerCut {
            name,
            keep,
            seed,
            after,
        } => ask(&Request::PowerCut {
            name,
            cut: Cut {
                keep,
                seed: seed_for(keep, seed),
                after,
            },
        })?,
        Command::PowerCycle {
            name,
            keep,
            seed,
            kill,
        } => ask(&Request::PowerCycle {
            disks: name.into_iter().map(|name| (name, None)).collect(),
            how: PowerCycle {
                keep,
                seed: seed_for(keep, seed),
                kill,
            },
        })?,
        Command::PowerOn { name, force } => ask(&Request::PowerOn { name, force })?,
        Command::Stats(arguments) => stats::show(&arguments)?,
        Command::Trace(arguments) => trace::record(&arguments)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut parser::definition(), "tcmu-mem", &mut script);
            print_lines(String::from_utf8_lossy(&script).lines())?;
        }
        Command::Manual { folder } => manual::write(parser::definition(), &folder)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn seed_for(keep: Keep, seed: Option<u64>) -> u64 {
    if seed.is_some() && keep != Keep::Random {
        warn("--seed has no effect without --keep random");
    }
    seed.unwrap_or(0)
}

fn delete(what: DiskOrSnapshot, force: bool, in_process: &InProcess) -> Result<()> {
    let client = client()?;
    let connection = match client.try_connect()? {
        Some(connection) => connection,
        None if !force => refuse!(
            NoDaemon,
            "no daemon is running; start one with 'tcmu-mem serve', or add --force"
        ),
        None if (in_process.delete_without_daemon)(&client.instance, &what)? => return Ok(()),
        None => client.connect()?,
    };
    Ok(connection.ask_and_close(&Request::Delete { what, force })?)
}
