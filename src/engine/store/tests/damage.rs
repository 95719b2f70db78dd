//! What a start makes of files that something else has changed.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use nix::fcntl::{FallocateFlags, fallocate};

use super::{bytes, reopen, saved_volume, scratch};
use crate::engine::store::{Found, Store};

const PAGE: u64 = 4096;
const LIMIT: u64 = 1 << 30;
/// In `small_store` the header is followed by the anchor, four nodes, two data pages and a free page.
const ANCHOR: u64 = 1;
const LEAF: u64 = 5;
const END: u64 = 9;

fn open(folder: &Path) -> File {
    File::options()
        .write(true)
        .open(folder.join("a/pool"))
        .unwrap()
}

fn put(folder: &Path, position: u64, bytes: &[u8]) {
    open(folder).write_all_at(bytes, position).unwrap();
}

fn allocate(folder: &Path, mode: FallocateFlags, pages: Range<u64>) {
    let len = (pages.end - pages.start) * PAGE;
    fallocate(open(folder), mode, (pages.start * PAGE) as i64, len as i64).unwrap();
}

fn punch(folder: &Path, page: u64) {
    let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    allocate(folder, mode, page..page + 1);
}

fn cut(folder: &Path, pages: u64) {
    open(folder).set_len(pages * PAGE).unwrap();
}

/// Without seals it is what the first release writes.
fn small_store(sealed: bool) -> tempfile::TempDir {
    let folder = scratch();
    saved_volume(folder.path(), LIMIT)
        .1
        .write(0, &[1; 8192])
        .unwrap();
    put(folder.path(), (END - 1) * PAGE, &[9; PAGE as usize]);
    if !sealed {
        put(folder.path(), 12, &[0; PAGE as usize - 12]);
        put(folder.path(), ANCHOR * PAGE + 12, &[0; PAGE as usize - 12]);
    }
    folder
}

fn assert_refused(folder: &Path, expected: &str) {
    let pool = folder.join("a/pool");
    let state = || {
        (
            fs::read(&pool).ok(),
            fs::metadata(&pool).ok().map(|file| file.blocks()),
        )
    };
    let before = state();
    let store = Store::new(folder, LIMIT);
    let found = store.recover::<()>().unwrap();
    assert!(state() == before, "changed, for {expected}");
    assert!(!found.is_empty());
    for disk in found {
        let Found::Unreadable { id, reason, .. } = disk else {
            panic!("accepted, not {expected}");
        };
        assert!(reason.contains(expected), "{reason}");
        store.remove_unreadable(&id).unwrap();
    }
    assert!(reopen(folder).1.is_empty());
}

type Damage = (fn(&Path), &'static str);

#[test]
fn a_damaged_store_is_refused_and_left_alone() {
    let damages: [Damage; 9] = [
        (|at| put(at, 8, &2u32.to_le_bytes()), "format version 2"),
        (|at| punch(at, 0), "no valid header"),
        (
            |at| put(at, PAGE, &99_999u32.to_ne_bytes()),
            "outside the file",
        ),
        (|at| put(at, 2 * PAGE, &2u32.to_ne_bytes()), "two uses"),
        (|at| cut(at, LEAF + 1), "outside the file"),
        (
            |at| [LEAF + 2, 99].into_iter().for_each(|end| cut(at, end)),
            "is missing",
        ),
        (
            |at| fs::remove_file(at.join("a/pool")).unwrap(),
            "cannot be opened",
        ),
        (
            |at| fs::write(at.join("a/a.json"), r#"{"format":7}"#).unwrap(),
            "format version 7",
        ),
        (
            |at| fs::write(at.join("a/a.json"), "{").unwrap(),
            "manifest is damaged",
        ),
    ];
    for sealed in [false, true] {
        for (damage, expected) in damages {
            let folder = small_store(sealed);
            damage(folder.path());
            assert_refused(folder.path(), expected);
        }
        for page in ANCHOR..END - 1 {
            let folder = small_store(sealed);
            punch(folder.path(), page);
            assert_refused(folder.path(), "is missing");
        }
    }
}

#[test]
fn seals_show_damage_that_leaves_valid_trees() {
    let damages: [Damage; 3] = [
        (
            |at| put(at, ANCHOR * PAGE, &[0; PAGE as usize]),
            "anchor is lost",
        ),
        (
            |at| {
                cut(at, LEAF);
                allocate(at, FallocateFlags::empty(), 0..END);
            },
            "is missing",
        ),
        (
            |at| {
                let other = scratch();
                Store::new(other.path(), LIMIT).create("b").unwrap();
                fs::rename(other.path().join("b/pool"), at.join("a/pool")).unwrap();
            },
            "another disk's",
        ),
    ];
    for (damage, expected) in damages {
        let folder = small_store(true);
        damage(folder.path());
        assert_refused(folder.path(), expected);
    }
}

#[test]
fn a_clone_is_sealed_however_many_came_and_went_before_it() {
    let folder = scratch();
    let (_store, mut volume) = saved_volume(folder.path(), LIMIT);
    let instant = volume.freeze(0);
    let clone = |id: &str| volume.clone_from(&instant, id).unwrap();
    let mut many: Vec<_> = (0..400).map(|id| clone(&id.to_string())).collect();
    many[399].save(&()).unwrap();
    many.drain(..399).for_each(|mut gone| gone.erase().unwrap());
    let mut last = clone("last");
    last.save(&()).unwrap();
    assert_eq!(reopen(folder.path()).1.len(), 3);
    put(
        folder.path(),
        u64::from(last.anchor) * PAGE,
        &[0; PAGE as usize],
    );
    assert_refused(folder.path(), "anchor is lost");
}

/// The first release, killed on a kernel that cannot fault pages in ahead of their use.
#[test]
fn pages_that_the_first_release_allocated_and_never_touched_are_not_damage() {
    for page in ANCHOR..END - 1 {
        let folder = small_store(false);
        punch(folder.path(), page);
        allocate(folder.path(), FallocateFlags::empty(), page..page + 1);
        let (_store, volumes) = reopen(folder.path());
        let first_byte = u8::from(page == LEAF + 2);
        assert_eq!(bytes(&volumes["a"], 0, 1), [first_byte]);
    }
}
