//! What a manifest says about a disk, beside where its bytes are. Add fields only with a default.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::{DEFAULT_TIMEOUT_SECONDS, Options};
use crate::fault::Faults;
use crate::frontend::nbd;
use crate::host::Process;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    /// A command is still filling it. After a restart nobody is, and it is removed.
    Making,
    /// The daemon is reading its `from=` image. After a restart it begins again.
    Loading,
    Ready,
    /// After a power cut.
    Off,
    /// It has no data to serve, for this reason.
    Unusable(String),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    pub size: u64,
    pub block_size: u32,
    pub options: Options,
    /// The serial that it has unless its options give one.
    pub own_serial: String,
    pub timeout_seconds: u32,
    pub phase: Phase,
    /// A backstore leads to it, and it goes when that does.
    pub has_backstore: bool,
    /// It goes when this process does.
    pub owner: Option<Process>,
    /// What MODE SELECT has changed.
    pub scsi_settings: u32,
    pub faults: Faults,
    /// The kernel remembers every other path.
    #[serde(default)]
    pub nbd_listeners: Vec<nbd::Address>,
}

impl Record {
    pub fn new(name: &str, size: u64, block_size: u32, options: Options, phase: Phase) -> Record {
        Record {
            name: name.to_owned(),
            size,
            block_size,
            options,
            own_serial: uuid::Uuid::new_v4().to_string(),
            timeout_seconds: DEFAULT_TIMEOUT_SECONDS,
            phase,
            has_backstore: false,
            owner: None,
            scsi_settings: 0,
            faults: Faults::default(),
            nbd_listeners: Vec::new(),
        }
    }

    pub fn physical_block_size(&self) -> u32 {
        self.options.physical.unwrap_or(self.block_size)
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.into())
    }
}
