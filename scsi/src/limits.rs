//! The bounds that keep each command short. The VPD pages report them from here.

/// The largest disk, in bytes.
pub const MAX_SIZE: u64 = 1 << 50;
/// The default for the longest READ or WRITE, in bytes.
pub const MAX_TRANSFER_BYTES: u32 = 32 << 20;

/// The unit in which a store takes and frees memory.
pub(crate) const GRANULE: u64 = 4096;
/// The most that one command fills with a repeated pattern.
pub(crate) const MAX_FILL_BYTES: u64 = 4 << 30;
/// The most that one command frees. A discard's cost follows this, and not the length of its range.
pub(crate) const MAX_FREED_BYTES: u64 = 32 << 30;
/// The most that one `Store::atomically` writes, well inside what that allows.
pub(crate) const MAX_ATOMIC_BYTES: u32 = 4 << 20;
pub(crate) const MAX_UNMAP_DESCRIPTORS: usize = 1024;
pub(crate) const MAX_STATUS_DESCRIPTORS: usize = 1024;
/// The unit of the provisioning log page. `MAX_SIZE` of them fit its 32-bit counts.
pub(crate) const THRESHOLD_SET_BYTES: u64 = 1 << 20;
/// The size of the buffer through which a command compares or repeats data.
pub(crate) const SCRATCH_BYTES: usize = 64 << 10;
