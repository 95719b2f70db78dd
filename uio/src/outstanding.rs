//! Which commands a ring has yielded and not yet completed. Only those may touch their data pages.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Names one command for the life of the process, where the kernel's ids repeat.
pub type Serial = u64;

/// The serial of a `Command` that no ring has filled.
pub const UNISSUED: Serial = 1;
const NONE: Serial = 0;

/// Rings take serials in blocks, so that they share no counter on the fast path.
const BLOCK: Serial = 1 << 32;
static NEXT_BLOCK: AtomicU64 = AtomicU64::new(BLOCK);

#[cold]
fn new_block() -> Serial {
    NEXT_BLOCK
        .fetch_update(Relaxed, Relaxed, |start| start.checked_add(BLOCK))
        .expect("fewer than 2^32 rings in one process")
}

/// Most commands are completed before the next is read, and cost one comparison.
pub struct Outstanding {
    last_issued: Serial,
    /// The last command read, until it is completed.
    newest: Serial,
    /// Those that another was read after, in rising order.
    older: VecDeque<Serial>,
}

impl Outstanding {
    pub fn new() -> Self {
        Outstanding {
            last_issued: new_block(),
            newest: NONE,
            older: VecDeque::new(),
        }
    }

    /// Makes room for half a block of calls to `add`, which is more commands than a ring can hold.
    #[inline]
    pub fn reserve(&mut self) {
        if self.last_issued % BLOCK >= BLOCK / 2 {
            self.last_issued = new_block();
        }
    }

    #[inline]
    pub fn add(&mut self) -> Serial {
        if self.newest != NONE {
            self.hold_newest();
        }
        self.last_issued += 1;
        self.newest = self.last_issued;
        self.newest
    }

    #[cold]
    #[inline(never)]
    fn hold_newest(&mut self) {
        self.older.push_back(self.newest);
    }

    #[inline]
    pub fn contains(&self, serial: Serial) -> bool {
        serial == self.newest || self.is_older(serial)
    }

    #[cold]
    #[inline(never)]
    fn is_older(&self, serial: Serial) -> bool {
        self.older.binary_search(&serial).is_ok()
    }

    /// Whether it was outstanding.
    #[inline]
    pub fn remove(&mut self, serial: Serial) -> bool {
        if serial == self.newest {
            self.newest = NONE;
            return true;
        }
        self.remove_older(serial)
    }

    #[cold]
    #[inline(never)]
    fn remove_older(&mut self, serial: Serial) -> bool {
        let found = self.older.binary_search(&serial);
        found.map(|index| self.older.remove(index)).is_ok()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.newest | self.older.len() as Serial == NONE
    }

    pub fn clear(&mut self) {
        self.newest = NONE;
        self.older.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_lived_ring_never_reaches_the_serials_of_another() {
        let (mut first, mut second) = (Outstanding::new(), Outstanding::new());
        let (held, foreign) = (first.add(), second.add());
        first.last_issued += BLOCK - 2;
        first.reserve();
        assert!((0..3).all(|_| first.add() > foreign));
        assert!(first.remove(held) && !first.contains(foreign));
    }
}
