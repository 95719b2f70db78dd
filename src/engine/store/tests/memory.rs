//! The figures of "Memory" in `docs/store.md`.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::sys::sendfile::sendfile64;

use super::{bytes, reopen, saved_volume, scratch};
use crate::engine::store::{MAX_SIZE, PAGE_SIZE, Volume};

const WRITES: u64 = 1024;
const MIB: u64 = 1 << 20;

fn allocated_pages(volume: &Volume) -> u64 {
    volume.pool.file.metadata().unwrap().blocks() * 512 / PAGE_SIZE
}

fn await_no_spare_page(volume: &Volume) {
    let (wanted, began) = (volume.used_bytes() / PAGE_SIZE + 2, Instant::now());
    while allocated_pages(volume) != wanted {
        assert!(
            began.elapsed() < Duration::from_secs(20),
            "{} pages for {wanted}",
            allocated_pages(volume)
        );
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Fills the first so many mebibytes with one byte.
fn fill(volume: &mut Volume, mebibytes: u64, byte: u8) {
    let data = vec![byte; MIB as usize];
    (0..mebibytes).for_each(|index| volume.write(index * MIB, &data).unwrap());
}

#[test]
fn a_disk_takes_its_pages_and_a_node_for_each_region_that_they_touch() {
    // The distance between writes, and the memory in thousandths of what was written.
    for (stride, cost) in [
        (PAGE_SIZE, 1003),
        ((1 << 30) / WRITES, 1252),
        ((1 << 40) / WRITES, 2251),
        (MAX_SIZE / WRITES, 3250),
    ] {
        let folder = scratch();
        let (_store, mut volume) = saved_volume(folder.path(), 1 << 30);
        let mut regions = HashSet::new();
        for offset in (0..WRITES).map(|index| index * stride) {
            volume.write(offset, &[1; PAGE_SIZE as usize]).unwrap();
            regions.extend([12, 22, 32, 42, 52].map(|bits| (bits, offset >> bits)));
            let used = regions.len() as u64;
            assert_eq!(volume.used_bytes(), used * PAGE_SIZE);
            let allocated = allocated_pages(&volume);
            let header_and_anchor = 2;
            let spare = allocated - used - header_and_anchor;
            let most = if used < 1000 { used / 256 } else { 511 };
            assert!(spare <= most, "{spare} spare pages beside {used}");
        }
        assert_eq!(volume.used_bytes() * 1000 / (WRITES * PAGE_SIZE), cost);
    }
}

#[test]
fn the_manifest_of_a_clone_that_a_kill_cut_short_is_freed() {
    let folder = scratch();
    drop(saved_volume(folder.path(), 1 << 30));
    let draft = folder.path().join("a/clone.new");
    std::fs::write(&draft, "{").unwrap();
    let (_store, volumes) = reopen(folder.path());
    assert_eq!(volumes.keys().collect::<Vec<_>>(), ["a"]);
    assert!(!draft.exists());
}

#[test]
fn scattered_discards_split_huge_pages_and_need_nobody_to_wait_for_them() {
    let folder = scratch();
    let (_store, mut volume) = saved_volume(folder.path(), 1 << 30);
    fill(&mut volume, 16, 7);
    for offset in (0..16 * MIB).step_by(8192) {
        volume.discard(offset, PAGE_SIZE).unwrap();
    }
    await_no_spare_page(&volume);
    let pair = [[0; 4096], [7; 4096]].concat();
    assert!(bytes(&volume, 0, 16 << 20) == pair.repeat(2048));
}

/// A socket that refers to a part of a huge page keeps it whole, as a page fault does for a moment.
#[test]
fn a_huge_page_that_cannot_be_split_now_is_split_later() {
    let folder = scratch();
    let (store, mut volume) = saved_volume(folder.path(), 1 << 30);
    fill(&mut volume, 16, 7);
    let (sender, receiver) = UnixStream::pair().unwrap();
    let frozen = volume.freeze(MAX_SIZE);
    let (pool, ranges) = (frozen.pool_file(), frozen.locate(9 * MIB, 1));
    sendfile64(&sender, pool, Some(&mut (ranges[0].start as i64)), 1).unwrap();
    frozen.release();
    volume.discard(9 * MIB + PAGE_SIZE, 64 * PAGE_SIZE).unwrap();
    store.budget.collect_garbage();
    drop((sender, receiver));
    await_no_spare_page(&volume);
}

#[test]
fn garbage_makes_room_at_the_limit_for_another_pool_too() {
    let folder = scratch();
    let (store, mut first) = saved_volume(folder.path(), 65 * MIB);
    let mut second = store.create("b").unwrap();
    fill(&mut first, 64, 1);
    first.discard(0, MAX_SIZE).unwrap();
    second.write(0, &vec![2; 64 << 20]).unwrap();
    assert_eq!(allocated_pages(&first), 2);
}

#[test]
fn a_page_that_is_used_again_shows_none_of_its_old_bytes() {
    let folder = scratch();
    let (_store, mut volume) = saved_volume(folder.path(), 1 << 30);
    fill(&mut volume, 1, 0xFF);
    volume.discard(0, MAX_SIZE).unwrap();
    volume.write(1 << 40, &[1]).unwrap();
    assert_eq!(bytes(&volume, (1 << 40) + 1, 1 << 20), vec![0; 1 << 20]);
    assert_eq!(volume.used_bytes(), 5 * PAGE_SIZE);
}

#[test]
fn a_write_after_a_flush_copies_its_page_and_no_node() {
    let folder = scratch();
    let (store, mut volume) = saved_volume(folder.path(), 1 << 30);
    fill(&mut volume, 1, 1);
    volume.flush();
    for (round, copies) in [5, 1, 1].into_iter().enumerate() {
        let before = store.budget.used_bytes();
        volume.write(round as u64 * PAGE_SIZE, &[2]).unwrap();
        assert_eq!(store.budget.used_bytes() - before, copies * PAGE_SIZE);
        assert!(!volume.is_flushed());
        volume.flush();
        assert!(volume.is_flushed());
    }
}

#[test]
fn a_flush_keeps_more_scattered_writes_than_it_has_a_list_for() {
    let folder = scratch();
    let (_store, mut volume) = saved_volume(folder.path(), 1 << 30);
    let offsets = || (0..5000).map(|index| index * 2 * PAGE_SIZE);
    for byte in 1..=2 {
        offsets().for_each(|offset| volume.write(offset, &[byte]).unwrap());
        volume.flush();
    }
    volume.write(0, &[3]).unwrap();
    volume.drop_cache();
    assert!(offsets().all(|offset| bytes(&volume, offset, 1) == [2]));
}

#[test]
fn writers_and_the_collector_never_share_a_page() {
    let folder = scratch();
    let (store, mut parent) = saved_volume(folder.path(), 1 << 30);
    let offsets = || (0..24).map(|leaf| leaf * 4 * MIB);
    offsets().for_each(|offset| parent.write(offset, &[1; 16384]).unwrap());
    let (instant, used) = (parent.freeze(MAX_SIZE), store.budget.used_bytes());
    std::thread::scope(|scope| {
        for byte in 2..5 {
            let mut clone = parent.clone_from(&instant, &byte.to_string()).unwrap();
            let (instant, store) = (&instant, &store);
            scope.spawn(move || {
                let expected = [vec![byte; 6000], vec![1; 10384]].concat();
                for round in 0..60 {
                    offsets().for_each(|offset| clone.write(offset, &[byte; 6000]).unwrap());
                    assert!(offsets().all(|offset| bytes(&clone, offset, 16384) == expected));
                    clone.roll_to(instant);
                    if round % byte == 0 {
                        store.budget.collect_garbage();
                    }
                }
                clone.erase().unwrap();
            });
        }
    });
    store.budget.collect_garbage();
    assert_eq!(store.budget.used_bytes(), used);
    assert!(offsets().all(|offset| bytes(&parent, offset, 16384) == [1; 16384]));
}
