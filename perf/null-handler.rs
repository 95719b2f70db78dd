//! The limit of TCMU: our own ring, answering reads and writes without touching their data.
//!
//! It serves every backstore of the subtype `null`, and is only for benchmarks: reads return whatever
//! the kernel's data area last held.

use std::time::Duration;

use scsi::{Config, DataIn, Identity, Store, StoreError, Unit};
use uio::netlink::Events;
use uio::{Backstore, Device, Polling, Priority, Status, Wake};

/// As `tcmu-mem serve` has them.
const POLL: Duration = Duration::from_millis(1);
const BATCH: usize = 128;

struct Nothing;

impl Store for Nothing {
    fn read(&mut self, _offset: u64, _buffer: &mut [u8]) -> Result<(), StoreError> {
        Ok(())
    }

    fn write(&mut self, _offset: u64, _data: &[u8]) -> Result<(), StoreError> {
        Ok(())
    }
}

fn serve(backstore: &Backstore) -> Result<(), uio::Error> {
    let geometry = backstore.geometry()?;
    let identity = Identity {
        vendor: "NULL".into(),
        product: "null".into(),
        revision: "1".into(),
        serial: backstore.name.clone(),
    };
    let mut unit = Unit::new(Config {
        optimal_transfer_blocks: geometry.max_transfer_blocks,
        ..Config::new(geometry.size, geometry.block_size, identity)
    });
    let mut priority = Priority::default();
    let (mut device, mut polling) = (Device::open(backstore)?, Polling::new(POLL));
    loop {
        if !polling.poll(|| device.ring.has_work()) {
            while !device.ring.has_work() {
                if device.wait(None)? == Wake::Removed {
                    return Ok(());
                }
            }
        }
        polling.start_work();
        let served = device.serve_batch(BATCH, |cdb, mut buffer, sense| {
            // READ and WRITE of every length skip even the parser.
            if cdb[0] & 0x1D == 0x08 {
                while !buffer.take(usize::MAX).is_empty() {}
                return buffer.finish(Status::Good);
            }
            let mut bytes = vec![0; buffer.remaining()];
            let mut data = scsi::Buffer::new(&mut bytes);
            if let Err(error) = unit.execute(cdb, &mut data, &mut Nothing) {
                unit.encode_sense(error, sense);
                return buffer.finish(Status::CheckCondition);
            }
            let len = buffer.remaining() - data.room();
            let mut reply = &bytes[..len];
            while !reply.is_empty() {
                let piece = buffer.take(reply.len());
                piece.copy_from_slice(&reply[..piece.len()]);
                reply = &reply[piece.len()..];
            }
            buffer.finish(Status::Good)
        })?;
        priority.follow(served);
    }
}

fn main() -> Result<(), uio::Error> {
    let mut events = Events::subscribe()?;
    let mut served: Vec<Backstore> = Vec::new();
    loop {
        served.retain(Backstore::exists);
        for backstore in uio::scan("null") {
            if !served.contains(&backstore) {
                served.push(backstore.clone());
                std::thread::spawn(move || {
                    serve(&backstore).inspect_err(|error| eprintln!("{error}"))
                });
            }
        }
        events.next_event()?;
    }
}
