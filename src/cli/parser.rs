//! Reading the command line, with what holds for every command.

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command, CommandFactory, FromArgMatches};

use super::args::{self, Cli, TagArgs};
use super::status::{BadUsage, print_errors_as_json};
use super::vm;
use crate::api::{DiskOrSnapshot, error, usage_line};

/// What these print is not JSON, so they do not claim it.
const TEXT_ONLY: [&str; 5] = ["serve", "prune", "stand-ins", "completions", "manual"];

fn with_conventions(command: Command) -> Command {
    let has_json = command.get_arguments().any(|arg| arg.get_id() == "json");
    let needs_json =
        !has_json && !command.has_subcommands() && !TEXT_ONLY.contains(&command.get_name());
    let json = Arg::new("json").long("json").action(ArgAction::SetTrue);
    let vm = vm::flag(command.get_name());
    super::reference::add_to_long_help(command)
        .args(vm)
        .mut_args(|arg| {
            let is_choice =
                arg.get_action().takes_values() && !arg.get_possible_values().is_empty();
            arg.ignore_case(is_choice)
        })
        .args(needs_json.then(|| json.help("Print an error as JSON")))
        .mut_subcommands(with_conventions)
}

pub fn definition() -> Command {
    with_conventions(Cli::command())
}

fn wants_json(matches: &ArgMatches) -> bool {
    match matches.subcommand() {
        Some((_, matches)) => wants_json(matches),
        None => matches.try_contains_id("json").unwrap_or(false) && matches.get_flag("json"),
    }
}

/// It exits after the help.
pub fn parse() -> Result<Cli, BadUsage> {
    let parsed = definition().try_get_matches().and_then(|matches| {
        if wants_json(&matches) {
            print_errors_as_json();
        }
        match vm::from_flag(&matches).map(args::Command::Vm) {
            Some(command) => Ok(Cli { command }),
            None => Cli::from_arg_matches(&matches),
        }
    });
    parsed.map_err(|error| {
        if !error.use_stderr()
            || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
        {
            error.exit()
        }
        let mut own_words = std::env::args_os().take_while(|word| word != "--");
        if own_words.any(|word| word == "--json") {
            print_errors_as_json();
        }
        BadUsage(match error.kind() {
            ErrorKind::ValueValidation => error!(Invalid, "{}", usage_line(&error)),
            _ => error!(Invalid, "{}; see --help", usage_line(&error)),
        })
    })
}

impl TagArgs {
    /// The disk and the tag, from one word or two. A backstore of targetcli's may have an '@' in its name.
    pub fn split(self) -> Result<(String, String), BadUsage> {
        if let Some(tag) = self.tag {
            return Ok((self.name, tag));
        }
        let DiskOrSnapshot { name, tag } = DiskOrSnapshot::parse(&self.name).map_err(BadUsage)?;
        let missing = || {
            BadUsage(error!(
                Invalid,
                "a tag is required; write NAME@TAG or NAME TAG"
            ))
        };
        Ok((name, tag.ok_or_else(missing)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_definition_is_consistent() {
        definition().debug_assert();
    }

    #[test]
    fn a_mistake_is_one_line_that_keeps_the_tip() {
        let parsed = definition().try_get_matches_from(["tcmu-mem", "create", "d", "--sise", "1G"]);
        assert_eq!(
            usage_line(&parsed.unwrap_err()),
            "unexpected argument '--sise' found; tip: a similar argument exists: '--size'"
        );
    }
}
