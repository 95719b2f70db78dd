//! The kernel's side of a ring, for unit tests.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::abi::{SENSE_LEN, header, mailbox, request, response, task_management};
use crate::buffer::Segment;
use crate::region::Region;
use crate::ring::Ring;

/// What unwritten data pages hold, standing for the remains of earlier commands.
pub const STALE: u8 = 0xEE;

/// A completed command, as the initiator would see it.
#[derive(Debug, PartialEq, Eq)]
pub struct Reply {
    /// What [`Kernel::submit`] returned.
    pub id: u16,
    /// The SCSI status.
    pub status: u8,
    /// The length of a short reply.
    pub read_len: Option<u32>,
    /// The whole buffer.
    pub data: Vec<u8>,
    /// Meaningful with CHECK CONDITION.
    pub sense: [u8; SENSE_LEN],
}

/// Submits and reaps commands as `target_core_user` does. It panics where the kernel would stall or
/// mark the ring broken.
pub struct Kernel {
    ring: Ring,
    region: Region,
    size: usize,
    head: usize,
    reaped: usize,
    next_id: u16,
    next_data: usize,
    in_flight: HashMap<u16, Vec<Segment>>,
}

fn put(entry: &mut [u8], offset: usize, bytes: &[u8]) {
    entry[offset..offset + bytes.len()].copy_from_slice(bytes);
}

impl Kernel {
    /// A ring of `size` bytes, a multiple of eight, and a data area of `data_size` bytes.
    pub fn new(size: usize, data_size: usize) -> Kernel {
        let (mut region, handler) =
            Region::pair(mailbox::LEN + size + data_size).expect("memory for the mock");
        let start = region.owned(0, mailbox::LEN);
        put(
            start,
            mailbox::VERSION,
            &mailbox::SUPPORTED_VERSION.to_ne_bytes(),
        );
        put(
            start,
            mailbox::RING_OFFSET,
            &(mailbox::LEN as u32).to_ne_bytes(),
        );
        put(start, mailbox::RING_SIZE, &(size as u32).to_ne_bytes());
        let ring = Ring::new(handler).expect("a valid mailbox");
        Kernel {
            ring,
            region,
            size,
            head: 0,
            reaped: 0,
            next_id: 0,
            next_data: 0,
            in_flight: HashMap::new(),
        }
    }

    /// The handler's side.
    pub fn ring(&mut self) -> &mut Ring {
        &mut self.ring
    }

    /// The mailbox and the ring, for a test to damage.
    pub fn memory(&mut self) -> &mut [u8] {
        self.region.owned(0, mailbox::LEN + self.size)
    }

    /// Queues a command whose buffer has one iovec for each length in `split`, and starts with `data`.
    pub fn submit(&mut self, cdb: &[u8], mut data: &[u8], split: &[usize]) -> u16 {
        if self.in_flight.is_empty() {
            self.next_data = mailbox::LEN + self.size;
        }
        let cdb_start = (request::IOVECS + split.len() * request::IOVEC_LEN).max(response::LEN);
        let mut entry = vec![0; cdb_start + cdb.len().next_multiple_of(8)];
        let mut segments = Vec::new();
        for (index, &len) in split.iter().enumerate() {
            let offset = self.next_data;
            self.next_data += len + 1;
            let (given, later) = data.split_at(len.min(data.len()));
            data = later;
            let piece = self.region.owned(offset, len);
            piece.fill(STALE);
            put(piece, 0, given);
            put(
                &mut entry,
                request::IOVECS + index * request::IOVEC_LEN,
                &[offset.to_ne_bytes(), len.to_ne_bytes()].concat(),
            );
            segments.push(Segment { offset, len });
        }
        self.next_id = self.next_id.wrapping_add(1);
        self.in_flight.insert(self.next_id, segments);
        self.pad_for(entry.len());
        put(&mut entry, header::COMMAND_ID, &self.next_id.to_ne_bytes());
        put(
            &mut entry,
            request::IOVEC_COUNT,
            &(split.len() as u32).to_ne_bytes(),
        );
        put(
            &mut entry,
            request::CDB_OFFSET,
            &((mailbox::LEN + self.head + cdb_start) as u64).to_ne_bytes(),
        );
        put(&mut entry, cdb_start, cdb);
        self.push(header::OP_COMMAND, entry);
        self.next_id
    }

