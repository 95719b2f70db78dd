//! What a disk is: its geometry, its features and its name.

use sha2::{Digest, Sha256};

use crate::limits::{MAX_ATOMIC_BYTES, MAX_TRANSFER_BYTES};

/// How the disk names itself. INQUIRY cuts each text to its field and shows `?` for a byte that is
/// not printable ASCII.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Identity {
    /// Up to 8 characters.
    pub vendor: String,
    /// Up to 16 characters.
    pub product: String,
    /// Up to 4 characters.
    pub revision: String,
    /// Up to 247 characters.
    pub serial: String,
}

impl Identity {
    /// An identity of revision 1.
    pub fn new(vendor: &str, product: &str, serial: &str) -> Identity {
        Identity {
            vendor: vendor.into(),
            product: product.into(),
            revision: "1".into(),
            serial: serial.into(),
        }
    }

    /// The NAA 6 identifier: LIO's company id, then 100 bits of the serial's SHA-256.
    ///
    /// Initiators recognise a disk by it, so the derivation must never change.
    pub fn naa(&self) -> [u8; 16] {
        let digest = Sha256::digest(self.serial.as_bytes());
        let mut naa = [0; 16];
        naa[..4].copy_from_slice(&[0x60, 0x01, 0x40, 0x50 | (digest[0] & 0x0f)]);
        naa[4..].copy_from_slice(&digest[1..13]);
        naa
    }
}

/// A disk's geometry and features. A feature that is off is neither advertised nor accepted.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Config {
    /// Capacity in bytes. A partial block at the end is not served.
    pub size: u64,
    /// Logical block size: a power of two from 512 to 4096.
    pub block_size: u32,
    /// Physical block size: the logical size times a power of two.
    pub physical_block_size: u32,
    /// The longest READ, WRITE or VERIFY. A longer one is refused.
    pub max_transfer_blocks: u32,
    /// The transfer length that initiators should prefer, or 0 for no advice.
    pub optimal_transfer_blocks: u32,
    /// Refuse every command that changes data.
    pub read_only: bool,
    /// Report a spinning medium.
    pub rotational: bool,
    /// Accept the commands that erase without carrying data: FORMAT UNIT, SANITIZE and NDOB.
    pub allow_erase: bool,
    /// The store may lose writes until `flush` or `persist`.
    pub write_cache: bool,
    /// The store implements `discard` and `extent`.
    pub thin: bool,
    /// The store implements `atomically`.
    pub atomic: bool,
    /// LIO stands in front and answers REPORT LUNS and the reservation commands, so list them as
    /// supported.
    pub behind_lio: bool,
    /// The disk's names.
    pub identity: Identity,
}

impl Config {
    /// A writable disk with no optional feature.
    pub fn new(size: u64, block_size: u32, identity: Identity) -> Config {
        Config {
            size,
            block_size,
            physical_block_size: block_size,
            max_transfer_blocks: MAX_TRANSFER_BYTES / block_size.max(1),
            optimal_transfer_blocks: 0,
            read_only: false,
            rotational: false,
            allow_erase: false,
            write_cache: false,
            thin: false,
            atomic: false,
            behind_lio: false,
            identity,
        }
    }

    pub(crate) fn blocks(&self) -> u64 {
        self.blocks_in(self.size)
    }

    pub(crate) fn blocks_in(&self, bytes: u64) -> u64 {
        bytes / u64::from(self.block_size)
    }

    pub(crate) fn max_atomic_blocks(&self) -> u32 {
        self.max_transfer_blocks
            .min(MAX_ATOMIC_BYTES / self.block_size)
    }

    pub(crate) fn max_compare_blocks(&self) -> u8 {
        u8::try_from(self.max_transfer_blocks / 2).unwrap_or(u8::MAX)
    }
}
