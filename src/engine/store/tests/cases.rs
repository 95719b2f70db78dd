use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use scsi::StoreError;

use super::{ON_STEP, bytes, own_bytes, saved_volume, scratch};
use crate::engine::store::{MAX_SIZE, Pieces, Volume, Window};

const MIB: u64 = 1 << 20;

fn fill(volume: &mut Volume) -> u64 {
    (0..)
        .step_by(4096)
        .find(|&offset| volume.write(offset, &[1; 4096]).is_err())
        .unwrap()
}

#[test]
fn holes_take_no_memory_and_a_discard_gives_all_of_it_back() {
    let folder = scratch();
    let (_store, mut volume) = saved_volume(folder.path(), 1 << 30);
    let allocated = || fs::metadata(folder.path().join("a/pool")).unwrap().blocks();
    let empty = allocated();
    assert_eq!(bytes(&volume, 1 << 40, 1 << 20), vec![0; 1 << 20]);
    assert_eq!(allocated(), empty);
    volume.write(3 * MIB + 5, &vec![7; 9 << 20]).unwrap();
    assert_eq!(
        (
            volume.extent(0, MAX_SIZE).len,
            volume.extent(3 * MIB, MAX_SIZE).len
        ),
        (3 * MIB, 9 * MIB + 4096)
    );
    volume.discard(3 * MIB + 5, 9 * MIB).unwrap();
    volume.budget().collect_garbage();
    assert_eq!((allocated(), volume.used_bytes()), (empty, 0));
}

#[test]
fn a_write_past_either_limit_changes_nothing() {
    for (daemon, disk) in [(MIB, None), (1 << 30, Some(MIB))] {
        let folder = scratch();
        let (_store, mut volume) = saved_volume(folder.path(), daemon);
        volume.set_limit(disk);
        let end = fill(&mut volume);
        assert!((MIB - 8 * 4096..MIB).contains(&end));
        assert_eq!(
            volume.write(end - 4096, &[2; 8192]),
            Err(StoreError::NoSpace)
        );
        assert_eq!(bytes(&volume, end - 1, 2), [1, 0]);
        volume.write(0, &[3; 8192]).unwrap();
        volume.discard(0, 4096).unwrap();
        volume.write(end, &[4; 4096]).unwrap();
    }
}

#[test]
fn at_the_limit_a_transaction_may_overwrite_but_not_grow() {
    let folder = scratch();
    let (store, mut volume) = saved_volume(folder.path(), MIB);
    let end = fill(&mut volume);
    for (offset, outcome, byte) in [(0, Ok(()), 9), (end, Err(StoreError::NoSpace), 0)] {
        volume.begin();
        volume.write(offset, &[9; 8192]).unwrap();
        assert_eq!(
            (volume.commit(), bytes(&volume, offset, 1)[0]),
            (outcome, byte)
        );
        assert_eq!(store.budget.used_bytes(), MIB);
    }
}

#[test]
fn a_thousand_snapshots_come_and_go_without_a_leak() {
    let folder = scratch();
    let (store, mut volume) = saved_volume(folder.path(), 1 << 30);
    volume.write(0, &[1; 65536]).unwrap();
    let used = store.budget.used_bytes();
    for round in 0..1000 {
        volume.add_snapshot("s", MIB, &()).unwrap();
        volume.write(round % 16 * 4096, &[2; 512]).unwrap();
        assert_eq!(own_bytes(&volume, None), 5 * 4096);
        volume.remove_snapshot("s", &()).unwrap();
    }
    assert_eq!(store.budget.used_bytes(), used);
    assert!(fs::metadata(folder.path().join("a/pool")).unwrap().len() < MIB);
}

#[test]
fn what_a_disk_shares_with_its_own_flushed_state_is_its_own() {
    let folder = scratch();
    let (_store, mut volume) = saved_volume(folder.path(), 1 << 30);
    volume.write(0, &[1; 65536]).unwrap();
    volume.flush();
    assert_eq!(own_bytes(&volume, None), volume.used_bytes());
    volume.write(0, &[2]).unwrap();
    assert_eq!(own_bytes(&volume, None), volume.used_bytes());
}

