//! EXTENDED COPY (LID1) within one disk, and RECEIVE COPY RESULTS.
//!
//! The unit cannot tell which other disks an initiator may see, so every other one is unreachable.

use std::collections::BTreeMap;

use crate::command::Command;
use crate::data::{be, counted, framed, is_zero, receive, set_be};
use crate::limits::{GRANULE, MAX_ATOMIC_BYTES};
use crate::model::Profile;
use crate::unit::Span;
use crate::{DataOut, Sense, Store, Unit};

const HEADER_LEN: usize = 16;
const IDENTIFICATION_TARGET: u8 = 0xe4;
const TARGET_LEN: usize = 32;
const MAX_TARGETS: usize = 2;
const BLOCK_TO_BLOCK: u8 = 0x02;
const SEGMENT_LEN: usize = 28;
const MAX_SEGMENTS: usize = 16;
const MAX_DESCRIPTORS_LEN: usize = MAX_TARGETS * TARGET_LEN + MAX_SEGMENTS * SEGMENT_LEN;

/// Values of LIST ID USAGE.
const HOLD_RESULTS: u8 = 0;
const RESERVED_USAGE: u8 = 1;
const NO_LIST_ID: u8 = 3;

pub(crate) struct Segment {
    pub from: Span,
    pub to: Span,
}

#[derive(Debug, Default)]
struct Outcome {
    failed: bool,
    segments: u64,
    bytes: u64,
}

/// The outcomes that initiators asked to have held, by list identifier.
#[derive(Debug, Default)]
pub(crate) struct HeldResults(BTreeMap<u8, Outcome>);

impl HeldResults {
    /// COPY STATUS. An outcome is dropped once it has been sent whole.
    pub fn report(&mut self, command: &Command) -> Result<Vec<u8>, Sense> {
        let list_id = command.cdb[2];
        let outcome = self.0.get(&list_id).ok_or(Sense::bad_cdb(2))?;
        let mut body = [0; 8];
        body[0] = if outcome.failed { 2 } else { 1 };
        set_be(&mut body[1..3], outcome.segments);
        set_be(&mut body[4..], outcome.bytes);
        let reply = counted(&body);
        if command.field(10..14) >= reply.len() as u64 {
            self.0.remove(&list_id);
        }
        Ok(reply)
    }
}

impl Unit {
    /// Also returns the identifier under which to hold the outcome, and forgets an earlier one of it.
    pub(crate) fn check_copy(
        &mut self,
        command: &Command,
        data: &mut dyn DataOut,
    ) -> Result<(Vec<Segment>, Option<u8>), Sense> {
        let len = command.field(10..14);
        if len == 0 {
            return Ok((Vec::new(), None));
        }
        if !(HEADER_LEN..=HEADER_LEN + MAX_DESCRIPTORS_LEN).contains(&(len as usize)) {
            return Err(Sense::PARAMETER_LIST_LENGTH_ERROR);
        }
        let list = receive(data, len)?;
        let (list_id, usage) = (list[0], list[1] >> 3 & 3);
        if usage == RESERVED_USAGE || usage == NO_LIST_ID && list_id != 0 {
            return Err(Sense::bad_parameter(1));
        }
        if usage != NO_LIST_ID {
            self.copies.0.remove(&list_id);
        }
        let held_as = (usage == HOLD_RESULTS).then_some(list_id);
        Ok((self.parse_list(&list)?, held_as))
    }

    /// Checks the whole list, then copies segment by segment. Returns the first block written and
    /// the total count.
    pub(crate) fn copy(
        &mut self,
        command: &Command,
        data: &mut dyn DataOut,
        store: &mut impl Store,
    ) -> Result<(u64, u64), Sense> {
        let (segments, held_as) = self.check_copy(command, data)?;
        let mut outcome = Outcome::default();
        let result = segments.iter().try_for_each(|segment| {
            outcome.segments += 1;
            self.copy_segment(segment, store)?;
            outcome.bytes += segment.to.len;
            Ok(())
        });
        outcome.failed = result.is_err();
        let first = segments.first().map_or(0, |segment| segment.to.offset);
        let written = (
            self.config.blocks_in(first),
            self.config.blocks_in(outcome.bytes),
        );
        if let Some(list_id) = held_as {
            self.copies.0.insert(list_id, outcome);
        }
        result.map(|()| written)
    }

    fn parse_list(&self, list: &[u8]) -> Result<Vec<Segment>, Sense> {
        let (targets_len, segments_len, inline_len) =
            (be(&list[2..4]), be(&list[8..12]), be(&list[12..16]));
        if HEADER_LEN as u64 + targets_len + segments_len + inline_len > list.len() as u64 {
            return Err(Sense::PARAMETER_LIST_LENGTH_ERROR);
        }
        if inline_len != 0 {
            return Err(Sense::INLINE_DATA_LENGTH_EXCEEDED);
        }
        let (targets, rest) = list[HEADER_LEN..].split_at(targets_len as usize);
        let targets = targets.chunks(TARGET_LEN);
        let segments = rest[..segments_len as usize].chunks(SEGMENT_LEN);
        if targets.len() > MAX_TARGETS {
            return Err(Sense::TOO_MANY_TARGET_DESCRIPTORS);
        }
        if segments.len() > MAX_SEGMENTS {
            return Err(Sense::TOO_MANY_SEGMENT_DESCRIPTORS);
        }
        let reachable = targets
            .zip((HEADER_LEN..).step_by(TARGET_LEN))
            .map(|(target, at)| self.is_this_disk(target, at))
            .collect::<Result<Vec<_>, _>>()?;
        segments
            .zip((HEADER_LEN + targets_len as usize..).step_by(SEGMENT_LEN))
            .map(|(segment, at)| self.parse_segment(segment, at, &reachable))
            .collect()
    }

