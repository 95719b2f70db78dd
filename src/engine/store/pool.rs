//! A file of pages that a disk shares with its snapshots and clones.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use byteorder::{ByteOrder, LittleEndian};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::unistd::{SysconfVar, Whence, lseek64, sysconf};

use super::allocator::{Allocator, FreePages};
use super::mapping::Mapping;
use super::{Budget, FORMAT, PAGE_SIZE, Page, Shortage, lock, step};

pub const FILE_NAME: &str = "pool";
const MAGIC: &[u8; 8] = b"tcmu-mem";

#[derive(Clone, Copy, PartialEq)]
pub enum Punched {
    Freed,
    /// They still have their memory. A huge page cannot be split while a page fault or a socket refers to it.
    Zeroed,
    /// They may hold their old bytes, so they are never used again.
    Failed,
}

pub struct Pool {
    pub map: Mapping,
    pub file: File,
    pub budget: Arc<Budget>,
    free: Mutex<FreePages>,
    /// The volumes that have a manifest, or are about to. The last to go takes the folder, under this lock.
    pub members: Mutex<usize>,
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
                map: Mapping::new().map_err(|_| io::Error::other(Shortage::AddressSpace))?,
                file,
                budget,
                free: Mutex::default(),
                members: Mutex::default(),
            }),
            other => Err(unknown_format(other.into())),
        }
    }

    /// The right to allocate, share and free pages.
    pub fn allocator(self: &Arc<Self>) -> Allocator<'_> {
        Allocator::new(self, lock(&self.free))
    }

    fn fallocate(&self, mode: FallocateFlags, pages: &Range<Page>) -> nix::Result<()> {
        let len = position(pages.end - pages.start);
        loop {
            match fallocate(&self.file, mode, position(pages.start), len) {
                Err(Errno::EINTR) => {}
                result => return result.inspect(|()| step()),
            }
        }
    }

    /// Gives holes memory. `fallocate` reports a full tmpfs as an error, where a page fault would be a SIGBUS.
    pub fn allocate(&self, pages: &Range<Page>) -> bool {
        self.fallocate(FallocateFlags::empty(), pages).is_ok()
    }

    /// Asks for one huge page in place of an aligned run of holes. Only `allocate` tells whether they have
    /// memory afterwards.
    pub fn ask_for_huge_page(&self, pages: &Range<Page>) -> io::Result<()> {
        // The kernel collapses only what lies within the file and has a page already.
        self.file
            .write_all_at(&[0], position(pages.end) as u64 - 1)?;
        self.map.collapse(pages.clone())
    }

    /// Gives unreferenced pages back to the kernel.
    pub fn punch(&self, pages: &Range<Page>) -> Punched {
        let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        if let Err(error) = self.fallocate(mode, pages) {
            log::warn!("cannot free {} pages of the store: {error}", pages.len());
            return Punched::Failed;
        }
        let data = lseek64(&self.file, position(pages.start), Whence::SeekData);
        // A kernel whose pages are larger than ours never frees a part of one.
        let has_our_pages = || sysconf(SysconfVar::PAGE_SIZE) == Ok(Some(PAGE_SIZE as _));
        if data.is_ok_and(|data| data < position(pages.end)) && has_our_pages() {
            Punched::Zeroed
        } else {
            Punched::Freed
        }
    }
}

fn position(page: Page) -> i64 {
    i64::from(page) * PAGE_SIZE as i64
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
