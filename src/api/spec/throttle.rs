//! How slow a disk is asked to be.

use std::fmt;
use std::time::Duration;

use clap::{Args, Parser, ValueEnum};
use serde::{Deserialize, Serialize};

use super::fault::On;
use super::options::{Options, ThrottleOptions};
use super::rule::longest_hold;
use crate::api::error::{Error, Result, error, require, usage_line};
use crate::api::limits::MAX_DURATION;
use crate::api::values::{
    choice_name, exact_duration, exact_size, parse_choice, parse_count, parse_duration,
    parse_size_or_none,
};

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Preset {
    /// 7,200 rpm and one head, so a request's time depends on its seek
    Hdd,
    /// A SATA SSD
    Ssd,
    /// A cloud volume of 3,000 IOPS and 125 MiB/s
    Gp3,
}

/// A limit or a latency. Its default is none.
pub trait Figure: Copy + Default + PartialEq {
    fn show(&self) -> String;
}

impl Figure for u64 {
    fn show(&self) -> String {
        self.to_string()
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Bytes(pub u64);

impl Figure for Bytes {
    fn show(&self) -> String {
        exact_size(self.0)
    }
}

/// A log-normal distribution, which is one value if the two are equal.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spread {
    pub median_ns: u64,
    pub p99_ns: u64,
}

impl Spread {
    fn parse(text: &str) -> Result<Spread> {
        let time = |text: &str| {
            if text == "none" {
                Ok(0)
            } else {
                parse_duration(text).map(|time| time.as_nanos() as u64)
            }
        };
        let (median, p99) = text.split_once(':').unwrap_or((text, text));
        Spread {
            median_ns: time(median)?,
            p99_ns: time(p99)?,
        }
        .check()
    }

    fn check(self) -> Result<Spread> {
        require!(
            self.median_ns <= self.p99_ns,
            Invalid,
            "the 99th percentile is below the median; write the median first, as 1ms:10ms"
        );
        require!(
            self.median_ns > 0 || self.p99_ns == 0,
            Invalid,
            "a median of 0 has no tail; write one as 1ms:10ms"
        );
        require!(
            Duration::from_nanos(self.p99_ns) <= MAX_DURATION,
            Invalid,
            "a latency is at most 24h"
        );
        Ok(self)
    }
}

impl Figure for Spread {
    fn show(&self) -> String {
        let [median, p99] =
            [self.median_ns, self.p99_ns].map(|time| exact_duration(Duration::from_nanos(time)));
        if median == p99 {
            median
        } else {
            format!("{median}:{p99}")
        }
    }
}

/// A figure for all requests, and one for each class. It is written as `100+50@write`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ByClass<T> {
    pub any: Option<T>,
    pub read: Option<T>,
    pub write: Option<T>,
    pub flush: Option<T>,
}

const CLASSES: [On; 4] = [On::Any, On::Read, On::Write, On::Flush];

impl<T: Figure> ByClass<T> {
    fn slot(&mut self, on: On) -> &mut Option<T> {
        match on {
            On::Any => &mut self.any,
            On::Read => &mut self.read,
            On::Write => &mut self.write,
            On::Flush => &mut self.flush,
        }
    }

    pub fn get(mut self, on: On) -> Option<T> {
        *self.slot(on)
    }

    pub fn with(mut self, on: On, figure: T) -> Self {
        *self.slot(on) = Some(figure);
        self
    }

    fn given(self) -> impl Iterator<Item = (On, T)> {
        CLASSES
            .into_iter()
            .filter_map(move |on| Some((on, self.get(on)?)))
    }

    fn parse(text: &str, figure: fn(&str) -> Result<T>) -> Result<Self> {
        text.split('+').try_fold(Self::default(), |all, part| {
            let (value, class) = part.split_once('@').unwrap_or((part, "any"));
            let on = parse_choice(class.trim())?;
            require!(
                all.get(on).is_none(),
                Invalid,
                "two figures are for the same requests; write them as 100@read+50@write"
            );
            Ok(all.with(on, figure(&value.trim().to_ascii_lowercase())?))
        })
    }

    /// With the figures of `new` in place of its own. One for all requests that is none removes them all.
    fn changed(old: Option<Self>, new: Option<Self>, on: Option<On>) -> Option<Self> {
        let place = |all: Self, (class, figure): (On, T)| match on
            .filter(|_| class == On::Any)
            .unwrap_or(class)
        {
            On::Any if figure == T::default() => Self::default().with(On::Any, figure),
            class => all.with(class, figure),
        };
        new.map(|new| new.given().fold(old.unwrap_or_default(), place))
            .or(old)
    }
}

impl<T: Figure> fmt::Display for ByClass<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let part = |(on, figure): (On, T)| {
            if on == On::Any {
                figure.show()
            } else {
                format!("{}@{}", figure.show(), choice_name(&on))
            }
        };
        out.write_str(&self.given().map(part).collect::<Vec<_>>().join("+"))
    }
}

pub fn parse_iops(text: &str) -> Result<ByClass<u64>> {
    ByClass::parse(text, |text| {
        if text == "none" {
            Ok(0)
        } else {
            parse_count(text)
        }
    })
}

pub fn parse_bandwidth(text: &str) -> Result<ByClass<Bytes>> {
    ByClass::parse(text, |text| {
        parse_size_or_none(text.trim_end_matches("/s")).map(Bytes)
    })
}

pub fn parse_latency(text: &str) -> Result<ByClass<Spread>> {
    ByClass::parse(text, Spread::parse)
}

