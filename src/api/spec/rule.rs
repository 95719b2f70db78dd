//! One rule, as users write it.

use std::fmt;
use std::time::Duration;

use clap::{ArgMatches, Args, Command, FromArgMatches, Parser};
use serde::{Deserialize, Serialize};

use super::fault::{Effect, Fault, On};
use super::options::Options;
use crate::api::error::{Error, Result, error, refuse, require, usage_line};
use crate::api::limits::MAX_DURATION;
use crate::api::values::{choice_name, exact_duration, parse_duration};

/// The kernel fails a command at the disk's timeout without telling us, so we give it up before then.
pub fn longest_hold(timeout: Duration) -> Duration {
    timeout - timeout / 10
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
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(into = "RuleArgs")]
pub struct Rule {
    // A private field would break `Rule { ..other }`, which the last release allows.
    #[doc(hidden)]
    pub fault: Fault,
    #[doc(hidden)]
    pub scope: Scope,
}

/// The requests that a rule strikes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Scope {
    on: Option<On>,
    pub lba: Option<Blocks>,
    pub after: u64,
    pub count: Option<u64>,
    pub chance: Option<f64>,
    pub seed: u64,
    pub every: Option<u64>,
    pub lasts: Option<Duration>,
}

/// A rule as it is typed and sent, which may contradict itself.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[command(about = None, long_about = None)]
pub struct RuleArgs {
    /// What the initiator sees
    #[arg(ignore_case = true)]
    pub kind: Effect,
    /// The commands that it strikes [default: read for bad-sector, corrupt and short, write for lost-write, else any]
    #[arg(long, ignore_case = true)]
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
    /// Strike only each Nth such command
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub every: Option<u64>,
    /// Clear the rule this long after it is added
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lasts: Option<Duration>,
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
struct Words {
    #[command(flatten)]
    rule: RuleArgs,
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
        let lba = Some(Blocks {
            first: lba,
            last: lba,
        });
        Rule {
            fault: Fault::BadSector,
            scope: Scope {
                on: None,
                lba,
                after: 0,
                count: None,
                chance: None,
                seed: 0,
                every: None,
                lasts: None,
            },
        }
    }
}

impl std::str::FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Rule> {
        Rule::parse(text)
    }
}

impl TryFrom<RuleArgs> for Rule {
    type Error = Error;

    fn try_from(args: RuleArgs) -> Result<Rule> {
        let RuleArgs {
            kind,
            on,
            lba,
            after,
            count,
            chance,
            seed,
            every,
            lasts,
            sense,
            delay,
        } = args;
        require!(every != Some(0), Invalid, "`every` is at least 1");
        require!(
            lasts.is_none_or(|time| !time.is_zero() && time <= MAX_DURATION),
            Invalid,
            "`for` is more than 0, and at most 24h"
        );
        lba.map(check_blocks).transpose()?;
        chance.map(check_chance).transpose()?;
        sense.map(|sense| check_sense(&sense)).transpose()?;
        require!(count != Some(0), Invalid, "`count` is at least 1");
        require!(
            delay <= Some(MAX_DURATION),
            Invalid,
            "a delay is at most 24h"
        );
        require!(
            kind != Effect::BadSector || lba.is_some(),
            Invalid,
            "bad-sector needs `lba`"
        );
        let rule = Rule {
            fault: Fault::new(kind, sense, delay)?,
            scope: Scope {
                on,
                lba,
                after,
                count,
                chance,
                seed,
                every,
                lasts,
            },
        };
        let (traits, on) = (rule.fault.traits(), rule.strikes());
        if let Some(only) = traits.only {
            require!(
                on == traits.default_on || on == On::Any,
                Invalid,
                "{only}; leave `on` out"
            );
        }
        require!(
            on != On::Flush || lba.is_none(),
            Invalid,
            "a flush has no blocks; leave `lba` out"
        );
        require!(
            on != On::Flush || !traits.needs_data,
            Invalid,
            "a flush has no data to corrupt; use `on=read` or `on=write`"
        );
        Ok(rule)
    }
}

/// Tells a rule that contradicts itself from a message that cannot be read.
pub const BAD_RULE: &str = "bad rule: ";

impl<'de> Deserialize<'de> for Rule {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Rule, D::Error> {
        Rule::try_from(RuleArgs::deserialize(deserializer)?)
            .map_err(|error| serde::de::Error::custom(format!("{BAD_RULE}{error}")))
    }
}

impl From<Rule> for RuleArgs {
    fn from(Rule { fault, scope }: Rule) -> RuleArgs {
        let Scope {
            on,
            lba,
            after,
            count,
            chance,
            seed,
            every,
            lasts,
        } = scope;
        let (sense, delay) = match fault {
            Fault::Error(sense) => (sense, None),
            Fault::Delay(delay) => (None, Some(delay)),
            _ => (None, None),
        };
        RuleArgs {
            kind: fault.traits().name,
            on,
            lba,
            after,
            count,
            chance,
            seed,
            every,
            lasts,
            sense,
            delay,
        }
    }
}

