//! At the daemon's limit, a request that fails has changed nothing, and other disks can still free memory.

use std::sync::Arc;

use scsi::{Store, StoreError};

use super::Data;
use crate::api::Options;
use crate::engine::{Config, Disk, Failure, Metadata, Operation, Phase, Request, Storage};

const PAGE: u64 = 4096;
/// More than the overdraft.
const PAGES: u64 = 6000;

fn bytes(disk: &Disk, offset: u64) -> [u8; 512] {
    let mut bytes = [0xEE; 512];
    disk.enter().read(offset, &mut bytes).unwrap();
    bytes
}

/// Changes a block of each page of a full disk that is not flushed or is shared, until memory has run out.
fn exhaust(shared: bool, byte: u8, change: fn(&Disk, u64) -> Result<(), Failure>) {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let storage = Storage::new(folder.path(), (PAGES + 64) * PAGE);
    let [full, other]: [Arc<Disk>; 2] = [PAGES, 16].map(|pages| {
        let config = Config::new(
            "d",
            pages * PAGE,
            512,
            Options::from_cfgstring("cache=volatile").unwrap(),
        );
        let disk = storage.create(Metadata::new(config, Phase::Ready)).unwrap();
        disk.enter()
            .write(0, &vec![1; (pages * PAGE) as usize])
            .unwrap();
        disk
    });
    other.enter().flush().unwrap();
    if shared {
        full.snapshot("s").unwrap();
    }
    let mut refused = 0;
    for offset in (0..PAGES).map(|page| page * PAGE) {
        let outcome = change(&full, offset);
        assert!(matches!(outcome, Ok(()) | Err(Failure::NoSpace)));
        assert_eq!(
            bytes(&full, offset),
            [if outcome.is_ok() { byte } else { 1 }; 512],
            "at {offset}"
        );
        refused += u64::from(outcome.is_err());
    }
    assert!((1..PAGES).contains(&refused));
    other.enter().discard(512, 8 * PAGE).unwrap();
    assert_eq!([0, 512].map(|offset| bytes(&other, offset)[0]), [1, 0]);
}

#[test]
fn fua_writes() {
    exhaust(false, 2, |disk, offset| {
        Request::new(Operation::Write, offset, 512, true)
            .apply(&mut disk.enter(), Data::From(&[2; 512]))
    });
}

#[test]
fn atomic_writes() {
    exhaust(false, 2, |disk, offset| {
        let written: Result<(), StoreError> = disk
            .enter()
            .atomically(|store| store.write(offset, &[2; 512]));
        Ok(written?)
    });
}

#[test]
fn discards_of_shared_pages() {
    exhaust(true, 0, |disk, offset| {
        Request::new(Operation::Discard, offset, 512, false).apply(&mut disk.enter(), Data::None)
    });
}
