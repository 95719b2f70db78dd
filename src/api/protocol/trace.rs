//! The commands of a trace, and their packing in frames.

use byteorder::{ByteOrder, NativeEndian};
use scsi::Kind;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Traced {
    /// Since the trace began.
    pub start_ns: u64,
    pub latency_ns: u64,
    pub lba: u64,
    pub blocks: u64,
    pub kind: Kind,
    pub good: bool,
}

const TRACED_LEN: usize = 34;
const KINDS: [Kind; 5] = [
    Kind::Read,
    Kind::Write,
    Kind::Discard,
    Kind::Flush,
    Kind::Other,
];

pub fn pack_trace(commands: &[Traced]) -> Vec<u8> {
    let mut bytes = vec![0; commands.len() * TRACED_LEN];
    for (command, packed) in commands.iter().zip(bytes.chunks_exact_mut(TRACED_LEN)) {
        NativeEndian::write_u64_into(
            &[
                command.start_ns,
                command.latency_ns,
                command.lba,
                command.blocks,
            ],
            &mut packed[..32],
        );
        packed[32..].copy_from_slice(&[command.kind as u8, command.good.into()]);
    }
    bytes
}

pub fn unpack_trace(bytes: &[u8]) -> impl Iterator<Item = Traced> {
    bytes.chunks_exact(TRACED_LEN).map(|packed| {
        let [start_ns, latency_ns, lba, blocks] =
            [0, 8, 16, 24].map(|at| NativeEndian::read_u64(&packed[at..]));
        let kind = KINDS
            .into_iter()
            .find(|&kind| kind as u8 == packed[32])
            .unwrap_or(Kind::Other);
        Traced {
            start_ns,
            latency_ns,
            lba,
            blocks,
            kind,
            good: packed[33] != 0,
        }
    })
}
