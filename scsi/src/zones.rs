//! ZBC's commands: REPORT ZONES, and OPEN, CLOSE, FINISH and RESET WRITE POINTER.

use crate::command::Command;
use crate::data::set_be;
use crate::unit::Span;
use crate::{Sense, Store, Unit};

const DESCRIPTOR_LEN: usize = 64;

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

        let wanted: &[ZoneCondition] = match command.cdb[14] & 0x3f {
            0x00 => &[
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
            if wanted.contains(&zone.condition) {
                list_len += DESCRIPTOR_LEN as u64;
                if reply.len() < room {
                    reply.extend(self.zone_descriptor(&zone));
                }
            }
            offset = zone.end;
        }
        set_be(&mut reply[..4], list_len.min(most_listed));
        set_be(&mut reply[8..16], self.config.blocks() - 1);
        Ok(reply)
    }

    fn zone_descriptor(&self, zone: &Zone) -> [u8; DESCRIPTOR_LEN] {
        let blocks = |bytes| self.config.blocks_in(bytes);
        let pointer = match zone.condition {
            ZoneCondition::Conventional | ZoneCondition::Full => u64::MAX,
            _ => blocks(zone.pointer),
        };
        let mut descriptor = [0; DESCRIPTOR_LEN];
        descriptor[0] = zone.zone_type();
        descriptor[1] = (zone.condition as u8) << 4;
        set_be(&mut descriptor[8..16], blocks(zone.end - zone.start));
        set_be(&mut descriptor[16..24], blocks(zone.start));
        set_be(&mut descriptor[24..32], pointer);
        descriptor
    }
}

/// The zoned block device characteristics page, without its header.
pub(crate) fn vital_product_data(max_open: Option<u32>) -> Vec<u8> {
    let mut page = [0; 64];
    page[4] = 0x01; // URSWRZ: reads may go past a write pointer
    page[8..16].fill(0xff); // the numbers for host-aware disks are not reported
    set_be(&mut page[16..20], max_open.unwrap_or(u32::MAX).into());
    page[4..].to_vec()
}
