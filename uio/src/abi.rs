//! Offsets and flags of `linux/target_core_user.h`, mailbox version 2.

/// Bytes of CDB in a [`Command`](crate::Command). Those past the CDB's own length mean nothing.
pub const CDB_LEN: usize = 32;
/// Bytes of sense data that a completion carries.
pub const SENSE_LEN: usize = 96;

pub mod mailbox {
    pub const SUPPORTED_VERSION: u16 = 2;
    pub const VERSION: usize = 0;
    pub const RING_OFFSET: usize = 4;
    pub const RING_SIZE: usize = 8;
    pub const HEAD: usize = 12;
    pub const TAIL: usize = 64;
    pub const LEN: usize = 128;
}

pub mod header {
    pub const LEN_OP: usize = 0;
    pub const COMMAND_ID: usize = 4;
    pub const USER_FLAGS: usize = 7;
    pub const LEN: usize = 8;

    pub const OP_MASK: u32 = 7;
    pub const OP_PAD: u32 = 0;
    pub const OP_COMMAND: u32 = 1;
    pub const OP_TASK_MANAGEMENT: u32 = 2;

    pub const FLAG_UNKNOWN_OP: u8 = 1;
    pub const FLAG_READ_LEN: u8 = 2;
}

pub mod request {
    pub const IOVEC_COUNT: usize = 8;
    pub const CDB_OFFSET: usize = 24;
    pub const IOVECS: usize = 48;
    /// A `struct iovec`: two words of the kernel's width, which the handler must share.
    pub const IOVEC_LEN: usize = 2 * size_of::<usize>();
}

/// The response overwrites the request.
pub mod response {
    pub const STATUS: usize = 8;
    pub const READ_LEN: usize = 12;
    pub const SENSE: usize = 16;
    pub const LEN: usize = SENSE + super::SENSE_LEN;
}

pub mod task_management {
    pub const TYPE: usize = 8;
    pub const COUNT: usize = 12;
    pub const IDS: usize = 32;

    pub const LUN_RESET: u8 = 5;
    pub const COLD_RESET: u8 = 7;
}
