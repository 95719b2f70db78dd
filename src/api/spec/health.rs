//! What a disk tells smartctl and smartd.

use clap::{Args, value_parser};
use serde::{Deserialize, Serialize};

use crate::api::error::{Result, error, require};

/// SCSI keeps 255 for "not available".
const HOTTEST: u8 = 254;
/// smartctl counts the minutes in 31 bits.
const OLDEST: u32 = i32::MAX as u32 / 60;

fn parse_wear(text: &str) -> Result<u8> {
    let percent = text.trim().trim_end_matches('%').parse();
    percent.map_err(|_| error!(Invalid, "give a whole percentage from 0 to 255"))
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[command(about = None, long_about = None)]
#[group(id = "values")]
pub struct Health {
    /// Report this many degrees Celsius [default: none is available]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(..=i64::from(HOTTEST)))]
    pub temperature: Option<u8>,
    /// Report that the disk is about to fail
    #[arg(long)]
    pub predict_failure: bool,
    /// Fail every self-test from now on
    #[arg(long)]
    pub fail_self_test: bool,
    /// Report that it has run for this long [default: 0]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=i64::from(OLDEST)))]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub power_on_hours: Option<u32>,
    /// Report this much of a solid-state disk's endurance as used, up to 255 [default: 0]
    #[arg(long, value_name = "PERCENT", value_parser = parse_wear)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wear: Option<u8>,
}

/// What it does not set stays as it is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[command(about = None, long_about = None)]
pub struct HealthChange {
    #[command(flatten)]
    pub set: Health,
    /// Start from a new disk, with no self-test and no error in its logs
    #[arg(long)]
    pub reset: bool,
}

impl HealthChange {
    pub fn validate(&self) -> Result<()> {
        require!(
            self.set.temperature <= Some(HOTTEST),
            Invalid,
            "a temperature is at most {HOTTEST}"
        );
        require!(
            self.set.power_on_hours <= Some(OLDEST),
            Invalid,
            "a disk has run for at most {OLDEST} hours"
        );
        Ok(())
    }

    pub fn applied_to(self, health: Health) -> Health {
        let (set, old) = (
            self.set,
            if self.reset {
                Health::default()
            } else {
                health
            },
        );
        Health {
            temperature: set.temperature.or(old.temperature),
            predict_failure: set.predict_failure || old.predict_failure,
            fail_self_test: set.fail_self_test || old.fail_self_test,
            power_on_hours: set.power_on_hours.or(old.power_on_hours),
            wear: set.wear.or(old.wear),
        }
    }
}
