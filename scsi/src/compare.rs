//! The commands that read the medium to judge or merge data: VERIFY, WRITE AND VERIFY, COMPARE AND
//! WRITE and ORWRITE.

use crate::command::Command;
use crate::data::{for_each_piece, receive, require};
use crate::limits::{MAX_ATOMIC_BYTES, MAX_FILL_BYTES, SCRATCH_BYTES};
use crate::unit::Span;
use crate::{Access, DataOut, Sense, Store, Unit};

/// Reads a span of the medium through a bounded buffer.
struct Medium {
    start: u64,
    scratch: Vec<u8>,
}

impl Medium {
    fn new(span: Span) -> Medium {
        Medium {
            start: span.offset,
            scratch: vec![0; span.len.min(SCRATCH_BYTES as u64) as usize],
        }
    }

    /// Up to `len` bytes from position `at` of the span.
    fn read(&mut self, at: u64, len: u64, store: &mut impl Store) -> Result<&[u8], Sense> {
        let len = len.min(self.scratch.len() as u64) as usize;
        let found = &mut self.scratch[..len];
        store
            .read(self.start + at, found)
            .map_err(Sense::unreadable)?;
        Ok(found)
    }

    /// A miscompare carries the position of the first byte that differs.
    fn compare(
        &mut self,
        mut at: u64,
        expected: &[u8],
        store: &mut impl Store,
    ) -> Result<(), Sense> {
        for expected in expected.chunks(SCRATCH_BYTES) {
            let found = self.read(at, expected.len() as u64, store)?;
            if found != expected {
                let same = found
                    .iter()
                    .zip(expected)
                    .take_while(|(a, b)| a == b)
                    .count();
                return Err(Sense::MISCOMPARE.with_information(at + same as u64));
            }
            at += expected.len() as u64;
        }
        Ok(())
    }
}

/// BYTCHK of VERIFY: 0 compares nothing, 1 all the data, and 3 one block with each.
fn byte_check(command: &Command) -> u8 {
    command.cdb[1] >> 1 & 3
}

impl Unit {
    pub(crate) fn check_verify(
        &self,
        command: &Command,
        data: &dyn DataOut,
    ) -> Result<Span, Sense> {
        let span = self.transfer_span(command.access())?;
        // It may come without data, so on a disk with no transfer limit nothing else keeps it short.
        if span.len > MAX_FILL_BYTES {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        let sent = match byte_check(command) {
            0 => 0,
            1 => span.len,
            2 => return Err(Sense::bad_cdb(1)),
            _ => span.len.min(self.config.block_size.into()),
        };
        require(data, sent).map(|()| span)
    }

    pub(crate) fn check_compare_and_write(
        &self,
        access: Access,
        data: &dyn DataOut,
    ) -> Result<Span, Sense> {
        let span = self.span(access.lba, access.blocks)?;
        // With any other amount of data, the two sides disagree on where the second half starts.
        if access.blocks > self.config.max_compare_blocks().into()
            || data.remaining() as u64 != 2 * span.len
        {
            return Err(Sense::bad_cdb(13));
        }
        Ok(span)
    }

    pub(crate) fn verify(
        &self,
        command: &Command,
        data: &mut dyn DataOut,
        store: &mut impl Store,
    ) -> Result<(), Sense> {
        let span = self.check_verify(command, data)?;
        if span.len == 0 {
            return Ok(());
        }
        store.persist(span.offset, span.len)?;
        let mut medium = Medium::new(span);
        match byte_check(command) {
            0 => (0..span.len)
                .step_by(SCRATCH_BYTES)
                .try_for_each(|at| medium.read(at, span.len - at, store).map(drop)),
            1 => for_each_piece(data, span.len, |at, piece| medium.compare(at, piece, store)),
            _ => {
                let block = receive(data, self.config.block_size.into())?;
                (0..span.len)
                    .step_by(block.len())
                    .try_for_each(|at| medium.compare(at, &block, store))
            }
        }
    }

    /// Compares even without BYTCHK: reading the data back is the only check that RAM has.
    pub(crate) fn write_and_verify(
        &self,
        access: Access,
        data: &mut dyn DataOut,
        store: &mut impl Store,
    ) -> Result<(), Sense> {
        let span = self.check_write(access, data)?;
        self.prepare(span, true, true, store)?;
        if span.len > 0 {
            store.reserve(span.offset, span.len)?;
        }
        let mut medium = Medium::new(span);
        for_each_piece(data, span.len, |at, piece| {
            store.write(span.offset + at, piece)?;
            medium.compare(at, piece, store)
        })?;
        self.settle(span, true, store)
    }

    pub(crate) fn compare_and_write(
        &self,
        access: Access,
        data: &mut dyn DataOut,
        store: &mut impl Store,
    ) -> Result<(), Sense> {
        let span = self.check_compare_and_write(access, data)?;
        if span.len == 0 {
            return Ok(());
        }
        let both = receive(data, 2 * span.len)?;
        let (expected, new) = both.split_at(span.len as usize);
        store.atomically(|store| {
            Medium::new(span).compare(0, expected, store)?;
            store.write(span.offset, new).map_err(Sense::from)
        })?;
        self.settle(span, access.fua, store)
    }

    /// A long ORWRITE takes several atomic steps. No bit is lost between them, and a repeat is harmless.
    pub(crate) fn or_write(
        &self,
        access: Access,
        data: &mut dyn DataOut,
        store: &mut impl Store,
    ) -> Result<(), Sense> {
        let span = self.check_write(access, data)?;
        if span.len > MAX_ATOMIC_BYTES.into() {
            store.reserve(span.offset, span.len)?;
        }
        for at in (0..span.len).step_by(MAX_ATOMIC_BYTES as usize) {
            let bits = receive(data, (span.len - at).min(MAX_ATOMIC_BYTES.into()))?;
            let mut merged = vec![0; bits.len()];
            store.atomically(|store| {
                store
                    .read(span.offset + at, &mut merged)
                    .map_err(Sense::unreadable)?;
                merged
                    .iter_mut()
                    .zip(&bits)
                    .for_each(|(old, new)| *old |= new);
                store.write(span.offset + at, &merged).map_err(Sense::from)
            })?;
        }
        self.settle(span, access.fua, store)
    }
}
