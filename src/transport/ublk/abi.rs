//! The structures and numbers of `linux/ublk_cmd.h`.

pub const CONTROL_DEVICE: &str = "/dev/ublk-control";

const READS: u32 = 0x8020_7500;
const READS_AND_WRITES: u32 = 0xC020_7500;
pub const GET_DEV_INFO: u32 = READS | 0x02;
pub const ADD_DEV: u32 = READS_AND_WRITES | 0x04;
pub const DEL_DEV: u32 = READS_AND_WRITES | 0x05;
pub const START_DEV: u32 = READS_AND_WRITES | 0x06;
pub const STOP_DEV: u32 = READS_AND_WRITES | 0x07;
pub const SET_PARAMS: u32 = READS_AND_WRITES | 0x08;
pub const START_USER_RECOVERY: u32 = READS_AND_WRITES | 0x10;
pub const END_USER_RECOVERY: u32 = READS_AND_WRITES | 0x11;
pub const GET_FEATURES: u32 = READS | 0x13;
pub const DEL_DEV_ASYNC: u32 = READS | 0x14;
pub const UPDATE_SIZE: u32 = READS_AND_WRITES | 0x15;

pub const FETCH_REQ: u32 = 0xC010_7520;
pub const COMMIT_AND_FETCH_REQ: u32 = 0xC010_7521;

pub const PREP_IO_CMDS: u32 = 0xC010_7525;
pub const COMMIT_IO_CMDS: u32 = 0xC010_7526;
pub const FETCH_IO_CMDS: u32 = 0xC010_7527;

pub const F_USER_RECOVERY: u64 = 1 << 3;
pub const F_USER_RECOVERY_REISSUE: u64 = 1 << 4;
pub const F_CMD_IOCTL_ENCODE: u64 = 1 << 6;
pub const F_USER_COPY: u64 = 1 << 7;
pub const F_ZONED: u64 = 1 << 8;
pub const F_UPDATE_SIZE: u64 = 1 << 10;
pub const F_BATCH_IO: u64 = 1 << 15;
pub const F_NO_AUTO_PART_SCAN: u64 = 1 << 18;

pub const STATE_DEAD: u16 = 0;
pub const STATE_QUIESCED: u16 = 2;

pub const OP_READ: u32 = 0;
pub const OP_WRITE: u32 = 1;
pub const OP_FLUSH: u32 = 2;
pub const OP_DISCARD: u32 = 3;
pub const OP_WRITE_ZEROES: u32 = 5;
pub const OP_ZONE_OPEN: u32 = 10;
pub const OP_ZONE_CLOSE: u32 = 11;
pub const OP_ZONE_FINISH: u32 = 12;
pub const OP_ZONE_APPEND: u32 = 13;
pub const OP_ZONE_RESET_ALL: u32 = 14;
pub const OP_ZONE_RESET: u32 = 15;
pub const OP_REPORT_ZONES: u32 = 18;
pub const OP_MASK: u32 = 0xFF;
pub const IO_F_FUA: u32 = 1 << 13;
pub const IO_F_NOUNMAP: u32 = 1 << 15;

pub const ATTR_READ_ONLY: u32 = 1 << 0;
pub const ATTR_ROTATIONAL: u32 = 1 << 1;
pub const ATTR_VOLATILE_CACHE_WITH_FUA: u32 = 1 << 2 | 1 << 3;
pub const PARAM_TYPES_BASIC_AND_DISCARD: u32 = 0b11;
pub const PARAM_TYPE_ZONED: u32 = 1 << 3;

pub const SECTOR_SHIFT: u32 = 9;
const MAX_QUEUE_DEPTH: u64 = 4096;

/// Where a queue's descriptors are in the character device. Each queue has whole pages of the machine.
pub fn descriptors_offset(queue: u16, page_size: u64) -> u64 {
    u64::from(queue)
        * (MAX_QUEUE_DEPTH * size_of::<Descriptor>() as u64).next_multiple_of(page_size)
}

/// Where a request's data is in the character device.
#[inline]
pub fn data_offset(queue: u16, tag: u16) -> u64 {
    0x8000_0000 + (u64::from(queue) << 41 | u64::from(tag) << 25)
}

#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct DeviceInfo {
    pub queues: u16,
    pub depth: u16,
    pub state: u16,
    pub pad0: u16,
    pub max_transfer: u32,
    pub number: u32,
    pub server_pid: i32,
    pub pad1: u32,
    pub flags: u64,
    /// The kernel keeps it for the server, and gives it no meaning.
    pub label: u64,
    pub rest: [u64; 3],
}

#[repr(C)]
#[derive(Debug, Default)]
pub struct Parameters {
    pub len: u32,
    pub types: u32,
    pub attributes: u32,
    pub logical_shift: u8,
    pub physical_shift: u8,
    pub optimal_shift: u8,
    pub minimum_shift: u8,
    pub max_sectors: u32,
    pub chunk_sectors: u32,
    pub sectors: u64,
    pub boundary_mask: u64,
    pub discard_alignment: u32,
    pub discard_granularity: u32,
    pub max_discard_sectors: u32,
    pub max_zeroes_sectors: u32,
    pub max_discard_segments: u16,
    pub reserved: u16,
    pub device_numbers: [u32; 4],
    pub max_open_zones: u32,
    pub max_active_zones: u32,
    pub max_append_sectors: u32,
    pub more_reserved: [u32; 6],
}

#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct Descriptor {
    pub op_flags: u32,
    pub sectors: u32,
    pub start_sector: u64,
    pub address: u64,
}

#[cfg(test)]
mod tests {
    #[test]
    fn descriptors_start_on_a_page_of_any_size() {
        let second_queue = |page_size| super::descriptors_offset(1, page_size);
        assert_eq!(
            [4 << 10, 16 << 10, 64 << 10].map(second_queue),
            [96 << 10, 96 << 10, 128 << 10]
        );
    }
}
