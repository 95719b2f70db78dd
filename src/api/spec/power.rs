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
