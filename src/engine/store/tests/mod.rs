mod cases;
mod damage;
mod memory;
mod model;
mod properties;
mod survey;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;

use super::{Found, Store, Survey, Volume};

thread_local! {
    static ON_STEP: RefCell<Option<Box<dyn FnMut()>>> = RefCell::new(None);
}

/// Steps that the hook itself causes, in its copy of the store, do not count.
pub fn at_step() {
    if let Some(mut hook) = ON_STEP.take() {
        hook();
        ON_STEP.set(Some(hook));
    }
}

fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").expect("a tmpfs at /dev/shm")
}

fn reopen(folder: &Path) -> (Store, BTreeMap<String, Volume>) {
    let store = Store::new(folder, 1 << 30);
    let whole = |found| match found {
        Found::Whole {
            id,
            volume,
            disk: (),
        } => (id, volume),
        Found::Unreadable { reason, .. } => panic!("{reason}"),
    };
    let volumes = store.recover().unwrap().into_iter().map(whole).collect();
    (store, volumes)
}

fn saved_volume(folder: &Path, limit: u64) -> (Store, Volume) {
    let store = Store::new(folder, limit);
    let mut volume = store.create("a").unwrap();
    volume.save(&()).unwrap();
    (store, volume)
}

fn bytes(volume: &Volume, offset: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0xEE; len];
    volume.read(offset, &mut bytes);
    bytes
}

fn own_bytes(volume: &Volume, tag: Option<&str>) -> u64 {
    volume.budget().collect_garbage();
    let mut survey = Survey::default();
    loop {
        if let Some(bytes) = volume.survey(tag, &mut survey) {
            return bytes;
        }
    }
}
