mod cases;
mod format_1;
mod model;
mod properties;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;

use super::{Found, Store, Volume};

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
