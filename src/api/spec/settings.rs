//! What a daemon is started with.

use std::time::Duration;

use clap::{Args, value_parser};

use crate::api::values::parse_duration;
use crate::api::values::parse_limit;

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub struct Settings {
    /// Most memory for all disks together [default: half of RAM]
    #[arg(long, value_name = "SIZE", value_parser = parse_limit)]
    pub limit: Option<u64>,
    /// The longest that a busy disk watches for its next command before it sleeps; 0 never polls
    #[arg(long, value_name = "DURATION", default_value = "1ms", value_parser = parse_duration)]
    pub poll: Duration,
    /// Most commands to one doorbell; 1 turns batching off
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = value_parser!(u16).range(1..=4096))]
    pub batch: u16,
    /// Start on a kernel without TCMU too
    #[arg(long)]
    pub tcmu_optional: bool,
    /// Leave when the last disk is gone, as a daemon that `create` starts does
    #[arg(long)]
    pub until_idle: bool,
}