impl ThrottleOptions {
    pub fn is_default(&self) -> bool {
        *self == ThrottleOptions::default()
    }

    /// Whether it slows anything down.
    pub fn is_on(&self) -> bool {
        fn has_figure<T: Figure>(all: Option<ByClass<T>>) -> bool {
            all.is_some_and(|all| all.given().any(|(_, figure)| figure != T::default()))
        }
        self.like.is_some()
            || has_figure(self.iops)
            || has_figure(self.bandwidth)
            || has_figure(self.latency)
    }

    /// The flags that would set it again, unless it is off.
    pub fn words(&self) -> Option<String> {
        let options = Options {
            throttle: *self,
            ..Options::default()
        };
        let flags = options
            .given()
            .map(|(row, value)| format!("--{} {value}", row.key));
        self.is_on().then(|| flags.collect::<Vec<_>>().join(" "))
    }

    pub(super) fn validate(&self) -> Result<()> {
        require!(
            self.bandwidth.is_none_or(|all| all.flush.is_none()),
            Invalid,
            "a flush moves no bytes; give it `iops` or `latency`"
        );
        let empty = [
            self.iops == Some(ByClass::default()),
            self.bandwidth == Some(ByClass::default()),
            self.latency == Some(ByClass::default()),
        ];
        require!(
            !empty.contains(&true),
            Invalid,
            "a limit has no figure; give one, or leave it out"
        );
        self.latency
            .iter()
            .flat_map(|all| all.given())
            .try_for_each(|(_, spread)| spread.check().map(drop))
    }

    pub fn check_timeout(&self, timeout: Duration) -> Result<()> {
        let (longest, timeout) = (longest_hold(timeout), humantime::format_duration(timeout));
        require!(
            self.latency
                .iter()
                .flat_map(|all| all.given())
                .all(|(_, spread)| Duration::from_nanos(spread.p99_ns) < longest),
            Invalid,
            "a latency must end well before the disk's timeout of {timeout}; keep it under {longest:?}, or create the disk with a longer `timeout`"
        );
        Ok(())
    }
}

/// A change of a disk's speed. It is parsed from the words that `tcmu-mem throttle NAME` takes.
///
/// ```
/// let slow: tcmu_mem::Throttle = "--iops 100 --latency 5ms:50ms --on write".parse()?;
/// # Ok::<(), tcmu_mem::Error>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[command(about = None, long_about = None)]
#[group(id = "speed")]
pub struct Throttle {
    #[command(flatten)]
    figures: ThrottleOptions,
    /// The requests that these figures are for [default: any]
    #[arg(long, ignore_case = true)]
    on: Option<On>,
    /// Full speed again, but for the figures that are given with it
    #[arg(long)]
    off: bool,
}

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct Words {
    #[command(flatten)]
    throttle: Throttle,
}

impl std::str::FromStr for Throttle {
    type Err = Error;

    fn from_str(text: &str) -> Result<Throttle> {
        let words = Words::try_parse_from(text.split_whitespace())
            .map_err(|error| error!(Invalid, "{}", usage_line(&error)))?;
        words.throttle.validate().map(|()| words.throttle)
    }
}

#[doc(hidden)]
impl Throttle {
    pub fn validate(&self) -> Result<()> {
        let ThrottleOptions {
            iops,
            bandwidth,
            latency,
            ..
        } = self.figures;
        let is_used = iops.is_some() || bandwidth.is_some() || latency.is_some();
        require!(
            self.on.is_none() || is_used,
            Invalid,
            "`on` goes with `iops`, `bandwidth` or `latency`; a preset is for all requests"
        );
        self.applied_to(ThrottleOptions::default()).validate()
    }

    pub fn applied_to(&self, old: ThrottleOptions) -> ThrottleOptions {
        let (old, new) = (
            if self.off {
                ThrottleOptions::default()
            } else {
                old
            },
            self.figures,
        );
        ThrottleOptions {
            like: new.like.or(old.like),
            iops: ByClass::changed(old.iops, new.iops, self.on),
            bandwidth: ByClass::changed(old.bandwidth, new.bandwidth, self.on),
            latency: ByClass::changed(old.latency, new.latency, self.on),
            latency_seed: new.latency_seed.or(old.latency_seed),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(changes: &[&str]) -> Option<String> {
        let change = |old, words: &&str| words.parse::<Throttle>().unwrap().applied_to(old);
        changes
            .iter()
            .fold(ThrottleOptions::default(), change)
            .words()
    }

    #[test]
    fn a_change_keeps_the_other_figures() {
        let changes = [
            "--iops 100 --bandwidth 10MiB/s",
            "--iops 50 --latency 1500us:2s --on write",
        ];
        let words = after(&changes).unwrap();
        assert_eq!(
            words,
            "--iops 100+50@write --bandwidth 10M --latency 1ms500us:2s@write"
        );
        assert_eq!(after(&[&words]), Some(words.clone()));
        assert_eq!(after(&[&words, "--off"]), None);
        assert_eq!(after(&[changes[1], "--iops none --latency 0"]), None);
    }

    #[test]
    fn nonsense_is_refused() {
        for words in [
            "--latency 5",
            "--latency 9ms:1ms",
            "--latency 0:1ms",
            "--iops 1+2",
            "--iops -1",
            "--iops 1@trim",
            "--bandwidth 1M --on flush",
            "--like hdd --on read",
        ] {
            assert!(words.parse::<Throttle>().is_err(), "{words}");
        }
    }
}
