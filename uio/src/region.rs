//! The memory shared with the kernel. Every access is bounds-checked.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use memmap2::{MmapOptions, MmapRaw};

pub struct Region {
    start: *mut u8,
    len: usize,
    mapping: Arc<MmapRaw>,
}

// SAFETY: `start` points into `mapping`, which any thread may use and which lives as long as the region.
unsafe impl Send for Region {}

impl Region {
    /// Touches no page: a fault on a data page that no command owns is a SIGBUS.
    pub fn map(device: &File, len: usize) -> io::Result<Region> {
        Ok(Region::over(Arc::new(
            MmapOptions::new().len(len).map_raw(device)?,
        )))
    }

    /// Two views of one anonymous mapping, for the mock. It lends its ring out and so never runs beside it.
    pub fn pair(len: usize) -> io::Result<(Region, Region)> {
        let first = Region::over(Arc::new(MmapOptions::new().len(len).map_anon()?.into()));
        let second = Region::over(first.mapping.clone());
        Ok((first, second))
    }

    fn over(mapping: Arc<MmapRaw>) -> Region {
        Region {
            start: mapping.as_mut_ptr(),
            len: mapping.len(),
            mapping,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(
            offset <= self.len && len <= self.len - offset,
            "outside the region"
        );
        self.start.wrapping_add(offset)
    }

    /// A word that the kernel reads or writes at any time.
    #[inline]
    pub fn shared_word(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4));
        // SAFETY: in bounds and aligned, since the mapping starts on a page; both sides access it whole.
        unsafe { AtomicU32::from_ptr(self.pointer(offset, 4).cast()) }
    }

    /// Bytes that the kernel has handed over and leaves alone until they are handed back.
    #[inline]
    pub fn owned(&mut self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: in bounds, and `&mut self` allows one such slice at a time. Callers name only ring
        // entries between tail and head, or the data pages of a command that is not yet complete.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(offset, len), len) }
    }
}
