//! One rule, as users write it.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, Parser, ValueEnum};
use serde::{Deserialize, Serialize};

use super::longest_hold;
use crate::config::parse_duration;

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Effect {
    /// MEDIUM ERROR until the block is rewritten; needs --lba
    BadSector,
    /// CHECK CONDITION, with --sense if given
    Error,
    /// BUSY status
    Busy,
    /// That command is late by --delay; the others are not
    Delay,
    /// No answer, until an abort, `fault clear` or the disk's timeout
    Hang,
    /// GOOD status and a flipped bit
    Corrupt,
    /// GOOD status and nothing written
    LostWrite,
    /// NOT READY, to TEST UNIT READY too
    Offline,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum On {
    Read,
    Write,
    Flush,
    Any,
}

/// Blocks from `first` to `last`, both included.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Blocks {
    pub first: u64,
    pub last: u64,
}

#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
pub struct Rule {
    /// What the initiator sees
    pub kind: Effect,
    /// The commands that it strikes [default: read for bad-sector and corrupt, write for lost-write, else any]
    #[arg(long)]
    pub on: Option<On>,
    /// Only commands that touch this logical block, or these
    #[arg(long, value_name = "A[-B]", value_parser = parse_blocks)]
    pub lba: Option<Blocks>,
    /// Let the first N such commands pass
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub after: u64,
    /// Strike at most N times
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub count: Option<u64>,
    /// Strike each such command with this probability, as 0.01 or 1%
    #[arg(long, value_name = "P", value_parser = parse_chance)]
    pub chance: Option<f64>,
    /// Decides which commands --chance strikes, and which bit `corrupt` flips
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Sense key, code and qualifier of `error`, in hex [default: 04/44/00]
    #[arg(long, value_name = "KK/AA/QQ", value_parser = parse_sense)]
    pub sense: Option<[u8; 3]>,
    /// How late `delay` makes a command
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub delay: Option<Duration>,
}

/// A rule in one word, as `--fault` takes it.
#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
pub struct RuleArgs {
    #[command(flatten)]
    rule: Rule,
}

impl RuleArgs {
    pub fn parse_rule(text: &str) -> Result<Rule> {
        let words = shlex::split(text).context("a quote is not closed")?;
        let rule = RuleArgs::try_parse_from(words)
            .map_err(|error| anyhow!(crate::cli::usage_line(&error)))?
            .rule;
        rule.check().map(|()| rule)
    }
}

fn parse_blocks(text: &str) -> Result<Blocks> {
    let number = |text: &str| {
        let parsed = text
            .trim()
            .strip_prefix("0x")
            .map_or_else(|| text.trim().parse(), |hex| u64::from_str_radix(hex, 16));
        parsed.map_err(|_| anyhow!("write a block number or a range, as 100 or 100-199"))
    };
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let blocks = Blocks {
        first: number(first)?,
        last: number(last)?,
    };
    ensure!(
        blocks.first <= blocks.last,
        "the range runs backwards; put the lower block first"
    );
    Ok(blocks)
}

fn parse_chance(text: &str) -> Result<f64> {
    let (number, scale) = text
        .strip_suffix('%')
        .map_or((text, 1.0), |number| (number, 100.0));
    let chance = number.trim().parse::<f64>().map(|number| number / scale);
    chance
        .ok()
        .filter(|chance| (0.0..=1.0).contains(chance))
        .context("write a probability from 0 to 1, as 0.01 or 1%")
}

fn parse_sense(text: &str) -> Result<[u8; 3]> {
    let bytes: Option<Vec<u8>> = text
        .split('/')
        .map(|byte| u8::from_str_radix(byte, 16).ok())
        .collect();
    match bytes.as_deref() {
        Some(&[key @ 0..=0xF, code, qualifier]) => Ok([key, code, qualifier]),
        _ => bail!("write the sense key (00 to 0F), code and qualifier in hex, as 03/11/00"),
    }
}

impl Effect {
    /// The graver fault comes first, so that a slow disk still shows its bad sectors.
    pub(super) fn rank(self) -> u8 {
        match self {
            Effect::BadSector | Effect::Error | Effect::Busy | Effect::Offline => 0,
            Effect::Hang => 1,
            Effect::Corrupt | Effect::LostWrite => 2,
            Effect::Delay => 3,
        }
    }
}

impl Rule {
    pub fn strikes(&self) -> On {
        self.on.unwrap_or(match self.kind {
            Effect::BadSector | Effect::Corrupt => On::Read,
            Effect::LostWrite => On::Write,
            _ => On::Any,
        })
    }

    /// Refuses a rule that contradicts itself or could never strike.
    pub fn check(&self) -> Result<()> {
        let (kind, on) = (self.kind, self.strikes());
        ensure!(
            kind != Effect::BadSector || self.lba.is_some(),
            "bad-sector needs --lba"
        );
        ensure!(
            kind != Effect::Delay || self.delay.is_some(),
            "delay needs --delay, as in --delay 10ms"
        );
        ensure!(
            kind == Effect::Delay || self.delay.is_none(),
            "--delay goes only with the kind delay"
        );
        ensure!(
            kind == Effect::Error || self.sense.is_none(),
            "--sense goes only with the kind error"
        );
        ensure!(
            kind != Effect::LostWrite || matches!(on, On::Write | On::Any),
            "lost-write strikes only writes; leave --on out"
        );
        ensure!(
            on != On::Flush || self.lba.is_none(),
            "a flush has no blocks; leave --lba out"
        );
        ensure!(
            on != On::Flush || kind != Effect::Corrupt,
            "a flush has no data to corrupt; use --on read or --on write"
        );
        Ok(())
    }

    pub fn check_against(&self, blocks: u64, timeout: Duration) -> Result<()> {
        self.check()?;
        if let Some(Blocks { last, .. }) = self.lba {
            ensure!(
                last < blocks,
                "block {last} is past the end of the disk; its last is {}",
                blocks - 1
            );
        }
        let (longest, timeout) = (longest_hold(timeout), humantime::format_duration(timeout));
        ensure!(
            self.delay.is_none_or(|delay| delay < longest),
            "a delay must end well before the disk's timeout of {timeout}; keep it under {longest:?}, or create the disk with a longer --timeout"
        );
        Ok(())
    }
}

/// The words that would make the rule again.
impl fmt::Display for Rule {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let name = |choice: Option<clap::builder::PossibleValue>| {
            choice.map(|choice| choice.get_name().to_owned())
        };
        let blocks = |Blocks { first, last }| {
            if first == last {
                first.to_string()
            } else {
                format!("{first}-{last}")
            }
        };
        let flags = [
            ("on", name(self.strikes().to_possible_value())),
            ("lba", self.lba.map(blocks)),
            ("after", (self.after > 0).then(|| self.after.to_string())),
            ("count", self.count.map(|count| count.to_string())),
            ("chance", self.chance.map(|chance| chance.to_string())),
            ("seed", (self.seed > 0).then(|| self.seed.to_string())),
            (
                "sense",
                self.sense
                    .map(|[key, code, qualifier]| format!("{key:02X}/{code:02X}/{qualifier:02X}")),
            ),
            (
                "delay",
                self.delay.map(|delay| {
                    humantime::format_duration(delay)
                        .to_string()
                        .replace(' ', "")
                }),
            ),
        ];
        write!(
            out,
            "{}",
            name(self.kind.to_possible_value()).unwrap_or_default()
        )?;
        flags.iter().try_for_each(|(flag, value)| {
            value
                .as_ref()
                .map_or(Ok(()), |value| write!(out, " --{flag} {value}"))
        })
    }
}
