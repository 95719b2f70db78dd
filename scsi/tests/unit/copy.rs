//! EXTENDED COPY and its results.

use scsi::Sense;

use crate::rig::*;

const STATUS: &str = "84 00 07 00000000000000 00000100 00 00";

fn copy(rig: &mut Rig, segments: &[(u64, u64, u64)]) -> Outcome<()> {
    let (cdb, list) = copy_list(&rig.unit.config().identity, segments);
    rig.send(&cdb, &list)
}

#[test]
fn ranges_may_overlap_either_way_and_holes_stay_holes() {
    let mut rig = Rig::new();
    rig.write(0, &blocks(&[1, 2, 3]));
    copy(&mut rig, &[(0, 1, 3)]).unwrap();
    assert_eq!(rig.read(0, 4), blocks(&[1, 1, 2, 3]));
    copy(&mut rig, &[(2, 1, 3), (0, 1024, 1024)]).unwrap();
    assert_eq!(rig.read(1024, 4), blocks(&[1, 2, 3, 0]));
    assert_eq!(rig.store.pages.len(), 2);
}

#[test]
fn another_disk_is_unreachable() {
    let (cdb, list) = copy_list(&identity("other"), &[(0, 8, 1)]);
    assert_eq!(
        Rig::new().send(&cdb, &list),
        fails(Sense::UNREACHABLE_COPY_TARGET)
    );
}

#[test]
fn a_bad_list_copies_nothing() {
    let mut rig = Rig::new();
    rig.write(0, &blocks(&[1]));
    assert_eq!(
        copy(&mut rig, &[(0, 8, 1), (0, 2047, 2)]),
        fails(Sense::COPY_ABORTED)
    );
    assert_eq!(
        copy(&mut rig, &[(0, 8, 1); 17]),
        fails(Sense::TOO_MANY_SEGMENT_DESCRIPTORS)
    );
    assert_eq!(
        copy(&mut rig, &[(0, 8, 8193)]),
        fails(Sense::INVALID_FIELD_IN_PARAMETER_LIST)
    );
    let (cdb, good) = copy_list(&rig.unit.config().identity, &[(0, 8, 1)]);
    for (at, byte, sense) in [
        (1, 0x08, Sense::INVALID_FIELD_IN_PARAMETER_LIST),
        (11, 29, Sense::PARAMETER_LIST_LENGTH_ERROR),
        (16, 0xe0, Sense::UNSUPPORTED_TARGET_DESCRIPTOR),
        (17, 0x01, Sense::INVALID_FIELD_IN_PARAMETER_LIST),
        (46, 0x10, Sense::INVALID_FIELD_IN_PARAMETER_LIST),
        (48, 0x00, Sense::UNSUPPORTED_SEGMENT_DESCRIPTOR),
        (55, 0x01, Sense::UNREACHABLE_COPY_TARGET),
    ] {
        let mut list = good.clone();
        list[at] = byte;
        assert_eq!(rig.send(&cdb, &list), fails(sense), "byte {at}");
    }
    assert_eq!(rig.read(8, 1), blocks(&[0]));
}

#[test]
fn the_status_is_held_until_read_and_shows_a_failure() {
    let mut rig = Rig::new();
    rig.write(0, &blocks(&[1; 16]));
    copy(&mut rig, &[(0, 16, 2)]).unwrap();
    assert_eq!(rig.ask(STATUS), Ok(hex("00000008 01 0001 00 00000400")));
    assert_eq!(rig.ask(STATUS), fails(Sense::INVALID_FIELD_IN_CDB));

    rig.store.max_pages = 4;
    assert_eq!(
        copy(&mut rig, &[(0, 16, 1), (0, 32, 16)]),
        fails(Sense::SPACE_ALLOCATION_FAILED)
    );
    assert_eq!(rig.ask(STATUS), Ok(hex("00000008 02 0002 00 00000200")));
    assert_eq!(rig.read(32, 16), blocks(&[0; 16]), "half a segment");
}
