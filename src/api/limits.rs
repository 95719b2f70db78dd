//! Defaults, and the most that users may ask for.

use std::time::Duration;

pub const DEFAULT_BLOCK_SIZE: u32 = 512;
/// The kernel's own default for `cmd_time_out`.
pub const DEFAULT_TIMEOUT_SECONDS: u32 = 30;

pub const MAX_SIZE: u64 = 1 << 50;
pub const MAX_DISKS: usize = 1000;
pub const MAX_SNAPSHOTS: usize = 1000;
pub const MAX_ZONES: u64 = 1 << 20;
pub const MAX_LOG_ENTRIES: u64 = 1_000_000;
pub const MAX_MARK_LEN: usize = 1000;
pub const MAX_RULES: usize = 100;
pub const MAX_NAME_LEN: usize = 64;
/// Paths from one `create`.
pub const MAX_PATHS: u8 = 16;
pub const MAX_NBD_SOCKETS: u8 = 16;
/// Of a decompressor. It is the most that `xz` or `zstd --long` can be told to use.
pub const MAX_WINDOW: u64 = 2 << 30;
pub const MAX_SOCKET_PATH_LEN: usize = 107;
pub const MAX_DURATION: Duration = Duration::from_secs(24 * 60 * 60);