#[test]
fn a_cursor_reads_pages_that_exist_and_writes_only_the_trees_own() {
    let folder = scratch();
    let (_store, mut volume) = saved_volume(folder.path(), 1 << 30);
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(&[9; 4096], 0).unwrap();
    let read = |volume: &Volume, offset, len| {
        let mut copied = vec![0; len as usize];
        let done = volume.cursor().exchange::<false>(offset, len, &file, 4096);
        done.then(|| {
            file.read_exact_at(&mut copied, 4096)
                .map(|()| copied)
                .unwrap()
        })
    };
    volume.write(0, &[1; 8192]).unwrap();
    assert_eq!(read(&volume, 3584, 1024), None);
    for hole in [8192, 1 << 22, 1 << 32, 1 << 42] {
        assert_eq!(read(&volume, hole, 512), None);
    }

    // Each of these writes leaves the sharing to one level further down.
    let frozen = volume.freeze(MAX_SIZE);
    for elsewhere in [1 << 42, 1 << 32, 1 << 22, 4096, 0] {
        assert_eq!(read(&volume, 512, 512), Some(vec![1; 512]));
        assert!(!volume.cursor().exchange::<true>(512, 512, &file, 0));
        volume.write(elsewhere, &[2; 512]).unwrap();
    }
    let mut cursor = volume.cursor();
    for offset in [512, (1 << 32) + 512, (1 << 42) + 512] {
        assert!(cursor.exchange::<true>(offset, 512, &file, 0));
        assert_eq!(
            bytes(&volume, offset - 1, 513),
            [&[2][..], &[9; 512]].concat()
        );
    }
    let mut old = [0; 4096];
    frozen.read(0, &mut old);
    assert_eq!(old, [1; 4096]);
}

#[test]
fn a_panic_at_any_step_of_a_write_spares_the_disk_and_its_clone() {
    for fatal_step in 0.. {
        let folder = scratch();
        let (store, mut volume) = saved_volume(folder.path(), 1 << 30);
        volume.write(0, &[1; 4096]).unwrap();
        let instant = volume.freeze(MIB);
        let mut clone = volume.clone_from(&instant, "b").unwrap();
        volume.begin();
        let mut steps = 0..fatal_step;
        ON_STEP.set(Some(Box::new(move || {
            if steps.next().is_none() {
                resume_unwind(Box::new(()));
            }
        })));
        let outcome = catch_unwind(AssertUnwindSafe(|| volume.write(0, &[2; 8192])));
        ON_STEP.take();
        assert!(volume.in_transaction());
        volume.abort();
        assert!(!volume.in_transaction());
        clone.write(1, &[3]).unwrap();
        volume.write(1, &[4]).unwrap();
        assert_eq!(
            [bytes(&clone, 0, 3), bytes(&volume, 0, 3)],
            [[1, 3, 1], [1, 4, 1]]
        );
        drop((volume, clone, instant));
        assert_eq!(store.budget.used_bytes(), 0);
        if outcome.is_ok() {
            return assert!(fatal_step > 5);
        }
    }
}

#[test]
fn a_cut_window_copies_its_first_bytes_and_never_grows() {
    let folder = scratch();
    let (_store, mut volume) = saved_volume(folder.path(), MIB);
    volume.write(0, &[1; 8192]).unwrap();
    let file = tempfile::tempfile().unwrap();
    let mut window = Window {
        file: &file,
        position: 100,
        len: 1024,
        pieces: &mut Pieces::default(),
    };
    for (len, end) in [(512, 612), (4096, 1124)] {
        assert!(volume.read_into(0, &mut window.first(len)));
        assert_eq!(file.metadata().unwrap().len(), end);
    }
}
