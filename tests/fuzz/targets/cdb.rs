//! Sequences of CDBs with their parameter lists, on a store that panics at a range past its end.
#![no_main]

#[allow(dead_code)]
#[path = "../../../scsi/tests/unit/rig.rs"]
mod rig;

use arbitrary::Arbitrary;
use rig::{PAGE, Rig, copy_list, hex, identity, model_from, unmap_list};
use scsi::{Attention, Config, Kind, MAX_SIZE, Sense, Settings, StoreError};

const EXTENDED_COPY: u8 = 0x83;

#[derive(Debug, Arbitrary)]
struct Disk {
    size: u8,
    block_shift: u8,
    physical_shift: u8,
    max_transfer_blocks: Option<u8>,
    optimal_transfer_blocks: u8,
    switches: [bool; 7],
    model: u16,
    cuts: [u16; 2],
}

/// Places and bytes to put there. Among zeros, addresses and lengths often make sense.
type Changes = Vec<(u8, u8)>;

/// A buffer of zeros, but for its changes.
#[derive(Debug, Arbitrary)]
struct Data {
    /// None for the length that the CDB implies.
    len: Option<u16>,
    changes: Changes,
}

/// Parameter lists that the fuzzer would not guess, such as one with the disk's own identifier.
#[derive(Debug, Arbitrary)]
enum List {
    Unmap(Vec<(u16, u16)>),
    Copy(Vec<(u8, u8, u8)>),
    ModePages { save: bool },
    Overwrite,
    Format,
}

#[derive(Debug, Arbitrary)]
enum Step {
    Raw(Vec<u8>, Data),
    /// A known command with no reserved bit set.
    Known(u8, Option<[u8; 16]>, Changes, Data),
    /// A valid command and list, with some bytes replaced.
    Damaged(List, Changes),
    Grow(u16),
    Raise(u8),
    NotReady(bool),
    BreakStore(bool),
    Restore(u32),
    Reset,
}

fn pick<T: Copy>(choices: &[T], index: u8) -> T {
    choices[usize::from(index) % choices.len()]
}

impl Disk {
    fn rig(&self) -> Rig {
        let size = pick(&[1 << 20, 1 << 16, 700, 0, 3 << 40, MAX_SIZE], self.size);
        let block_size = 512 << (self.block_shift % 4);
        let mut config = Config::new(size, block_size, identity("serial-1"));
        config.physical_block_size <<= self.physical_shift % 9;
        config.optimal_transfer_blocks = self.optimal_transfer_blocks.into();
        if let Some(blocks) = self.max_transfer_blocks {
            config.max_transfer_blocks = u32::from(blocks) + 1;
        }
        [
            config.read_only,
            config.rotational,
            config.allow_erase,
            config.write_cache,
            config.thin,
            config.atomic,
            config.behind_lio,
        ] = self.switches;
        let mut rig = Rig::with_model(config, model_from(self.model));
        rig.cuts = self.cuts.map(|cut| usize::from(cut) + 1).into();
        rig.store.max_pages = 16;
        rig.store.pages.insert(0, vec![0x5a; PAGE as usize]);
        rig
    }
}

fn changed(mut bytes: Vec<u8>, changes: Changes) -> Vec<u8> {
    let len = bytes.len();
    for (at, byte) in changes.into_iter().filter(|_| len > 0) {
        bytes[usize::from(at) % len] = byte;
    }
    bytes
}

impl Data {
    fn send(self, rig: &mut Rig, cdb: &[u8]) {
        let implied = scsi::access(cdb).blocks.min(64) * u64::from(rig.unit.config().block_size);
        let len = self.len.map_or(implied as usize, usize::from);
        execute(rig, cdb, changed(vec![0; len], self.changes));
    }
}

