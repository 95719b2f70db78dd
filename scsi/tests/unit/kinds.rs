//! Geometry, removable media, CD-ROMs, zones and SMART, byte by byte.

use scsi::{Attention, Config, DeviceType, Health, Model, Sense, Tray};

use crate::rig::*;

const READY: &str = "00 00000000 00";
const EJECT: &str = "1b 00 00 00 02 00";
const LOAD: &str = "1b 00 00 00 03 00";
const PREVENT: &str = "1e 000000 01 00";
const MEDIA_EVENT: &str = "4a 01 0000 10 0000 0008 00";

fn rig_of(config: Config, describe: impl FnOnce(&mut Model)) -> Rig {
    let mut model = Model::default();
    describe(&mut model);
    Rig::with_model(config, model)
}

fn disk(describe: impl FnOnce(&mut Model)) -> Rig {
    rig_of(full(1 << 20), describe)
}

/// Of 1000 blocks.
fn cdrom() -> Rig {
    let config = Config::new(1000 * 2048, 2048, identity("cd"));
    rig_of(config, |model| model.device_type = DeviceType::Cdrom)
}

#[test]
fn stated_limits_are_shown_and_enforced() {
    let mut rig = disk(|model| {
        (model.lowest_aligned, model.least_transfer_blocks) = (0x107, Some(16));
        (model.optimal_transfer_blocks, model.unlimited_transfer) = (Some(64), true);
        (model.unmap_granularity_blocks, model.unmap_alignment_blocks) = (Some(32), 3);
        (model.max_unmap_blocks, model.max_write_same_blocks) = (Some(100), Some(200));
        (model.write_same_10, model.unmapped_zeros) = (false, false);
    });
    assert_eq!(
        rig.ask("12 01 b0 002c 00").unwrap()[6..],
        hex("0010 00000000 00000040 00000000 00000064 00000400 00000020 80000003 00000000000000c8")
    );
    assert_eq!(rig.ask("12 01 b2 0008 00").unwrap()[5], 0xc0);
    assert_eq!(
        rig.ask("9e 10 0000000000000000 00000010 00 00").unwrap()[14..],
        hex("8107")
    );
    for (second, expected) in [
        (40, Ok(())),
        (41, fails(Sense::INVALID_FIELD_IN_PARAMETER_LIST)),
    ] {
        let (cdb, list) = unmap_list(&[(0, 60), (500, second)]);
        assert_eq!(rig.send(&cdb, &list), expected);
    }
    for (cdb, is_good) in [
        ("93 08 0000000000000000 000000c8 00 00", true),
        ("93 08 0000000000000000 000000c9 00 00", false),
        ("41 00 00000000 00 0001 00", true),
        ("41 08 00000000 00 0001 00", false),
    ] {
        assert_eq!(rig.send(cdb, &blocks(&[0])).is_ok(), is_good, "{cdb}");
    }
}

#[test]
fn a_disk_with_no_way_to_discard_is_fully_provisioned() {
    let mut rig = disk(|model| {
        (model.unmap, model.write_same_16, model.write_same_10) = (false, false, false)
    });
    assert_eq!(
        rig.ask("9e 10 0000000000000000 00000010 00 00").unwrap()[14],
        0
    );
    assert_eq!(
        rig.ask("9e 12 0000000000000000 00000018 00 00").unwrap()[20],
        0
    );
    assert_eq!(
        rig.send(&unmap_list(&[]).0, &[0; 8]),
        fails(Sense::INVALID_OPCODE)
    );
}

#[test]
fn a_lock_holds_the_medium_until_a_reset() {
    assert_eq!(Rig::new().send(PREVENT, &[]), fails(Sense::INVALID_OPCODE));
    let mut rig = disk(|model| model.removable = true);
    rig.write(0, &blocks(&[7]));
    rig.send(PREVENT, &[]).unwrap();
    assert_eq!(rig.send(EJECT, &[]), fails(Sense::REMOVAL_PREVENTED));
    rig.unit.reset();
    rig.send(EJECT, &[]).unwrap();
    assert_eq!(rig.store.flushes, 1);
    for cdb in [
        READY,
        "08 000000 01 00",
        "0a 000000 01 00",
        "25 00 00000000 0000 00 00",
        "1b 00 00 00 01 00",
    ] {
        assert_eq!(
            rig.send(cdb, &blocks(&[1])),
            fails(Sense::MEDIUM_NOT_PRESENT),
            "{cdb}"
        );
    }
    rig.unit.set_not_ready(Some(Sense::OFFLINE));
    assert_eq!(rig.send(LOAD, &[]), fails(Sense::OFFLINE));
    rig.unit.set_not_ready(None);
    assert_eq!(rig.send(READY, &[]), fails(Sense::MEDIUM_NOT_PRESENT));
    rig.send(LOAD, &[]).unwrap();
    assert_eq!(rig.read(0, 1), blocks(&[7]));
}