    /// Announces the abort of some commands, or a LUN reset that aborts them.
    pub fn abort(&mut self, ids: &[u16], reset: bool) {
        let mut entry = vec![0; (task_management::IDS + 2 * ids.len()).next_multiple_of(8)];
        entry[task_management::TYPE] = if reset { task_management::LUN_RESET } else { 1 };
        put(
            &mut entry,
            task_management::COUNT,
            &(ids.len() as u32).to_ne_bytes(),
        );
        put(
            &mut entry,
            task_management::IDS,
            &ids.iter()
                .flat_map(|id| id.to_ne_bytes())
                .collect::<Vec<_>>(),
        );
        self.pad_for(entry.len());
        self.push(header::OP_TASK_MANAGEMENT, entry);
    }

    /// Empties the ring and forgets the commands in flight, as [`Device::reset`](crate::Device::reset) does.
    pub fn reset(&mut self) {
        (self.head, self.reaped) = (0, 0);
        self.in_flight.clear();
        for word in [mailbox::HEAD, mailbox::TAIL] {
            self.region.shared_word(word).store(0, Release);
        }
        self.ring.rewind();
    }

    fn pad_for(&mut self, len: usize) {
        if self.size - self.head < len {
            self.push(header::OP_PAD, vec![0; self.size - self.head]);
        }
    }

    fn push(&mut self, operation: u32, mut entry: Vec<u8>) {
        let used = (self.head + self.size - self.reaped) % self.size;
        assert!(used + entry.len() < self.size, "the ring is full");
        let len_op = entry.len() as u32 | operation;
        put(&mut entry, header::LEN_OP, &len_op.to_ne_bytes());
        self.region
            .owned(mailbox::LEN + self.head, entry.len())
            .copy_from_slice(&entry);
        self.head = (self.head + entry.len()) % self.size;
        self.region
            .shared_word(mailbox::HEAD)
            .store(self.head as u32, Release);
    }

    /// Collects the completions so far, as a doorbell would.
    pub fn reap(&mut self) -> Vec<Reply> {
        let mut replies = Vec::new();
        while self.reaped != self.region.shared_word(mailbox::TAIL).load(Acquire) as usize {
            let position = mailbox::LEN + self.reaped;
            let len_op = self.region.shared_word(position).load(Acquire);
            self.reaped = (self.reaped + (len_op & !header::OP_MASK) as usize) % self.size;
            if len_op & header::OP_MASK == header::OP_COMMAND {
                replies.push(self.reply_at(position));
            }
        }
        replies
    }

    fn reply_at(&mut self, position: usize) -> Reply {
        let read_len = self
            .region
            .shared_word(position + response::READ_LEN)
            .load(Acquire);
        let entry = self.region.owned(position, response::LEN).to_vec();
        let id = u16::from_ne_bytes([entry[header::COMMAND_ID], entry[header::COMMAND_ID + 1]]);
        let segments = self
            .in_flight
            .remove(&id)
            .expect("a completion names a command in flight");
        Reply {
            id,
            status: entry[response::STATUS],
            read_len: (entry[header::USER_FLAGS] & header::FLAG_READ_LEN != 0).then_some(read_len),
            data: segments
                .iter()
                .flat_map(|piece| self.region.owned(piece.offset, piece.len).to_vec())
                .collect(),
            sense: entry[response::SENSE..]
                .try_into()
                .expect("a whole response"),
        }
    }
}
