//! Seeded random commands: none panics, and valid ones match a plain array of bytes.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use scsi::{Action, Config, Kind, MAX_SIZE, Sense, Settings, Unit};

use crate::rig::*;

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(0x5c51),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

fn cuts() -> impl Strategy<Value = Vec<usize>> {
    vec(
        prop_oneof![1..700_usize, Just(4096), Just(usize::MAX)],
        1..4,
    )
}

/// Mostly zeros and small numbers, so that addresses and lengths often make sense.
fn likely_byte() -> impl Strategy<Value = u8> {
    prop_oneof![12 => Just(0), 2 => 0..4_u8, 1 => any::<u8>(), 1 => Just(0xff)]
}

fn any_config() -> impl Strategy<Value = Config> {
    let size = select(vec![0, 700, 1 << 16, 1 << 20, MAX_SIZE]);
    (size, select(vec![512, 4096]), any::<[bool; 4]>(), 0..8).prop_map(
        |(size, block_size, flags, read_only)| {
            let [thin, atomic, allow_erase, write_cache] = flags;
            let plain = Config::new(size, block_size, identity("serial-1"));
            Config {
                thin,
                atomic,
                allow_erase,
                write_cache,
                read_only: read_only == 0,
                ..plain
            }
        },
    )
}

/// A CDB and a buffer: noise, a command with random fields, or a valid parameter list with damage.
fn any_command() -> impl Strategy<Value = (Vec<u8>, Vec<u8>)> {
    let buffer = || {
        (
            prop_oneof![0..2000_usize, select(vec![0, 512, 1024, 4096, 8192])],
            vec(likely_byte(), 1..24),
        )
            .prop_map(|(len, bytes)| bytes.into_iter().cycle().take(len).collect::<Vec<u8>>())
    };
    let fields =
        (any::<Index>(), any::<u8>(), vec(likely_byte(), 32)).prop_map(|(row, flags, mut cdb)| {
            let opcode = row.get(scsi::opcodes());
            cdb[1] = flags;
            cdb.iter_mut()
                .zip(opcode.usage())
                .for_each(|(byte, allowed)| *byte &= allowed);
            cdb[0] = opcode.code();
            cdb[1] |= opcode.service_action().unwrap_or(0);
            cdb
        });
    let pages = Rig::new().ask("5a 10 3f ff 000000 00ff 00").unwrap();
    let lists = vec![
        unmap_list(&[(0, 9), (20, 3)]),
        copy_list(&identity("serial-1"), &[(0, 3, 9), (8, 0, 2)]),
        (format!("55 10 0000000000 {:04x} 00", pages.len()), pages),
        ("48 01 0000000000 0007 00".into(), hex("82 00 0003 010203")),
        ("04 30 00 0000 00".into(), vec![0; 8]),
    ];
    let damage = vec(
        (any::<Index>(), prop_oneof![likely_byte(), any::<u8>()]),
        0..3,
    );
    let damaged = (select(lists), damage).prop_map(|((cdb, list), damage)| {
        let mut cdb = hex(&cdb);
        let len = cdb.len();
        cdb.extend(list);
        damage
            .into_iter()
            .for_each(|(at, byte)| *at.get_mut(&mut cdb) = byte);
        let list = cdb.split_off(len);
        (cdb, list)
    });
    prop_oneof![1 => (vec(any::<u8>(), 0..33), buffer()), 6 => (fields, buffer()), 3 => damaged]
}

fn contents(rig: &Rig) -> Vec<(u64, Vec<u8>)> {
    let holding = rig
        .store
        .pages
        .iter()
        .filter(|(_, page)| page[..] != [0; PAGE as usize]);
    holding
        .map(|(&number, page)| (number, page.clone()))
        .collect()
}

fn seeded_rig(config: Config) -> Rig {
    let mut rig = Rig::with(config);
    rig.store.max_pages = 16;
    rig.store.pages.insert(0, vec![0x5a; PAGE as usize]);
    rig
}

const MODEL_BLOCKS: u64 = 96;

