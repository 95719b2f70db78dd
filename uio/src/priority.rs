//! The standing of a ring's thread with the scheduler.
#![allow(unsafe_code)]

use nix::libc;

const HIGHEST_NICE: i32 = -20;
/// The longest that the kernel allows. Kernels before 6.12 ignore it.
const LONGEST_SLICE_NS: u64 = 100_000_000;
/// A batch of fewer commands is shallow.
pub(crate) const DEEP: usize = 4;
/// Batches in a row that it takes to change the priority.
const STREAK: u32 = 8;

/// Makes the calling thread urgent while its batches are shallow, and ordinary while they are deep.
///
/// At low depth an initiator waits for each command, and the thread should run the moment that it is
/// woken. At high depth that would only cut the batches short, and crowd out the rest of the machine.
#[derive(Debug, Default)]
pub struct Priority {
    urgent: bool,
    streak: u32,
}

impl Priority {
    /// Call it with the length of each batch. Without `CAP_SYS_NICE` it has no effect.
    #[inline]
    pub fn follow(&mut self, commands: usize) {
        self.streak = if (commands < DEEP) == self.urgent {
            0
        } else {
            self.streak + 1
        };
        if self.streak == STREAK {
            self.switch();
        }
    }

    #[cold]
    fn switch(&mut self) {
        *self = Priority {
            urgent: !self.urgent,
            streak: 0,
        };
        let attributes = libc::sched_attr {
            size: size_of::<libc::sched_attr>() as u32,
            sched_policy: libc::SCHED_OTHER as u32,
            sched_flags: 0,
            sched_nice: if self.urgent { HIGHEST_NICE } else { 0 },
            sched_priority: 0,
            sched_runtime: if self.urgent { LONGEST_SLICE_NS } else { 0 },
            sched_deadline: 0,
            sched_period: 0,
        };
        // SAFETY: the kernel only reads the structure, whose size is in it.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
    }
}
