use std::fs;

use serde_json::{Value, json};

use super::Manifest;
use crate::api::{Cache, Cut, Keep, Options};
use crate::engine::metadata::{Endpoint, Metadata, Phase};
use crate::engine::storage::Storage;
use crate::engine::store::Description;
use crate::engine::testing::TestDisk;
use crate::host::{FileId, Process};

fn with_rules() -> TestDisk {
    let options = Options {
        cache: Some(Cache::Volatile),
        serial: Some("S".into()),
        ..Options::default()
    };
    let test = TestDisk::with(1 << 20, options);
    test.add_rule("bad-sector --lba 5-9");
    test.add_rule("delay --delay 1ms --chance 0.5 --seed 3 --on write");
    test
}

fn reopen(test: &TestDisk) -> Metadata {
    Storage::new(test.folder.path(), 1 << 30).recover().unwrap()[0].metadata()
}

/// The phase in which a disk comes back after an edit of its manifest.
fn phase_after(edit: impl FnOnce(&mut Value)) -> Phase {
    let test = with_rules();
    let path = test
        .folder
        .path()
        .join(format!("{0}/{0}.json", test.disk.id));
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert_eq!(
        (&manifest["format"], manifest.get("requires")),
        (&json!(1), None)
    );
    edit(&mut manifest);
    fs::write(&path, manifest.to_string()).unwrap();
    reopen(&test).phase
}

#[test]
fn a_record_comes_back_as_it_was() {
    let test = with_rules();
    test.disk
        .power_cut(Cut {
            keep: Keep::Random,
            seed: 1,
            after: Some(9),
        })
        .unwrap();
    let edited = test.disk.edit(|metadata| {
        (metadata.has_backstore, metadata.scsi_settings) = (true, 3);
        metadata.owner = Some(Process { pid: 1, started: 2 });
        let endpoint = |address: &str, file| Endpoint {
            transport: "nbd".into(),
            address: address.into(),
            file,
        };
        metadata.endpoints = vec![
            endpoint("/a", Some(FileId([1, 2, 3]))),
            endpoint("127.0.0.1:1", None),
        ];
    });
    edited.unwrap();
    assert_eq!(reopen(&test), test.disk.metadata());
}

#[test]
fn what_is_unknown_or_impossible_is_refused_by_name() {
    type Edit = fn(&mut Value);
    let edits: [(Edit, &str); 9] = [
        (
            |all| (all["format"], all["requires"]) = (json!(2), json!(["wings"])),
            "feature \"wings\"",
        ),
        (|all| all["format"] = json!(3), "format version 3"),
        (|all| all["colour"] = json!(1), "colour"),
        (|all| all["disk"]["options"]["colour"] = json!(1), "colour"),
        (
            |all| all["disk"]["faults"]["rules"][0]["rule"]["kind"] = json!("melt"),
            "melt",
        ),
        (|all| all["disk"]["block_size"] = json!(0), "a block is"),
        (|all| all["disk"]["size"] = json!(u64::MAX), "size"),
        (
            |all| all["disk"]["faults"]["rules"][0]["slot"] = json!(999),
            "rule 1",
        ),
        (
            |all| all["disk"]["faults"]["rules"][0]["blocks"][0]["last"] = json!(u64::MAX),
            "rule 1",
        ),
    ];
    for (edit, expected) in edits {
        let phase = phase_after(edit);
        assert!(
            matches!(&phase, Phase::Failed(reason) if reason.contains(expected)),
            "{expected}: {phase:?}"
        );
    }
}

#[test]
fn a_passing_failure_that_the_first_release_has_stored_is_over() {
    let unusable =
        |reason: &str| phase_after(|all| all["disk"]["phase"] = json!({ "unusable": reason }));
    assert_eq!(
        unusable("its thread panicked; restart the daemon"),
        Phase::Ready
    );
    assert_eq!(
        unusable("its image is gone"),
        Phase::Failed("its image is gone".into())
    );
}

#[test]
fn a_persistent_disk_requires_its_feature() {
    let test = TestDisk::with(
        1 << 20,
        Options {
            persist: true,
            ..Options::default()
        },
    );
    let text = fs::read_to_string(
        test.folder
            .path()
            .join(format!("{0}/{0}.json", test.disk.id)),
    )
    .unwrap();
    assert!(
        text.starts_with(r#"{"format":2,"requires":["persist"],"#),
        "{text}"
    );
    assert!(reopen(&test).config.options.persist);
}

#[test]
fn each_kind_of_device_requires_its_features_and_comes_back() {
    let options = Options::from_cfgstring("vendor=;io-opt=64K;removable").unwrap();
    let test = TestDisk::with(1 << 20, options);
    test.add_rule("short");
    test.disk.eject(false).unwrap();
    let edited = test.disk.edit(|metadata| {
        (metadata.tray.locked, metadata.health.temperature) = (true, Some(50));
        metadata.self_tests.push((
            scsi::SelfTest {
                code: 1,
                passed: false,
            },
            scsi::SelfTestDetail {
                hours: 7,
                bad_block: Some(9),
            },
        ));
    });
    edited.unwrap();
    assert_eq!(
        Manifest::of(&test.disk.metadata()).requires(),
        [
            "io-opt",
            "removable",
            "padded-identity",
            "health",
            "health-details",
            "fault-short"
        ]
    );
    assert_eq!(reopen(&test), test.disk.metadata());
}
