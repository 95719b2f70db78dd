//! Imports in `src` point down the layers, and close no cycle within one.

mod cases;
mod flags;
mod modules;
mod resolve;
mod rules;

use std::fs;
use std::path::Path;

use modules::Sources;

fn read_sources(root: &Path, folder: &Path, sources: &mut Sources) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            read_sources(root, &path, sources);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let name = path.strip_prefix(root).unwrap().to_str().unwrap();
            sources.insert(name.to_owned(), fs::read_to_string(&path).unwrap());
        }
    }
}

#[test]
fn src_keeps_to_its_layers() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut sources = Sources::new();
    read_sources(&root, &root, &mut sources);
    assert!(sources.contains_key("main.rs"));
    let breaches = [rules::breaches(&sources), flags::naming_flags(&sources)].concat();
    assert!(breaches.is_empty(), "\n{}\n", breaches.join("\n"));
}
