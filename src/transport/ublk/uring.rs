//! ublk's commands through io_uring. With `batch`, this is the transport's only `unsafe`.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use byteorder::{ByteOrder, NativeEndian};
use io_uring::types::{Fd, Fixed, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};
use memmap2::{MmapOptions, MmapRaw};
use nix::unistd::{SysconfVar, sysconf};

use super::abi::{self, Descriptor, DeviceInfo, Parameters};

/// A structure that the kernel fills in.
///
/// # Safety
/// Any bytes are a valid value, and it has no padding.
pub unsafe trait AnyBytes {}
// SAFETY: it has no bytes.
unsafe impl AnyBytes for () {}
// SAFETY: an integer.
unsafe impl AnyBytes for u64 {}
// SAFETY: `repr(C)` integers, which fill its 64 bytes.
unsafe impl AnyBytes for DeviceInfo {}
// SAFETY: `repr(C)` integers, which fill its 112 bytes.
unsafe impl AnyBytes for Parameters {}
const _: () = assert!(size_of::<DeviceInfo>() == 64 && size_of::<Parameters>() == 112);

pub struct ControlRing {
    file: File,
    ring: IoUring<squeue::Entry128, cqueue::Entry>,
}

impl ControlRing {
    pub fn new(file: File) -> io::Result<ControlRing> {
        Ok(ControlRing {
            file,
            ring: IoUring::builder().build(2)?,
        })
    }

    /// Runs a command about device `number`, and waits for it.
    pub fn call<T: AnyBytes>(
        &mut self,
        operation: u32,
        number: u32,
        argument: u64,
        buffer: &mut T,
    ) -> io::Result<()> {
        let mut command = [0; 80];
        NativeEndian::write_u32(&mut command, number);
        NativeEndian::write_u16_into(&[u16::MAX, size_of::<T>() as u16], &mut command[4..8]);
        let address = if size_of::<T>() == 0 {
            0
        } else {
            std::ptr::from_mut(buffer).expose_provenance() as u64
        };
        NativeEndian::write_u64_into(&[address, argument], &mut command[8..24]);
        let entry = opcode::UringCmd80::new(Fd(self.file.as_raw_fd()), operation)
            .cmd(command)
            .build();
        // SAFETY: the kernel touches only `buffer`, within its size, and this function does not return
        // between the submission and the completion.
        unsafe { self.ring.submission().push(&entry) }.map_err(io::Error::other)?;
        loop {
            if let Err(error) = self.ring.submit_and_wait(1)
                && !self.ring.submission().is_empty()
                && error.kind() != io::ErrorKind::Interrupted
            {
                // The entry was not taken, and must never be.
                self.ring = IoUring::builder()
                    .build(2)
                    .expect("a ring in place of one that has failed");
                return Err(error);
            }
            if let Some(completion) = self.ring.completion().next() {
                return if completion.result() < 0 {
                    Err(io::Error::from_raw_os_error(-completion.result()))
                } else {
                    Ok(())
                };
            }
        }
    }
}

/// One queue's ring, and the descriptors in which the kernel describes its requests.
pub struct QueueRing {
    pub(super) ring: IoUring,
    descriptors: MmapRaw,
    pub(super) queue: u16,
}

/// In place of a tag in a completion.
pub const WOKEN: u64 = u64::MAX;

impl QueueRing {
    /// Only the calling thread may use it. `waker` is watched for as long as the ring exists.
    pub fn new(device: &File, queue: u16, depth: u16, waker: BorrowedFd) -> io::Result<QueueRing> {
        // Requests then reach us only when we ask, which gathers them into batches.
        let ring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .build(2 * u32::from(depth))?;
        ring.submitter()
            .register_files(&[device.as_raw_fd(), waker.as_raw_fd()])?;
        let len = usize::from(depth) * size_of::<Descriptor>();
        let page_size = sysconf(SysconfVar::PAGE_SIZE)?.ok_or(io::ErrorKind::Unsupported)?;
        let descriptors = MmapOptions::new()
            .offset(abi::descriptors_offset(queue, page_size as u64))
            .len(len)
            .map_raw_read_only(device)?;
        let mut ring = QueueRing {
            ring,
            descriptors,
            queue,
        };
        ring.watch_waker();
        Ok(ring)
    }

    #[inline]
    fn push(&mut self, entry: &squeue::Entry) {
        // SAFETY: none of the entries that come this way carries an address.
        unsafe { self.ring.submission().push(entry) }
            .expect("room for an entry for each tag and the waker");
    }

    /// Has the next wake-up reported, once.
    pub fn watch_waker(&mut self) {
        self.push(
            &opcode::PollAdd::new(Fixed(1), libc::POLLIN as u32)
                .build()
                .user_data(WOKEN),
        );
    }

    /// Queues a command about a tag.
    #[inline]
    pub fn send(&mut self, operation: u32, tag: u16, result: i32) {
        self.send_with_sector(operation, tag, result, 0);
    }

    /// Likewise, with the sector at which a zone append has landed.
    #[inline]
    pub fn send_with_sector(&mut self, operation: u32, tag: u16, result: i32, sector: u64) {
        let mut command = [0; 16];
        NativeEndian::write_u64(&mut command[8..], sector);
        NativeEndian::write_u16_into(&[self.queue, tag], &mut command[..4]);
        NativeEndian::write_i32(&mut command[4..], result);
        self.push(
            &opcode::UringCmd16::new(Fixed(0), operation)
                .cmd(command)
                .build()
                .user_data(tag.into()),
        );
    }

    /// Sends what is queued, and counts the completions without waiting for any. `exchange` reports a failure.
    pub fn poll(&mut self) -> usize {
        let queued = self.ring.submission().len() as u32;
        // SAFETY: whoever has queued an entry has vouched for it, and there is no argument.
        let _ = unsafe {
            (self.ring.submitter()).enter::<libc::sigset_t>(
                queued,
                0,
                EnterFlags::GETEVENTS.bits(),
                None,
            )
        };
        self.ring.completion().len()
    }

    /// Sends what is queued, waits for completions, and calls `each` with each.
    #[inline]
    pub fn exchange(
        &mut self,
        timeout: Option<Duration>,
        each: impl FnMut(cqueue::Entry),
    ) -> io::Result<()> {
        let waited = match timeout.map(Timespec::from) {
            None => self.ring.submit_and_wait(1),
            Some(timeout) => self
                .ring
                .submitter()
                .submit_with_args(1, &SubmitArgs::new().timespec(&timeout)),
        };
        self.ring.completion().for_each(each);
        match waited {
            Err(error)
                if !matches!(
                    error.raw_os_error(),
                    Some(libc::EINTR | libc::ETIME | libc::EAGAIN | libc::EBUSY)
                ) =>
            {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    #[inline]
    pub fn read_descriptor(&self, tag: u16) -> Descriptor {
        assert!(usize::from(tag) < self.descriptors.len() / size_of::<Descriptor>());
        // SAFETY: in bounds and aligned, and the kernel leaves a descriptor alone while its request is ours.
        unsafe {
            self.descriptors
                .as_ptr()
                .cast::<Descriptor>()
                .add(tag.into())
                .read_volatile()
        }
    }
}