impl List {
    fn command(self, rig: &mut Rig) -> (String, Vec<u8>) {
        match self {
            List::Unmap(ranges) => {
                let wide = ranges.iter().map(|&(lba, len)| (lba.into(), len.into()));
                unmap_list(&wide.take(2000).collect::<Vec<_>>())
            }
            List::Copy(segments) => {
                let wide = segments
                    .iter()
                    .map(|&(from, to, len)| (from.into(), to.into(), len.into()));
                copy_list(&identity("serial-1"), &wide.collect::<Vec<_>>())
            }
            List::ModePages { save } => {
                let pages = rig.ask("5a 10 3f ff 000000 00ff 00").unwrap_or_default();
                let cdb = format!("55 1{} 0000000000 {:04x} 00", u8::from(save), pages.len());
                (cdb, pages)
            }
            List::Overwrite => ("48 01 0000000000 0007 00".into(), hex("01 00 0003 010203")),
            List::Format => ("04 10 00 0000 00".into(), vec![0; 4]),
        }
    }
}

fn contents(rig: &Rig) -> Vec<(u64, Vec<u8>)> {
    let pages = rig.store.pages.clone().into_iter();
    pages
        .filter(|(_, page)| page[..] != [0; PAGE as usize])
        .collect()
}

/// Only a write that succeeds may change the data, and no refused command the settings.
fn execute(rig: &mut Rig, cdb: &[u8], buffer: Vec<u8>) {
    let (data, settings) = (contents(rig), rig.unit.settings());
    let may_write = matches!(scsi::access(cdb).kind, Kind::Write | Kind::Discard);
    let (result, _) = rig.run(cdb, buffer);
    if let Err(sense) = result {
        rig.unit.encode_sense(sense, &mut [0; 96]);
        assert_eq!(rig.unit.settings(), settings, "{cdb:02x?}");
    }
    // A copy that runs out of space keeps the segments that it has finished.
    let stopped = cdb.first() == Some(&EXTENDED_COPY) && result == Err(StoreError::NoSpace.into());
    if !may_write || (result.is_err() && !stopped) || rig.unit.config().read_only {
        assert!(contents(rig) == data, "{cdb:02x?} ended {result:?}");
    }
}

fn take(rig: &mut Rig, step: Step) {
    match step {
        Step::Raw(cdb, data) => data.send(rig, &cdb),
        Step::Known(row, fields, changes, data) => {
            let mut cdb = changed(fields.unwrap_or_default().into(), changes);
            let opcode = &scsi::opcodes()[usize::from(row) % scsi::opcodes().len()];
            for (byte, allowed) in cdb.iter_mut().zip(opcode.usage()) {
                *byte &= allowed;
            }
            cdb[0] = opcode.code();
            cdb[1] |= opcode.service_action().unwrap_or(0);
            data.send(rig, &cdb);
        }
        Step::Damaged(list, damage) => {
            let (cdb, list) = list.command(rig);
            let cdb = hex(&cdb);
            let mut bytes = changed([&cdb[..], &list].concat(), damage);
            let list = bytes.split_off(cdb.len());
            execute(rig, &bytes, list);
        }
        Step::Grow(bytes) => {
            rig.store.size = MAX_SIZE.min(rig.store.size + u64::from(bytes));
            rig.unit.resize(rig.store.size);
        }
        Step::Raise(which) => {
            use Attention::*;
            let all = [PowerOn, Reset, MediumChanged, ModeParametersChanged];
            rig.unit.raise(pick(&all, which));
        }
        Step::NotReady(on) => rig.unit.set_not_ready(on.then_some(Sense::OFFLINE)),
        Step::BreakStore(on) => rig.store.broken = on,
        Step::Restore(bits) => rig.unit.restore(Settings::from_bits(bits)),
        Step::Reset => rig.unit.reset(),
    }
}

libfuzzer_sys::fuzz_target!(|input: (Disk, Vec<Step>)| {
    let mut rig = input.0.rig();
    for step in input.1.into_iter().take(16) {
        take(&mut rig, step);
    }
});