    /// Reads the target descriptor found at byte `at` of the list.
    fn is_this_disk(&self, target: &[u8], at: usize) -> Result<bool, Sense> {
        if target[0] != IDENTIFICATION_TARGET {
            return Err(Sense::UNSUPPORTED_TARGET_DESCRIPTOR);
        }
        if target.len() < TARGET_LEN {
            return Err(Sense::PARAMETER_LIST_LENGTH_ERROR);
        }
        // The device type must be a disk's. SPC-4 ignores the bits above it, LU ID TYPE and NUL.
        if target[1] & 0x1f != 0 {
            return Err(Sense::bad_parameter(at + 1));
        }
        let is_binary_naa = target[4] & 0x0f == 1 && target[5] & 0x3f == 3 && target[7] == 16;
        if !is_binary_naa || target[8..24] != self.config.identity.naa() {
            return Ok(false);
        }
        // Some initiators leave the block length at zero.
        if ![0, self.config.block_size.into()].contains(&be(&target[29..32])) {
            return Err(Sense::bad_parameter(at + 29));
        }
        Ok(true)
    }

    fn parse_segment(
        &self,
        segment: &[u8],
        at: usize,
        reachable: &[bool],
    ) -> Result<Segment, Sense> {
        const THIS_UNIT: u64 = 0xffff;

        if segment[0] != BLOCK_TO_BLOCK {
            return Err(Sense::UNSUPPORTED_SEGMENT_DESCRIPTOR);
        }
        if segment.len() < SEGMENT_LEN {
            return Err(Sense::PARAMETER_LIST_LENGTH_ERROR);
        }
        if be(&segment[2..4]) as usize != SEGMENT_LEN - 4 {
            return Err(Sense::bad_parameter(at + 2));
        }
        for index in [be(&segment[4..6]), be(&segment[6..8])] {
            if index != THIS_UNIT && reachable.get(index as usize) != Some(&true) {
                return Err(Sense::UNREACHABLE_COPY_TARGET);
            }
        }
        let blocks = be(&segment[10..12]);
        if blocks > self.config.blocks_in(MAX_ATOMIC_BYTES.into()) {
            return Err(Sense::bad_parameter(at + 10));
        }
        let span = |lba| self.span(be(lba), blocks).map_err(|_| Sense::COPY_ABORTED);
        Ok(Segment {
            from: span(&segment[12..20])?,
            to: span(&segment[20..28])?,
        })
    }

    /// Reads all before it writes any, so the ranges may overlap. Zeros stay holes.
    fn copy_segment(
        &self,
        &Segment { from, to }: &Segment,
        store: &mut impl Store,
    ) -> Result<(), Sense> {
        if to.len == 0 {
            return Ok(());
        }
        let mut bytes = vec![0; from.len as usize];
        store.atomically(|store| {
            store
                .read(from.offset, &mut bytes)
                .map_err(Sense::unreadable)?;
            let mut at = 0;
            while at < to.len {
                let len = (GRANULE - (to.offset + at) % GRANULE).min(to.len - at);
                match &bytes[at as usize..][..len as usize] {
                    piece if is_zero(piece) => store.discard(to.offset + at, len)?,
                    piece => store.write(to.offset + at, piece)?,
                }
                at += len;
            }
            Ok::<_, Sense>(())
        })?;
        self.settle(to, false, store)
    }
}

pub(crate) fn operating_parameters(config: &Profile) -> Vec<u8> {
    let mut reply = [0; 46];
    reply[4] = 1; // SNLID: a list needs no identifier
    set_be(&mut reply[8..10], MAX_TARGETS as u64);
    set_be(&mut reply[10..12], MAX_SEGMENTS as u64);
    set_be(&mut reply[12..16], MAX_DESCRIPTORS_LEN as u64);
    set_be(&mut reply[16..20], MAX_ATOMIC_BYTES.into());
    set_be(&mut reply[34..36], 1); // copies at once, in all
    reply[36] = 1; // and with an identifier
    reply[37] = config.block_size.ilog2() as u8;
    reply[43..].copy_from_slice(&[2, BLOCK_TO_BLOCK, IDENTIFICATION_TARGET]);
    counted(&reply[4..])
}

/// The body of the third-party copy page: the same facts as `operating_parameters`.
pub(crate) fn vital_product_data(config: &Profile) -> Vec<u8> {
    let commands = [7, 0x83, 1, 0x00, 0x84, 2, 0x00, 0x03];

    let mut parameter_data = [0; 28];
    set_be(&mut parameter_data[4..6], MAX_TARGETS as u64);
    set_be(&mut parameter_data[6..8], MAX_SEGMENTS as u64);
    set_be(&mut parameter_data[8..12], MAX_DESCRIPTORS_LEN as u64);

    let mut general = [0; 32];
    set_be(&mut general[..4], 1);
    set_be(&mut general[4..8], 1);
    set_be(&mut general[8..12], MAX_ATOMIC_BYTES.into());
    general[12] = config.block_size.ilog2() as u8;

    [
        framed([0x00, 0x01], &commands),
        framed([0x00, 0x04], &parameter_data),
        framed([0x00, 0x08], &[2, BLOCK_TO_BLOCK, IDENTIFICATION_TARGET, 0]),
        framed([0x00, 0x0c], &[0, 2, 0xff, 0xff]), // the one target id that needs no descriptor
        framed([0x80, 0x01], &general),
    ]
    .concat()
}
