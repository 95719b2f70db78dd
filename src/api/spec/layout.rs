//! A disk's SCSI paths: how they are laid out, and the states that they can be in.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::api::error::{Result, require};

/// tcm_loop has this many targets on a host.
const MOST_TARGETS: u16 = 32;
const MOST_LUNS: u32 = 256;

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PathState {
    /// Active and preferred
    Optimized,
    /// Active, but to be used only if no path is optimized
    NonOptimized,
    /// Refuses reads and writes
    Standby,
    /// Refuses nearly every command
    Unavailable,
    /// Asks initiators to wait
    Transitioning,
    /// The cable is out, and the device stays
    Down,
    /// The cable is back in
    Up,
}

impl PathState {
    /// As SPC and LIO number it. The cable has no access state.
    pub fn access_state(self) -> Option<u8> {
        match self {
            PathState::Optimized => Some(0x0),
            PathState::NonOptimized => Some(0x1),
            PathState::Standby => Some(0x2),
            PathState::Unavailable => Some(0x3),
            PathState::Transitioning => Some(0xf),
            PathState::Down | PathState::Up => None,
        }
    }

    pub fn of_access_state(code: u8) -> Option<PathState> {
        let mut all = PathState::value_variants().iter().copied();
        all.find(|state| state.access_state() == Some(code))
    }
}

/// The targets and logical units that each of a disk's tcm_loop hosts has. All show the disk's bytes.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Layout {
    pub targets: u16,
    /// On each target.
    pub luns: u16,
    pub first_lun: u16,
    /// Units at the same place on different hosts have one serial, so that multipath joins them.
    pub same_serials: bool,
}

/// Where one path goes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Place {
    pub on_new_host: bool,
    pub target: u16,
    pub lun: u16,
    /// Paths with the same number are to the same logical unit.
    pub unit: Option<u16>,
    /// What scsi_debug shows as that unit's serial, where every host has the same.
    pub shown_serial: Option<u32>,
}

impl Place {
    pub const ALONE: Place = Place {
        on_new_host: true,
        target: 1,
        lun: 0,
        unit: None,
        shown_serial: None,
    };
}

impl Layout {
    pub fn validate(&self, hosts: u8) -> Result<()> {
        let each = u32::from(self.targets) * u32::from(self.luns);
        require!(
            self.targets <= MOST_TARGETS
                && self.first_lun <= 1
                && each * u32::from(hosts.max(1)) <= MOST_LUNS,
            Limit,
            "a disk has at most {MOST_TARGETS} targets on a host, and {MOST_LUNS} LUNs in all; ask for fewer"
        );
        Ok(())
    }

    /// It is valid.
    pub fn places(&self, hosts: u8) -> Vec<Place> {
        let each = self.targets * self.luns;
        let place = |index: u16| Place {
            on_new_host: index.is_multiple_of(each),
            // targetcli refuses to start while any tcm_loop host lacks target 1, so 0 comes last.
            target: (1 + index % each / self.luns) % MOST_TARGETS,
            lun: self.first_lun + index % self.luns,
            shown_serial: self.same_serials.then(|| {
                2000 + 1000 * u32::from(index % each / self.luns)
                    + u32::from(self.first_lun + index % self.luns)
            }),
            unit: Some(
                1 + if self.same_serials {
                    index % each
                } else {
                    index
                },
            ),
        };
        (0..each * u16::from(hosts)).map(place).collect()
    }
}
