//! What the disk says of itself.

use scsi::{Config, Counters, Sense};

use crate::rig::*;

fn vpd(rig: &mut Rig, page: u8) -> Outcome<Vec<u8>> {
    rig.ask(&format!("12 01 {page:02x} 1000 00"))
}

#[test]
fn the_naa_identifier_never_changes_and_follows_the_serial() {
    // SHA-256 of "abc" starts ba7816bf8f01cfea414140de5d.
    assert_eq!(
        identity("abc").naa()[..],
        hex("6 001405 a 7816bf8f01cfea414140de5d")
    );
    assert_ne!(identity("disk-x").naa(), identity("disk-y").naa());
}

#[test]
fn inquiry_pads_cuts_and_cleans_the_names() {
    let mut rig = Rig::new();
    let mut names = identity(&"s".repeat(300));
    names.product = "A\nproduct with a long name".into();
    rig.unit.set_identity(names.clone());
    assert_eq!(
        &rig.ask("12 00 00 0024 00").unwrap()[8..],
        b"VENDOR  A?product with a1   "
    );
    assert_eq!(vpd(&mut rig, 0x80).unwrap().len(), 4 + 247);
    assert_eq!(
        vpd(&mut rig, 0x83).unwrap()[4..28],
        [hex("01 03 00 10"), names.naa().into(), hex("02 01 00 ff")].concat()
    );
    assert_eq!(
        rig.ask("12 00 80 00ff 00"),
        fails(Sense::INVALID_FIELD_IN_CDB)
    );
}

#[test]
fn the_listed_vpd_pages_are_the_ones_that_answer() {
    let mut rig = Rig::new();
    let listed = vpd(&mut rig, 0).unwrap().split_off(4);
    assert_eq!(listed, hex("00 80 83 86 8f b0 b1 b2"));
    for code in 0..=255 {
        let header =
            vpd(&mut rig, code).map(|page| (page[1], usize::from(page[3]) + 4 == page.len()));
        assert_eq!(header.ok(), listed.contains(&code).then_some((code, true)));
    }
}

#[test]
fn limits_and_provisioning_follow_the_configuration() {
    let mut rig = Rig::with(Config {
        physical_block_size: 4096,
        optimal_transfer_blocks: 128,
        ..full(1 << 20)
    });
    let limits =
        "00 b0 003c 00 ff 0008 00010000 00000080 00000000 ffffffff 00000400 00000008 80000000
        0000000000800000 00002000 00000000 00000001 00000000 00000000";
    assert_eq!(vpd(&mut rig, 0xb0), Ok(hex(limits)));
    assert_eq!(vpd(&mut rig, 0xb2), Ok(hex("00 b2 0004 0b e4 02 00")));
    assert_eq!(
        rig.ask("9e 10 0000000000000000 00000010 00 00"),
        Ok(hex("00000000000007ff 00000200 00 03 c0 00"))
    );
}

#[test]
fn a_plain_store_advertises_and_accepts_no_optional_feature() {
    let mut rig = Rig::with(Config::new(1 << 20, 512, identity("plain")));
    assert_eq!(vpd(&mut rig, 0xb2), Ok(hex("00 b2 0004 00000000")));
    assert_eq!(vpd(&mut rig, 0x8f), fails(Sense::INVALID_FIELD_IN_CDB));
    let limits = vpd(&mut rig, 0xb0).unwrap();
    assert_eq!(
        (limits[5], &limits[20..36], &limits[44..48]),
        (0, &[0; 16][..], &[0; 4][..])
    );
    assert_eq!(
        rig.send("41 08 00000000 00 0001 00", &blocks(&[0])),
        fails(Sense::INVALID_FIELD_IN_CDB)
    );
    assert_eq!(
        rig.ask("a3 0c 01 93 0000 00000006 00 00"),
        Ok(hex("00 03 0010 93 00"))
    );
}

#[test]
fn the_reported_commands_are_the_ones_accepted() {
    for config in [
        Config::new(1 << 20, 512, identity("plain")),
        Config {
            behind_lio: false,
            ..full(1 << 20)
        },
    ] {
        let mut rig = Rig::with(config);
        let report = rig.ask("a3 0c 00 00 0000 00010000 00 00").unwrap();
        for code in 0..=255 {
            let listed: Vec<&[u8]> = report[4..]
                .chunks(8)
                .filter(|entry| entry[0] == code)
                .collect();
            let mut cdb = [0; 32];
            cdb[0] = code;
            assert_eq!(
                rig.run(&cdb, vec![]).0 == Err(Sense::INVALID_OPCODE),
                listed.is_empty(),
                "{code:02x}"
            );
            for entry in listed {
                let one = rig
                    .ask(&format!(
                        "a3 0c 83 {code:02x} {:04x} 00010000 00 00",
                        entry[3]
                    ))
                    .unwrap();
                assert_eq!(one[..5], [0, 0x83, 0, entry[7], code]);
                assert_eq!(one.len(), 4 + usize::from(entry[7]) + 12);
            }
        }
    }
}