#[test]
fn a_disc_has_one_data_track() {
    let mut rig = cdrom();
    for (cdb, reply) in [
        ("12 00 00 0002 00", "05 80"),
        (
            "43 00 00 000000 00 00ff 00",
            "0012 0101  00 14 01 00 00000000  00 14 aa 00 000003e8",
        ),
        // 1150 frames are 15 seconds and 25 frames.
        (
            "43 02 00 000000 aa 00ff 00",
            "000a 0101  00 14 aa 00 00 00 0f 19",
        ),
        (
            "43 00 00 000000 00 00ff 40",
            "000a 0101  00 14 01 00 00000000",
        ),
        (
            "46 02 0000 000000 00ff 00",
            "0000000c 0000 0008  0000 03 04 0008 01 00",
        ),
        ("51 00 0000000000 0008 00", "0020 0e 01 01 01 01 20"),
        (
            "52 01 00000001 00 001c 00",
            "0022 01 01 00 04 01 00 00000000 00000000 00000000 00000000 000003e8",
        ),
        (
            "5a 00 2a 00 000000 000f 00",
            "001c 00 00 00 00 0000  aa 14 00 00 00 00 29",
        ),
    ] {
        assert_eq!(rig.ask(cdb), Ok(hex(reply)), "{cdb}");
    }
    rig.store.pages.insert(1, vec![9; PAGE as usize]);
    assert_eq!(
        rig.ask("be 00 00000001 000002 10 00 00"),
        Ok([[0; 2048], [9; 2048]].concat())
    );
    for (cdb, sense) in [
        (
            "be 04 00000001 000001 10 00 00",
            Sense::ILLEGAL_MODE_FOR_THIS_TRACK,
        ),
        (
            "be 00 00000001 000001 f8 00 00",
            Sense::INVALID_FIELD_IN_CDB,
        ),
        ("be 00 000003e8 000001 10 00 00", Sense::LBA_OUT_OF_RANGE),
        ("43 00 00 000000 02 00ff 00", Sense::INVALID_FIELD_IN_CDB),
        ("2a 00 00000000 00 0001 00", Sense::INVALID_OPCODE),
    ] {
        assert_eq!(rig.ask(cdb), fails(sense), "{cdb}");
    }
}

#[test]
fn each_media_event_is_told_once_and_leaves_the_attention() {
    let mut rig = cdrom();
    let event = |rig: &mut Rig| rig.ask(MEDIA_EVENT).unwrap()[4..6].to_vec();
    rig.unit.request_eject();
    assert_eq!([event(&mut rig), event(&mut rig)], [[1, 2], [0, 2]]);
    rig.send(EJECT, &[]).unwrap();
    assert_eq!([event(&mut rig), event(&mut rig)], [[3, 1], [0, 1]]);
    assert_eq!(rig.ask("46 00 0000 000000 0008 00").unwrap()[6..], [0, 0]);
    rig.unit.set_tray(Tray::default());
    rig.unit.raise(Attention::MediumChanged);
    assert_eq!(event(&mut rig), [2, 2]);
    assert_eq!(rig.send(READY, &[]), fails(Sense::MEDIUM_CHANGED));
}

#[test]
fn a_zone_report_is_filtered_and_counts_what_does_not_fit() {
    let size = 2 * ZONE + 4096;
    let mut rig = rig_of(full(size), |model| {
        model.device_type = DeviceType::Zoned { max_open: Some(3) }
    });
    assert_eq!(
        rig.ask("12 01 b6 0014 00"),
        Ok(hex("14 b6 003c 01 000000 ffffffff ffffffff 00000003"))
    );
    let mut report = |lba: u64, allocation: u32, options: u8| {
        rig.ask(&format!(
            "95 00 {lba:016x} {allocation:08x} {options:02x} 00"
        ))
    };
    let last = report(0x101, 4096, 0).unwrap();
    assert_eq!(last[..16], hex("00000040 00000000 0000000000000107"));
    assert_eq!(
        last[64..96],
        hex("02 10 000000000000 0000000000000008 0000000000000100 0000000000000100")
    );
    for (allocation, options, listed, len) in [
        (128, 0, 192, 128),
        (128, 0x80, 64, 128),
        (4096, 1, 128, 192),
        (4096, 0x3f, 64, 128),
        (4096, 5, 0, 64),
    ] {
        let reply = report(0, allocation, options).unwrap();
        assert_eq!((reply[3], reply.len()), (listed, len), "{options:x}");
    }
    assert_eq!(report(0x108, 64, 0), fails(Sense::LBA_OUT_OF_RANGE));
    assert_eq!(report(0, 64, 0x20), fails(Sense::INVALID_FIELD_IN_CDB));
}

#[test]
fn a_prediction_is_reported_on_request_and_self_tests_are_logged() {
    let mut rig = disk(|model| model.smart = true);
    rig.send("1d 20 00 0000 00", &[]).unwrap();
    rig.unit.set_health(Health {
        temperature: Some(40),
        predicts_failure: true,
        fails_self_tests: true,
    });
    assert_eq!(rig.send(READY, &[]), Ok(()));
    assert_eq!(rig.ask("03 01 0000 04 00"), Ok(hex("72 00 5d 00")));
    let exceptions = "4d 00 6f 00 00 0000 00ff 00";
    assert_eq!(
        rig.ask(exceptions),
        Ok(hex("af 00 0008  0000 23 04 5d 00 28 00"))
    );
    rig.send(
        "15 10 0000 10 00",
        &hex("00000000 1c 0a 08 06 00000000 00000000"),
    )
    .unwrap();
    assert_eq!(rig.ask(exceptions).unwrap()[8], 0);

    assert_eq!(
        rig.send("1d c0 00 0000 00", &[]),
        fails(Sense::SELF_TEST_FAILED)
    );
    let log = rig.ask("4d 00 50 00 00 0000 0fff 00").unwrap();
    assert_eq!(
        (&log[..4], log[8], log[28], log[48]),
        (&hex("10 00 0190")[..], 0xc5, 0x20, 0)
    );
    for _ in 0..30 {
        rig.send("1d 40 00 0000 00", &[]).unwrap();
    }
    assert_eq!(rig.unit.self_tests().len(), scsi::MAX_SELF_TESTS);
    assert_eq!(
        Rig::new().send("1d 20 00 0000 00", &[]),
        fails(Sense::INVALID_FIELD_IN_CDB)
    );
}
