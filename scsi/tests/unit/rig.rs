//! A disk to test: a sparse store that checks how it is called, and a buffer split anywhere.

use std::collections::BTreeMap;

use scsi::{
    Access, Config, Counters, DataIn, DataOut, DeviceType, Extent, Identity, Model, Sense, Store,
    StoreError, Unit, Zone, ZoneCondition,
};

pub const PAGE: u64 = 4096;
pub const ZONE: u64 = 64 << 10;
pub const BLOCK: usize = 512;
/// What a buffer holds before a reply fills it.
pub const STALE: u8 = 0xee;

#[derive(Clone, Default)]
pub struct Sparse {
    pub pages: BTreeMap<u64, Vec<u8>>,
    pub size: u64,
    pub max_pages: usize,
    /// What `counters` charges for a page.
    pub page_cost: u64,
    pub broken: bool,
    pub flushes: usize,
    pub persisted: Vec<(u64, u64)>,
    pub counters: Counters,
    in_atomic: bool,
}

impl Sparse {
    fn check(&self, offset: u64, len: u64) -> Result<(), StoreError> {
        assert!(
            offset + len <= self.size,
            "{len} bytes at {offset} are past the end"
        );
        if self.broken {
            Err(StoreError::Failed)
        } else {
            Ok(())
        }
    }

    /// Each page that a range touches: its number, the part of it, and that part's place in the range.
    fn parts(
        offset: u64,
        len: usize,
    ) -> impl Iterator<Item = (u64, std::ops::Range<usize>, usize)> {
        let end = offset + len as u64;
        (offset / PAGE..end.div_ceil(PAGE)).map(move |page| {
            let (base, start) = (page * PAGE, offset.max(page * PAGE));
            (
                page,
                (start - base) as usize..(end - base).min(PAGE) as usize,
                (start - offset) as usize,
            )
        })
    }
}

impl Store for Sparse {
    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), StoreError> {
        self.check(offset, buffer.len() as u64)?;
        buffer.fill(0);
        for (page, part, at) in Self::parts(offset, buffer.len()) {
            if let Some(page) = self.pages.get(&page) {
                buffer[at..at + part.len()].copy_from_slice(&page[part]);
            }
        }
        Ok(())
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), StoreError> {
        self.reserve(offset, data.len() as u64)?;
        for (page, part, at) in Self::parts(offset, data.len()) {
            let source = &data[at..at + part.len()];
            self.pages.get_mut(&page).unwrap()[part].copy_from_slice(source);
        }
        Ok(())
    }

    fn reserve(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        self.check(offset, len)?;
        let wanted = offset / PAGE..(offset + len).div_ceil(PAGE);
        let missing =
            (wanted.end - wanted.start) as usize - self.pages.range(wanted.clone()).count();
        if self.pages.len() + missing > self.max_pages {
            return Err(StoreError::NoSpace);
        }
        for page in wanted {
            self.pages
                .entry(page)
                .or_insert_with(|| vec![0; PAGE as usize]);
        }
        Ok(())
    }

    fn discard(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        self.check(offset, len)?;
        self.pages.retain(|&page, bytes| {
            let within = |at: u64| at.saturating_sub(page * PAGE).min(PAGE) as usize;
            let part = within(offset)..within(offset + len);
            bytes[part.clone()].fill(0);
            part.len() < bytes.len()
        });
        Ok(())
    }

    fn extent(&mut self, offset: u64, max_len: u64) -> Extent {
        let first = offset / PAGE;
        let mapped = self.pages.contains_key(&first);
        let end = match mapped {
            true => (first..).find(|page| !self.pages.contains_key(page)),
            false => self.pages.range(first..).next().map(|(&page, _)| page),
        };
        Extent {
            mapped,
            len: end.map_or(max_len, |end| max_len.min(end * PAGE - offset)),
        }
    }

    fn flush(&mut self) -> Result<(), StoreError> {
        self.flushes += 1;
        Ok(())
    }

    fn persist(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        self.persisted.push((offset, len));
        Ok(())
    }

    fn atomically<T, E: From<StoreError>>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        assert!(!self.in_atomic, "nested");
        let before = self.pages.clone();
        self.in_atomic = true;
        let result = work(self);
        self.in_atomic = false;
        if result.is_err() {
            self.pages = before;
        }
        result
    }

    /// One conventional zone, and then empty ones. There are at most 64, so that a report is quick.
    fn zone(&mut self, offset: u64) -> Option<Zone> {
        assert!(offset < self.size, "no zone holds byte {offset}");
        let len = ZONE.max(self.size / 64);
        let start = offset - offset % len;
        Some(Zone {
            start,
            end: self.size.min(start + len),
            pointer: start,
            condition: if start == 0 {
                ZoneCondition::Conventional
            } else {
                ZoneCondition::Empty
            },
        })
    }

    fn counters(&self) -> Counters {
        Counters {
            used_bytes: self.pages.len() as u64 * self.page_cost,
            ..self.counters
        }
    }
}

