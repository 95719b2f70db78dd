//! The command ring: requests are copied out and checked, completions go in at the tail in any order.

use std::sync::atomic::Ordering::{Acquire, Release};

use crate::abi::{CDB_LEN, SENSE_LEN, header, mailbox, request, response, task_management};
use crate::buffer::{Buffer, Segment};
use crate::error::{Corruption, Error};
use crate::outstanding::{Outstanding, Serial, UNISSUED};
use crate::region::Region;

/// A request, copied out of the ring. Reuse one for every command, and clone it to hold a command back.
#[derive(Debug, Clone)]
pub struct Command {
    serial: Serial,
    id: u16,
    cdb: [u8; CDB_LEN],
    pub(crate) segments: Vec<Segment>,
    pub(crate) len: usize,
}

/// Stands in for a stale command, whose pages may be another command's or nobody's.
static NO_DATA: Command = Command {
    serial: UNISSUED,
    id: 0,
    cdb: [0; CDB_LEN],
    segments: Vec::new(),
    len: 0,
};

impl Default for Command {
    fn default() -> Self {
        // Room for 1 MiB in single pages, so that no usual command allocates.
        Command {
            segments: Vec::with_capacity(256),
            ..NO_DATA.clone()
        }
    }
}

impl Command {
    /// The kernel's name for the command, as [`TaskManagement::aborted`] lists it.
    #[inline]
    pub fn id(&self) -> u16 {
        self.id
    }

    /// The command descriptor block, followed by bytes that mean nothing.
    #[inline]
    pub fn cdb(&self) -> &[u8; CDB_LEN] {
        &self.cdb
    }
}

/// What [`Ring::next_entry`] found.
#[derive(Debug, PartialEq, Eq)]
pub enum Entry {
    /// A command, now in the caller's [`Command`]. It must be completed exactly once.
    Command,
    /// An abort or a reset. The kernel announces these only with `tmr_notification=1`.
    TaskManagement(Box<TaskManagement>),
}

/// An abort or a reset.
#[derive(Debug, PartialEq, Eq)]
pub struct TaskManagement {
    /// Whether the logical unit or the whole target is being reset.
    pub reset: bool,
    /// Commands that the initiator has given up. The abort waits until each is completed.
    pub aborted: Vec<u16>,
}

/// The SCSI status of a completion.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// Done.
    Good = 0x00,
    /// Failed, for the reason in the sense data.
    CheckCondition = 0x02,
    /// Not run: try again.
    Busy = 0x08,
}

/// Proof that a command's buffer is fit for the initiator to see, from [`Buffer::finish`].
#[derive(Debug)]
pub struct Completion {
    pub(crate) status: u8,
    /// Zero for the kernel's default: no data with a CHECK CONDITION, and otherwise the whole buffer.
    pub(crate) read_len: u32,
}

/// The handler's view of one device's ring.
pub struct Ring {
    region: Region,
    start: usize,
    size: usize,
    /// The kernel's head when last read.
    head: usize,
    head_reads: u64,
    /// The next entry to read. It runs ahead of the tail while commands are outstanding.
    cursor: usize,
    tail: usize,
    outstanding: Outstanding,
}

#[inline]
fn field<const N: usize>(entry: &[u8], offset: usize) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(&entry[offset..offset + N]);
    bytes
}

impl Ring {
    pub(crate) fn new(mut region: Region) -> Result<Ring, Error> {
        if region.len() < mailbox::LEN {
            return Err(Corruption("the region is smaller than a mailbox").into());
        }
        let version = u16::from_ne_bytes(field(region.owned(mailbox::VERSION, 2), 0));
        if version != mailbox::SUPPORTED_VERSION {
            return Err(Error::Version(version));
        }
        let word = |offset| region.shared_word(offset).load(Acquire) as usize;
        let (start, size, tail) = (
            word(mailbox::RING_OFFSET),
            word(mailbox::RING_SIZE),
            word(mailbox::TAIL),
        );
        if start < mailbox::LEN || start.saturating_add(size) > region.len() || tail >= size {
            return Err(Corruption("the mailbox describes a ring outside the region").into());
        }
        Ok(Ring {
            region,
            start,
            size,
            head: tail,
            head_reads: 0,
            cursor: tail,
            tail,
            outstanding: Outstanding::new(),
        })
    }

