//! The `disk` of a manifest, as it is on file. Users have such files, so no field here ever changes.
//! A new one has a default, is left out at that default, and is named by `requires` when it is not.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Disk {
    pub name: String,
    pub size: u64,
    pub block_size: u32,
    pub options: Options,
    pub own_serial: String,
    pub timeout_seconds: u32,
    pub phase: Phase,
    pub has_backstore: bool,
    pub owner: Option<Owner>,
    pub scsi_settings: u32,
    pub faults: Faults,
    /// Earlier releases write these in place of `endpoints`.
    #[serde(default)]
    pub nbd_listeners: Vec<Listener>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub endpoints: Vec<Endpoint>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mount: Option<Mount>,
    /// Only a disk that requires `removable` or `type` has these two.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ejected: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub locked: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<Health>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Endpoint {
    pub transport: String,
    pub address: String,
    /// The device, the inode and the nanoseconds of the birth of the socket's file.
    pub file: Option<[u64; 3]>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    pub fs: Fs,
    pub options: Option<String>,
    pub point: PathBuf,
    /// The inode of the mount namespace.
    pub namespace: u64,
    /// As `Endpoint::file`, for a folder that was made for it.
    pub made: Option<[u64; 3]>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Health {
    pub temperature: Option<u8>,
    pub predict_failure: bool,
    pub fail_self_test: bool,
    /// SEND DIAGNOSTIC's code, and whether it passed.
    pub self_tests: Vec<(u8, bool)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub power_on_hours: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wear: Option<u8>,
    /// For each self-test its hour and its bad block, unless none has either.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub self_test_details: Vec<(u16, Option<u64>)>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    pub physical: Option<u32>,
    pub limit: Option<u64>,
    pub serial: Option<String>,
    pub vendor: Option<String>,
    pub product: Option<String>,
    pub read_only: bool,
    pub rotational: bool,
    pub allow_erase: bool,
    pub from: Option<PathBuf>,
    pub cache: Option<Cache>,
    pub origin: Option<Origin>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub persist: bool,
    /// As in a cfgstring.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub format: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub allow_backing: bool,
    /// Keys and values as in a cfgstring, whose spellings never change either. Each key is a feature.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub model: BTreeMap<String, String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    Making,
    Loading,
    Ready,
    Off,
    Unusable(String),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Owner {
    pub pid: i32,
    pub started: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Listener {
    Unix(PathBuf),
    Tcp(SocketAddr),
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Faults {
    pub rules: Vec<ActiveRule>,
    pub last_id: u64,
    pub armed: Option<Cut>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ActiveRule {
    pub id: u64,
    pub slot: usize,
    pub rule: Rule,
    pub blocks: Option<Vec<Blocks>>,
    /// A reading of CLOCK_MONOTONIC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ends: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub kind: Effect,
    pub on: Option<On>,
    pub lba: Option<Blocks>,
    pub after: u64,
    pub count: Option<u64>,
    pub chance: Option<f64>,
    pub seed: u64,
    pub sense: Option<[u8; 3]>,
    pub delay: Option<Duration>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub every: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lasts: Option<Duration>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Blocks {
    pub first: u64,
    pub last: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cut {
    pub keep: Keep,
    pub seed: u64,
    pub after: Option<u64>,
}

/// Enums that have the variants of `api`'s today. One added there stops this from compiling.
macro_rules! choices {
    ($($name:ident { $($variant:ident),+ })+) => {$(
        #[derive(Clone, Copy, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum $name { $($variant),+ }

        impl From<$name> for crate::api::$name {
            fn from(choice: $name) -> Self {
                match choice { $($name::$variant => Self::$variant),+ }
            }
        }

        impl From<crate::api::$name> for $name {
            fn from(choice: crate::api::$name) -> Self {
                match choice { $(crate::api::$name::$variant => Self::$variant),+ }
            }
        }
    )+};
}

choices! {
    Cache { None, Volatile }
    Origin { Clone, Image, Run }
    Effect { BadSector, Error, Busy, Delay, Hang, Corrupt, LostWrite, Offline, Short, QueueFull }
    On { Read, Write, Flush, Any }
    Keep { None, Random }
    Fs { Ext4, Xfs, Btrfs }
}
