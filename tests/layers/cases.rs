//! The check itself, on made-up trees.

use crate::modules::Sources;
use crate::rules::breaches;

const MAIN: &str = "mod cli; mod daemon; mod transport; mod engine; mod image; mod host;
    use tcmu_mem::api; struct Role; fn main() { cli::main(); daemon::serve() }";

fn check(files: &[(&str, &str)]) -> Vec<String> {
    let roots = [
        ("main.rs", MAIN),
        ("lib.rs", "pub mod api; pub use api::*;"),
    ];
    let files = roots.iter().chain(files);
    breaches(&Sources::from_iter(
        files.map(|&(name, text)| (name.to_owned(), text.to_owned())),
    ))
}

/// An engine of `mod.rs` and the children `a` and `b`.
fn check_engine(top: &str, a: &str, b: &str) -> Vec<String> {
    check(&[
        ("engine/mod.rs", &format!("mod a; mod b; {top}")),
        ("engine/a.rs", &format!("pub struct A; {a}")),
        ("engine/b.rs", &format!("pub struct B; {b}")),
    ])
}

#[test]
fn every_spelling_of_a_path_that_points_up_is_found() {
    for code in [
        "use crate::daemon::Registry;",
        "use crate::{api::Rule, daemon::{self as up}};",
        "pub use crate::daemon::*;",
        "use super::super::daemon;",
        "fn f() { crate::daemon::serve() }",
        "fn f() { use crate::daemon::serve; }",
        "fn f(_: Vec<<u8 as crate::daemon::Trait>::Out>) {}",
        "fn f() { println!(\"{}\", [1, crate::daemon::N][0]) }",
        "fn f() { m!(0..crate::daemon::N) }",
        "macro_rules! m { () => { $crate::daemon::serve() } }",
        "m! { use crate::{api::Rule, daemon::Registry}; }",
        "struct S { #[arg(value_parser = crate::daemon::parse)] field: u8 }",
        "use crate as root; fn f() { root::daemon::serve() }",
        "#[cfg(test)] mod tests { use crate::daemon::Registry; }",
    ] {
        let found = check_engine("", code, "");
        let expected = "engine/a.rs:1: engine may not use daemon";
        assert!(
            found.iter().any(|line| line == expected),
            "{code}: {found:?}"
        );
    }
}

#[test]
fn some_layers_may_not_use_all_that_is_below() {
    for (layer, path, other) in [
        ("cli", "crate::daemon::serve", "daemon"),
        ("cli", "crate::transport::Nbd", "transport"),
        ("cli", "crate::engine::Disk", "engine"),
        ("engine", "crate::image::Source", "image"),
        ("api", "crate::host::Process", "host"),
        ("daemon", "crate::Role", "main.rs"),
    ] {
        assert_eq!(
            check(&[(&format!("{layer}.rs"), &format!("use {path};"))]),
            [format!("{layer}.rs:1: {layer} may not use {other}")]
        );
    }
}

#[test]
fn paths_that_point_down_or_out_pass() {
    let code = "use crate::{api::Rule, host}; use tcmu_mem::api::Spec; use std::fs;
        pub(crate) fn f(daemon: u8) { other::daemon::f(daemon, \"crate::cli\") }";
    assert_eq!(check_engine("", code, "use super::a::A;"), [""; 0]);
}

#[test]
fn the_library_may_re_export_the_api_at_its_root() {
    let files = [
        ("api/mod.rs", "mod client; pub use client::Client;"),
        ("api/client.rs", "pub struct Client;"),
        ("cli.rs", "use tcmu_mem::Client;"),
    ];
    assert_eq!(check(&files), [""; 0]);
}

#[test]
fn no_code_hides_outside_the_layers() {
    assert_eq!(
        check(&[("lib.rs", "mod util {}"), ("host/stray.rs", "")]),
        [
            "host/stray.rs: no plain `mod` declaration leads to it",
            "util is not a layer"
        ]
    );
}

#[test]
fn a_cycle_is_found_directly_and_through_re_exports() {
    for (top, a) in [
        ("", "use super::b::B;"),
        ("", "fn f() { assert!(crate::engine::b::ok()) }"),
        ("pub use b::B;", "use super::B;"),
        ("pub use self::b::B as C;", "use crate::engine::C;"),
        ("pub use b::*;", "use super::B;"),
        ("pub use b::B;", "use super::*; fn f(_: B) {}"),
    ] {
        assert_eq!(
            check_engine(top, a, "use super::a::A;"),
            ["cycle: engine/a -> engine/b (engine/a.rs:1) -> engine/a (engine/b.rs:1)"],
            "{a}"
        );
    }
}

#[test]
fn the_items_of_mod_rs_are_a_node() {
    let (a, b) = ("use super::B;", "use super::Disk;");
    let top = "pub use {a::A, b::B}; struct Disk; fn f(a: u8) -> u8 { m!(x.A); a }";
    assert_eq!(check_engine(top, a, b), [""; 0]);
    assert_eq!(
        check_engine("pub use {a::A, b::B}; struct Disk(A);", a, b),
        [
            "cycle: engine/a -> engine/b (engine/a.rs:1) -> engine/mod.rs (engine/b.rs:1) \
             -> engine/a (engine/mod.rs:1)"
        ]
    );
}

#[test]
fn a_folder_is_one_node() {
    let tree = |tree| {
        check(&[
            ("engine/mod.rs", "mod disk; mod store;"),
            ("engine/disk.rs", "use super::store::Pool;"),
            (
                "engine/store/mod.rs",
                "mod pool; mod tree; pub use pool::Pool;",
            ),
            (
                "engine/store/pool.rs",
                "pub struct Pool(super::tree::Tree);",
            ),
            ("engine/store/tree.rs", tree),
        ])
    };
    assert_eq!(tree("pub struct Tree(super::Pool);"), [""; 0]);
    assert_eq!(tree("use crate::engine::disk::Disk;").len(), 1);
}

#[test]
fn tests_may_close_a_cycle() {
    for a in [
        "#[cfg(test)] mod tests { use crate::engine::b::B; }",
        "impl A { #[cfg(test)] fn f(_: super::b::B) {} }",
    ] {
        assert_eq!(check_engine("", a, "use super::a::A;"), [""; 0]);
    }
    let a = "#[cfg(not(test))] use super::b::B;";
    assert_eq!(check_engine("", a, "use super::a::A;").len(), 1);
}
