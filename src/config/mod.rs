//! What users say about a disk: names, quantities and options, and the limits on them.

mod cfgstring;
mod options;
mod values;

pub use cfgstring::CFGSTRING_HELP;
pub use options::{Cache, Options, Origin, parse_limit, parse_serial};
pub use values::{
    MAX_NAME_LEN, check_size, human_size, parse_block_size, parse_duration, parse_name,
    parse_seconds, parse_size, parse_timeout,
};

/// The TCMU subtype that this handler serves: `user:mem` in targetcli.
pub const SUBTYPE: &str = "mem";
pub const MAX_DISKS: usize = 1000;
pub const MAX_SNAPSHOTS: usize = 1000;
pub const DEFAULT_BLOCK_SIZE: u32 = 512;
/// The kernel's own default for `cmd_time_out`.
pub const DEFAULT_TIMEOUT_SECONDS: u32 = 30;
