//! LOG SENSE, from the store's counters.

use crate::command::Command;
use crate::data::{framed, set_be};
use crate::health::SELF_TEST_PAGE;
use crate::limits::THRESHOLD_SET_BYTES;
use crate::model::Profile;
use crate::{Counters, Sense, Unit};

use crate::defects::pending_page;
use crate::{Defects, Store};

/// A parameter's code, control byte and value.
pub(crate) type Parameter = (u16, u8, Vec<u8>);

/// Control bytes. The first two have TSD: they are not saved.
const COUNTER: u8 = 0x22;
pub(crate) const BINARY_LIST: u8 = 0x23;

const SAVED_COUNTER: u8 = 0x02;
const PENDING_DEFECTS: (u8, u8) = (0x15, 0x01);
const ALL_SUBPAGES: u8 = 0xff;
const SPF: u8 = 0x40;

pub(crate) fn log_sense(
    command: &Command,
    unit: &Unit,
    store: &impl Store,
) -> Result<Vec<u8>, Sense> {
    const CUMULATIVE: u8 = 1;

    let (code, subcode) = (command.cdb[2] & 0x3f, command.cdb[3]);
    let (mut counters, mut defects) = (store.counters(), store.defects());
    // Thresholds and defaults are all zero. A list has neither.
    if command.cdb[2] >> 6 != CUMULATIVE {
        counters = Counters {
            used_bytes: counters.used_bytes,
            available_bytes: counters.available_bytes,
            ..Counters::default()
        };
        (defects.corrected_reads, defects.corrected_writes) = (0, 0);
    }
    let page = |code, subcode| match (code, subcode) {
        PENDING_DEFECTS => unit.config.model.smart.then(|| pending_page(&defects)),
        (_, 0) => page(code, &unit.config, &counters, &defects).or_else(|| unit.health_page(code)),
        _ => None,
    };
    let codes = (0..0x40).filter(|&code| code == 0 || page(code, 0).is_some());
    let subpages = |code| {
        let all = [0, PENDING_DEFECTS.1, ALL_SUBPAGES].into_iter();
        all.filter(move |&subcode| subcode != PENDING_DEFECTS.1 || page(code, subcode).is_some())
            .flat_map(move |subcode| [code, subcode])
    };
    let is_known = code == 0 || page(code, 0).is_some();
    let body: Vec<u8> = match (code, subcode, page(code, subcode)) {
        (0, 0, _) => codes.collect(),
        (0, ALL_SUBPAGES, _) => codes.flat_map(subpages).collect(),
        (_, ALL_SUBPAGES, _) if is_known => subpages(code).collect(),
        (.., Some(mut parameters)) => {
            parameters.retain(|&(code, ..)| u64::from(code) >= command.field(5..7));
            if parameters.is_empty() {
                return Err(Sense::bad_cdb(5));
            }
            parameters.into_iter().flat_map(encode).collect()
        }
        _ if is_known => return Err(Sense::bad_cdb(3)),
        _ => return Err(Sense::bad_cdb(2)),
    };
    // LOG SENSE saves nothing. smartd does not know the self-test log with this bit set.
    let disable_save = u8::from(code != SELF_TEST_PAGE) << 7;
    Ok(framed(
        [
            disable_save | if subcode == 0 { code } else { SPF | code },
            subcode,
        ],
        &body,
    ))
}

fn encode((code, control, value): Parameter) -> Vec<u8> {
    [
        &code.to_be_bytes()[..],
        &[control, value.len() as u8],
        &value,
    ]
    .concat()
}

fn page(
    code: u8,
    config: &Profile,
    counters: &Counters,
    defects: &Defects,
) -> Option<Vec<Parameter>> {
    Some(match code {
        0x02 => error_counters(
            counters.bytes_written,
            defects.corrected_writes,
            counters.write_errors,
        ),
        0x03 => error_counters(
            counters.bytes_read,
            defects.corrected_reads,
            counters.read_errors,
        ),
        0x0c if config.thin => vec![
            resource(1, counters.available_bytes / THRESHOLD_SET_BYTES, false),
            resource(2, counters.used_bytes.div_ceil(THRESHOLD_SET_BYTES), true),
        ],
        0x19 => {
            let received = config.blocks_in(counters.bytes_written);
            let transmitted = config.blocks_in(counters.bytes_read);
            // No times are kept. The page must still have their fields, the idle time and the
            // length of the interval that they count, which is zero.
            let fields = [
                counters.reads,
                counters.writes,
                received,
                transmitted,
                0,
                0,
                0,
                0,
            ];
            vec![
                (1, COUNTER, fields.map(u64::to_be_bytes).concat()),
                (2, COUNTER, vec![0; 8]),
                (3, BINARY_LIST, vec![0; 8]),
            ]
        }
        _ => return None,
    })
}

fn error_counters(bytes: u64, corrected: u64, uncorrected: u64) -> Vec<Parameter> {
    vec![
        (3, SAVED_COUNTER, corrected.to_be_bytes().into()),
        (5, COUNTER, bytes.to_be_bytes().into()),
        (6, SAVED_COUNTER, uncorrected.to_be_bytes().into()),
    ]
}

fn resource(code: u16, threshold_sets: u64, dedicated: bool) -> Parameter {
    let mut value = vec![0; 8];
    set_be(&mut value[..4], threshold_sets);
    value[4] = if dedicated { 1 } else { 2 };
    (code, BINARY_LIST, value)
}
