//! REPORT SUPPORTED OPERATION CODES and REPORT TARGET PORT GROUPS.

use crate::Sense;
use crate::command::{Command, NDOB, UNMAP};
use crate::data::{counted, framed};
use crate::health::SELF_TEST_CODE;
use crate::model::Profile;
use crate::opcodes::{Op, Opcode, offered};

/// A command timeouts descriptor that gives no timeout.
const TIMEOUTS: [u8; 12] = [0, 10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

pub(crate) fn operation_codes(command: &Command, config: &Profile) -> Result<Vec<u8>, Sense> {
    const RCTD: u8 = 0x80;
    const NOT_SUPPORTED: u8 = 1;
    const SUPPORTED: u8 = 3;

    let with_timeouts = command.cdb[2] & RCTD;
    let timeouts: &[u8] = if with_timeouts != 0 { &TIMEOUTS } else { &[] };
    let rows = || offered(config).filter(|row| row.code() == command.cdb[3]);
    let has_actions = rows().next().map(|row| row.service_action().is_some());
    let action = command.field(4..6);
    let found = match (command.cdb[2] & 7, has_actions) {
        (0, _) => {
            let all: Vec<u8> = offered(config)
                .flat_map(|row| descriptor(row, timeouts))
                .collect();
            return Ok(counted(&all));
        }
        (1, Some(false) | None) => rows().next(),
        (2, Some(true) | None) | (3, _) => {
            rows().find(|row| u64::from(row.service_action().unwrap_or(0)) == action)
        }
        _ => return Err(Sense::bad_cdb(2)),
    };
    Ok(match found {
        Some(row) => [
            &framed([0, with_timeouts | SUPPORTED], &usage(row, config)),
            timeouts,
        ]
        .concat(),
        None => framed([0, NOT_SUPPORTED], &[]),
    })
}

fn descriptor(row: &Opcode, timeouts: &[u8]) -> Vec<u8> {
    let action = row.service_action();
    let flags = u8::from(!timeouts.is_empty()) << 1 | u8::from(action.is_some());
    let fields = [
        row.code(),
        0,
        0,
        action.unwrap_or(0),
        0,
        flags,
        0,
        row.usage().len() as u8,
    ];
    [&fields, timeouts].concat()
}

/// The row's usage data, less the bits that this disk refuses.
fn usage(row: &Opcode, config: &Profile) -> Vec<u8> {
    let mut usage = row.usage().to_vec();
    if row.op == Op::WriteSame && !config.allow_erase {
        usage[1] &= !NDOB;
    }
    if row.op == Op::WriteSame && !config.write_same_unmaps(usage.len()) {
        usage[1] &= !UNMAP;
    }
    if row.op == Op::SendDiagnostic && !config.model.smart {
        usage[1] &= !SELF_TEST_CODE;
    }
    usage
}