    /// Follows the kernel's `reset_ring`, which empties the ring and ends every outstanding command.
    pub(crate) fn rewind(&mut self) {
        (self.head, self.cursor, self.tail) = (0, 0, 0);
        self.outstanding.clear();
    }

    #[inline]
    fn kernel_head(&self) -> usize {
        self.region.shared_word(mailbox::HEAD).load(Acquire) as usize
    }

    /// Whether an entry waits to be read.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.cursor != self.kernel_head()
    }

    /// Grows whenever the reader has caught up with all that it knew of, and has found more. Entries that
    /// it then finds were sent since it last grew, which bounds their age in a backlog.
    #[inline]
    pub fn head_reads(&self) -> u64 {
        self.head_reads
    }

    /// At most this many commands wait to be read. It is exact for a few with short scatter lists.
    #[inline]
    pub(crate) fn waiting(&self) -> usize {
        (self.kernel_head() + self.size - self.cursor) % self.size / response::LEN
    }

    /// The operation and length of the entry at `position`.
    #[inline]
    fn header_at(&mut self, position: usize) -> Result<(u32, usize), Corruption> {
        let room = if self.head > position {
            self.head - position
        } else {
            self.size - position
        };
        if room < header::LEN {
            return Err(Corruption("an entry's header is cut short"));
        }
        let len_op = u32::from_ne_bytes(field(
            self.region.owned(self.start + position, 4),
            header::LEN_OP,
        ));
        let len = (len_op & !header::OP_MASK) as usize;
        if len == 0 || len > room {
            return Err(Corruption("an entry's length does not fit the ring"));
        }
        Ok((len_op & header::OP_MASK, len))
    }

    #[inline]
    fn after(&self, position: usize, len: usize) -> usize {
        if position + len == self.size {
            0
        } else {
            position + len
        }
    }

    #[inline]
    fn publish_tail(&mut self, tail: usize) {
        self.tail = tail;
        self.region
            .shared_word(mailbox::TAIL)
            .store(tail as u32, Release);
    }

    /// Reads the next entry, if there is one. Padding and unknown entries are skipped.
    #[inline]
    pub fn next_entry(&mut self, command: &mut Command) -> Result<Option<Entry>, Corruption> {
        loop {
            if self.cursor == self.head {
                let head = self.kernel_head();
                if head == self.cursor {
                    return Ok(None);
                }
                if head >= self.size {
                    return Err(Corruption("the head lies outside the ring"));
                }
                (self.head, self.head_reads) = (head, self.head_reads + 1);
                self.outstanding.reserve();
            }
            let (operation, len) = self.header_at(self.cursor)?;
            if operation == header::OP_COMMAND {
                // Half overwritten, it is no longer the command that it was.
                self.read_command(len, command)
                    .inspect_err(|_| command.serial = UNISSUED)?;
                self.cursor = self.after(self.cursor, len);
                command.serial = self.outstanding.add();
                return Ok(Some(Entry::Command));
            }
            if let Some(request) = self.pass_other(operation, len)? {
                return Ok(Some(Entry::TaskManagement(request)));
            }
        }
    }

    #[inline]
    fn read_command(&mut self, len: usize, command: &mut Command) -> Result<(), Corruption> {
        if len < response::LEN {
            return Err(Corruption("a command has no room for its response"));
        }
        let (position, data_start, data_end) = (
            self.start + self.cursor,
            self.start + self.size,
            self.region.len(),
        );
        let entry = &*self.region.owned(position, len);
        command.id = u16::from_ne_bytes(field(entry, header::COMMAND_ID));

        let cdb_offset =
            u64::from_ne_bytes(field(entry, request::CDB_OFFSET)).wrapping_sub(position as u64);
        if !(response::LEN as u64..len as u64).contains(&cdb_offset) {
            return Err(Corruption("a CDB lies outside its entry"));
        }
        // The kernel pads a CDB to eight bytes, so those of 10 to 16 take the fixed-size copy.
        match &entry[cdb_offset as usize..] {
            cdb if cdb.len() == 16 => command.cdb[..16].copy_from_slice(cdb),
            cdb => copy_odd_cdb(cdb, &mut command.cdb),
        }

        let count = u32::from_ne_bytes(field(entry, request::IOVEC_COUNT)) as usize;
        let iovecs = count
            .checked_mul(request::IOVEC_LEN)
            .and_then(|len| entry[request::IOVECS..].get(..len));
        command.segments.clear();
        command.len = 0;
        for iovec in iovecs
            .ok_or(Corruption("iovecs overrun their entry"))?
            .chunks_exact(request::IOVEC_LEN)
        {
            let offset = usize::from_ne_bytes(field(iovec, 0));
            let len = usize::from_ne_bytes(field(iovec, size_of::<usize>()));
            if len == 0 {
                continue;
            }
            if offset < data_start || offset > data_end || len > data_end - offset {
                return Err(Corruption("an iovec lies outside the data area"));
            }
            command.segments.push(Segment { offset, len });
            command.len += len;
        }
        Ok(())
    }

    #[cold]
    fn pass_other(
        &mut self,
        operation: u32,
        len: usize,
    ) -> Result<Option<Box<TaskManagement>>, Corruption> {
        let entry = self.region.owned(self.start + self.cursor, len);
        let mut found = None;
        match operation {
            header::OP_PAD => {}
            header::OP_TASK_MANAGEMENT => found = Some(Box::new(read_task_management(entry)?)),
            _ => entry[header::USER_FLAGS] |= header::FLAG_UNKNOWN_OP,
        }
        self.cursor = self.after(self.cursor, len);
        if self.outstanding.is_empty() {
            self.publish_tail(self.cursor);
        }
        Ok(found)
    }

    /// The data of a command that this ring yielded and that is not yet complete. A stale command has
    /// none: one that is complete, even through a clone, or is from before a reset or from another ring.
    #[inline]
    pub fn buffer<'a>(&'a mut self, command: &'a Command) -> Buffer<'a> {
        let outstanding = self.outstanding.contains(command.serial);
        Buffer::new(
            &mut self.region,
            if outstanding { command } else { &NO_DATA },
        )
    }

    /// Completes any outstanding command. The kernel sees it at the next doorbell. `sense` counts
    /// only with [`Status::CheckCondition`]. A stale command is an error, and leaves the ring as it was.
    #[inline(always)]
    pub fn complete(
        &mut self,
        command: &Command,
        completion: Completion,
        sense: &[u8; SENSE_LEN],
    ) -> Result<(), Corruption> {
        if !self.outstanding.remove(command.serial) {
            return Err(Corruption("a completion names no outstanding command"));
        }
        let mut tail = self.tail;
        let len = loop {
            match self.header_at(tail)? {
                (header::OP_COMMAND, len) if len >= response::LEN => break len,
                (_, len) => tail = self.after(tail, len),
            }
            if tail == self.cursor {
                return Err(Corruption("a command's entry has vanished"));
            }
        };
        let entry = self.region.owned(self.start + tail, response::LEN);
        entry[header::COMMAND_ID..][..2].copy_from_slice(&command.id.to_ne_bytes());
        entry[header::USER_FLAGS] = if completion.read_len == 0 {
            0
        } else {
            header::FLAG_READ_LEN
        };
        entry[response::STATUS] = completion.status;
        entry[response::READ_LEN..][..4].copy_from_slice(&completion.read_len.to_ne_bytes());
        if completion.status == Status::CheckCondition as u8 {
            entry[response::SENSE..].copy_from_slice(sense);
        }
        self.publish_tail(if self.outstanding.is_empty() {
            self.cursor
        } else {
            self.after(tail, len)
        });
        Ok(())
    }
}

#[cold]
#[inline(never)]
fn copy_odd_cdb(cdb: &[u8], into: &mut [u8; CDB_LEN]) {
    let len = cdb.len().min(CDB_LEN);
    into.fill(0);
    into[..len].copy_from_slice(&cdb[..len]);
}

fn read_task_management(entry: &[u8]) -> Result<TaskManagement, Corruption> {
    let cut_short = Corruption("a task management entry is cut short");
    let ids = entry.get(task_management::IDS..).ok_or(cut_short)?;
    let count = u32::from_ne_bytes(field(entry, task_management::COUNT)) as usize;
    let ids = ids.get(..count.saturating_mul(2)).ok_or(cut_short)?;
    Ok(TaskManagement {
        reset: (task_management::LUN_RESET..=task_management::COLD_RESET)
            .contains(&entry[task_management::TYPE]),
        aborted: ids
            .chunks_exact(2)
            .map(|id| u16::from_ne_bytes(field(id, 0)))
            .collect(),
    })
}
