//! A pool's file in memory, mapped a chunk at a time. With `copy`, this is the store's only `unsafe`.
//!
//! Data pages are reached through raw copies and never through references: two queues may touch one
//! block at once, and then get a mixture, as they would from any disk.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::copy::copy;
use super::{HOLE, PAGE_SIZE, Page, lock};

const PAGE: usize = PAGE_SIZE as usize;
/// The pages in a huge page.
pub const HUGE_PAGES: u32 = 512;
const HUGE_BYTES: usize = HUGE_PAGES as usize * PAGE;
/// From Linux 6.1. Not every C library names it.
const MADV_COLLAPSE: i32 = 25;
pub const CHUNK_PAGES: u32 = 1 << 18;
const CHUNK_BYTES: usize = CHUNK_PAGES as usize * PAGE;
pub const CHUNKS: usize = (Page::MAX / CHUNK_PAGES) as usize + 1;

/// A page of a tree: the numbers of its children.
pub type Node = [AtomicU32; PAGE / 4];

pub static ZEROS: [u8; PAGE] = [0; PAGE];

/// Room for the list of pieces in a copy, kept from one to the next.
#[derive(Default)]
pub struct Pieces(Vec<libc::iovec>);

/// A stretch of a file that the kernel copies to or from the store's pages directly.
pub struct Window<'a> {
    pub file: &'a File,
    pub position: u64,
    pub len: usize,
    pub pieces: &'a mut Pieces,
}

impl Window<'_> {
    /// The same window, cut to its first `len` bytes.
    pub fn first(&mut self, len: usize) -> Window<'_> {
        Window {
            file: self.file,
            position: self.position,
            len: len.min(self.len),
            pieces: self.pieces,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    ToFile,
    FromFile,
}

#[repr(C)]
struct Chunk {
    pages: AtomicPtr<u8>,
    counts: AtomicPtr<AtomicU32>,
}

pub struct Mapping {
    /// A `Chunk` for every possible chunk. Anonymous memory, so the unused ones cost nothing.
    table: MmapRaw,
    /// Each chunk's pages and reference counts, kept until the mapping is dropped.
    mapped: Mutex<Vec<(MmapRaw, MmapRaw)>>,
}

fn zeroed(len: usize) -> io::Result<MmapRaw> {
    let memory = MmapRaw::from(MmapOptions::new().len(len).map_anon()?);
    // A kernel without huge pages refuses the advice, and does not need it.
    let _ = memory.advise(Advice::NoHugePage);
    Ok(memory)
}

/// Whether the kernel faults pages in on request, as it does from 5.14.
pub fn can_populate() -> bool {
    zeroed(PAGE).is_ok_and(|page| page.advise(Advice::PopulateWrite).is_ok())
}

/// # Safety
/// `len` bytes from `bytes` on may be read, or for `FromFile` written.
#[inline]
unsafe fn exchange_bytes(
    direction: Direction,
    (file, position): (&File, u64),
    bytes: *mut u8,
    len: usize,
) -> bool {
    // The C library's wrappers would add a cancellation point, which costs a tenth of the call.
    let call = if direction == Direction::ToFile {
        libc::SYS_pwrite64
    } else {
        libc::SYS_pread64
    };
    // SAFETY: the caller vouches for it.
    unsafe { libc::syscall(call, file.as_raw_fd(), bytes, len, position) == len as i64 }
}

/// Maps a chunk at a multiple of the huge page's size, within a longer mapping that owns the addresses.
fn map_aligned(file: &File, position: u64) -> io::Result<(MmapRaw, *mut u8)> {
    let room = MmapOptions::new()
        .len(CHUNK_BYTES + HUGE_BYTES - PAGE)
        .map_raw(file)?;
    let _ = room.advise(Advice::DontDump);
    let start = room
        .as_mut_ptr()
        .map_addr(|at| at.next_multiple_of(HUGE_BYTES));
    // SAFETY: it replaces only a part of `room`, which nothing has used yet and which unmaps it in the end.
    let mapped = unsafe {
        libc::mmap64(
            start.cast(),
            CHUNK_BYTES,
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED | libc::MAP_FIXED,
            file.as_raw_fd(),
            position as i64,
        )
    };
    if mapped == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    Ok((room, start))
}

impl Mapping {
    pub fn new() -> io::Result<Mapping> {
        Ok(Mapping {
            table: zeroed(CHUNKS * size_of::<Chunk>())?,
            mapped: Mutex::default(),
        })
    }