/// A buffer whose pieces take their lengths from `cuts`, in rotation.
pub struct Split {
    pub bytes: Vec<u8>,
    pub taken: usize,
    cuts: Vec<usize>,
}

impl Split {
    pub fn new(bytes: Vec<u8>, cuts: &[usize]) -> Split {
        Split {
            bytes,
            taken: 0,
            cuts: cuts.to_vec(),
        }
    }
}

impl DataIn for Split {
    fn room(&self) -> usize {
        self.bytes.len() - self.taken
    }

    fn next_mut(&mut self, max: usize) -> &mut [u8] {
        assert!(max > 0, "an empty piece would look like the end");
        self.cuts.rotate_left(1);
        let start = self.taken;
        self.taken += max.min(self.room()).min(self.cuts[0]);
        &mut self.bytes[start..self.taken]
    }
}

impl DataOut for Split {
    fn remaining(&self) -> usize {
        self.room()
    }

    fn next(&mut self, max: usize) -> &[u8] {
        self.next_mut(max)
    }
}

/// A sense as `KK/AA/QQ`.
pub type Outcome<T> = Result<T, String>;

pub fn fails<T>(sense: Sense) -> Outcome<T> {
    Err(sense.to_string())
}

pub fn identity(serial: &str) -> Identity {
    Identity {
        vendor: "VENDOR".into(),
        product: "Disk".into(),
        revision: "1".into(),
        serial: serial.into(),
    }
}

/// A disk of 512-byte blocks with every feature.
pub fn full(size: u64) -> Config {
    Config {
        thin: true,
        atomic: true,
        allow_erase: true,
        write_cache: true,
        behind_lio: true,
        ..Config::new(size, BLOCK as u32, identity("serial-1"))
    }
}

/// The bits of a number choose a model. 0 is the default one.
pub fn model_from(bits: u16) -> Model {
    let (mut model, bit) = (Model::default(), |index: u16| bits >> index & 1 != 0);
    let zoned = DeviceType::Zoned { max_open: None };
    model.device_type =
        [DeviceType::Disk, DeviceType::Disk, DeviceType::Cdrom, zoned][usize::from(bits & 3)];
    (model.removable, model.smart, model.unlimited_transfer) = (bit(2), bit(3), bit(4));
    (model.unmap, model.write_same_16, model.write_same_10) = (!bit(5), !bit(6), !bit(7));
    model.zone_capacity_and_size_blocks = bit(10).then_some((96, 128));
    model.max_unmap_blocks = bit(8).then_some(10);
    model.max_write_same_blocks = bit(9).then_some(10);
    model
}

pub struct Rig {
    pub unit: Unit,
    pub store: Sparse,
    pub cuts: Vec<usize>,
}

impl Rig {
    /// 2048 blocks with every feature.
    pub fn new() -> Rig {
        Rig::with(full(1 << 20))
    }

    pub fn with(config: Config) -> Rig {
        Rig::with_model(config, Model::default())
    }

