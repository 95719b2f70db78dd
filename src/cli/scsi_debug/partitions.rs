//! The DOS partition table that `num_parts` asks for.

use byteorder::{ByteOrder, LittleEndian};

const MOST_PARTITIONS: u64 = 4;
const LINUX: u8 = 0x83;

/// scsi_debug makes up a geometry from its size, and starts partitions on its cylinders.
struct Geometry {
    heads: u64,
    sectors: u64,
}

impl Geometry {
    fn of(mebibytes: u64, blocks: u64) -> Geometry {
        let heads = match mebibytes {
            ..16 => 8,
            16..256 => 32,
            256.. => 64,
        };
        let (heads, sectors) = if blocks / (heads * 32) < 1024 {
            (heads, 32)
        } else {
            (255, 63)
        };
        Geometry { heads, sectors }
    }

    /// Head, sector and the low byte of the cylinder.
    fn address(&self, lba: u64) -> [u8; 3] {
        let track = lba / self.sectors;
        [
            track % self.heads,
            lba % self.sectors + 1,
            track / self.heads,
        ]
        .map(|part| part as u8)
    }
}

/// Partitions of one size, from the second track on. None if the disk is too small or too large for that.
pub fn boot_sector(count: u64, mebibytes: u64, blocks: u64) -> Option<[u8; 512]> {
    u32::try_from(blocks).ok()?;
    let (count, geometry) = (count.min(MOST_PARTITIONS), Geometry::of(mebibytes, blocks));
    let (cylinder, share) = (
        geometry.heads * geometry.sectors,
        (blocks - geometry.sectors) / count,
    );
    let starts: Vec<_> = (0..count)
        .map(|index| (index * share / cylinder * cylinder).max(geometry.sectors))
        .collect();
    let len = starts
        .windows(2)
        .map(|pair| pair[1] - pair[0])
        .fold(share, u64::min);
    let mut sector = [0; 512];
    for (entry, start) in sector[446..510].chunks_mut(16).zip(starts) {
        entry[1..4].copy_from_slice(&geometry.address(start));
        entry[4] = LINUX;
        entry[5..8].copy_from_slice(&geometry.address(start + len.checked_sub(1)?));
        LittleEndian::write_u32_into(&[start as u32, len as u32], &mut entry[8..]);
    }
    sector[510..].copy_from_slice(&[0x55, 0xaa]);
    Some(sector)
}
