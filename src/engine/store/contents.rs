//! Reading a disk's bytes, as they are now or as they were at an instant.

use scsi::Extent;

use super::snapshot::Frozen;
use super::volume::Volume;

pub trait Contents {
    fn read(&self, offset: u64, buffer: &mut [u8]);
    fn extent(&self, offset: u64, max_len: u64) -> Extent;

    /// A GPT's header is in the second block.
    fn has_gpt(&self, block_size: u32) -> bool {
        let mut signature = [0; 8];
        self.read(block_size.into(), &mut signature);
        &signature == b"EFI PART"
    }
}

impl Contents for Volume {
    fn read(&self, offset: u64, buffer: &mut [u8]) {
        Volume::read(self, offset, buffer);
    }

    fn extent(&self, offset: u64, max_len: u64) -> Extent {
        Volume::extent(self, offset, max_len)
    }
}

impl Contents for Frozen {
    fn read(&self, offset: u64, buffer: &mut [u8]) {
        Frozen::read(self, offset, buffer);
    }

    fn extent(&self, offset: u64, max_len: u64) -> Extent {
        Frozen::extent(self, offset, max_len)
    }
}
