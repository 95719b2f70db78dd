//! Marks that tie a pool to its folder and each anchor to its disk.
//!
//! Without them an anchor of zeros is an empty disk. They lie in bytes that the first release neither reads
//! nor writes, so a pool or a disk that has none is as valid as ever.

use std::io;
use std::os::unix::fs::FileExt;

use byteorder::{ByteOrder, LittleEndian};

use super::pool::{Pool, damaged};
use super::{PAGE_SIZE, Page, step};

/// In the header: the pool's own seal, and then a table of seals, each followed by its anchor's number.
const POOL_SEAL: u64 = 16;
const TABLE: u64 = 24;
const ENTRY_LEN: usize = 12;
const ENTRIES: usize = (PAGE_SIZE - TABLE) as usize / ENTRY_LEN;
/// In an anchor: the last bytes before the counters.
const ANCHOR_SEAL: u64 = 2040;
const UNSEALED: u64 = 0;

/// FNV-1a, with the lowest bit set so that it is never `UNSEALED`.
fn seal_of(id: &[u8]) -> u64 {
    let mix = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01B3);
    id.iter().fold(0xCBF2_9CE4_8422_2325, mix) | 1
}

fn place_in(anchor: Page) -> u64 {
    u64::from(anchor) * PAGE_SIZE + ANCHOR_SEAL
}

impl Pool {
    /// Through the file, since reading a hole through the mapping would fill it.
    fn seal_at(&self, position: u64) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.file.read_exact_at(&mut bytes, position)?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn table(&self) -> io::Result<Vec<(u64, Page)>> {
        let mut bytes = [0; ENTRIES * ENTRY_LEN];
        self.file.read_exact_at(&mut bytes, TABLE)?;
        let entry = |bytes: &[u8]| {
            (
                LittleEndian::read_u64(bytes),
                LittleEndian::read_u32(&bytes[8..]),
            )
        };
        Ok(bytes.chunks(ENTRY_LEN).map(entry).collect())
    }

    pub fn seal(&self, folder_name: &[u8]) -> io::Result<()> {
        self.file
            .write_all_at(&seal_of(folder_name).to_le_bytes(), POOL_SEAL)
    }

    /// Whether the pool has a seal. Another folder's is an error.
    pub fn check_seal(&self, folder_name: &[u8]) -> io::Result<bool> {
        match self.seal_at(POOL_SEAL)? {
            UNSEALED => Ok(false),
            seal if seal == seal_of(folder_name) => Ok(true),
            _ => Err(damaged("it is another disk's")),
        }
    }

    /// The caller holds the allocator, which guards the table. If that is full, the disk goes without.
    pub fn seal_anchor(&self, id: &str, anchor: Page) -> io::Result<()> {
        let (seal, table) = (seal_of(id.as_bytes()), self.table()?);
        // A deleted disk's entry stays until its room is needed. Its anchor has been freed by then.
        let is_deleted = |&(seal, anchor): &(u64, Page)| {
            self.seal_at(place_in(anchor))
                .is_ok_and(|found| found != seal)
        };
        let Some(index) = table
            .iter()
            .position(|&(other, _)| other == seal || other == UNSEALED)
            .or_else(|| table.iter().position(is_deleted))
        else {
            return Ok(());
        };
        let seal = seal.to_le_bytes();
        self.file.write_all_at(&seal, place_in(anchor))?;
        step();
        let entry = [&seal[..], &anchor.to_le_bytes()].concat();
        self.file
            .write_all_at(&entry, TABLE + (index * ENTRY_LEN) as u64)?;
        step();
        Ok(())
    }

    pub fn check_anchor(&self, id: &str, anchor: Page) -> io::Result<()> {
        let seal = seal_of(id.as_bytes());
        let is_sealed = self.table()?.iter().any(|&(other, _)| other == seal);
        if is_sealed && self.seal_at(place_in(anchor))? != seal {
            return Err(damaged("a disk's anchor is lost"));
        }
        Ok(())
    }
}
