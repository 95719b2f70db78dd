//! What the daemon reports. It is also what `--json` prints, so fields are never renamed or removed.

use std::path::PathBuf;

use crate::api::spec::folder::Fs;
use serde::{Deserialize, Serialize};

use crate::api::spec::fault::{Effect, On};
use crate::api::spec::layout::PathState;
use crate::api::spec::options::{Cache, DeviceOptions};
use crate::api::spec::rule::Blocks;

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub pid: u32,
    pub version: String,
    pub disks: usize,
    pub used: u64,
    pub limit: u64,
    /// Why targetcli does not show `user:mem`, if it does not.
    pub bus_problem: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DiskReport {
    pub name: String,
    pub size: u64,
    /// Memory that it refers to: `own` and `shared`.
    pub used: u64,
    pub own: u64,
    pub shared: u64,
    pub limit: Option<u64>,
    /// Its first local device, or failing that its first URL.
    pub device: Option<String>,
    pub link: Option<String>,
    /// The folder that its filesystem belongs at.
    #[serde(default)]
    pub mount: Option<PathBuf>,
    #[serde(default)]
    pub fs: Option<Fs>,
    pub paths: Vec<PathReport>,
    /// `ready`, `loading`, `off`, `ejected` or `not-ready`.
    pub state: String,
    /// Why it is `not-ready`, or why some of its paths fail.
    pub problem: Option<String>,
    pub block_size: u32,
    pub physical: u32,
    pub serial: String,
    pub vendor: String,
    pub product: String,
    pub wwid: String,
    pub read_only: bool,
    pub rotational: bool,
    pub allow_erase: bool,
    pub cache: Cache,
    /// Memory that its log refers to. Some of that is in `shared` too.
    #[serde(default)]
    pub log_bytes: u64,
    #[serde(default)]
    pub persist: bool,
    /// Its sizes and counts are null unless they were given.
    #[serde(flatten)]
    pub options: DeviceOptions,
    /// An initiator has prevented the removal of its medium.
    #[serde(default)]
    pub locked: bool,
    /// As `throttle` would take it.
    #[serde(default)]
    pub throttle: Option<String>,
    pub faults: usize,
    pub snapshots: Vec<SnapshotReport>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PathReport {
    pub via: String,
    pub device: String,
    /// `down`, or else its access state. Only SCSI paths have one.
    #[serde(default)]
    pub state: Option<PathState>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SnapshotReport {
    pub name: String,
    pub tag: String,
    pub size: u64,
    pub used: u64,
    pub own: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StatsReport {
    pub name: String,
    pub size: u64,
    pub used: u64,
    /// As `throttle` would take it.
    #[serde(default)]
    pub throttle: Option<String>,
    /// Requests that ran before the throttle allowed it, since they would have timed out.
    #[serde(default)]
    pub over_limit: u64,
    #[serde(flatten)]
    pub totals: Totals,
}

/// The reply that comes before a trace's frames.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TraceHeader {
    pub name: String,
    pub serial: String,
    pub size: u64,
    pub block_size: u32,
    /// As `throttle` would take it.
    #[serde(default)]
    pub throttle: Option<String>,
}

/// The reply that comes before an image's frames.
#[derive(Debug, Serialize, Deserialize)]
pub struct SaveHeader {
    pub size: u64,
    pub used: u64,
    #[serde(default)]
    pub zones: Option<SavedZones>,
}

/// A zoned disk's write pointers. Users have it in files beside their images, so no field ever changes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SavedZones {
    pub zone_size: u64,
    pub zone_capacity: u64,
    pub conventional_zones: u64,
    /// For each zone that is not empty: its number, the bytes written, whether it was finished before it was filled,
    /// and the bytes up to its last block that is not zeros, which tie the pointers to their image.
    pub written: Vec<(u64, u64, bool, u64)>,
}

/// Microseconds from the start of a command's batch to its doorbell, or for a held command to its release.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Latency {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Totals {
    pub commands: u64,
    pub reads: u64,
    pub writes: u64,
    pub discards: u64,
    pub flushes: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub bytes_discarded: u64,
    /// Reads, writes, discards and flushes that failed.
    pub errors: u64,
    /// Other commands that failed, as probes for features do.
    pub refused: u64,
    pub doorbells: u64,
    pub commands_per_doorbell: f64,
    pub latency_us: Latency,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RuleReport {
    pub id: u64,
    /// As `fault add` would take it.
    pub rule: String,
    pub kind: Effect,
    pub on: On,
    pub lba: Option<Blocks>,
    /// Commands that matched it, struck or not.
    pub seen: u64,
    pub hits: u64,
    /// Blocks of a bad sector that have not been rewritten.
    pub bad_blocks: Option<u64>,
}

impl SavedZones {
    /// Those that make such a disk again, for a message.
    pub fn options(&self) -> String {
        let size = crate::api::values::exact_size;
        let mut words = format!("`zoned={}`", size(self.zone_size));
        if self.zone_capacity != self.zone_size {
            words += &format!(" `zone-capacity={}`", size(self.zone_capacity));
        }
        if self.conventional_zones > 0 {
            words += &format!(" `zone-conventional={}`", self.conventional_zones);
        }
        words
    }
}
