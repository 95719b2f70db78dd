//! The commands that read and change blocks.

use scsi::{Access, Config, Kind, MAX_SIZE, Sense};

use crate::rig::*;

#[test]
fn every_length_of_read_and_write_addresses_the_same_block() {
    let forms = [
        ("0a", "08", "000105 01 00"),
        ("2a", "28", "00 00000105 00 0001 00"),
        ("aa", "a8", "00 00000105 00000001 00 00"),
        ("8a", "88", "00 0000000000000105 00000001 00 00"),
    ];
    let mut rig = Rig::new();
    for (byte, (write, read, rest)) in (1..).zip(forms) {
        rig.send(&format!("{write} {rest}"), &blocks(&[byte]))
            .unwrap();
        assert_eq!(rig.read(0x104, 3), blocks(&[0, byte, 0]));
        assert_eq!(rig.ask(&format!("{read} {rest}")), Ok(blocks(&[byte])));
    }
}

#[test]
fn a_count_of_zero_is_256_blocks_only_in_the_six_byte_form() {
    let mut rig = Rig::new();
    assert_eq!(rig.ask("08 000000 00 00").unwrap().len(), 256 * BLOCK);
    assert_eq!(rig.ask("28 00 00000000 00 0000 00"), Ok(vec![]));
    // Where the longer forms have FUA, this one has an address bit.
    assert_eq!(
        scsi::access(&hex("0a 080000 01 00")),
        Access {
            kind: Kind::Write,
            lba: 0x80000,
            blocks: 1,
            fua: false
        }
    );
}

#[test]
fn ranges_past_the_end_are_refused_without_wrapping() {
    let mut rig = Rig::new();
    for code in ["88", "8a", "8b", "8e", "8f", "89", "90", "91", "93", "9c"] {
        for lba in [2047, 1 << 55, u64::MAX] {
            let cdb = format!("{code} 00 {lba:016x} 00000002 00 00");
            assert_eq!(
                rig.send(&cdb, &blocks(&[1, 1])),
                fails(Sense::LBA_OUT_OF_RANGE),
                "{cdb}"
            );
        }
    }
    assert!(rig.store.pages.is_empty());
}

#[test]
fn the_largest_disk_keeps_its_last_block() {
    let mut rig = Rig::with(full(MAX_SIZE));
    rig.write((1 << 41) - 1, &blocks(&[9]));
    assert_eq!(rig.read((1 << 41) - 1, 1), blocks(&[9]));
    assert_eq!(
        rig.ask("25 00 00000000 0000 00 00"),
        Ok(hex("ffffffff 00000200"))
    );
    assert_eq!(
        rig.ask("9e 10 0000000000000000 0000000c 00 00"),
        Ok(hex("000001ffffffffff 00000200"))
    );
    rig.send("48 02 0000000000 0000 00", &[]).unwrap();
    assert!(rig.store.pages.is_empty());
}

#[test]
fn transfers_past_the_stated_maximum_are_refused() {
    let mut rig = Rig::with(Config {
        max_transfer_blocks: 8,
        ..full(1 << 20)
    });
    for code in ["88", "8a", "8b", "8e", "8f", "9c"] {
        let cdb = |count: u32| format!("{code} 00 0000000000000000 {count:08x} 00 00");
        assert_eq!(rig.send(&cdb(8), &blocks(&[0; 9])), Ok(()), "{code}");
        assert_eq!(
            rig.send(&cdb(9), &blocks(&[0; 9])),
            fails(Sense::INVALID_FIELD_IN_CDB),
            "{code}"
        );
    }
}

#[test]
fn a_small_buffer_gets_the_start_of_a_read() {
    let mut rig = Rig::new();
    rig.write(0, &blocks(&[1, 2]));
    let (result, data) = rig.run(&hex("28 00 00000000 00 0080 00"), vec![STALE; BLOCK]);
    assert!(result.is_ok());
    assert_eq!(data.bytes, blocks(&[1]));
}

#[test]
fn a_failed_read_leaves_no_stale_byte_in_what_it_took() {
    let mut rig = Rig::new();
    rig.store.broken = true;
    let (result, data) = rig.run(&hex("28 00 00000000 00 0001 00"), vec![STALE; BLOCK]);
    assert_eq!(result, Err(Sense::UNRECOVERED_READ_ERROR));
    assert!(data.taken > 0 && !data.bytes[..data.taken].contains(&STALE));
    assert_eq!(
        rig.send("2a 00 00000000 00 0001 00", &blocks(&[1])),
        fails(Sense::WRITE_ERROR)
    );
    assert_eq!(
        rig.send("2f 00 00000000 00 0001 00", &[]),
        fails(Sense::UNRECOVERED_READ_ERROR)
    );
    assert_eq!(
        rig.send("1d 04 00 0000 00", &[]),
        fails(Sense::SELF_TEST_FAILED)
    );
}