impl Args for Rule {
    fn augment_args(command: Command) -> Command {
        RuleArgs::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        RuleArgs::augment_args_for_update(command)
    }
}

impl FromArgMatches for Rule {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Rule, clap::Error> {
        Rule::try_from(RuleArgs::from_arg_matches(matches)?)
            .map_err(|error| clap::Error::raw(clap::error::ErrorKind::ValueValidation, error))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Rule::from_arg_matches(matches).map(|rule| *self = rule)
    }
}

#[doc(hidden)]
impl Rule {
    #[inline]
    pub fn fault(&self) -> Fault {
        self.fault
    }

    #[inline]
    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    pub fn parse(text: &str) -> Result<Rule> {
        let words = shlex::split(text).ok_or_else(|| error!(Invalid, "a quote is not closed"))?;
        let parsed = Words::try_parse_from(words);
        parsed
            .map_err(|error| error!(Invalid, "{}", usage_line(&error)))?
            .rule
            .try_into()
    }

    /// Whether it may keep a request waiting.
    pub fn can_hold(&self) -> bool {
        self.fault.traits().can_hold
    }

    /// Whether it holds requests until it ends by itself, so that none should fail.
    pub fn is_stall(&self) -> bool {
        self.fault == Fault::Hang && self.scope.lasts.is_some()
    }

    /// Whether it needs what the first releases' rules lack.
    pub fn is_periodic_or_timed(&self) -> bool {
        self.scope.every.is_some() || self.scope.lasts.is_some()
    }

    #[inline]
    pub fn strikes(&self) -> On {
        self.scope
            .on
            .unwrap_or_else(|| self.fault.traits().default_on)
    }

    pub fn validate_for(&self, blocks: u64, timeout: Duration) -> Result<()> {
        if let Some(Blocks { last, .. }) = self.scope.lba {
            require!(
                last < blocks,
                Invalid,
                "block {last} is past the end of the disk; its last is {}",
                blocks - 1
            );
        }
        let (longest, timeout) = (longest_hold(timeout), humantime::format_duration(timeout));
        require!(
            !matches!(self.fault, Fault::Delay(delay) if delay >= longest),
            Invalid,
            "a delay must end well before the disk's timeout of {timeout}; keep it under {longest:?}, or create the disk with a longer `timeout`"
        );
        require!(
            !self.is_stall() || self.scope.lasts < Some(longest),
            Invalid,
            "a hang of that length would outlast the disk's timeout of {timeout}, and fail its commands; keep `for` under {longest:?}, or create the disk with a longer `timeout`"
        );
        Ok(())
    }

    /// What is valid but will not do what its author is likely to expect.
    pub fn warnings(&self, disk: &Options) -> Vec<String> {
        let on = self.strikes();
        let writes_alone = on == On::Write || self.fault == Fault::LostWrite;
        let cases = [
            (
                on == On::Flush && !disk.is_volatile(),
                "Linux never sends a flush to a disk with no write cache, so it will not meet this rule; create the disk with `cache=volatile`",
            ),
            (
                writes_alone && disk.is_read_only(),
                "the disk is read-only, so a rule on writes never strikes",
            ),
            (
                self.scope.chance == Some(0.0),
                "a rule with `chance=0` never strikes",
            ),
            (
                self.scope.seed != 0 && self.scope.chance.is_none() && self.fault != Fault::Corrupt,
                "`seed` has no effect without `chance`",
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
        let args = RuleArgs::from(self.clone());
        let blocks = |Blocks { first, last }| {
            if first == last {
                first.to_string()
            } else {
                format!("{first}-{last}")
            }
        };
        let flags = [
            ("on", Some(choice_name(&self.strikes()))),
            ("lba", args.lba.map(blocks)),
            ("after", (args.after > 0).then(|| args.after.to_string())),
            ("count", args.count.map(|count| count.to_string())),
            ("every", args.every.map(|every| every.to_string())),
            ("for", args.lasts.map(exact_duration)),
            ("chance", args.chance.map(|chance| chance.to_string())),
            ("seed", (args.seed > 0).then(|| args.seed.to_string())),
            (
                "sense",
                args.sense
                    .map(|[key, code, qualifier]| format!("{key:02X}/{code:02X}/{qualifier:02X}")),
            ),
            ("delay", args.delay.map(exact_duration)),
        ];
        write!(out, "{}", choice_name(&args.kind))?;
        flags.iter().try_for_each(|(flag, value)| {
            value
                .as_ref()
                .map_or(Ok(()), |value| write!(out, " --{flag} {value}"))
        })
    }
}
