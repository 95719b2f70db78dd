//! A client's negotiation and requests, on a disk whose rules come and go.
#![no_main]

use arbitrary::Arbitrary;
use tcmu_mem_fuzz::api::{Cache, Options};
use tcmu_mem_fuzz::engine::testing::TestDisk;
use tcmu_mem_fuzz::transport::nbd::testing::*;

const SIZE: u64 = 64 << 10;

#[derive(Debug, Arbitrary)]
struct Input {
    read_only: bool,
    options: Vec<(u8, Vec<u8>)>,
    after_options: Vec<u8>,
    /// For when the negotiation fails.
    terms: [bool; 3],
    steps: Vec<Step>,
}

#[derive(Debug, Arbitrary)]
enum Step {
    Near {
        flags: u8,
        command: u8,
        offset: u16,
        len: u16,
    },
    Anywhere {
        flags: u16,
        command: u16,
        offset: u64,
        len: u32,
    },
    Bytes(Vec<u8>),
    AddRule(u8),
    ClearRules,
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let options = Options {
        cache: Some(Cache::Volatile),
        read_only: input.read_only,
        ..Options::default()
    };
    let test = TestDisk::with(SIZE, options);
    let sent = input
        .options
        .iter()
        .flat_map(|(number, data)| option((number % 12).into(), data));
    let sent: Vec<u8> = [0, 0, 0, 3]
        .into_iter()
        .chain(sent)
        .chain(input.after_options)
        .collect();
    let [structured, allocation, kernel] = input.terms;
    let terms = negotiate(&mut Script(&sent, Vec::new()), &test.disk.config())
        .ok()
        .flatten();
    let mut transmission = Transmission::new(terms.unwrap_or(Terms {
        structured,
        allocation,
        kernel,
        ..Terms::default()
    }));

    let mut stream = Vec::new();
    for step in input.steps.into_iter().take(64) {
        match step {
            Step::Near {
                flags,
                command: kind,
                offset,
                len,
            } => {
                let kind = u16::from(kind % 8);
                stream.extend(request(
                    (flags % 16).into(),
                    kind,
                    offset.into(),
                    len.into(),
                ));
                stream.extend(vec![
                    1;
                    if kind == command::WRITE {
                        len.into()
                    } else {
                        0
                    }
                ]);
            }
            Step::Anywhere {
                flags,
                command,
                offset,
                len,
            } => stream.extend(request(flags, command, offset, len)),
            Step::Bytes(bytes) => stream.extend(bytes),
            Step::AddRule(which) => drop(test.disk.add_fault(tcmu_mem_fuzz::rule(which))),
            Step::ClearRules => test.disk.clear_faults(None).unwrap(),
        }
        let (used, pause) = transmission.run_batch(&mut test.disk.enter(), &stream, 16);
        stream.drain(..used);
        assert!(transmission.replies().bytes().len() <= BATCH_BYTES + MAX_PAYLOAD as usize + 28);
        transmission.replies().clear(0);
        if pause == Pause::Close {
            break;
        }
    }
    assert!(!input.read_only || test.disk.state().used_bytes() == 0);
    assert!(!test.disk.freeze(None).unwrap().extent(SIZE, 1 << 40).mapped);
});
