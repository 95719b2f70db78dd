//! What a disk tells smartctl and smartd.

use clap::{Args, value_parser};
use serde::{Deserialize, Serialize};

use crate::api::error::{Result, require};

/// SCSI keeps 255 for "not available".
const HOTTEST: u8 = 254;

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
}

/// What it does not set stays as it is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[command(about = None, long_about = None)]
pub struct HealthChange {
    #[command(flatten)]
    pub set: Health,
    /// Start from a healthy disk with an empty self-test log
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
        }
    }
}
