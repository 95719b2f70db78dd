//! Leaving the zeros out of an image.

/// Zeros are left out in aligned pieces of this size.
pub const PAGE_SIZE: u64 = 4096;
/// The most that is read, sent or written at a time. It stays in the cache from one copy to the next.
pub const PIECE: usize = 256 << 10;

/// Calls `visit` with each run of pages that are not all zeros. `offset` is on a page boundary.
pub fn for_each_run<E>(
    offset: u64,
    bytes: &[u8],
    mut visit: impl FnMut(u64, &[u8]) -> Result<(), E>,
) -> Result<(), E> {
    const PAGE: usize = PAGE_SIZE as usize;
    let mut start = 0;
    for (index, page) in bytes.chunks(PAGE).enumerate() {
        if page == &[0; PAGE][..page.len()] {
            if start < index * PAGE {
                visit(offset + start as u64, &bytes[start..index * PAGE])?;
            }
            start = index * PAGE + page.len();
        }
    }
    if start < bytes.len() {
        visit(offset + start as u64, &bytes[start..])
    } else {
        Ok(())
    }
}
