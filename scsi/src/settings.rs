//! What an initiator can change: mode parameters, and whether the disk is stopped or its tray open.

/// One value for each changeable bit of the mode pages.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Modes {
    pub descriptor_sense: bool,
    pub write_protect: bool,
    /// The initiator has turned the write cache off.
    pub write_through: bool,
    /// DEXCPT.
    pub no_prediction: bool,
    /// EWASC.
    pub warnings: bool,
    /// The initiator has cleared GLTSD.
    pub saves_logs: bool,
}

impl Modes {
    #[inline]
    fn to_bits(self) -> u32 {
        u32::from(self.descriptor_sense)
            | u32::from(self.write_protect) << 1
            | u32::from(self.write_through) << 2
            | u32::from(self.no_prediction) << 3
            | u32::from(self.warnings) << 4
            | u32::from(self.saves_logs) << 5
    }

    pub fn from_bits(bits: u32) -> Modes {
        Modes {
            descriptor_sense: bits & 1 != 0,
            write_protect: bits & 2 != 0,
            write_through: bits & 4 != 0,
            no_prediction: bits & 8 != 0,
            warnings: bits & 16 != 0,
            saves_logs: bits & 32 != 0,
        }
    }
}

/// What MODE SELECT and START STOP UNIT have changed. It is part of the disk, so a server that restarts should keep it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Settings {
    pub(crate) current: Modes,
    /// What a reset returns to.
    pub(crate) saved: Modes,
    pub(crate) stopped: bool,
    /// An ejected disc lies in the open tray.
    pub(crate) tray_is_open: bool,
}

impl Settings {
    /// A stable encoding, in which the default is 0.
    #[inline]
    pub fn to_bits(self) -> u32 {
        self.current.to_bits()
            | self.saved.to_bits() << 8
            | u32::from(self.stopped) << 16
            | u32::from(self.tray_is_open) << 17
    }

    /// The inverse of [`Settings::to_bits`]. Unknown bits are ignored.
    pub fn from_bits(bits: u32) -> Settings {
        Settings {
            current: Modes::from_bits(bits),
            saved: Modes::from_bits(bits >> 8),
            stopped: bits >> 16 & 1 != 0,
            tray_is_open: bits >> 17 & 1 != 0,
        }
    }

    /// As after the power has come back.
    pub fn started(self) -> Settings {
        Settings {
            stopped: false,
            ..self
        }
    }

    /// As after an operator has taken the disc out and closed the tray.
    pub fn with_tray_closed(self) -> Settings {
        Settings {
            tray_is_open: false,
            ..self
        }
    }

    /// Whether software write protect is on.
    pub fn write_protect(self) -> bool {
        self.current.write_protect
    }
}
