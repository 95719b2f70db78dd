//! A queue of a device with `UBLK_F_BATCH_IO`, from Linux 7.0: one command fetches many requests, and one commits many.
#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use io_uring::types::{BufRingEntry, Fixed};
use io_uring::{cqueue, opcode, squeue};
use memmap2::{MmapOptions, MmapRaw};

use super::abi::{self, Descriptor};
use super::queue::Tags;
use super::uring::{QueueRing, WOKEN};
use super::worker::Ring;

const FETCHED: u64 = 0;
const REFUSED: u64 = 1;
/// Lists that the kernel can fill before we have read the first.
const LISTS: u16 = 16;
/// The most tags that the kernel puts in one.
const LIST_TAGS: usize = 128;
/// In bytes of the shared memory, which starts with the ring of free lists.
const LISTS_AT: usize = LISTS as usize * size_of::<BufRingEntry>();
const RESULTS_AT: usize = LISTS_AT + LISTS as usize * LIST_TAGS * size_of::<u16>();

/// `struct ublk_elem_header`.
#[repr(C)]
struct Element {
    tag: u16,
    buffer: u16,
    result: i32,
}

pub struct BatchRing {
    /// It is closed before `shared` is unmapped.
    ring: QueueRing,
    shared: MmapRaw,
    depth: usize,
    lists_given: u16,
    /// The results that have been written, and those of them that a command names.
    written: usize,
    sent: usize,
    completions: Vec<cqueue::Entry>,
    arrived: Vec<u16>,
    is_woken: bool,
    ended: Option<io::Result<()>>,
}

impl BatchRing {
    pub fn new(ring: QueueRing, depth: u16) -> io::Result<BatchRing> {
        let depth = usize::from(depth);
        let shared = MmapRaw::from(
            MmapOptions::new()
                .len(RESULTS_AT + 2 * depth * size_of::<Element>())
                .map_anon()?,
        );
        // SAFETY: the memory starts on a page, has room for that many entries, and outlives the ring.
        unsafe {
            ring.ring
                .submitter()
                .register_buf_ring_with_flags(shared.as_ptr() as u64, LISTS, 0, 0)
        }?;
        let (completions, arrived) = (Vec::new(), Vec::with_capacity(depth));
        let mut ring = BatchRing {
            ring,
            shared,
            depth,
            lists_given: 0,
            written: 0,
            sent: 0,
            completions,
            arrived,
            is_woken: false,
            ended: None,
        };
        (0..LISTS).for_each(|number| ring.give_list(number));
        Ok(ring)
    }

    #[inline]
    fn list(&self, number: u16) -> *const u16 {
        self.shared
            .as_ptr()
            .wrapping_add(LISTS_AT)
            .cast::<u16>()
            .wrapping_add(usize::from(number % LISTS) * LIST_TAGS)
    }

    #[inline]
    fn give_list(&mut self, number: u16) {
        let entries = self.shared.as_mut_ptr().cast::<BufRingEntry>();
        // SAFETY: it is one of the ring's entries, which the kernel does not read until the tail has passed it.
        let entry = unsafe { &mut *entries.add(usize::from(self.lists_given % LISTS)) };
        entry.set_addr(self.list(number) as u64);
        entry.set_len((LIST_TAGS * size_of::<u16>()) as u32);
        entry.set_bid(number);
        self.lists_given = self.lists_given.wrapping_add(1);
        // SAFETY: the tail is an aligned word of the first entry, which the kernel only reads.
        unsafe { AtomicU16::from_ptr(BufRingEntry::tail(entries).cast_mut()) }
            .store(self.lists_given, Release);
    }

    #[inline]
    fn command(&self, operation: u32, elements: usize, element_len: usize) -> opcode::UringCmd16 {
        let mut header = [0; 16];
        header[..2].copy_from_slice(&self.ring.queue.to_ne_bytes());
        header[4..6].copy_from_slice(&(elements as u16).to_ne_bytes());
        header[6] = element_len as u8;
        opcode::UringCmd16::new(Fixed(0), operation).cmd(header)
    }

    #[inline]
    fn results(&self) -> *mut Element {
        self.shared.as_mut_ptr().wrapping_add(RESULTS_AT).cast()
    }

