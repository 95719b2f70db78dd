//! Attentions, readiness, write protection and the checks on every CDB.

use scsi::{Attention, Config, Kind, Sense};

use crate::rig::*;

const READY: &str = "00 00000000 00";
const REQUEST_SENSE: &str = "03 01 0000 ff 00";

/// The CDB with only its operation code and service action set.
fn bare(opcode: &scsi::Opcode) -> Vec<u8> {
    let mut cdb = vec![0; opcode.usage().len()];
    cdb[..2].copy_from_slice(&[opcode.code(), opcode.service_action().unwrap_or(0)]);
    cdb
}

#[test]
fn each_attention_is_told_once_and_inquiry_does_not_take_it() {
    let mut rig = Rig::new();
    rig.unit.resize(1 << 20);
    assert_eq!(rig.send(READY, &[]), Ok(()));
    rig.unit.resize(2 << 20);
    rig.unit.raise(Attention::MediumChanged);
    rig.unit.raise(Attention::PowerOn);
    assert!(rig.ask("12 00 00 0024 00").is_ok());
    assert_eq!(
        rig.send("0a 000000 01 00", &blocks(&[1])),
        fails(Sense::POWER_ON_OCCURRED)
    );
    assert_eq!(rig.ask("08 000000 01 00"), fails(Sense::CAPACITY_CHANGED));
    assert_eq!(rig.ask(REQUEST_SENSE), Ok(hex("72 06 28 00 00000000")));
    assert_eq!(rig.ask(REQUEST_SENSE), Ok(hex("72 00 00 00 00000000")));
    assert_eq!(
        rig.ask("25 00 00000000 0000 00 00"),
        Ok(hex("00000fff 00000200"))
    );
    assert!(rig.store.pages.is_empty());
}

#[test]
fn a_disk_that_is_not_ready_describes_itself_but_serves_no_block() {
    let mut rig = Rig::new();
    rig.unit.set_not_ready(Some(Sense::BECOMING_READY));
    for cdb in scsi::opcodes()
        .iter()
        .filter(|opcode| opcode.is_offered(&full(1 << 20)))
        .map(bare)
        .filter(|cdb| scsi::access(cdb).kind != Kind::Other)
    {
        assert_eq!(
            rig.run(&cdb, vec![]).0,
            Err(Sense::BECOMING_READY),
            "{cdb:x?}"
        );
    }
    assert_eq!(rig.send(READY, &[]), fails(Sense::BECOMING_READY));
    assert_eq!(rig.ask(REQUEST_SENSE), Ok(hex("72 02 04 01 00000000")));
    for cdb in [
        "12 00 00 0024 00",
        "25 00 00000000 0000 00 00",
        "1a 00 3f 00 ff 00",
    ] {
        assert!(rig.ask(cdb).is_ok());
    }
    rig.unit.set_not_ready(None);
    assert_eq!(rig.send(READY, &[]), Ok(()));
}

#[test]
fn a_read_only_disk_refuses_exactly_the_commands_that_change_data() {
    let mut rig = Rig::with(Config {
        read_only: true,
        ..full(1 << 20)
    });
    for cdb in scsi::opcodes()
        .iter()
        .filter(|opcode| opcode.is_offered(&full(1 << 20)))
        .map(bare)
    {
        let changes = matches!(scsi::access(&cdb).kind, Kind::Write | Kind::Discard);
        assert_eq!(
            rig.run(&cdb, vec![]).0 == Err(Sense::WRITE_PROTECTED),
            changes,
            "{cdb:x?}"
        );
    }
}

#[test]
fn protection_fields_naca_and_reserved_bits_are_refused() {
    let mut rig = Rig::new();
    for cdb in [
        "28 20 00000000 00 0001 00",
        "2a e0 00000000 00 0001 00",
        "28 00 00000000 00 0001 04",
        "00 00000100 00",
        "41 18 00000000 00 0001 00",
        "42 01 00000000 00 0000 00",
        "9c 00 0000000000000000 0001 0001 00 00",
        "9e 1f 0000000000000000 00000020 00 00",
    ] {
        assert_eq!(
            rig.send(cdb, &blocks(&[1])),
            fails(Sense::INVALID_FIELD_IN_CDB),
            "{cdb}"
        );
    }
}

#[test]
fn unknown_and_cut_off_commands_are_refused() {
    let mut rig = Rig::new();
    for cdb in [
        "",
        "28 00",
        "c0 00 00000000 00 0000 00",
        "a0 00 00 000000 00000010 00 00",
    ] {
        assert_eq!(rig.run(&hex(cdb), vec![]).0.unwrap_err().key(), 5, "{cdb}");
    }
    assert_eq!(
        rig.send("ff 00 00000000 00 0000 00", &[]),
        fails(Sense::INVALID_OPCODE)
    );
    assert_eq!(scsi::cdb_len(&hex("7f 00 0000 0000 00 18")), 32);
}

#[test]
fn a_disk_that_can_stop_is_not_ready_until_it_is_started() {
    let mut rig = Rig::new();
    rig.unit.set_can_stop(true);
    rig.send("1b 00 00 00 00 00", &[]).unwrap();
    let mut successor = Rig::new();
    successor
        .unit
        .restore(scsi::Settings::from_bits(rig.unit.settings().to_bits()));
    for cdb in [READY, "2a 00 00000000 00 0001 00"] {
        assert_eq!(
            successor.send(cdb, &[7; 512]),
            fails(Sense::INITIALIZING_COMMAND_REQUIRED)
        );
    }
    assert!(successor.store.pages.is_empty());
    successor.send("1b 00 00 00 01 00", &[]).unwrap();
    assert_eq!(successor.send(READY, &[]), Ok(()));
}

#[test]
fn a_stop_flushes_and_the_disk_keeps_running() {
    let mut rig = Rig::new();
    rig.send("1b 00 00 00 04 00", &[]).unwrap();
    rig.send("1b 00 00 00 01 00", &[]).unwrap();
    assert_eq!(rig.store.flushes, 0);
    rig.send("1b 00 00 00 00 00", &[]).unwrap();
    assert_eq!(rig.store.flushes, 1);
    assert_eq!(rig.send(READY, &[]), Ok(()));
    assert_eq!(
        rig.send("1b 00 00 00 02 00", &[]),
        fails(Sense::INVALID_FIELD_IN_CDB)
    );
}
