//! Why a command ended CHECK CONDITION, and the two formats that say so.

use std::fmt;

use crate::StoreError;

/// A sense key with its additional sense code and qualifier.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sense {
    key: u8,
    asc: u8,
    ascq: u8,
    /// The sense-key specific field; zeros when there is none.
    specific: [u8; 3],
    information: Option<u64>,
}

macro_rules! senses {
    ($($name:ident = $key:literal, $asc:literal, $ascq:literal;)*) => {
        impl Sense {$(
            #[doc = concat!("Key, ASC and ASCQ: ", stringify!($key, $asc, $ascq), ".")]
            pub const $name: Sense = Sense::new($key, $asc, $ascq);
        )*}
    };
}

senses! {
    NO_SENSE = 0x0, 0x00, 0x00;
    TEMPERATURE_EXCEEDED = 0x0, 0x0b, 0x01;
    FAILURE_PREDICTED = 0x0, 0x5d, 0x00;
    BECOMING_READY = 0x2, 0x04, 0x01;
    INITIALIZING_COMMAND_REQUIRED = 0x2, 0x04, 0x02;
    MANUAL_INTERVENTION_REQUIRED = 0x2, 0x04, 0x03;
    OFFLINE = 0x2, 0x04, 0x12;
    MEDIUM_NOT_PRESENT = 0x2, 0x3a, 0x00;
    NOT_READY_REMOVAL_PREVENTED = 0x2, 0x53, 0x02;
    WRITE_ERROR = 0x3, 0x0c, 0x00;
    UNRECOVERED_READ_ERROR = 0x3, 0x11, 0x00;
    SELF_TEST_FAILED = 0x4, 0x3e, 0x03;
    INTERNAL_TARGET_FAILURE = 0x4, 0x44, 0x00;
    PARAMETER_LIST_LENGTH_ERROR = 0x5, 0x1a, 0x00;
    INVALID_OPCODE = 0x5, 0x20, 0x00;
    LBA_OUT_OF_RANGE = 0x5, 0x21, 0x00;
    UNALIGNED_WRITE = 0x5, 0x21, 0x04;
    WRITE_BOUNDARY_VIOLATION = 0x5, 0x21, 0x05;
    READ_INVALID_DATA = 0x5, 0x21, 0x06;
    ACCESS_TO_GAP_ZONE = 0x5, 0x21, 0x09;
    INVALID_FIELD_IN_CDB = 0x5, 0x24, 0x00;
    INVALID_FIELD_IN_PARAMETER_LIST = 0x5, 0x26, 0x00;
    TOO_MANY_TARGET_DESCRIPTORS = 0x5, 0x26, 0x06;
    UNSUPPORTED_TARGET_DESCRIPTOR = 0x5, 0x26, 0x07;
    TOO_MANY_SEGMENT_DESCRIPTORS = 0x5, 0x26, 0x08;
    UNSUPPORTED_SEGMENT_DESCRIPTOR = 0x5, 0x26, 0x09;
    INLINE_DATA_LENGTH_EXCEEDED = 0x5, 0x26, 0x0b;
    REMOVAL_PREVENTED = 0x5, 0x53, 0x02;
    ILLEGAL_MODE_FOR_THIS_TRACK = 0x5, 0x64, 0x00;
    MEDIUM_CHANGED = 0x6, 0x28, 0x00;
    POWER_ON_OCCURRED = 0x6, 0x29, 0x01;
    RESET_OCCURRED = 0x6, 0x29, 0x03;
    MODE_PARAMETERS_CHANGED = 0x6, 0x2a, 0x01;
    CAPACITY_CHANGED = 0x6, 0x2a, 0x09;
    WRITE_PROTECTED = 0x7, 0x27, 0x00;
    SOFTWARE_WRITE_PROTECTED = 0x7, 0x27, 0x02;
    SPACE_ALLOCATION_FAILED = 0x7, 0x27, 0x07;
    INSUFFICIENT_ZONE_RESOURCES = 0x7, 0x55, 0x0e;
    COPY_ABORTED = 0xa, 0x00, 0x00;
    UNREACHABLE_COPY_TARGET = 0xa, 0x08, 0x04;
    COMMAND_ABORTED = 0xb, 0x00, 0x00;
    TIMEOUT_DURING_PROCESSING = 0xb, 0x2e, 0x02;
    MISCOMPARE = 0xe, 0x1d, 0x00;
}

