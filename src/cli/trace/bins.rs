//! A trace reduced to a grid of fixed size, however many commands it has.

use std::time::Duration;

use scsi::Kind;

use crate::api::Traced;

pub const COLUMNS: usize = 220;
pub const ROWS: usize = 128;
/// The kinds that have an address, in the order of drawing.
pub const KINDS: [Kind; 3] = [Kind::Discard, Kind::Write, Kind::Read];

#[derive(Debug, Clone, Copy, Default)]
pub struct Cell {
    /// The largest command of each of `KINDS` that touched it, in bytes.
    pub largest: [u64; 3],
    pub failed: bool,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Column {
    /// For each of `KINDS`.
    pub bytes: [u64; 3],
    pub commands: u64,
    pub total_latency_ns: u64,
    pub worst_latency_ns: u64,
}

pub struct Bins {
    pub duration: Duration,
    block_size: u64,
    /// It doubles whenever a read or a write lands above the top, so the picture shows what was used.
    pub row_bytes: u64,
    pub cells: Vec<[Cell; ROWS]>,
    pub columns: Vec<Column>,
    /// Discards often cover a whole huge disk, so they do not set the scale and are placed last.
    discards: Vec<Vec<(u64, u64)>>,
    pub counts: [u64; 3],
    pub failures: u64,
}

/// Ranges of discards kept apart in one column. Further ones widen the last.
const DISCARD_RANGES: usize = 256;

impl Bins {
    pub fn new(duration: Duration, block_size: u32) -> Bins {
        Bins {
            duration,
            block_size: block_size.into(),
            row_bytes: 4096,
            cells: vec![[Cell::default(); ROWS]; COLUMNS],
            columns: vec![Column::default(); COLUMNS],
            discards: vec![Vec::new(); COLUMNS],
            counts: [0; 3],
            failures: 0,
        }
    }

    pub fn commands(&self) -> u64 {
        self.columns.iter().map(|column| column.commands).sum()
    }

    pub fn total_bytes(&self) -> u64 {
        self.columns
            .iter()
            .map(|column| column.bytes[1] + column.bytes[2])
            .sum()
    }

    fn zoom_out(&mut self) {
        self.row_bytes *= 2;
        for column in &mut self.cells {
            let merged = |row: usize| match column.get(2 * row..2 * row + 2) {
                Some([low, high]) => Cell {
                    largest: [0, 1, 2].map(|kind| low.largest[kind].max(high.largest[kind])),
                    failed: low.failed || high.failed,
                },
                _ => Cell::default(),
            };
            *column = std::array::from_fn(merged);
        }
    }

    pub fn add(&mut self, command: &Traced) {
        let at = (u128::from(command.start_ns) * COLUMNS as u128 / self.duration.as_nanos().max(1))
            .min(COLUMNS as u128 - 1) as usize;
        let column = &mut self.columns[at];
        column.commands += 1;
        column.total_latency_ns += command.latency_ns;
        column.worst_latency_ns = column.worst_latency_ns.max(command.latency_ns);
        self.failures += u64::from(!command.good);
        let Some(kind) = KINDS.iter().position(|&kind| kind == command.kind) else {
            return;
        };
        self.counts[kind] += 1;
        let (start, len) = (
            command.lba.saturating_mul(self.block_size),
            command.blocks.saturating_mul(self.block_size),
        );
        let end = start.saturating_add(len);
        // A command that was refused may name any address.
        if len == 0 || end > crate::api::limits::MAX_SIZE {
            return;
        }
        column.bytes[kind] = column.bytes[kind].saturating_add(if command.good { len } else { 0 });
        if command.kind == Kind::Discard {
            let full = self.discards[at].len() >= DISCARD_RANGES;
            match self.discards[at].last_mut() {
                Some(last) if full || last.1 == start => {
                    *last = (last.0.min(start), last.1.max(end))
                }
                _ => self.discards[at].push((start, end)),
            }
            return;
        }
        while end > self.row_bytes * ROWS as u64 {
            self.zoom_out();
        }
        for cell in &mut self.cells[at]
            [(start / self.row_bytes) as usize..end.div_ceil(self.row_bytes) as usize]
        {
            cell.largest[kind] = cell.largest[kind].max(len);
            cell.failed |= !command.good;
        }
    }

    /// A column's cells, with the discards that fall within the picture.
    pub fn column(&self, at: usize) -> [Cell; ROWS] {
        let mut cells = self.cells[at];
        for &(start, end) in &self.discards[at] {
            let rows = cells
                .iter_mut()
                .take(end.div_ceil(self.row_bytes) as usize)
                .skip((start / self.row_bytes) as usize);
            rows.for_each(|cell| cell.largest[0] = end - start);
        }
        cells
    }
}
