//! One rule, as users write it.

use std::fmt;
use std::time::Duration;

use clap::{Args, Parser, ValueEnum};
use serde::{Deserialize, Serialize};

use super::options::Options;
use crate::api::error::{Error, Result, error, refuse, require, usage_line};
use crate::api::limits::MAX_DURATION;
use crate::api::values::parse_duration;

/// The kernel fails a command at the disk's timeout without telling us, so we give it up before then.
pub fn longest_hold(timeout: Duration) -> Duration {
    timeout - timeout / 10
}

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
    /// GOOD status and half of a read, with a residual
    Short,
    /// TASK SET FULL status
    QueueFull,
}

impl Effect {
    /// What a release must know to serve a disk with such a rule, if the first one does not.
    pub const fn feature(self) -> Option<&'static str> {
        match self {
            Effect::Short => Some("fault-short"),
            Effect::QueueFull => Some("fault-queue-full"),
            _ => None,
        }
    }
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
#[serde(deny_unknown_fields)]
pub struct Blocks {
    pub first: u64,
    pub last: u64,
}

impl Blocks {
    /// The blocks of `1 << shift` bytes that hold these bytes, if there are any.
    #[inline]
    pub fn holding(bytes: &std::ops::Range<u64>, shift: u32) -> Option<Blocks> {
        (!bytes.is_empty()).then(|| Blocks {
            first: bytes.start >> shift,
            last: (bytes.end - 1) >> shift,
        })
    }
}

/// A fault rule. It is parsed from the words that `tcmu-mem fault add NAME` takes.
///
/// ```
/// let rule: tcmu_mem::Rule = "error --on write --after 10 --count 1".parse()?;
/// # Ok::<(), tcmu_mem::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[command(about = None, long_about = None)]
pub struct Rule {
    /// What the initiator sees
    #[arg(ignore_case = true)]
    #[doc(hidden)]
    pub kind: Effect,
    /// The commands that it strikes [default: read for bad-sector, corrupt and short, write for lost-write, else any]
    #[arg(long, ignore_case = true)]
    #[doc(hidden)]
    pub on: Option<On>,
    /// Only commands that touch this logical block, or these
    #[arg(long, value_name = "A[-B]", value_parser = parse_blocks)]
    #[doc(hidden)]
    pub lba: Option<Blocks>,
    /// Let the first N such commands pass
    #[arg(long, value_name = "N", default_value_t = 0)]
    #[doc(hidden)]
    pub after: u64,
    /// Strike at most N times
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    #[doc(hidden)]
    pub count: Option<u64>,
    /// Strike each such command with this probability, as 0.01 or 1%
    #[arg(long, value_name = "P", value_parser = parse_chance)]
    #[doc(hidden)]
    pub chance: Option<f64>,
    /// Decides which commands --chance strikes, and which bit `corrupt` flips
    #[arg(long, value_name = "N", default_value_t = 0)]
    #[doc(hidden)]
    pub seed: u64,
    /// Sense key, code and qualifier of `error`, in hex [default: 04/44/00]
    #[arg(long, value_name = "KK/AA/QQ", value_parser = parse_sense)]
    #[doc(hidden)]
    pub sense: Option<[u8; 3]>,
    /// How late `delay` makes a command
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    #[doc(hidden)]
    pub delay: Option<Duration>,
}

/// A rule in one word, as `--fault` takes it.
#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct RuleArgs {
    #[command(flatten)]
    rule: Rule,
}

fn parse_blocks(text: &str) -> Result<Blocks> {
    let number = |text: &str| {
        let text = text.trim().to_ascii_lowercase();
        let parsed = text
            .strip_prefix("0x")
            .map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16));
        parsed.map_err(|_| {
            error!(
                Invalid,
                "write a block number or a range, as 100, 100-199 or 0x1000"
            )
        })
    };
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    check_blocks(Blocks {
        first: number(first)?,
        last: number(last)?,
    })
}

fn check_blocks(blocks: Blocks) -> Result<Blocks> {
    require!(
        blocks.first <= blocks.last,
        Invalid,
        "the range runs backwards; put the lower block first"
    );
    Ok(blocks)
}

fn parse_chance(text: &str) -> Result<f64> {
    let (number, scale) = text
        .strip_suffix('%')
        .map_or((text, 1.0), |number| (number, 100.0));
    let chance = number.trim().parse::<f64>().map(|number| number / scale);
    check_chance(chance.unwrap_or(f64::NAN))
}

fn check_chance(chance: f64) -> Result<f64> {
    require!(
        (0.0..=1.0).contains(&chance),
        Invalid,
        "write a probability from 0 to 1, as 0.01 or 1%"
    );
    Ok(chance)
}

fn parse_sense(text: &str) -> Result<[u8; 3]> {
    let bytes: Option<Vec<u8>> = text
        .split('/')
        .map(|byte| u8::from_str_radix(byte, 16).ok())
        .collect();
    check_sense(&bytes.unwrap_or_default())
}

