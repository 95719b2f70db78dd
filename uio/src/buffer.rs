//! A command's data, as a cursor over pieces that may be split at any byte.

use crate::region::Region;
use crate::ring::{Command, Completion, Status};

/// One iovec, already checked to lie in the data area.
#[derive(Debug, Clone, Copy)]
pub struct Segment {
    pub offset: usize,
    pub len: usize,
}

/// The initiator's buffer. The ring does not say which way the data goes: the CDB does.
pub struct Buffer<'a> {
    region: &'a mut Region,
    current: Segment,
    later: std::slice::Iter<'a, Segment>,
    command: &'a Command,
    remaining: usize,
}

impl<'a> Buffer<'a> {
    #[inline]
    pub(crate) fn new(region: &'a mut Region, command: &'a Command) -> Self {
        let mut later = command.segments.iter();
        let current = later
            .next()
            .copied()
            .unwrap_or(Segment { offset: 0, len: 0 });
        Buffer {
            region,
            current,
            later,
            command,
            remaining: command.len,
        }
    }

    /// Bytes not yet taken.
    #[inline]
    pub fn remaining(&self) -> usize {
        self.remaining
    }

    /// The next piece, of at most `max` bytes, to read or to fill whole. Empty at the end.
    #[inline]
    pub fn take(&mut self, max: usize) -> &mut [u8] {
        if self.current.len == 0 {
            match self.later.next() {
                Some(segment) => self.current = *segment,
                None => return &mut [],
            }
        }
        let Segment { offset, len } = self.current;
        let taken = len.min(max);
        self.current = Segment {
            offset: offset + taken,
            len: len - taken,
        };
        self.remaining -= taken;
        self.region.owned(offset, taken)
    }

    /// Ends the use of the buffer. The kernel reuses data pages without clearing them, so this zeroes
    /// whatever the initiator could see and the handler has not filled.
    #[inline]
    pub fn finish(self, status: Status) -> Completion {
        if self.remaining == 0 || status == Status::CheckCondition {
            return Completion {
                status: status as u8,
                read_len: 0,
            };
        }
        let read_len = (self.command.len - self.remaining) as u32;
        zero(self.region, self.current, self.later);
        Completion {
            status: status as u8,
            read_len,
        }
    }

    /// As [`finish`](Self::finish), but the reply is the first `len` bytes, however many were taken, and
    /// they travel with a CHECK CONDITION too. The handler must have filled them. The rest is zeroed.
    pub fn finish_with_data(self, status: Status, len: usize) -> Completion {
        let len = len.min(self.command.len);
        let mut rest = Buffer::new(self.region, self.command);
        if len == 0 {
            return rest.finish(status);
        }
        let mut skipped = 0;
        while skipped < len {
            skipped += rest.take(len - skipped).len();
        }
        zero(rest.region, rest.current, rest.later);
        Completion {
            status: status as u8,
            read_len: len as u32,
        }
    }

    /// As [`Buffer::finish`] with [`Status::Busy`], but the status is TASK SET FULL: try again, and send
    /// fewer commands at once.
    #[cold]
    pub fn finish_task_set_full(self) -> Completion {
        Completion {
            status: 0x28,
            ..self.finish(Status::Busy)
        }
    }
}

/// Takes the buffer's parts, so that the fast path can keep them in registers.
#[cold]
fn zero(region: &mut Region, current: Segment, later: std::slice::Iter<Segment>) {
    for &Segment { offset, len } in std::iter::once(&current).chain(later) {
        region.owned(offset, len).fill(0);
    }
}
