//! Thin provisioning: UNMAP, WRITE SAME and GET LBA STATUS.

use crate::command::{Command, NDOB, UNMAP};
use crate::data::{be, counted, is_zero, receive, set_be};
use crate::limits::{
    MAX_FILL_BYTES, MAX_FREED_BYTES, MAX_STATUS_DESCRIPTORS, MAX_UNMAP_DESCRIPTORS, SCRATCH_BYTES,
};
use crate::unit::Span;
use crate::{Access, DataOut, Kind, Sense, Store, Unit};

impl Unit {
    pub(crate) fn check_unmap(
        &self,
        command: &Command,
        data: &mut dyn DataOut,
    ) -> Result<Vec<Span>, Sense> {
        let list = receive(data, command.field(7..9))?;
        if list.is_empty() {
            return Ok(Vec::new());
        }
        let (header, rest) = list
            .split_at_checked(8)
            .ok_or(Sense::PARAMETER_LIST_LENGTH_ERROR)?;
        // SBC ignores an incomplete last descriptor.
        let descriptors = rest[..rest.len().min(be(&header[2..4]) as usize)].chunks_exact(16);
        if descriptors.len() > MAX_UNMAP_DESCRIPTORS {
            return Err(Sense::bad_parameter(2));
        }
        let blocks: u64 = descriptors
            .clone()
            .map(|descriptor| be(&descriptor[8..12]))
            .sum();
        // All ones is the block limits page's way to say that there is no limit.
        let most = self
            .config
            .model
            .max_unmap_blocks
            .filter(|&most| most < u32::MAX);
        if most.is_some_and(|most| blocks > most.into()) {
            return Err(Sense::INVALID_FIELD_IN_PARAMETER_LIST);
        }
        descriptors
            .map(|descriptor| self.span(be(&descriptor[..8]), be(&descriptor[8..12])))
            .collect()
    }

    /// Returns the first block and the total count. One bad descriptor unmaps nothing.
    pub(crate) fn unmap(
        &self,
        command: &Command,
        data: &mut dyn DataOut,
        store: &mut impl Store,
    ) -> Result<(u64, u64), Sense> {
        let spans = self.check_unmap(command, data)?;
        self.discard(&spans, store)?;
        let first = spans.first().map_or(0, |span| span.offset);
        let total = spans.iter().map(|span| span.len).sum();
        Ok((self.config.blocks_in(first), self.config.blocks_in(total)))
    }

    /// Also returns the block to repeat, which NDOB leaves empty.
    pub(crate) fn check_write_same(
        &self,
        command: &Command,
        data: &mut dyn DataOut,
    ) -> Result<(Span, Vec<u8>), Sense> {
        let flags = command.cdb[1];
        if flags & NDOB != 0 && !self.config.allow_erase
            || flags & UNMAP != 0 && !self.config.write_same_unmaps(command.opcode.usage().len())
        {
            return Err(Sense::bad_cdb(1));
        }
        let mut access = command.access();
        if access.blocks == 0 {
            // To the end of the disk, which must not lie behind the first block.
            access.blocks = self.config.blocks().saturating_sub(access.lba).max(1);
        }
        let span = self.span(access.lba, access.blocks)?;
        let sent = if flags & NDOB == 0 {
            self.config.block_size.into()
        } else {
            0
        };
        if access.blocks > self.config.max_write_same_blocks() || data.remaining() as u64 != sent {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        Ok((span, receive(data, sent)?))
    }

    pub(crate) fn write_same(
        &self,
        command: &Command,
        data: &mut dyn DataOut,
        store: &mut impl Store,
    ) -> Result<Access, Sense> {
        let (span, block) = self.check_write_same(command, data)?;
        self.fill(span, &block, store)?;
        let mut access = command.access();
        access.blocks = self.config.blocks_in(span.len);
        if !is_zero(&block) {
            access.kind = Kind::Write;
        }
        Ok(access)
    }

    /// Repeats `block` over the span. Zeros become a hole with or without the UNMAP bit: SBC lets a
    /// disk whose holes read as zeros deallocate such blocks at any time.
    pub(crate) fn fill(
        &self,
        span: Span,
        block: &[u8],
        store: &mut impl Store,
    ) -> Result<(), Sense> {
        if is_zero(block) {
            return self.discard(&[span], store);
        }
        self.prepare(span, false, true, store)?;
        store.reserve(span.offset, span.len)?;
        let run = block.repeat(span.len.min(SCRATCH_BYTES as u64) as usize / block.len());
        for at in (0..span.len).step_by(SCRATCH_BYTES) {
            store.write(
                span.offset + at,
                &run[..(span.len - at).min(run.len() as u64) as usize],
            )?;
        }
        self.settle(span, false, store)
    }

    /// Gives up with a sense that initiators retry once it has freed `MAX_FREED_BYTES`. The retry
    /// skips the holes made so far, so each one gets further.
    fn discard(&self, spans: &[Span], store: &mut impl Store) -> Result<(), Sense> {
        let used_before = store.counters().used_bytes;
        for &span in spans {
            self.prepare(span, false, false, store)?;
            let (mut offset, end) = (span.offset, span.offset + span.len);
            while offset < end {
                if used_before.saturating_sub(store.counters().used_bytes) >= MAX_FREED_BYTES {
                    return Err(Sense::COMMAND_ABORTED);
                }
                let mut len = end - offset;
                if len > MAX_FILL_BYTES {
                    let extent = store.extent(offset, len);
                    let hole = if extent.mapped { 0 } else { extent.len };
                    len = len.min(hole + MAX_FILL_BYTES);
                }
                store.discard(offset, len)?;
                offset += len;
            }
            self.settle(span, false, store)?;
        }
        Ok(())
    }

    pub(crate) fn lba_status(
        &self,
        command: &Command,
        store: &mut impl Store,
    ) -> Result<Vec<u8>, Sense> {
        let mut lba = command.field(2..10);
        self.span(lba, 1)?;
        let fitting = command.field(10..14).saturating_sub(8) as usize / 16;
        let mut body = vec![0; 4];
        let mut mapped_bytes = 0;
        for _ in 0..fitting.clamp(1, MAX_STATUS_DESCRIPTORS) {
            let rest = self.span(lba, (self.config.blocks() - lba).min(u32::MAX.into()))?;
            if rest.len == 0 || mapped_bytes >= MAX_FREED_BYTES {
                break;
            }
            let extent = store.extent(rest.offset, rest.len);
            let blocks = self.config.blocks_in(extent.len.min(rest.len)).max(1);
            let mut descriptor = [0; 16];
            set_be(&mut descriptor[..8], lba);
            set_be(&mut descriptor[8..12], blocks);
            descriptor[12] = u8::from(!extent.mapped && self.config.thin);
            body.extend(descriptor);
            lba += blocks;
            mapped_bytes += if extent.mapped { extent.len } else { 0 };
        }
        Ok(counted(&body))
    }
}