fn check_sense(bytes: &[u8]) -> Result<[u8; 3]> {
    match *bytes {
        [key @ 0..=0xF, code, qualifier] => Ok([key, code, qualifier]),
        _ => refuse!(
            Invalid,
            "write the sense key (00 to 0F), code and qualifier in hex, as 03/11/00"
        ),
    }
}

impl Rule {
    /// Reads of this logical block fail with MEDIUM ERROR until it is rewritten.
    pub fn bad_sector(lba: u64) -> Rule {
        Rule {
            kind: Effect::BadSector,
            on: None,
            lba: Some(Blocks {
                first: lba,
                last: lba,
            }),
            after: 0,
            count: None,
            chance: None,
            seed: 0,
            sense: None,
            delay: None,
        }
    }
}

impl std::str::FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Rule> {
        Rule::parse(text)
    }
}

#[doc(hidden)]
impl Rule {
    pub fn parse(text: &str) -> Result<Rule> {
        let words = shlex::split(text).ok_or_else(|| error!(Invalid, "a quote is not closed"))?;
        let parsed = RuleArgs::try_parse_from(words);
        let rule = parsed
            .map_err(|error| error!(Invalid, "{}", usage_line(&error)))?
            .rule;
        rule.validate().map(|()| rule)
    }

    /// Whether it may keep a request waiting.
    pub fn can_hold(&self) -> bool {
        matches!(
            self.kind,
            Effect::Delay | Effect::Hang | Effect::Busy | Effect::QueueFull
        )
    }

    pub fn strikes(&self) -> On {
        self.on.unwrap_or(match self.kind {
            Effect::BadSector | Effect::Corrupt | Effect::Short => On::Read,
            Effect::LostWrite => On::Write,
            _ => On::Any,
        })
    }

    /// Refuses a rule that contradicts itself.
    pub fn validate(&self) -> Result<()> {
        self.lba.map(check_blocks).transpose()?;
        self.chance.map(check_chance).transpose()?;
        self.sense.map(|sense| check_sense(&sense)).transpose()?;
        require!(self.count != Some(0), Invalid, "--count is at least 1");
        require!(
            self.delay <= Some(MAX_DURATION),
            Invalid,
            "a delay is at most 24h"
        );
        let (kind, on) = (self.kind, self.strikes());
        require!(
            kind != Effect::BadSector || self.lba.is_some(),
            Invalid,
            "bad-sector needs --lba"
        );
        require!(
            kind != Effect::Delay || self.delay.is_some(),
            Invalid,
            "delay needs --delay, as in --delay 10ms"
        );
        require!(
            kind == Effect::Delay || self.delay.is_none(),
            Invalid,
            "--delay goes only with the kind delay"
        );
        require!(
            kind == Effect::Error || self.sense.is_none(),
            Invalid,
            "--sense goes only with the kind error"
        );
        require!(
            kind != Effect::LostWrite || matches!(on, On::Write | On::Any),
            Invalid,
            "lost-write strikes only writes; leave --on out"
        );
        require!(
            kind != Effect::Short || matches!(on, On::Read | On::Any),
            Invalid,
            "short strikes only reads, since TCMU reports no residual for a write; leave --on out"
        );
        require!(
            on != On::Flush || self.lba.is_none(),
            Invalid,
            "a flush has no blocks; leave --lba out"
        );
        require!(
            on != On::Flush || kind != Effect::Corrupt,
            Invalid,
            "a flush has no data to corrupt; use --on read or --on write"
        );
        Ok(())
    }

    pub fn validate_for(&self, blocks: u64, timeout: Duration) -> Result<()> {
        self.validate()?;
        if let Some(Blocks { last, .. }) = self.lba {
            require!(
                last < blocks,
                Invalid,
                "block {last} is past the end of the disk; its last is {}",
                blocks - 1
            );
        }
        let (longest, timeout) = (longest_hold(timeout), humantime::format_duration(timeout));
        require!(
            self.delay.is_none_or(|delay| delay < longest),
            Invalid,
            "a delay must end well before the disk's timeout of {timeout}; keep it under {longest:?}, or create the disk with a longer --timeout"
        );
        Ok(())
    }

    /// What is valid but will not do what its author is likely to expect.
    pub fn warnings(&self, disk: &Options) -> Vec<String> {
        let on = self.strikes();
        let writes_alone = on == On::Write || self.kind == Effect::LostWrite;
        let cases = [
            (
                on == On::Flush && !disk.is_volatile(),
                "Linux never sends a flush to a disk with no write cache, so it will not meet this rule; create the disk with --cache volatile",
            ),
            (
                writes_alone && disk.is_read_only(),
                "the disk is read-only, so a rule on writes never strikes",
            ),
            (
                self.chance == Some(0.0),
                "a rule with --chance 0 never strikes",
            ),
            (
                self.seed != 0 && self.chance.is_none() && self.kind != Effect::Corrupt,
                "--seed has no effect without --chance",
            ),
        ];
        cases
            .iter()
            .filter(|(holds, _)| *holds)
            .map(|(_, text)| (*text).to_owned())
            .collect()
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