#[test]
fn asking_for_one_command_needs_the_option_that_fits_it() {
    let mut rig = Rig::new();
    assert_eq!(
        rig.ask("a3 0c 01 9e 0010 00000100 00 00"),
        fails(Sense::INVALID_FIELD_IN_CDB)
    );
    assert_eq!(
        rig.ask("a3 0c 02 28 0000 00000100 00 00"),
        fails(Sense::INVALID_FIELD_IN_CDB)
    );
    assert_eq!(
        rig.ask("a3 0c 02 9e 0011 00000100 00 00"),
        Ok(hex("00 01 0000"))
    );
    assert_eq!(
        rig.ask("a3 0c 01 c0 0000 00000100 00 00"),
        Ok(hex("00 01 0000"))
    );
}

#[test]
fn log_pages_show_the_stores_counters() {
    let mut rig = Rig::new();
    rig.write(0, &blocks(&[1]));
    rig.store.counters = Counters {
        reads: 1,
        writes: 2,
        bytes_read: 0x600,
        bytes_written: 0x800,
        read_errors: 5,
        write_errors: 6,
        available_bytes: 7 << 20,
        used_bytes: 0,
    };
    let mut page =
        |code: &str, first: u16| rig.ask(&format!("4d 00 {code} 00 00 {first:04x} 0028 00"));
    assert_eq!(page("40", 0), Ok(hex("80 00 0005 00 02 03 0c 19")));
    assert_eq!(
        page("42", 0),
        Ok(hex(
            "82 00 0024  0003 02 08 0000000000000000  0005 22 08 0000000000000800  0006 02 08 0000000000000006"
        ))
    );
    assert_eq!(
        page("43", 6),
        Ok(hex("83 00 000c  0006 02 08 0000000000000005"))
    );
    assert_eq!(
        page("4c", 0),
        Ok(hex(
            "8c 00 0018  0001 23 08 00000007 02000000  0002 23 08 00000001 01000000"
        ))
    );
    assert_eq!(
        page("59", 0).unwrap()[8..],
        [1_u64, 2, 4, 3].map(u64::to_be_bytes).concat()
    );
    assert_eq!(page("43", 7), fails(Sense::INVALID_FIELD_IN_CDB));
    assert_eq!(page("4d", 0), fails(Sense::INVALID_FIELD_IN_CDB));
}

#[test]
fn each_port_group_has_its_state_and_its_port() {
    let mut rig = Rig::new();
    let groups = [(1, 0x2, true), (0x102, 0x0, false)];
    let groups = groups.map(|(id, state, altered)| scsi::PortGroup::new(id, state, altered));
    rig.unit.set_port_groups(0x102, groups.to_vec());
    assert_eq!(
        rig.ask("a3 0a 00000000 00000100 00 00"),
        Ok(hex(
            "00000018 02 8f 0001 00 02 00 01 00000001  00 8f 0102 00 00 00 01 00000102"
        ))
    );
    let identification = rig.ask("12 01 83 0100 00").unwrap();
    assert!(identification.ends_with(&hex("01 14 0004 00000102  01 15 0004 00000102")));
}

#[test]
fn port_groups_and_defect_lists_have_the_standard_layout() {
    let mut rig = Rig::new();
    assert_eq!(
        rig.ask("a3 0a 00000000 00000100 00 00"),
        Ok(hex("00000008 00 01 0000 00000000"))
    );
    assert_eq!(
        rig.ask("a3 2a 00000000 00000100 00 00"),
        Ok(hex("0000000c 10000000 00 01 0000 00000000"))
    );
    assert_eq!(rig.ask("37 00 1b 00000000 0100 00"), Ok(hex("00 1b 0000")));
    assert_eq!(
        rig.ask("b7 0d 00000000 00000100 00 00"),
        Ok(hex("00 0d 0000 00000000"))
    );
}

#[test]
fn every_reply_is_cut_at_the_allocation_length() {
    let mut rig = Rig::new();
    for form in [
        "03 00 0000 # 00",
        "12 00 00 00# 00",
        "12 01 83 00# 00",
        "1a 00 3f 00 # 00",
        "5a 00 3f 00 000000 00# 00",
        "37 00 00 00000000 00# 00",
        "b7 00 00000000 000000# 00 00",
        "4d 00 59 00 00 0000 00# 00",
        "84 03 00 00000000000000 000000# 00 00",
        "9e 10 0000000000000000 000000# 00 00",
        "9e 12 0000000000000000 000000# 00 00",
        "a3 0a 00000000 000000# 00 00",
        "a3 0c 00 00 0000 000000# 00 00",
    ] {
        let whole = rig.ask(&form.replace('#', "ff")).unwrap();
        for len in [0, 1, 3, 13] {
            let cut = rig.ask(&form.replace('#', &format!("{len:02x}"))).unwrap();
            assert_eq!(cut, whole[..len.min(whole.len())], "{form}");
        }
    }
}
