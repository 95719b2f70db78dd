//! A store of format 1, laid out byte by byte. Users have such stores, so these bytes never change:
//! a release that cannot open it needs a new format number and a way to read the old one.

use std::fs;
use std::time::Duration;

use super::Manifest;
use crate::api::{Cache, Cut, Keep, Options, Origin};
use crate::engine::fault::{Distortion, Verdict};
use crate::engine::metadata::{Metadata, Phase};
use crate::engine::request::{Failure, Operation, Request};
use crate::engine::store::{Found, Store, Volume};

const PAGE: usize = 4096;
/// Under entry 1 of the root, 2 and 3 of the nodes beneath it, and 4 of the leaf.
const FAR: u64 = ((1 << 30) + (2 << 20) + (3 << 10) + 4) * PAGE as u64;

const PARENT: &str = r#"{"format":1,"anchor":1,
  "snapshots":[{"tag":"before","size":8796093022208,"root":8}],
  "disk":{"name":"parent","size":17592186044416,"block_size":1024,
    "options":{"physical":4096,"limit":1048576,"serial":"S1","vendor":"V","product":"P","read_only":true,
      "rotational":true,"allow_erase":true,"from":"/images/a.xz","cache":"volatile","origin":"run"},
    "own_serial":"own","timeout_seconds":45,"phase":"off","has_backstore":true,
    "owner":{"pid":77,"started":123},"scsi_settings":257,
    "faults":{"last_id":9,"armed":{"keep":"random","seed":5,"after":6},"rules":[
      {"id":3,"slot":1,"blocks":[{"first":100,"last":101},{"first":108,"last":109}],
       "rule":{"kind":"bad-sector","on":null,"lba":{"first":100,"last":109},"after":0,"count":null,
         "chance":null,"seed":0,"sense":null,"delay":null}},
      {"id":4,"slot":0,"blocks":null,
       "rule":{"kind":"error","on":"flush","lba":null,"after":1,"count":2,"chance":0.5,"seed":3,
         "sense":[11,0,6],"delay":null}},
      {"id":9,"slot":2,"blocks":null,
       "rule":{"kind":"delay","on":"write","lba":null,"after":0,"count":null,"chance":null,"seed":0,
         "sense":null,"delay":{"secs":1,"nanos":500000000}}}]}}}"#;

const CLONE: &str = r#"{"format":1,"anchor":13,"snapshots":[],
  "disk":{"name":"clone","size":8796093022208,"block_size":512,"options":{"origin":"clone"},
    "own_serial":"other","timeout_seconds":30,"phase":{"unusable":"why"},"has_backstore":false,
    "owner":null,"scsi_settings":0,"faults":{}}}"#;

fn pool() -> Vec<u8> {
    let mut pool = vec![0; 15 * PAGE];
    let mut put = |page: usize, at: usize, bytes: &[u8]| {
        pool[page * PAGE + at..][..bytes.len()].copy_from_slice(bytes)
    };
    put(0, 0, b"tcmu-mem\x01\0\0\0");
    put(6, 0, &[b'n'; PAGE]);
    put(7, 0, &[b's'; PAGE]);
    put(12, 0, &[b'o'; PAGE]);
    // Page, entry, and the page that it names.
    let entries = [
        // The parent's anchor: its live tree, its flushed tree, and a transaction that never ended.
        [(1, 0, 2), (1, 1, 8), (1, 2, 14)].as_slice(),
        &[(2, 1, 3), (3, 2, 4), (4, 3, 5), (5, 4, 6), (5, 5, 7)],
        // The snapshot's tree shares one data page with it.
        &[(8, 1, 9), (9, 2, 10), (10, 3, 11), (11, 4, 12), (11, 5, 7)],
        // The clone's anchor.
        &[(13, 0, 8)],
    ];
    for (page, entry, child) in entries.concat() {
        put(page, entry * 4, &u32::to_le_bytes(child));
    }
    // The second half of an anchor counts: first for an armed cut, then seen and hits for each slot.
    for (counter, value) in [4u64, 21, 2, 11, 10].into_iter().enumerate() {
        put(1, PAGE / 2 + counter * 8, &value.to_le_bytes());
    }
    pool
}