#[test]
fn a_write_without_enough_data_or_memory_changes_nothing() {
    let mut rig = Rig::new();
    rig.write(0, &blocks(&[1; 8]));
    rig.store.max_pages = 1;
    for (code, len) in [("8a", 16), ("8b", 16), ("8e", 16), ("9c", 16), ("93", 1)] {
        let cdb = format!("{code} 00 0000000000000000 00000010 00 00");
        let data = blocks(&vec![2; len]);
        assert_eq!(
            rig.send(&cdb, &data[1..]),
            fails(Sense::INVALID_FIELD_IN_CDB),
            "{code}"
        );
        assert_eq!(
            rig.send(&cdb, &data),
            fails(Sense::SPACE_ALLOCATION_FAILED),
            "{code}"
        );
        assert_eq!(rig.read(0, 8), blocks(&[1; 8]), "{code}");
    }
}

#[test]
fn only_fua_and_synchronize_cache_make_data_durable() {
    let mut rig = Rig::new();
    rig.write(0, &blocks(&[1]));
    assert_eq!((rig.store.flushes, rig.store.persisted.len()), (0, 0));
    rig.send("2a 18 00000002 00 0001 00", &blocks(&[1]))
        .unwrap();
    rig.ask("28 08 00000004 00 0002 00").unwrap();
    rig.send("35 00 00000000 00 0000 00", &[]).unwrap();
    assert_eq!(
        (rig.store.flushes, rig.store.persisted),
        (1, vec![(1024, 512), (2048, 1024)])
    );
}

#[test]
fn a_miscompare_names_the_first_byte_that_differs() {
    let mut rig = Rig::new();
    rig.write(4, &blocks(&[1, 1]));
    let mut wrong = blocks(&[1, 1]);
    wrong[700] = 0;
    let at = |offset| Err(Sense::MISCOMPARE.with_information(offset));
    assert_eq!(rig.detailed("2f 02 00000004 00 0002 00", &wrong), at(700));
    assert_eq!(
        rig.detailed("2f 06 00000004 00 0003 00", &blocks(&[1])),
        at(1024)
    );
    assert_eq!(rig.send("2f 06 00000004 00 0002 00", &blocks(&[1])), Ok(()));
    assert_eq!(
        rig.send("2f 04 00000004 00 0002 00", &[]),
        fails(Sense::INVALID_FIELD_IN_CDB)
    );

    let swap = "89 00 0000000000000004 000000 02 00 00";
    assert_eq!(
        rig.detailed(swap, &[wrong, blocks(&[2, 3])].concat()),
        at(700)
    );
    assert_eq!(
        rig.send(swap, &blocks(&[1, 1, 2, 3, 4])),
        fails(Sense::INVALID_FIELD_IN_CDB)
    );
    assert_eq!(rig.send(swap, &blocks(&[1, 1, 2, 3])), Ok(()));
    assert_eq!(rig.read(4, 2), blocks(&[2, 3]));
}

#[test]
fn a_long_orwrite_merges_across_its_atomic_steps() {
    let mut rig = Rig::with(full(8 << 20));
    rig.write(8191, &blocks(&[1, 2]));
    rig.send(
        "8b 00 0000000000000000 00002002 00 00",
        &vec![4; 8194 * BLOCK],
    )
    .unwrap();
    assert_eq!(rig.read(8190, 5), blocks(&[4, 5, 6, 4, 0]));
}

#[test]
fn one_bad_descriptor_unmaps_nothing() {
    let mut rig = Rig::new();
    rig.write(0, &blocks(&[1; 8]));
    let (cdb, list) = unmap_list(&[(0, 8), (2048, 1)]);
    assert_eq!(rig.send(&cdb, &list), fails(Sense::LBA_OUT_OF_RANGE));
    let (cdb, list) = unmap_list(&[(0, 8); 1025]);
    assert_eq!(
        rig.send(&cdb, &list),
        fails(Sense::INVALID_FIELD_IN_PARAMETER_LIST)
    );
    assert_eq!(
        rig.send("42 00 00000000 00 0007 00", &list),
        fails(Sense::PARAMETER_LIST_LENGTH_ERROR)
    );
    assert_eq!(rig.read(0, 8), blocks(&[1; 8]));
}

