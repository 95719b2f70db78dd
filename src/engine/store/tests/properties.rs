use std::cell::RefCell;
use std::fs;
use std::path::Path;
use std::rc::Rc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::model::{Bytes, Operation, Span, World, contents, operations};
use super::survey::check_surveys;
use super::{ON_STEP, reopen, scratch};

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..Default::default()
    }
}

fn copy_store(from: &Path, to: &Path) {
    for pool in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let folder = to.join(pool.file_name());
        fs::create_dir(&folder).unwrap();
        for file in fs::read_dir(pool.path()).unwrap().map(Result::unwrap) {
            fs::write(
                folder.join(file.file_name()),
                fs::read(file.path()).unwrap(),
            )
            .unwrap();
        }
    }
}

fn between(found: &Bytes, before: &Bytes, after: &Bytes) -> bool {
    found == before
        || found == after
        || (0..found.len()).all(|at| found[at] == before[at] || found[at] == after[at])
}

fn kill_at_every_step(operations: &[(Operation, usize)]) -> Result<(), TestCaseError> {
    let folder = scratch();
    let mut world = World::new(folder.path());
    let remains = Rc::new(RefCell::new(Vec::new()));
    let mut steps = 0;
    for (operation, choice) in operations {
        let before = world.model.clone();
        let (path, seen) = (folder.path().to_owned(), remains.clone());
        ON_STEP.set(Some(Box::new(move || {
            let copy = scratch();
            copy_store(&path, copy.path());
            seen.borrow_mut().push(contents(&reopen(copy.path()).1));
        })));
        world.apply(operation, *choice);
        ON_STEP.take();
        let after = &world.model;
        let may_tear = matches!(
            operation,
            Operation::Write(..)
                | Operation::Discard(_)
                | Operation::DiscardFromWindow(_)
                | Operation::Flush
                | Operation::FlushRange(_)
                | Operation::PowerCut { .. }
        );
        for found in remains.take() {
            steps += 1;
            let torn_only_within_the_operation = may_tear
                && found.keys().eq(before.keys())
                && found.iter().all(|(id, disk)| {
                    between(&disk.live, &before[id].live, &after[id].live)
                        && between(&disk.flushed, &before[id].flushed, &after[id].flushed)
                        && disk.snapshots == before[id].snapshots
                });
            prop_assert!(
                found == before || &found == after || torn_only_within_the_operation,
                "during {operation:?}"
            );
        }
    }
    prop_assert!(steps > 0);
    Ok(())
}

proptest! {
    #![proptest_config(config(48))]

    #[test]
    fn the_store_matches_plain_copies_and_returns_all_memory(operations in operations(60)) {
        let folder = scratch();
        let mut world = World::new(folder.path());
        for (operation, choice) in &operations {
            world.apply(operation, *choice);
            prop_assert!(contents(&world.volumes) == world.model, "after {operation:?}");
        }
        world.store.budget.collect_garbage();
        check_surveys(&world.volumes);
        while !world.volumes.is_empty() {
            world.apply(&Operation::Delete, 0);
        }
        world.store.budget.collect_garbage();
        prop_assert_eq!(world.store.budget.used_bytes(), 0);
        prop_assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}

proptest! {
    #![proptest_config(config(16))]

    #[test]
    fn a_kill_at_any_step_leaves_a_valid_store(operations in operations(30)) {
        kill_at_every_step(&operations)?;
    }
}

/// Random operations seldom make the live tree, the flushed tree and the snapshot all differ.
#[test]
fn a_kill_never_splits_a_durable_rollback() {
    let write = |seed| Operation::Write(Span::FIRST_BYTE, seed);
    let operations = [
        Operation::Create,
        write(1),
        Operation::Snapshot,
        write(2),
        Operation::Flush,
        write(3),
        Operation::DurableRollback,
    ];
    kill_at_every_step(&operations.map(|operation| (operation, 0))).unwrap();
}
