use std::panic::{AssertUnwindSafe, catch_unwind};

use scsi::{Store, StoreError};

use super::testing::TestDisk;

#[test]
fn a_panic_in_a_transaction_leaves_the_disk_as_it_was_to_other_queues() {
    let disk = &TestDisk::new(1 << 20).disk;
    disk.enter().write(0, &[1]).unwrap();
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        disk.enter().atomically(|store| -> Result<(), StoreError> {
            store.write(0, &[2])?;
            panic!("in a queue")
        })
    }));
    assert!(panicked.is_err());
    let (mut session, mut bytes) = (disk.enter(), [9; 2]);
    session
        .write(1, &[3])
        .and_then(|()| session.read(0, &mut bytes))
        .unwrap();
    assert_eq!(bytes, [1, 3]);
}

#[test]
fn a_report_that_holds_the_lock_is_not_held_up_by_a_queue_that_waits_for_it() {
    let test = TestDisk::new(1 << 20);
    let (disk, (done, finished)) = (test.disk.clone(), std::sync::mpsc::channel());
    std::thread::spawn(move || {
        let first = disk.state();
        let queue = disk.clone();
        let writer = std::thread::spawn(move || queue.enter().write(0, &[1]));
        while !disk.has_waiting_writer() {
            std::thread::yield_now();
        }
        disk.report_snapshots();
        drop(first);
        done.send(writer.join().unwrap())
    });
    let outcome = finished.recv_timeout(std::time::Duration::from_secs(60));
    assert_eq!(outcome, Ok(Ok(())));
}
