//! A store whose manifest or pool has been changed. Its disk is served or refused, and can be deleted.
#![no_main]

use std::fs;
use std::os::unix::fs::FileExt;

use arbitrary::Arbitrary;
use serde_json::{Value, json};
use tcmu_mem_fuzz::api::{Cache, Cut, Keep, Options};
use tcmu_mem_fuzz::engine::Storage;
use tcmu_mem_fuzz::engine::testing::TestDisk;
use tcmu_mem_fuzz::exercise;

#[derive(Debug, Arbitrary)]
enum Change {
    /// The value at this place among all of the manifest's.
    Value(u8, New),
    ManifestByte(u16, u8),
    PoolWord {
        page: u8,
        word: u16,
        value: u8,
    },
}

#[derive(Debug, Arbitrary)]
enum New {
    Small(u8),
    Shifted(u8, u8),
    Number(u64),
    Float(f64),
    Text(String),
    Json(String),
    /// A copy of the value at another place.
    Like(u8),
}

fn places(value: &Value, at: String, found: &mut Vec<String>) {
    match value {
        Value::Object(fields) => fields
            .iter()
            .for_each(|(key, value)| places(value, format!("{at}/{key}"), found)),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .for_each(|(index, value)| places(value, format!("{at}/{index}"), found)),
        _ => {}
    }
    found.push(at);
}

fn replace(manifest: &mut Value, place: u8, new: &New) {
    let mut all = Vec::new();
    places(manifest, String::new(), &mut all);
    let pointer = |place: u8| &all[usize::from(place) % all.len()];
    let value = match new {
        New::Small(number) => json!(number),
        New::Shifted(number, shift) => json!(u64::from(*number) << (shift % 64)),
        New::Number(number) => json!(number),
        New::Float(number) => json!(number),
        New::Text(text) => json!(text),
        New::Json(text) => serde_json::from_str(text).unwrap_or_default(),
        New::Like(other) => manifest
            .pointer(pointer(*other))
            .cloned()
            .unwrap_or_default(),
    };
    if let Some(old) = manifest.pointer_mut(pointer(place)) {
        *old = value;
    }
}

libfuzzer_sys::fuzz_target!(|changes: [Option<Change>; 4]| {
    let test = TestDisk::with(
        1 << 30,
        Options {
            cache: Some(Cache::Volatile),
            ..Options::default()
        },
    );
    exercise(&test.disk);
    test.disk.snapshot("s").unwrap();
    exercise(&test.disk);
    test.disk.add_fault(tcmu_mem_fuzz::rule(0)).unwrap();
    test.disk.add_fault(tcmu_mem_fuzz::rule(1)).unwrap();
    test.disk
        .power_cut(Cut {
            keep: Keep::Random,
            seed: 1,
            after: Some(2),
        })
        .unwrap();
    let folder = test.folder.path().join(&test.disk.id);
    let path = folder.join(format!("{}.json", test.disk.id));
    let TestDisk {
        disk,
        folder: store,
    } = test;
    drop(disk);

    let mut bytes = fs::read(&path).unwrap();
    for change in changes.iter().flatten() {
        match change {
            Change::Value(place, new) => {
                if let Ok(mut manifest) = serde_json::from_slice(&bytes) {
                    replace(&mut manifest, *place, new);
                    bytes = manifest.to_string().into_bytes();
                }
            }
            Change::ManifestByte(at, byte) => {
                let at = usize::from(*at) % bytes.len();
                bytes[at] = *byte;
            }
            Change::PoolWord { page, word, value } => {
                let pool = fs::File::options()
                    .write(true)
                    .open(folder.join("pool"))
                    .unwrap();
                let at = u64::from(page % 24) * 4096 + u64::from(word % 1024) * 4;
                pool.write_all_at(&u32::from(*value).to_ne_bytes(), at)
                    .unwrap();
            }
        }
    }
    fs::write(&path, bytes).unwrap();

    let storage = Storage::new(store.path(), 1 << 30);
    for disk in storage.recover().unwrap() {
        exercise(&disk);
        let _ = disk
            .check_rollback("s")
            .and_then(|snapshot| disk.rollback(snapshot));
        storage.erase(&disk).unwrap();
    }
    assert_eq!(storage.used_bytes(), 0);
});
