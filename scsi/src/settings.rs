//! The mode parameters that an initiator can change.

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
}

impl Modes {
    #[inline]
    fn to_bits(self) -> u32 {
        u32::from(self.descriptor_sense)
            | u32::from(self.write_protect) << 1
            | u32::from(self.write_through) << 2
            | u32::from(self.no_prediction) << 3
            | u32::from(self.warnings) << 4
    }

    pub fn from_bits(bits: u32) -> Modes {
        Modes {
            descriptor_sense: bits & 1 != 0,
            write_protect: bits & 2 != 0,
            write_through: bits & 4 != 0,
            no_prediction: bits & 8 != 0,
            warnings: bits & 16 != 0,
        }
    }
}

/// What MODE SELECT has changed. It is part of the disk, so a server that restarts should keep it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Settings {
    pub(crate) current: Modes,
    /// What a reset returns to.
    pub(crate) saved: Modes,
}

impl Settings {
    /// A stable encoding, in which the default is 0.
    #[inline]
    pub fn to_bits(self) -> u32 {
        self.current.to_bits() | self.saved.to_bits() << 8
    }

    /// The inverse of [`Settings::to_bits`]. Unknown bits are ignored.
    pub fn from_bits(bits: u32) -> Settings {
        Settings {
            current: Modes::from_bits(bits),
            saved: Modes::from_bits(bits >> 8),
        }
    }

    /// Whether software write protect is on.
    pub fn write_protect(self) -> bool {
        self.current.write_protect
    }
}