/// Runs the command numbered `which` on both the disk and the model.
fn step(
    rig: &mut Rig,
    model: &mut [u8],
    (which, lba, other, count, seed): (u8, u64, u64, u64, u8),
) {
    let size = rig.unit.config().block_size as usize;
    let count = count.min(MODEL_BLOCKS - lba.max(other));
    let len = count as usize * size;
    let (here, there) = (
        lba as usize * size..lba as usize * size + len,
        other as usize * size,
    );
    let new: Vec<u8> = (0..len)
        .map(|at| seed.wrapping_mul((at % 251) as u8 | 1))
        .collect();
    let guess = model[there..there + len].to_vec();
    let difference = guess
        .iter()
        .zip(&model[here.clone()])
        .position(|(a, b)| a != b);
    let compared = difference.map_or(Ok(()), |at| {
        Err(Sense::MISCOMPARE.with_information(at as u64))
    });
    let long = |start: &str| format!("{start} {lba:016x} {count:08x} 00 00");
    let mut run = |cdb: &str, data: &[u8]| rig.detailed(cdb, data).map(drop);

    match which {
        0..=5 => {
            let cdb = match which {
                0 => format!("0a {lba:06x} {count:02x} 00"),
                1 => format!("2a 08 {lba:08x} 00 {count:04x} 00"),
                2 => format!("ae 02 {lba:08x} {count:08x} 00 00"),
                _ => long(["8a 00", "8e 00", "9c 00"][usize::from(which - 3)]),
            };
            run(&cdb, &new).unwrap();
            model[here].copy_from_slice(&new);
        }
        6 => {
            run(&long("8b 00"), &new).unwrap();
            model[here]
                .iter_mut()
                .zip(new)
                .for_each(|(old, new)| *old |= new);
        }
        7 => assert_eq!(run(&long("8f 02"), &guess), compared),
        8 => {
            assert_eq!(run(&long("89 00"), &[&guess[..], &new].concat()), compared);
            if compared.is_ok() {
                model[here].copy_from_slice(&new);
            }
        }
        9 => {
            run(
                &long(if other % 2 == 0 { "93 00" } else { "93 08" }),
                &new[..size],
            )
            .unwrap();
            model[here].copy_from_slice(&new[..size].repeat(count as usize));
        }
        10 => {
            let (cdb, list) = unmap_list(&[(lba, count), (other, 1)]);
            run(&cdb, &list).unwrap();
            model[here].fill(0);
            model[there..there + size].fill(0);
        }
        11 => {
            run(&long("93 09"), &[]).unwrap();
            model[here].fill(0);
        }
        12 => {
            let (cdb, list) = copy_list(&identity("serial-1"), &[(other, lba, count)]);
            run(&cdb, &list).unwrap();
            model[here].copy_from_slice(&guess);
        }
        13 if seed < 32 => {
            run(
                if seed < 16 {
                    "04 00 00 0000 00"
                } else {
                    "48 02 0000000000 0000 00"
                },
                &[],
            )
            .unwrap();
            model.fill(0);
        }
        14 => {
            let status = rig
                .ask(&format!("9e 12 {lba:016x} 00001000 00 00"))
                .unwrap();
            let mut at = lba as usize;
            for descriptor in status[8..].chunks(16) {
                assert_eq!(descriptor[..8], (at as u64).to_be_bytes());
                let end = at + usize::from(descriptor[11]);
                assert!(
                    descriptor[12] == 0
                        || model[at * size..end * size].iter().all(|&byte| byte == 0)
                );
                at = end;
            }
            assert_eq!(at as u64, MODEL_BLOCKS);
        }
        _ => assert!(rig.read(lba, count as usize) == model[here]),
    }
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn no_command_panics_and_a_refused_one_changes_nothing(
        config in any_config(), model in prop_oneof![Just(0), any::<u16>()], cuts in cuts(), commands in vec(any_command(), 1..12),
    ) {
        let unit = Unit::with_model(config.clone(), model_from(model));
        let mut rig = Rig { unit, cuts, ..seeded_rig(config) };
        for (cdb, buffer) in commands {
            let before = (contents(&rig), rig.unit.settings());
            let may_write = matches!(scsi::access(&cdb).kind, Kind::Write | Kind::Discard);
            let (result, _) = rig.run(&cdb, buffer);
            if let Err(sense) = result {
                rig.unit.encode_sense(sense, &mut [0; 96]);
                prop_assert_eq!(rig.unit.settings(), before.1);
            }
            if !may_write || result.is_err() || rig.unit.config().read_only {
                prop_assert!(contents(&rig) == before.0, "{:02x?} ended {:?}", cdb, result);
            }
        }
    }

    #[test]
    fn a_plan_refuses_what_a_run_would_and_covers_all_that_it_changes(
        config in any_config(), cuts in cuts(), commands in vec(any_command(), 1..12),
    ) {
        let mut rig = Rig { cuts, ..seeded_rig(config) };
        for (cdb, buffer) in commands {
            let before = rig.store.clone();
            let plan = rig.unit.plan(&cdb, &mut Split::new(buffer.clone(), &rig.cuts));
            let (result, _) = rig.run(&cdb, buffer);
            let plan = match plan {
                Ok(plan) => plan,
                Err(sense) => {
                    prop_assert_eq!(result, Err(sense));
                    continue;
                }
            };
            const ILLEGAL_REQUEST: u8 = 5;
            prop_assert!(plan.action == Action::Other || !result.is_err_and(|sense| sense.key() == ILLEGAL_REQUEST));
            let byte = |store: &Sparse, at: u64| store.pages.get(&(at / PAGE)).map_or(0, |page| page[(at % PAGE) as usize]);
            let changed = before.pages.keys().chain(rig.store.pages.keys()).filter(|page| before.pages.get(page) != rig.store.pages.get(page));
            for at in changed.flat_map(|page| (page * PAGE..(page + 1) * PAGE).step_by(BLOCK)) {
                prop_assert!(byte(&before, at) == byte(&rig.store, at) || plan.ranges.iter().any(|range| range.contains(&at)));
            }
        }
    }

    /// LIO lets a fenced initiator send any command that carries no data.
    #[test]
    fn without_data_nothing_changes_a_disk_that_forbids_erasing(commands in vec(any_command(), 1..12)) {
        let mut rig = seeded_rig(Config { allow_erase: false, ..full(1 << 20) });
        let before = rig.store.pages.clone();
        for (cdb, _) in commands {
            let _ = rig.run(&cdb, vec![]);
            prop_assert!(rig.store.pages == before, "{:02x?}", cdb);
            prop_assert_eq!(rig.unit.settings(), Settings::default());
            prop_assert_eq!(rig.send("00 00000000 00", &[]), Ok(()));
        }
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn random_commands_match_a_plain_model(
        block_size in select(vec![512, 512, 512, 2048]),
        cuts in cuts(),
        steps in vec((0..17_u8, 0..MODEL_BLOCKS, 0..MODEL_BLOCKS, 1..40_u64, any::<u8>()), 1..60),
    ) {
        let size = MODEL_BLOCKS * u64::from(block_size);
        let config = Config { block_size, physical_block_size: block_size, ..full(size) };
        let mut rig = Rig { cuts, ..Rig::with(config) };
        let mut model = vec![0; size as usize];
        for arguments in steps {
            step(&mut rig, &mut model, arguments);
        }
        prop_assert!(rig.read(0, MODEL_BLOCKS as usize) == model);
    }
}