    /// Queues a command for the results that none names yet.
    #[inline]
    fn send_results(&mut self, operation: u32) {
        if self.sent == self.written {
            return;
        }
        let command = self.command(operation, self.written - self.sent, size_of::<Element>());
        let entry = command
            .addr(Some(self.results().wrapping_add(self.sent) as u64))
            .build();
        self.sent = self.written;
        // SAFETY: the kernel only reads those results, which stay as they are until it has taken the entry.
        unsafe {
            self.ring
                .ring
                .submission()
                .push(&entry.flags(squeue::Flags::SKIP_SUCCESS).user_data(REFUSED))
        }
        .expect("room for an entry for each tag, the fetch and the waker");
    }

    fn fetch(&mut self) {
        const MULTISHOT: u32 = 1 << 1;
        const COMMAND_FLAGS: usize = 7;
        let entry = self
            .command(abi::FETCH_IO_CMDS, 0, size_of::<u16>())
            .build();
        let entry = entry.flags(squeue::Flags::BUFFER_SELECT).user_data(FETCHED);
        // SAFETY: an entry is the kernel's 64 bytes of integers. The crate has no way to set this flag. The kernel
        // writes only to the lists that it has been given.
        unsafe {
            let mut words = std::mem::transmute::<squeue::Entry, [u32; 16]>(entry);
            words[COMMAND_FLAGS] |= MULTISHOT;
            self.ring
                .ring
                .submission()
                .push(&std::mem::transmute::<[u32; 16], squeue::Entry>(words))
        }
        .expect("room for an entry for each tag, the fetch and the waker");
    }

    #[inline]
    fn take_completions(&mut self) {
        if self.ring.ring.submission().is_empty() {
            (self.written, self.sent) = (0, 0);
        }
        for index in 0..self.completions.len() {
            let completion = &self.completions[index];
            let (result, flags) = (completion.result(), completion.flags());
            match completion.user_data() {
                WOKEN => self.is_woken = true,
                FETCHED => self.take_tags(result, flags),
                _ if result < 0 => self.ended = Some(Err(io::Error::from_raw_os_error(-result))),
                _ => {}
            }
        }
        self.completions.clear();
    }

    #[inline]
    fn take_tags(&mut self, result: i32, flags: u32) {
        if let Some(number) = cqueue::buffer_select(flags) {
            let len = LIST_TAGS.min(result.max(0) as usize / size_of::<u16>());
            // SAFETY: it is within one list, which is ours until it is given back.
            self.arrived
                .extend_from_slice(unsafe { std::slice::from_raw_parts(self.list(number), len) });
            self.give_list(number);
        }
        match -result {
            _ if cqueue::more(flags) => {}
            ..=0 | libc::ENOBUFS => self.fetch(),
            libc::ENODEV | libc::ECANCELED => self.ended = Some(Ok(())),
            errno => self.ended = Some(Err(io::Error::from_raw_os_error(errno))),
        }
    }
}

impl Tags for BatchRing {
    #[inline]
    fn descriptor(&self, tag: u16) -> Descriptor {
        self.ring.read_descriptor(tag)
    }

    #[inline]
    fn commit(&mut self, tag: u16, result: i32) {
        assert!(
            self.written < 2 * self.depth,
            "each tag has one result at a time"
        );
        // SAFETY: it is within the results, and no command names it yet.
        unsafe {
            self.results().add(self.written).write(Element {
                tag,
                buffer: 0,
                result,
            })
        };
        self.written += 1;
    }

    fn commit_append(&mut self, _: u16, _: i32, _: u64) {
        unreachable!("a zoned device has no batches");
    }
}

impl Ring for BatchRing {
    fn start(&mut self) {
        (0..self.depth as u16).for_each(|tag| self.commit(tag, 0));
        self.send_results(abi::PREP_IO_CMDS);
        self.fetch();
    }

    #[inline]
    fn poll(&mut self) -> usize {
        self.send_results(abi::COMMIT_IO_CMDS);
        self.ring.poll();
        self.completions.extend(self.ring.ring.completion());
        self.take_completions();
        self.arrived.len()
    }

    #[inline]
    fn exchange(
        &mut self,
        timeout: Option<Duration>,
        batch: &mut Vec<u16>,
    ) -> io::Result<Option<bool>> {
        if self.arrived.is_empty() && !self.is_woken && self.ended.is_none() {
            self.send_results(abi::COMMIT_IO_CMDS);
            self.ring
                .exchange(timeout, |completion| self.completions.push(completion))?;
            self.take_completions();
        }
        if let Some(ended) = self.ended.take() {
            return ended.map(|()| None);
        }
        std::mem::swap(batch, &mut self.arrived);
        Ok(Some(std::mem::take(&mut self.is_woken)))
    }

    fn watch_waker(&mut self) {
        self.ring.watch_waker();
    }
}