/// One byte of each of the four pages around the data.
fn sample(read: impl Fn(u64, &mut [u8])) -> Vec<u8> {
    let mut pages = vec![0xEE; 4 * PAGE];
    read(FAR - PAGE as u64, &mut pages);
    assert!(pages.chunks(PAGE).all(|page| page == [page[0]; PAGE]));
    pages.into_iter().step_by(PAGE).collect()
}

fn open(found: Found<Manifest>) -> (Volume, Metadata) {
    match found {
        Found::Whole { volume, disk, .. } => (volume, disk.metadata().unwrap()),
        Found::Unreadable { reason, .. } => panic!("{reason}"),
    }
}

#[test]
fn a_store_of_the_first_format_opens() {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let files = folder.path().join("a");
    fs::create_dir(&files).unwrap();
    fs::write(files.join("pool"), pool()).unwrap();
    fs::write(files.join("a.json"), PARENT).unwrap();
    fs::write(files.join("b.json"), CLONE).unwrap();
    let store = Store::new(folder.path(), 1 << 30);
    let mut disks = store.recover().unwrap().into_iter().map(open);
    let ((mut volume, parent), (shared, clone)) = (disks.next().unwrap(), disks.next().unwrap());

    assert_eq!(sample(|at, bytes| volume.read(at, bytes)), b"\0ns\0");
    assert_eq!(sample(|at, bytes| shared.read(at, bytes)), b"\0os\0");
    let snapshot = volume.open_snapshot("before").unwrap();
    assert_eq!(snapshot.size, 8 << 40);
    assert_eq!(sample(|at, bytes| snapshot.read(at, bytes)), b"\0os\0");
    assert_eq!(store.budget.used_bytes(), 13 * PAGE as u64);
    volume.drop_cache();
    assert_eq!(sample(|at, bytes| volume.read(at, bytes)), b"\0os\0");

    assert_eq!(clone.phase, Phase::Failed("why".into()));
    assert_eq!(clone.config.options.origin, Some(Origin::Clone));
    assert_eq!(
        (&*parent.config.name, &*parent.config.own_serial),
        ("parent", "own")
    );
    assert_eq!(
        (parent.config.size, parent.config.block_size),
        (16 << 40, 1024)
    );
    assert_eq!(parent.config.timeout(), Duration::from_secs(45));
    assert_eq!((&parent.phase, parent.has_backstore), (&Phase::Off, true));
    assert_eq!(parent.owner.map(|owner| owner.pid), Some(77));
    assert_eq!(parent.scsi_settings, 257);
    let options = Options {
        image: Default::default(),
        physical: Some(4096),
        limit: Some(1 << 20),
        serial: Some("S1".into()),
        vendor: Some("V".into()),
        product: Some("P".into()),
        read_only: true,
        rotational: true,
        allow_erase: true,
        from: Some("/images/a.xz".into()),
        cache: Some(Cache::Volatile),
        persist: false,
        device: Default::default(),
        throttle: Default::default(),
        origin: Some(Origin::Run),
    };
    assert_eq!(parent.config.options, options);

    let (faults, counters) = (parent.faults, volume.counters());
    let rules: Vec<_> = faults
        .report(counters)
        .iter()
        .map(|rule| format!("{} {} {} {}", rule.id, rule.seen, rule.hits, rule.rule))
        .collect();
    assert_eq!(
        rules,
        [
            "3 11 10 bad-sector --on read --lba 100-109",
            "4 21 2 error --on flush --after 1 --count 2 --chance 0.5 --seed 3 --sense 0B/00/06",
            "9 0 0 delay --on write --delay 1s500ms",
        ]
    );
    let read = Request::new(Operation::Read, 102 * 1024, 8 * 1024, false);
    assert!(matches!(
        faults.judge(&read, 1024, counters),
        Verdict::Run(Some(Distortion::StopAt {
            failure: Failure::BadBlock { lba: 108, .. },
            ..
        }))
    ));
    let cut = Cut {
        keep: Keep::Random,
        seed: 5,
        after: Some(6),
    };
    assert_eq!(faults.armed, Some(cut));
    assert_eq!(
        [(); 2].map(|()| faults.cut_is_due(Operation::Write, counters)),
        [false, true]
    );
}
