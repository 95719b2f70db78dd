//! A file of pages that a disk shares with its snapshots and clones.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use byteorder::{ByteOrder, LittleEndian};

use super::allocator::{Allocator, FreePages};
use super::mapping::Mapping;
use super::{Budget, FORMAT, PAGE_SIZE, lock};

pub const FILE_NAME: &str = "pool";
const MAGIC: &[u8; 8] = b"tcmu-mem";

pub struct Pool {
    pub map: Mapping,
    pub file: File,
    pub budget: Arc<Budget>,
    free: Mutex<FreePages>,
}

impl Pool {
    /// Makes an empty file a pool.
    pub fn create(file: File, budget: Arc<Budget>) -> io::Result<Pool> {
        let mut header = [0; PAGE_SIZE as usize];
        header[..8].copy_from_slice(MAGIC);
        LittleEndian::write_u32(&mut header[8..], FORMAT);
        file.write_all_at(&header, 0)?;
        Pool::open(file, budget)
    }

    /// Checks the header and maps nothing yet.
    pub fn open(file: File, budget: Arc<Budget>) -> io::Result<Pool> {
        let mut header = [0; 12];
        if file.read_exact_at(&mut header, 0).is_err() || &header[..8] != MAGIC {
            return Err(io::Error::other("its pool has no valid header"));
        }
        match LittleEndian::read_u32(&header[8..]) {
            FORMAT => Ok(Pool {
                map: Mapping::new()?,
                file,
                budget,
                free: Mutex::default(),
            }),
            other => Err(unknown_format(other.into())),
        }
    }

    /// The right to allocate, share and free pages.
    pub fn allocator(&self) -> Allocator<'_> {
        Allocator::new(self, lock(&self.free))
    }
}

pub fn damaged(how: &str) -> io::Error {
    io::Error::other(format!("its pool is damaged ({how})"))
}

pub fn unknown_format(version: u64) -> io::Error {
    io::Error::other(format!(
        "it has format version {version}, which this release does not know"
    ))
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.budget.refund(lock(&self.free).in_use());
    }
}
