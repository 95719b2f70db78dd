//! MODE SENSE and MODE SELECT.

use scsi::{Config, Sense, Settings};

use crate::rig::*;

const CONTROL: &str = "8a 0a 02 10 00 40 0000 ffff 0000";

/// Reads a page, flips `bits` in one byte of it, and sends it back.
fn flip(rig: &mut Rig, page: u8, byte: usize, bits: u8) -> Outcome<()> {
    let mut list = rig.ask(&format!("5a 10 {page:02x} 00 000000 00ff 00"))?;
    list[8 + 16 + byte] ^= bits;
    rig.send(&format!("55 10 0000000000 {:04x} 00", list.len()), &list)
}

#[test]
fn headers_and_block_descriptors_have_the_standard_layout() {
    let mut rig = Rig::new();
    for (cdb, start) in [
        ("1a 08 0a 00 ff 00", "0f 00 10 00"),
        ("1a 00 0a 00 ff 00", "17 00 10 08  00000800 00 000200"),
        (
            "5a 10 0a 00 000000 00ff 00",
            "0022 00 10 01 00 0010  0000000000000800 00000000 00000200",
        ),
    ] {
        assert_eq!(rig.ask(cdb), Ok(hex(&format!("{start} {CONTROL}"))));
    }
    assert_eq!(rig.ask("1a 08 3f 00 04 00"), Ok(hex("3b 00 10 00")));
    assert_eq!(
        rig.ask("1a 08 4a 00 ff 00").unwrap()[4..],
        hex("8a 0a 04 00 08 00 0000 0000 0000")
    );
    for missing in ["19 00", "0a 01", "3f 02"] {
        assert_eq!(
            rig.ask(&format!("1a 08 {missing} ff 00")),
            fails(Sense::INVALID_FIELD_IN_CDB)
        );
    }
}

#[test]
fn exactly_the_bits_marked_changeable_can_change() {
    for write_cache in [false, true] {
        for page in [0x01, 0x08, 0x0a, 0x1c] {
            let mut rig = Rig::with(Config {
                write_cache,
                ..full(1 << 20)
            });
            let mask = rig
                .ask(&format!("1a 08 {:02x} 00 ff 00", 0x40 | page))
                .unwrap()
                .split_off(4);
            for (byte, bit) in
                (2..mask.len()).flat_map(|byte| (0..8).map(move |bit| (byte, 1 << bit)))
            {
                let before = rig.unit.settings();
                let changeable = mask[byte] & bit != 0;
                assert_eq!(flip(&mut rig, page, byte, bit).is_ok(), changeable);
                assert_eq!(rig.unit.settings() != before, changeable);
            }
        }
    }
}

#[test]
fn all_pages_can_be_sent_back_but_one_bad_page_spoils_the_list() {
    let mut rig = Rig::new();
    let all = rig.ask("1a 00 3f ff ff 00").unwrap();
    assert_eq!(
        rig.send(&format!("15 10 0000 {:02x} 00", all.len()), &all),
        Ok(())
    );

    let list = hex("00000000  0a 0a 02 10 08 40 0000 ffff 0000  19 02 0000");
    assert_eq!(
        rig.send("15 10 0000 14 00", &list),
        fails(Sense::INVALID_FIELD_IN_PARAMETER_LIST)
    );
    assert_eq!(
        rig.send("15 10 0000 0f 00", &list),
        fails(Sense::PARAMETER_LIST_LENGTH_ERROR)
    );
    assert_eq!(
        rig.send("15 00 0000 10 00", &list),
        fails(Sense::INVALID_FIELD_IN_CDB)
    );
    let new_block_size = hex("00000008 00000000 00001000");
    assert_eq!(
        rig.send("15 10 0000 0c 00", &new_block_size),
        fails(Sense::INVALID_FIELD_IN_PARAMETER_LIST)
    );
    assert_eq!(rig.unit.settings(), Settings::default());
}

#[test]
fn software_write_protect_outlives_a_restart_and_ends_at_a_reset() {
    let write = |rig: &mut Rig| rig.send("0a 000000 01 00", &blocks(&[1]));
    let mut first = Rig::new();
    flip(&mut first, 0x0a, 4, 0x08).unwrap();
    assert_eq!(first.store.flushes, 1);

    let mut rig = Rig::new();
    rig.unit
        .restore(Settings::from_bits(first.unit.settings().to_bits()));
    assert_eq!(write(&mut rig), fails(Sense::SOFTWARE_WRITE_PROTECTED));
    assert_eq!(
        rig.ask("1a 08 8a 00 ff 00"),
        Ok(hex(&format!("0f 00 90 00 {CONTROL}")))
    );
    rig.unit.reset();
    assert_eq!(write(&mut rig), Ok(()));
}

#[test]
fn a_reset_returns_to_the_saved_values() {
    let protected = hex("00000000  0a 0a 02 10 08 40 0000 ffff 0000");
    let mut rig = Rig::new();
    rig.send("15 11 0000 10 00", &protected).unwrap();
    flip(&mut rig, 0x0a, 4, 0x08).unwrap();
    assert!(!rig.unit.settings().write_protect());
    assert_eq!(rig.ask("1a 08 ca 00 ff 00").unwrap()[5..], protected[5..]);

    rig.unit
        .restore(Settings::from_bits(rig.unit.settings().to_bits()));
    rig.unit.reset();
    assert!(rig.unit.settings().write_protect());
}

#[test]
fn with_the_cache_off_every_write_is_durable() {
    let mut rig = Rig::new();
    flip(&mut rig, 0x08, 2, 0x04).unwrap();
    rig.write(1, &blocks(&[1]));
    assert_eq!(
        (rig.store.flushes, rig.store.persisted),
        (1, vec![(512, 512)])
    );
}

#[test]
fn d_sense_chooses_the_format_of_sense_data() {
    fn encoded(rig: &Rig, sense: Sense) -> Vec<u8> {
        let mut out = [STALE; 96];
        let len = rig.unit.encode_sense(sense, &mut out);
        assert!(!out.contains(&STALE));
        out[..len].to_vec()
    }
    let mut rig = Rig::new();
    let near = Sense::UNRECOVERED_READ_ERROR.with_information(0x1234);
    let far = near.with_information(1 << 32);
    let pointed = rig.detailed("28 00 00000000 00 0000 04", &[]).unwrap_err();
    assert_eq!(
        encoded(&rig, near),
        hex("f0 00 03 00001234 0a 00000000 11 00 00 000000")
    );
    assert_eq!(
        encoded(&rig, far),
        hex("70 00 03 00000000 0a 00000000 11 00 00 000000")
    );
    assert_eq!(
        encoded(&rig, pointed),
        hex("70 00 05 00000000 0a 00000000 24 00 00 c00009")
    );

    flip(&mut rig, 0x0a, 2, 0x04).unwrap();
    assert_eq!(
        encoded(&rig, far),
        hex("72 03 11 00 000000 0c  00 0a 80 00 0000000100000000")
    );
    assert_eq!(
        encoded(&rig, pointed),
        hex("72 05 24 00 000000 08  02 06 0000 c00009 00")
    );
    assert_eq!(encoded(&rig, Sense::POWER_ON_OCCURRED)[0], 0x70);
}