impl Sense {
    /// A sense with no further detail. Only the low four bits of `key` count.
    pub const fn new(key: u8, asc: u8, ascq: u8) -> Sense {
        Sense {
            key: key & 0x0f,
            asc,
            ascq,
            specific: [0; 3],
            information: None,
        }
    }

    /// Sets the INFORMATION field: the first bad block, or the offset of a miscompare.
    pub const fn with_information(mut self, information: u64) -> Sense {
        self.information = Some(information);
        self
    }

    /// The sense key.
    pub const fn key(&self) -> u8 {
        self.key
    }

    /// The additional sense code.
    pub const fn asc(&self) -> u8 {
        self.asc
    }

    /// The additional sense code qualifier.
    pub const fn ascq(&self) -> u8 {
        self.ascq
    }

    /// The INFORMATION field, if set.
    pub const fn information(&self) -> Option<u64> {
        self.information
    }

    /// INVALID FIELD IN CDB, pointing at `byte`.
    pub(crate) const fn bad_cdb(byte: u8) -> Sense {
        Sense {
            specific: [0xc0, 0, byte],
            ..Sense::INVALID_FIELD_IN_CDB
        }
    }

    /// INVALID FIELD IN PARAMETER LIST, pointing at `byte`.
    pub(crate) const fn bad_parameter(byte: usize) -> Sense {
        let [high, low] = (byte as u16).to_be_bytes();
        Sense {
            specific: [0x80, high, low],
            ..Sense::INVALID_FIELD_IN_PARAMETER_LIST
        }
    }

    /// The sense for a failed `Store::read`; `From` gives the one for a failed change.
    pub(crate) const fn unreadable(_: StoreError) -> Sense {
        Sense::UNRECOVERED_READ_ERROR
    }

    /// These tell an initiator that D_SENSE may have changed, so SPC keeps them in fixed format.
    pub(crate) fn is_always_fixed(&self) -> bool {
        self.key == 0x6 && matches!((self.asc, self.ascq), (0x29, _) | (0x2a, 0x01))
    }

    /// Writes the sense data, zeroes the rest of `out`, and returns the data's length.
    pub(crate) fn encode(&self, descriptor_format: bool, out: &mut [u8; 96]) -> usize {
        out.fill(0);
        let len = if descriptor_format {
            self.encode_descriptors(out)
        } else {
            self.encode_fixed(out)
        };
        out[7] = len as u8 - 8;
        len
    }

    fn encode_fixed(&self, out: &mut [u8; 96]) -> usize {
        out[0] = 0x70;
        out[2] = self.key;
        if let Some(Ok(information)) = self.information.map(u32::try_from) {
            out[0] |= 0x80; // VALID
            out[3..7].copy_from_slice(&information.to_be_bytes());
        }
        out[12] = self.asc;
        out[13] = self.ascq;
        out[15..18].copy_from_slice(&self.specific);
        18
    }

    fn encode_descriptors(&self, out: &mut [u8; 96]) -> usize {
        out[..4].copy_from_slice(&[0x72, self.key, self.asc, self.ascq]);
        let mut len = 8;
        if let Some(information) = self.information {
            out[8..11].copy_from_slice(&[0x00, 10, 0x80]);
            out[12..20].copy_from_slice(&information.to_be_bytes());
            len += 12;
        }
        if self.specific != [0; 3] {
            out[len..len + 2].copy_from_slice(&[0x02, 6]);
            out[len + 4..len + 7].copy_from_slice(&self.specific);
            len += 8;
        }
        len
    }
}

impl From<StoreError> for Sense {
    fn from(error: StoreError) -> Sense {
        match error {
            StoreError::NoSpace => Sense::SPACE_ALLOCATION_FAILED,
            StoreError::Failed => Sense::WRITE_ERROR,
        }
    }
}

/// Shows `KK/AA/QQ` in hexadecimal.
impl fmt::Display for Sense {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:02X}/{:02X}/{:02X}", self.key, self.asc, self.ascq)
    }
}
