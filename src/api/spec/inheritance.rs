//! What a clone takes from its parent, and the flags that keep it from that.

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use serde::{Deserialize, Serialize};

use super::options::{Options, Origin, ROWS};
use crate::api::error::{Result, require};

/// The keys of the options that a clone does not take from its parent. Each has a flag `no-KEY`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TurnedOff(pub Vec<String>);

fn keys() -> impl Iterator<Item = &'static str> {
    ROWS.iter().map(|row| row.key)
}

impl TurnedOff {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.iter().any(|off| off == key)
    }

    pub(super) fn validate(&self, own: &Options) -> Result<()> {
        for key in &self.0 {
            require!(
                keys().any(|known| known == key),
                Invalid,
                "no disk has the option {key:?}"
            );
            require!(
                own.given().all(|(row, _)| row.key != key),
                Invalid,
                "`{key}` and `no-{key}` contradict each other; keep one"
            );
        }
        Ok(())
    }
}

impl Options {
    /// These options, with what a clone inherits from its parent's.
    pub fn for_clone_of(mut self, parent: &Options, off: &TurnedOff) -> Options {
        // A log brings a write cache, whatever the parent has.
        let records = self.device.record;
        self.fill_from(parent, |row| {
            row.is_inherited && !off.has(row.key) && !(records && row.key == "cache")
        });
        self.origin.get_or_insert(Origin::Clone);
        self
    }
}

impl Args for TurnedOff {
    fn augment_args(command: Command) -> Command {
        command.args(keys().map(|key| {
            let flag = format!("no-{key}");
            Arg::new(&flag)
                .long(flag)
                .action(ArgAction::SetTrue)
                .hide(true)
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for TurnedOff {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let off = keys().filter(|key| matches.get_flag(&format!("no-{key}")));
        Ok(TurnedOff(off.map(str::to_owned).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|off| *self = off)
    }
}