    pub fn with_model(config: Config, model: Model) -> Rig {
        let store = Sparse {
            size: config.size,
            max_pages: 4096,
            page_cost: PAGE,
            ..Sparse::default()
        };
        Rig {
            unit: Unit::with_model(config, model),
            store,
            cuts: vec![63, 449, 5000],
        }
    }

    pub fn run(&mut self, cdb: &[u8], bytes: Vec<u8>) -> (Result<Access, Sense>, Split) {
        let mut data = Split::new(bytes, &self.cuts);
        (self.unit.execute(cdb, &mut data, &mut self.store), data)
    }

    /// Runs a command that takes `data`, with rubbish after the CDB as in a ring.
    pub fn send(&mut self, cdb: &str, data: &[u8]) -> Outcome<()> {
        self.detailed(cdb, data)
            .map(drop)
            .map_err(|sense| sense.to_string())
    }

    pub fn detailed(&mut self, cdb: &str, data: &[u8]) -> Result<Access, Sense> {
        self.run(&padded(cdb), data.to_vec()).0
    }

    /// Runs a command with a roomy buffer, and returns the part that it filled.
    pub fn ask(&mut self, cdb: &str) -> Outcome<Vec<u8>> {
        let (result, data) = self.run(&padded(cdb), vec![STALE; 1 << 18]);
        result
            .map(|_| data.bytes[..data.taken].to_vec())
            .map_err(|sense| sense.to_string())
    }

    pub fn write(&mut self, lba: u64, data: &[u8]) {
        let blocks = data.len() / self.unit.config().block_size as usize;
        self.send(&format!("8a 00 {lba:016x} {blocks:08x} 00 00"), data)
            .unwrap();
    }

    pub fn read(&mut self, lba: u64, blocks: usize) -> Vec<u8> {
        self.ask(&format!("88 00 {lba:016x} {blocks:08x} 00 00"))
            .unwrap()
    }
}

fn padded(cdb: &str) -> Vec<u8> {
    let mut cdb = hex(cdb);
    assert_eq!(
        cdb.len(),
        scsi::cdb_len(&cdb),
        "a mistake in the test's CDB"
    );
    cdb.resize(32, 0xff);
    cdb
}

pub fn hex(text: &str) -> Vec<u8> {
    let digits: Vec<u8> = text
        .chars()
        .filter_map(|c| c.to_digit(16))
        .map(|d| d as u8)
        .collect();
    assert_eq!(digits.len() % 2, 0, "half a byte in {text}");
    digits
        .chunks(2)
        .map(|pair| pair[0] << 4 | pair[1])
        .collect()
}

/// One block of each byte.
pub fn blocks(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().flat_map(|&byte| [byte; BLOCK]).collect()
}

pub fn unmap_list(ranges: &[(u64, u64)]) -> (String, Vec<u8>) {
    let len = 16 * ranges.len();
    let mut list = hex(&format!("{:04x} {len:04x} 00000000", len + 6));
    for (lba, count) in ranges {
        list.extend(hex(&format!("{lba:016x} {count:08x} 00000000")));
    }
    (format!("42 00 00000000 00 {:04x} 00", list.len()), list)
}

/// An EXTENDED COPY with list identifier 7 and one target, of `(from, to, blocks)` segments.
pub fn copy_list(target: &Identity, segments: &[(u64, u64, u64)]) -> (String, Vec<u8>) {
    let mut list = hex(&format!(
        "07 00 0020 00000000 {:08x} 00000000",
        28 * segments.len()
    ));
    list.extend(
        [
            hex("e4 00 0000 01 03 00 10"),
            target.naa().into(),
            vec![0; 8],
        ]
        .concat(),
    );
    for (from, to, count) in segments {
        list.extend(hex(&format!(
            "02 00 0018 0000 0000 0000 {count:04x} {from:016x} {to:016x}"
        )));
    }
    (
        format!("83 00 0000000000000000 {:08x} 00 00", list.len()),
        list,
    )
}