    #[inline(always)]
    fn chunk(&self, page: Page) -> &Chunk {
        // SAFETY: the table has an entry for every page number, and zeros are a valid `Chunk`.
        unsafe {
            &*self
                .table
                .as_ptr()
                .cast::<Chunk>()
                .add((page / CHUNK_PAGES) as usize)
        }
    }

    /// Maps the next chunk, whether or not the file reaches that far yet, and returns its pages.
    /// The first is left out, so that pages with consecutive numbers are neighbours in memory too.
    pub fn grow(&self, file: &File) -> io::Result<Range<Page>> {
        let mut mapped = lock(&self.mapped);
        if mapped.len() + 1 == CHUNKS {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let first = mapped.len() as Page * CHUNK_PAGES;
        let (room, pages) = map_aligned(file, u64::from(first) * PAGE_SIZE)?;
        let counts = zeroed(CHUNK_PAGES as usize * size_of::<AtomicU32>())?;
        self.chunk(first)
            .counts
            .store(counts.as_mut_ptr().cast(), Release);
        self.chunk(first).pages.store(pages, Release);
        mapped.push((room, counts));
        // Whatever the tmpfs allows, khugepaged must not fill the holes that discards leave.
        for advice in [libc::MADV_DONTDUMP, libc::MADV_NOHUGEPAGE] {
            let _ = self.advise(first..first + CHUNK_PAGES, advice);
        }
        Ok(first + 1..first + CHUNK_PAGES)
    }

    /// Only for advice that leaves the bytes as they are.
    fn advise(&self, pages: Range<Page>, advice: i32) -> io::Result<()> {
        let len = pages.len() * PAGE;
        // SAFETY: `bytes` checked the range, and no caller's advice changes what it reads as.
        match unsafe { libc::madvise(self.bytes(pages.start, 0, len).cast(), len, advice) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Makes an aligned run of pages one huge page. It needs no right and no mount option.
    pub fn collapse(&self, pages: Range<Page>) -> io::Result<()> {
        self.advise(pages.clone(), libc::MADV_HUGEPAGE)?;
        let collapsed = self.advise(pages.clone(), MADV_COLLAPSE);
        self.advise(pages, libc::MADV_NOHUGEPAGE).and(collapsed)
    }

    /// Faults allocated pages in with one call, not one fault each. Until then tmpfs reports them as holes,
    /// which the next start would take for damage.
    pub fn populate(&self, pages: Range<Page>) {
        if self
            .advise(pages.clone(), libc::MADV_POPULATE_WRITE)
            .is_err()
        {
            pages.for_each(|page| self.node(page)[0].store(HOLE, Release));
        }
    }

    /// `len` bytes that start `offset` bytes into `page` and may run on into the pages after it.
    #[inline(always)]
    fn bytes(&self, page: Page, offset: usize, len: usize) -> *mut u8 {
        let chunk = self.chunk(page).pages.load(Acquire);
        let start = (page % CHUNK_PAGES) as usize * PAGE + offset % PAGE;
        assert!(
            !chunk.is_null() && len <= CHUNK_BYTES - start,
            "outside the pool"
        );
        chunk.wrapping_add(start)
    }

    #[inline(always)]
    pub fn node(&self, page: Page) -> &Node {
        // SAFETY: a whole, aligned, mapped page that lives as long as `self`; any bits are valid atomics.
        unsafe { &*self.bytes(page, 0, PAGE).cast() }
    }

    /// A copy of a node that is not changing. Unlike atomics, it can be searched many entries at a time.
    #[inline]
    pub fn entries(&self, node: Page) -> [Page; PAGE / 4] {
        // SAFETY: as in `node`, and any bits are valid page numbers.
        unsafe { self.bytes(node, 0, PAGE).cast::<[Page; PAGE / 4]>().read() }
    }

    /// Calls `visit` with the entries of such a node, but for most of the holes.
    #[inline]
    pub fn for_each_child(&self, node: Page, mut visit: impl FnMut(Page)) {
        for group in self.entries(node).chunks_exact(32) {
            if group.iter().fold(HOLE, |any, page| any | page) != HOLE {
                group.iter().copied().for_each(&mut visit);
            }
        }
    }

    /// Sets the first two entries of a node with one store. Nothing else may be using them meanwhile.
    pub fn store_pair(&self, node: Page, page: Page) {
        // SAFETY: as in `node`. Atomics of two sizes may share bytes if their accesses never race, and the
        // only caller holds the node, its own anchor, through `&mut Volume`.
        let pair = unsafe { AtomicU64::from_ptr(self.bytes(node, 0, 8).cast()) };
        pair.store(u64::from(page) << 32 | u64::from(page), Release);
    }

    /// The second half of a page, as counters. `node`'s users keep to the first half of such a page.
    pub fn counters(&self, page: Page) -> &[AtomicU64; PAGE / 16] {
        // SAFETY: as in `node`.
        unsafe { &*self.bytes(page, PAGE / 2, PAGE / 2).cast() }
    }

    /// How many nodes and roots name a page. It is not in the file.
    #[inline(always)]
    pub fn references(&self, page: Page) -> &AtomicU32 {
        let counts = self.chunk(page).counts.load(Acquire);
        assert!(!counts.is_null(), "outside the pool");
        // SAFETY: a mapped chunk has a count for each of its pages, which lives as long as `self`.
        unsafe { &*counts.add((page % CHUNK_PAGES) as usize) }
    }

    #[inline(always)]
    pub fn read(&self, page: Page, offset: usize, buffer: &mut [u8]) {
        // SAFETY: `bytes` checked the source, and no reference such as `buffer` points into a data page.
        unsafe {
            copy::<false>(
                self.bytes(page, offset, buffer.len()),
                buffer.as_mut_ptr(),
                buffer.len(),
            )
        }
    }

    /// With `STREAM`, long data goes past the caches.
    #[inline(always)]
    pub fn write<const STREAM: bool>(&self, page: Page, offset: usize, data: &[u8]) {
        // SAFETY: `bytes` checked the destination, and no reference such as `data` points into a data page.
        unsafe {
            copy::<STREAM>(
                data.as_ptr(),
                self.bytes(page, offset, data.len()),
                data.len(),
            )
        }
    }

    /// One system call between a place in a file and `len` bytes that start in `page`.
    #[inline]
    pub fn exchange_run(
        &self,
        direction: Direction,
        place: (&File, u64),
        page: Page,
        offset: usize,
        len: usize,
    ) -> bool {
        let bytes = self.bytes(page, offset, len);
        // SAFETY: `bytes` has checked that the pool has `len` bytes there.
        unsafe { exchange_bytes(direction, place, bytes, len) }
    }

    /// One system call between a window and the runs of pages that `list` names, each by its first page,
    /// the offset in that, and its length. A hole can only be copied to the file.
    #[inline(never)]
    pub fn exchange(
        &self,
        direction: Direction,
        window: &mut Window,
        list: impl FnOnce(&mut dyn FnMut(Page, usize, usize)),
    ) -> bool {
        let pieces = &mut window.pieces.0;
        let piece = |start: *const u8, len| libc::iovec {
            iov_base: start.cast_mut().cast(),
            iov_len: len,
        };
        pieces.clear();
        list(&mut |page, offset, len| match page {
            HOLE if direction == Direction::ToFile => pieces.extend(
                (0..len)
                    .step_by(PAGE)
                    .map(|done| piece(ZEROS.as_ptr(), PAGE.min(len - done))),
            ),
            HOLE => {}
            _ => pieces.push(piece(self.bytes(page, offset, len), len)),
        });
        if let [only] = pieces[..]
            && only.iov_len == window.len
        {
            let place = (window.file, window.position);
            // SAFETY: as for the list below.
            return unsafe { exchange_bytes(direction, place, only.iov_base.cast(), only.iov_len) };
        }
        if pieces.iter().map(|piece| piece.iov_len).sum::<usize>() != window.len {
            return false;
        }
        let (file, position, count) = (
            window.file.as_raw_fd(),
            window.position as i64,
            pieces.len() as i32,
        );
        // SAFETY: each piece is either data pages that `bytes` has checked, or `ZEROS`, which is only read.
        let copied = unsafe {
            match direction {
                Direction::ToFile => libc::pwritev64(file, pieces.as_ptr(), count, position),
                Direction::FromFile => libc::preadv64(file, pieces.as_ptr(), count, position),
            }
        };
        copied == window.len as isize
    }

    pub fn copy_page(&self, from: Page, to: Page) {
        // SAFETY: `bytes` checked both, and nothing can reach `to` yet, so it is not `from`.
        unsafe { copy::<false>(self.bytes(from, 0, PAGE), self.bytes(to, 0, PAGE), PAGE) }
    }
}
