//! ZBC's commands: REPORT ZONES, and OPEN, CLOSE, FINISH and RESET WRITE POINTER.

use crate::command::Command;
use crate::data::set_be;
use crate::unit::Span;
use crate::{Sense, Store, Unit};

const DESCRIPTOR_LEN: usize = 64;
const GAP: u8 = 5;

/// A zone's state. The numbers are ZBC's, and Linux's too.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ZoneCondition {
    /// It has no write pointer.
    Conventional = 0x0,
    /// Its pointer is at its start.
    Empty = 0x1,
    /// Opened by a write.
    ImplicitlyOpen = 0x2,
    /// Opened by OPEN ZONE.
    ExplicitlyOpen = 0x3,
    /// Partly written, and not open.
    Closed = 0x4,
    /// It takes no write until it is reset.
    Full = 0xe,
}

/// One zone. All numbers are bytes of the disk.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Zone {
    /// Where it starts.
    pub start: u64,
    /// Where the next one starts.
    pub end: u64,
    /// Where its data ends. It means nothing in a conventional zone, and is not reported in a full one.
    pub pointer: u64,
    /// Its state.
    pub condition: ZoneCondition,
}

impl Zone {
    /// ZBC's and Linux's number for it: 1 for conventional, and 2 for sequential write required.
    pub fn zone_type(&self) -> u8 {
        1 + u8::from(self.condition != ZoneCondition::Conventional)
    }
}

/// What an initiator can do to a sequential zone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ZoneAction {
    /// OPEN ZONE.
    Open,
    /// CLOSE ZONE.
    Close,
    /// FINISH ZONE.
    Finish,
    /// RESET WRITE POINTER.
    Reset,
}

impl Unit {
    /// The first block of the zone that the command names, or None for all zones.
    pub(crate) fn check_zone_id(&self, command: &Command) -> Result<Option<Span>, Sense> {
        const ALL: u8 = 0x01;
        (command.cdb[14] & ALL == 0)
            .then(|| self.span(command.field(2..10), 1))
            .transpose()
    }

    pub(crate) fn report_zones(
        &self,
        command: &Command,
        room: usize,
        store: &mut impl Store,
    ) -> Result<Vec<u8>, Sense> {
        const PARTIAL: u8 = 0x80;
        use ZoneCondition::*;

        let option = command.cdb[14] & 0x3f;
        let wanted: &[ZoneCondition] = match option {
            0x00 | 0x3e => &[
                Conventional,
                Empty,
                ImplicitlyOpen,
                ExplicitlyOpen,
                Closed,
                Full,
            ],
            0x01 => &[Empty],
            0x02 => &[ImplicitlyOpen],
            0x03 => &[ExplicitlyOpen],
            0x04 => &[Closed],
            0x05 => &[Full],
            // No zone is read-only, offline or inactive, wants a reset, or was written out of order.
            0x06..=0x08 | 0x10 | 0x11 => &[],
            0x3f => &[Conventional],
            _ => return Err(Sense::bad_cdb(14)),
        };
        let mut offset = self.span(command.field(2..10), 1)?.offset;
        let (allocation, partial) = (command.field(10..14), command.cdb[14] & PARTIAL != 0);
        let room = allocation.min(room as u64) as usize;
        let (mut reply, mut list_len) = (vec![0; DESCRIPTOR_LEN], 0);
        let most_listed = match partial {
            true => allocation.saturating_sub(DESCRIPTOR_LEN as u64),
            false => u64::MAX,
        };
        while offset < self.config.size && list_len < most_listed {
            let zone = store.zone(offset).ok_or(Sense::INTERNAL_TARGET_FAILURE)?;
            let end = self.end_of_capacity(&zone);
            let is_gap = offset >= end;
            if if is_gap {
                matches!(option, 0x00 | 0x3f)
            } else {
                wanted.contains(&zone.condition)
            } {
                list_len += DESCRIPTOR_LEN as u64;
                if reply.len() < room {
                    reply.extend(match is_gap {
                        true => self.zone_descriptor(
                            GAP,
                            &Zone {
                                start: end,
                                condition: Conventional,
                                ..zone
                            },
                        ),
                        false => self.zone_descriptor(zone.zone_type(), &Zone { end, ..zone }),
                    });
                }
            }
            offset = if is_gap { zone.end } else { end };
        }
        if let Some((_, size)) = self.config.model.zone_capacity_and_size_blocks {
            set_be(&mut reply[16..24], size);
        }
        set_be(&mut reply[..4], list_len.min(most_listed));
        set_be(&mut reply[8..16], self.config.blocks() - 1);
        Ok(reply)
    }

    fn end_of_capacity(&self, zone: &Zone) -> u64 {
        match self.config.model.zone_capacity_and_size_blocks {
            Some((blocks, _)) if zone.condition != ZoneCondition::Conventional => zone
                .end
                .min(zone.start + blocks * u64::from(self.config.block_size)),
            _ => zone.end,
        }
    }

    fn zone_descriptor(&self, zone_type: u8, zone: &Zone) -> [u8; DESCRIPTOR_LEN] {
        let blocks = |bytes| self.config.blocks_in(bytes);
        let pointer = match zone.condition {
            ZoneCondition::Conventional | ZoneCondition::Full => u64::MAX,
            _ => blocks(zone.pointer),
        };
        let mut descriptor = [0; DESCRIPTOR_LEN];
        descriptor[0] = zone_type;
        descriptor[1] = (zone.condition as u8) << 4;
        set_be(&mut descriptor[8..16], blocks(zone.end - zone.start));
        set_be(&mut descriptor[16..24], blocks(zone.start));
        set_be(&mut descriptor[24..32], pointer);
        descriptor
    }
}

/// The zoned block device characteristics page, without its header.
pub(crate) fn vital_product_data(
    max_open: Option<u32>,
    capacity_and_size: Option<(u64, u64)>,
) -> Vec<u8> {
    const CONSTANT_START_OFFSET: u8 = 0x08;
    let mut page = [0; 64];
    page[4] = 0x01; // URSWRZ: reads may go past a write pointer
    page[8..16].fill(0xff); // the numbers for host-aware disks are not reported
    set_be(&mut page[16..20], max_open.unwrap_or(u32::MAX).into());
    if let Some((_, size)) = capacity_and_size {
        page[23] = CONSTANT_START_OFFSET;
        set_be(&mut page[24..32], size);
    }
    page[4..].to_vec()
}
