//! READ, WRITE, WRITE ATOMIC and SYNCHRONIZE CACHE.

use crate::data::{for_each_piece, require};
use crate::unit::Span;
use crate::{Access, DataIn, DataOut, Sense, Store, Unit};

impl Unit {
    /// The span of a command that the maximum transfer length binds.
    #[inline]
    pub(crate) fn transfer_span(&self, access: Access) -> Result<Span, Sense> {
        let span = self.span(access.lba, access.blocks)?;
        if access.blocks > self.config.max_transfer_blocks.into() {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        Ok(span)
    }

    /// The same, for a command that carries the span's data.
    #[inline(always)]
    pub(crate) fn check_write(
        &self,
        access: Access,
        data: &(impl DataOut + ?Sized),
    ) -> Result<Span, Sense> {
        let span = self.transfer_span(access)?;
        require(data, span.len).map(|()| span)
    }

    pub(crate) fn check_write_atomic(
        &self,
        access: Access,
        data: &dyn DataOut,
    ) -> Result<Span, Sense> {
        let span = self.span(access.lba, access.blocks)?;
        if access.blocks > self.config.max_atomic_blocks().into() {
            return Err(Sense::bad_cdb(12));
        }
        require(data, span.len).map(|()| span)
    }

    /// Begins a change, so that `settle` cannot fail once it has landed.
    #[inline]
    pub(crate) fn prepare(
        &self,
        span: Span,
        fua: bool,
        stores: bool,
        store: &mut impl Store,
    ) -> Result<(), Sense> {
        if (fua | self.settings.current.write_through) && span.len > 0 {
            store.reserve_persist(span.offset, span.len, stores)?;
        }
        Ok(())
    }

    /// Ends a change: makes it durable if the command or the caching mode page asks for that.
    #[inline]
    pub(crate) fn settle(
        &self,
        span: Span,
        fua: bool,
        store: &mut impl Store,
    ) -> Result<(), Sense> {
        if (fua | self.settings.current.write_through) && span.len > 0 {
            store.persist(span.offset, span.len)?;
        }
        Ok(())
    }

    /// A buffer that is too small gets the bytes that fit, as with any other reply.
    #[inline(always)]
    pub(crate) fn read(
        &self,
        access: Access,
        data: &mut impl DataIn,
        store: &mut impl Store,
    ) -> Result<(), Sense> {
        let Span { mut offset, len } = self.transfer_span(access)?;
        if access.fua && len > 0 {
            store.persist(offset, len)?;
        }
        let end = offset + len;
        while offset < end {
            let piece = data.next_mut((end - offset) as usize);
            if piece.is_empty() {
                break;
            }
            if let Err(error) = store.read(offset, piece) {
                // The transport counts the piece as filled, and it may hold another command's data.
                piece.fill(0);
                return Err(Sense::unreadable(error));
            }
            offset += piece.len() as u64;
        }
        Ok(())
    }

    /// Too little data, or too little memory, writes nothing.
    #[inline(always)]
    pub(crate) fn write(
        &self,
        access: Access,
        data: &mut impl DataOut,
        store: &mut impl Store,
    ) -> Result<(), Sense> {
        let span = self.check_write(access, data)?;
        if span.len == 0 {
            return Ok(());
        }
        self.prepare(span, access.fua, true, store)?;
        let first = data.next(span.len as usize);
        let done = first.len() as u64;
        if done < span.len {
            store.reserve(span.offset, span.len)?;
        }
        store.write(span.offset, first)?;
        for_each_piece(data, span.len - done, |at, piece| {
            Ok(store.write(span.offset + done + at, piece)?)
        })?;
        self.settle(span, access.fua, store)
    }

    pub(crate) fn write_atomic(
        &self,
        access: Access,
        data: &mut dyn DataOut,
        store: &mut impl Store,
    ) -> Result<(), Sense> {
        let span = self.check_write_atomic(access, data)?;
        store.atomically(|store| {
            for_each_piece(data, span.len, |at, piece| {
                Ok(store.write(span.offset + at, piece)?)
            })
        })?;
        self.settle(span, access.fua, store)
    }

    /// Flushes the whole disk whatever the range, as the standard allows.
    pub(crate) fn synchronize_cache(
        &self,
        access: Access,
        store: &mut impl Store,
    ) -> Result<(), Sense> {
        self.span(access.lba, access.blocks)?;
        Ok(store.flush()?)
    }
}
