//! The figures of "Memory" in `docs/store.md`.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;

use super::{reopen, saved_volume, scratch};
use crate::engine::store::{MAX_SIZE, PAGE_SIZE};

const WRITES: u64 = 1024;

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
            let allocated = volume.pool.file.metadata().unwrap().blocks() * 512 / PAGE_SIZE;
            let header_and_anchor = 2;
            let spare = allocated - used - header_and_anchor;
            assert!(spare <= used / 256, "{spare} spare pages beside {used}");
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
