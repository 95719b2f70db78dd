//! The kernel's side of a ublk queue, for tests. A sparse file stands in for the character device.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::abi::{self, Descriptor};
use super::queue::{Queue, Tags};
use crate::engine::{Disk, Operation, Request};
use crate::transport::thread::contain_panic;

const DEPTH: u16 = 64;

pub struct MockTags {
    descriptors: Vec<Option<Descriptor>>,
    committed: Vec<(u16, i32)>,
    /// Looking at this tag panics.
    poisoned: Option<u16>,
}

impl Tags for MockTags {
    fn descriptor(&self, tag: u16) -> Descriptor {
        assert_ne!(Some(tag), self.poisoned, "a poisoned tag");
        self.descriptors[usize::from(tag)].expect("a tag that is out")
    }

    fn commit(&mut self, tag: u16, result: i32) {
        self.descriptors[usize::from(tag)]
            .take()
            .expect("a tag that is out");
        self.committed.push((tag, result));
    }

    fn commit_append(&mut self, tag: u16, result: i32, _: u64) {
        self.commit(tag, result);
    }
}

pub struct Kernel<'a> {
    device: &'a File,
    queue: Queue<'a, MockTags>,
    batch: Vec<u16>,
}

impl<'a> Kernel<'a> {
    pub fn new(device: &'a File) -> Self {
        let tags = MockTags {
            descriptors: vec![None; DEPTH.into()],
            committed: Vec::new(),
            poisoned: None,
        };
        Kernel {
            device,
            queue: Queue::new(tags, device, 0, DEPTH),
            batch: Vec::new(),
        }
    }

    /// Returns the request's tag.
    pub fn submit(&mut self, request: &Request, data: &[u8]) -> u16 {
        let operation = match request.operation {
            Operation::Read => abi::OP_READ,
            Operation::Write => abi::OP_WRITE,
            Operation::Flush => abi::OP_FLUSH,
            Operation::Discard => abi::OP_DISCARD,
            Operation::Zero { unmap: true } => abi::OP_WRITE_ZEROES,
            Operation::Zero { unmap: false } => abi::OP_WRITE_ZEROES | abi::IO_F_NOUNMAP,
            other => panic!("ublk has no {other:?}"),
        };
        let descriptors = &mut self.queue.port.tags.descriptors;
        let tag = descriptors
            .iter()
            .position(Option::is_none)
            .expect("a free tag");
        descriptors[tag] = Some(Descriptor {
            op_flags: operation | if request.fua { abi::IO_F_FUA } else { 0 },
            sectors: (request.len() >> abi::SECTOR_SHIFT) as u32,
            start_sector: request.range.start >> abi::SECTOR_SHIFT,
            address: 0,
        });
        self.device
            .write_all_at(data, abi::data_offset(0, tag as u16))
            .unwrap();
        self.batch.push(tag as u16);
        tag as u16
    }

    /// Runs a batch as the queue's thread does, and gives each result with the bytes that it counts.
    pub fn run(&mut self, disk: &Disk) -> Vec<(u16, Result<Vec<u8>, i32>)> {
        self.queue
            .serve_batch(disk, &std::mem::take(&mut self.batch), || false);
        let result = |(tag, result): (u16, i32)| {
            let mut data = vec![0; result.max(0) as usize];
            self.device
                .read_exact_at(&mut data, abi::data_offset(0, tag))
                .unwrap();
            (tag, if result < 0 { Err(-result) } else { Ok(data) })
        };
        self.queue
            .port
            .tags
            .committed
            .drain(..)
            .map(result)
            .collect()
    }
}

#[test]
fn a_panic_fails_its_request_and_the_queue_goes_on() {
    let (test, device) = (
        crate::engine::testing::TestDisk::new(1 << 20),
        tempfile::tempfile().unwrap(),
    );
    let mut kernel = Kernel::new(&device);
    let write = Request::new(Operation::Write, 0, 512, false);
    let tags = [1, 2, 3].map(|byte| kernel.submit(&write, &[byte; 512]));
    kernel.queue.port.tags.poisoned = Some(tags[1]);
    let results = contain_panic(|| kernel.run(&test.disk)).expect("it is contained");
    assert_eq!(
        results,
        [
            (tags[0], Ok(vec![1; 512])),
            (tags[1], Err(libc::EIO)),
            (tags[2], Ok(vec![3; 512]))
        ]
    );
}
