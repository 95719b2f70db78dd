//! The commands. A result goes to standard output, and everything else to standard error.

mod args;
mod create;
mod doctor;
mod list;
mod output;
mod run;
mod save;
mod stats;
mod trace;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

use args::{Cli, Command, FaultCommand, ServeArgs};
pub use create::CHAP_SECRET_VARIABLE;
use output::{complain, print_lines};

use crate::control::client::{self, ask};
use crate::control::{Moment, Request};
use crate::daemon;
use crate::fault::Cut;
use crate::frontend::Pace;
use crate::host::{ERRAND_ARGUMENT, Errand};

const BAD_USAGE: u8 = 2;

/// A mistake in the command line that only shows when several arguments are taken together.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct BadUsage(anyhow::Error);

/// clap's message and tips on one line, without its summary of the usage.
pub fn usage_line(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let paragraphs = text.split("\n\n").filter(|paragraph| {
        !["Usage:", "For more information"]
            .iter()
            .any(|start| paragraph.starts_with(start))
    });
    let lines: Vec<_> = paragraphs
        .map(|paragraph| {
            paragraph
                .lines()
                .map(str::trim)
                .collect::<Vec<_>>()
                .join(" ")
        })
        .collect();
    lines.join("; ").trim_start_matches("error: ").to_owned()
}

pub fn main() -> ExitCode {
    if let [_, first, errand] = &std::env::args_os().collect::<Vec<_>>()[..]
        && first == ERRAND_ARGUMENT
    {
        return Errand::perform(errand).map_or_else(
            |error| complain(&format!("{error:#}"), 1),
            |()| ExitCode::SUCCESS,
        );
    }
    let parsed = if std::env::args_os().skip(1).eq(client::SERVE_UNTIL_IDLE) {
        Ok(Command::Serve(ServeArgs::until_idle()))
    } else {
        Cli::try_parse().map(|cli| cli.command)
    };
    let command = match parsed {
        Ok(command) => command,
        Err(error)
            if !error.use_stderr()
                || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            error.exit()
        }
        Err(error) if error.kind() == ErrorKind::ValueValidation => {
            return complain(&usage_line(&error), BAD_USAGE);
        }
        Err(error) => return complain(&format!("{}; see --help", usage_line(&error)), BAD_USAGE),
    };
    match execute(command) {
        Ok(status) => status,
        // Whoever reads our output, as `head` does, has had enough.
        Err(error) if error.is::<output::ReaderGone>() => ExitCode::SUCCESS,
        Err(error) => complain(
            &format!("{error:#}"),
            if error.is::<BadUsage>() { BAD_USAGE } else { 1 },
        ),
    }
}

fn execute(command: Command) -> Result<ExitCode> {
    match command {
        Command::Run(arguments) => return run::run(arguments),
        Command::Doctor {
            json,
            bus_policy: false,
        } => return doctor::examine(json),
        Command::Doctor {
            bus_policy: true, ..
        } => print_lines(daemon::BUS_POLICY.lines())?,
        Command::Serve(arguments) => serve(&arguments)?,
        Command::Create { name, disk } => print_lines(create::create(disk.describe(name, None)?)?)?,
        Command::Clone { source, new, disk } => {
            print_lines(create::create(disk.describe(new, Some(source))?)?)?
        }
        Command::List { json } => list::disks(json)?,
        Command::Attach { name, way } => print_lines(ask::<Vec<String>>(&Request::Attach {
            name,
            way: way.describe()?,
        })?)?,
        Command::Detach { name, device } => ask(&Request::Detach { name, device })?,
        Command::Resize { name, size } => ask(&Request::Resize { name, size })?,
        Command::Delete { what, force } => delete(what, force)?,
        Command::Snapshot { name, tag } => ask(&Request::Snapshot { name, tag })?,
        Command::Rollback { name, tag } => ask(&Request::Rollback { name, tag })?,
        Command::Save { what, file } => save::save(what, &file)?,
        Command::Fault(FaultCommand::Add { name, rule }) => {
            rule.check().map_err(BadUsage)?;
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
            cut: Cut { keep, seed, after },
        })?,
        Command::PowerOn { name, force } => ask(&Request::PowerOn { name, force })?,
        Command::Stats(arguments) => stats::show(&arguments)?,
        Command::Trace(arguments) => trace::record(&arguments)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tcmu-mem", &mut script);
            print_lines(String::from_utf8_lossy(&script).lines())?;
        }
        Command::Manual { folder } => clap_mangen::generate_to(Cli::command(), folder)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn serve(arguments: &ServeArgs) -> Result<()> {
    // The journal adds its own time.
    let journal =
        std::env::var_os("JOURNAL_STREAM").is_some() && std::env::var_os("NOTIFY_SOCKET").is_some();
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("tcmu_mem=info"))
        .format(move |out, record| {
            let time = if journal {
                String::new()
            } else {
                format!("{} ", out.timestamp_millis())
            };
            writeln!(
                out,
                "{time}{} {}",
                record.level(),
                output::one_line(&record.args().to_string())
            )
        })
        .init();
    daemon::serve(daemon::Settings {
        limit: arguments.limit,
        pace: Pace {
            poll: arguments.poll,
            batch: arguments.batch.into(),
        },
        until_idle: arguments.until_idle,
        tcmu_optional: arguments.tcmu_optional || arguments.until_idle,
    })
}

fn delete(what: Moment, force: bool) -> Result<()> {
    let connection = match client::try_connect()? {
        Some(connection) => connection,
        None if !force => {
            anyhow::bail!("no daemon is running; start one with 'tcmu-mem serve', or add --force")
        }
        None if daemon::delete_without_daemon(&what)?.is_some() => return Ok(()),
        None => client::connect()?,
    };
    connection.ask_and_part(&Request::Delete { what, force })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_definition_is_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn a_mistake_is_one_line_that_keeps_the_tip() {
        let error = Cli::try_parse_from(["tcmu-mem", "create", "d", "--sise", "1G"])
            .err()
            .unwrap();
        assert_eq!(
            usage_line(&error),
            "unexpected argument '--sise' found; tip: a similar argument exists: '--size'"
        );
    }
}