#[test]
fn an_unmap_that_frees_too_much_finishes_over_its_retries() {
    let mut rig = Rig::with(full(1 << 40));
    rig.store.page_cost = 20 << 30;
    for step in 0..5 {
        rig.write(step << 26, &blocks(&[1]));
    }
    let (cdb, list) = unmap_list(&[(0, 1 << 31)]);
    for left in [3, 1] {
        assert_eq!(rig.send(&cdb, &list), fails(Sense::COMMAND_ABORTED));
        assert_eq!(rig.store.pages.len(), left);
    }
    assert_eq!(rig.send(&cdb, &list), Ok(()));
    assert!(rig.store.pages.is_empty());
}

#[test]
fn write_same_runs_to_the_end_and_keeps_a_pattern_despite_unmap() {
    let mut rig = Rig::new();
    rig.send("41 08 000007fe 00 0000 00", &blocks(&[5]))
        .unwrap();
    assert_eq!(rig.read(2045, 3), blocks(&[0, 5, 5]));
    assert_eq!(
        rig.send("41 00 00000800 00 0000 00", &blocks(&[5])),
        fails(Sense::LBA_OUT_OF_RANGE)
    );
    rig.send("93 09 0000000000000000 00000000 00 00", &[])
        .unwrap();
    assert!(rig.store.pages.is_empty());

    let mut rig = Rig::with(full(1 << 40));
    let zero = |count: u32| format!("93 08 0000000000000000 {count:08x} 00 00");
    assert_eq!(rig.send(&zero(1 << 23), &blocks(&[0])), Ok(()));
    for count in [0, (1 << 23) + 1] {
        assert_eq!(
            rig.send(&zero(count), &blocks(&[0])),
            fails(Sense::INVALID_FIELD_IN_CDB)
        );
    }
}

#[test]
fn lba_status_starts_at_the_block_asked_for_and_covers_the_rest() {
    let mut rig = Rig::new();
    rig.write(8, &blocks(&[1]));
    let expected = "00000034 00000000
        0000000000000003 00000005 01000000  0000000000000008 00000008 00000000  0000000000000010 000007f0 01000000";
    assert_eq!(
        rig.ask("9e 12 0000000000000003 00001000 00 00"),
        Ok(hex(expected))
    );
    assert_eq!(
        rig.ask("9e 12 0000000000000800 00001000 00 00"),
        fails(Sense::LBA_OUT_OF_RANGE)
    );
}

#[test]
fn erasing_needs_permission() {
    let erasers = [
        ("04 00 00 0000 00", Sense::INVALID_OPCODE),
        ("48 02 0000000000 0000 00", Sense::INVALID_OPCODE),
        (
            "93 01 0000000000000000 00000008 00 00",
            Sense::INVALID_FIELD_IN_CDB,
        ),
    ];
    for (cdb, refusal) in erasers {
        for allow_erase in [false, true] {
            let mut rig = Rig::with(Config {
                allow_erase,
                ..full(1 << 20)
            });
            rig.write(0, &blocks(&[1]));
            assert_eq!(
                rig.send(cdb, &[]),
                if allow_erase { Ok(()) } else { fails(refusal) }
            );
            assert_eq!(rig.store.pages.is_empty(), allow_erase);
        }
    }
}

#[test]
fn an_overwrite_leaves_its_last_pass_aligned_to_each_block() {
    let mut rig = Rig::new();
    rig.send("48 01 0000000000 0007 00", &hex("82 00 0003 010203"))
        .unwrap();
    assert_eq!(
        rig.read(2046, 2)[BLOCK - 3..BLOCK + 3],
        hex("fc fe fd  fe fd fc")
    );
    for list in [
        "00 00 0003 010203",
        "01 00 0000 010203",
        "01 00 0004 010203",
    ] {
        assert_eq!(
            rig.send("48 01 0000000000 0007 00", &hex(list)),
            fails(Sense::INVALID_FIELD_IN_PARAMETER_LIST)
        );
    }
}

#[test]
fn format_unit_refuses_protection_patterns_and_defect_lists() {
    let mut rig = Rig::new();
    assert_eq!(
        rig.send("04 80 00 0000 00", &[]),
        fails(Sense::INVALID_FIELD_IN_CDB)
    );
    for header in ["01 00 0000", "00 88 0000", "00 20 0000", "00 00 0008"] {
        assert_eq!(
            rig.send("04 10 00 0000 00", &hex(header)),
            fails(Sense::INVALID_FIELD_IN_PARAMETER_LIST)
        );
    }
    assert_eq!(rig.send("04 18 00 0000 00", &hex("00 a2 0000")), Ok(()));
}
