//! A power cut, as users ask for it.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::api::error::{Result, require};

#[derive(Debug, Clone, Copy, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Keep {
    /// Every unflushed write is lost
    #[default]
    None,
    /// Each unflushed block is kept or lost as the seed decides
    Random,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cut {
    pub keep: Keep,
    pub seed: u64,
    /// The write or flush, counting from 1, in whose place the cut comes. None for now.
    pub after: Option<u64>,
}

impl Cut {
    pub fn validate(&self) -> Result<()> {
        require!(self.after != Some(0), Invalid, "`after` counts from 1");
        Ok(())
    }
}

/// How [`Disk::power_cycle_with`](crate::Disk::power_cycle_with) cuts the power. The default loses every write
/// that was not flushed, and refuses a folder that is in use.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PowerCycle {
    #[doc(hidden)]
    pub keep: Keep,
    #[doc(hidden)]
    pub seed: u64,
    #[doc(hidden)]
    pub kill: bool,
}

impl PowerCycle {
    /// Keeps or loses each unflushed block, as the seed decides.
    pub fn keep_random(self, seed: u64) -> PowerCycle {
        PowerCycle {
            keep: Keep::Random,
            seed,
            ..self
        }
    }

    /// Kills the processes that use the folder, after the cut.
    pub fn kill(self) -> PowerCycle {
        PowerCycle { kill: true, ..self }
    }
}
