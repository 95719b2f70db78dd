//! The initiator's buffer, which a transport may hold in pieces split anywhere.

use byteorder::{BigEndian, ByteOrder};

use crate::Sense;

/// The buffer as the destination of a reply.
pub trait DataIn {
    /// Bytes not yet taken.
    fn room(&self) -> usize;

    /// Takes the next piece: 1 to `max` bytes, or none at the end. The unit fills all that it takes.
    fn next_mut(&mut self, max: usize) -> &mut [u8];
}

/// The buffer as the source of a command's data.
pub trait DataOut {
    /// Bytes not yet taken.
    fn remaining(&self) -> usize;

    /// Takes the next piece: 1 to `max` bytes, or none at the end.
    fn next(&mut self, max: usize) -> &[u8];
}

/// A buffer that serves both ways through one cursor, as TCMU's does. It is both [`DataIn`] and [`DataOut`].
pub trait Pieces {
    /// Bytes not yet taken.
    fn left(&self) -> usize;

    /// Takes the next piece: 1 to `max` bytes, or none at the end.
    fn take(&mut self, max: usize) -> &mut [u8];
}

impl<T: Pieces> DataIn for T {
    #[inline]
    fn room(&self) -> usize {
        self.left()
    }

    #[inline]
    fn next_mut(&mut self, max: usize) -> &mut [u8] {
        self.take(max)
    }
}

impl<T: Pieces> DataOut for T {
    #[inline]
    fn remaining(&self) -> usize {
        self.left()
    }

    #[inline]
    fn next(&mut self, max: usize) -> &[u8] {
        self.take(max)
    }
}

/// A plain byte slice as an initiator's buffer.
#[derive(Debug)]
pub struct Buffer<'a> {
    bytes: &'a mut [u8],
    taken: usize,
}

impl<'a> Buffer<'a> {
    /// A buffer of which nothing is taken yet.
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Buffer { bytes, taken: 0 }
    }

    /// How many bytes the unit has read or filled.
    pub fn taken(&self) -> usize {
        self.taken
    }
}

impl Pieces for Buffer<'_> {
    fn left(&self) -> usize {
        self.bytes.len() - self.taken
    }

    fn take(&mut self, max: usize) -> &mut [u8] {
        let start = self.taken;
        self.taken += max.min(self.left());
        &mut self.bytes[start..self.taken]
    }
}

/// Sends as much of `reply` as the allocation length and the buffer allow.
pub(crate) fn send(data: &mut dyn DataIn, reply: &[u8], allocation: u64) {
    let mut rest = &reply[..allocation.min(reply.len() as u64) as usize];
    while !rest.is_empty() {
        let piece = data.next_mut(rest.len());
        if piece.is_empty() {
            return;
        }
        let (head, tail) = rest.split_at(piece.len());
        piece.copy_from_slice(head);
        rest = tail;
    }
}

/// Refuses a command that names more data than came with it.
#[inline]
pub(crate) fn require(data: &(impl DataOut + ?Sized), len: u64) -> Result<(), Sense> {
    if (data.remaining() as u64) < len {
        return Err(Sense::INVALID_FIELD_IN_CDB);
    }
    Ok(())
}

/// Hands the next `len` bytes to `each`, piece by piece, with each piece's position among them.
#[inline(always)]
pub(crate) fn for_each_piece(
    data: &mut (impl DataOut + ?Sized),
    len: u64,
    mut each: impl FnMut(u64, &[u8]) -> Result<(), Sense>,
) -> Result<(), Sense> {
    let mut done = 0;
    while done < len {
        let piece = data.next((len - done) as usize);
        if piece.is_empty() {
            return Err(Sense::INVALID_FIELD_IN_CDB);
        }
        each(done, piece)?;
        done += piece.len() as u64;
    }
    Ok(())
}

/// Copies the next `len` bytes out, so that the initiator cannot change them between check and use.
pub(crate) fn receive(data: &mut dyn DataOut, len: u64) -> Result<Vec<u8>, Sense> {
    require(data, len)?;
    let mut bytes = Vec::with_capacity(len as usize);
    for_each_piece(data, len, |_, piece| {
        bytes.extend_from_slice(piece);
        Ok(())
    })?;
    Ok(bytes)
}

/// A big-endian field of 1 to 8 bytes.
#[inline]
pub(crate) fn be(field: &[u8]) -> u64 {
    BigEndian::read_uint(field, field.len())
}

/// Sets a big-endian field of 1 to 8 bytes. A value that does not fit becomes all ones, which is how
/// SCSI says "more than this field can show".
pub(crate) fn set_be(field: &mut [u8], value: u64) {
    let most = u64::MAX >> (64 - 8 * field.len());
    BigEndian::write_uint(field, value.min(most), field.len());
}

/// `head`, the length of `body` in two bytes, and `body`: the shape of most pages and descriptors.
pub(crate) fn framed(head: [u8; 2], body: &[u8]) -> Vec<u8> {
    [&head, &(body.len() as u16).to_be_bytes(), body].concat()
}

/// The length of `body` in four bytes, and `body`.
pub(crate) fn counted(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes(), body].concat()
}

pub(crate) fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}
