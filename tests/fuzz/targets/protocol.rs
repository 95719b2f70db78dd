//! Any bytes on the control socket. What the daemon accepts is then done to a disk.
#![no_main]

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use tcmu_mem_fuzz::api::{Cache, Connection, Frame, Options, Request, Source};
use tcmu_mem_fuzz::engine::testing::TestDisk;
use tcmu_mem_fuzz::engine::{Config, Metadata, Phase, Storage};
use tcmu_mem_fuzz::exercise;

fn serve(connection: &mut Connection, request: Request) -> tcmu_mem_fuzz::api::Result<()> {
    let test = TestDisk::with(
        1 << 20,
        Options {
            cache: Some(Cache::Volatile),
            ..Options::default()
        },
    );
    let mut disk = test.disk.clone();
    match request {
        Request::Create(spec) => {
            let config = match spec.source {
                Source::Clone(_) => disk.config().of_clone(&spec, 1 << 20)?,
                _ => Config::of(&spec)?,
            };
            disk = Storage::new(test.folder.path(), 1 << 20)
                .create(Metadata::new(config, Phase::Creating))?;
            let len = loop {
                match connection.receive_frame() {
                    Ok(Frame::Bytes(offset, bytes)) => disk.load(offset, bytes)?,
                    Ok(Frame::End(len)) => break len,
                    Ok(Frame::Step(_)) => {}
                    Err(_) => break 0,
                }
            };
            disk.finish_loading(len)?;
            spec.faults
                .into_iter()
                .try_for_each(|rule| disk.add_fault(rule).map(drop))?;
        }
        Request::Resize { size, .. } => disk.grow(size).map(drop)?,
        Request::Snapshot { tag, .. } => disk.snapshot(&tag)?,
        Request::FaultAdd { rule, .. } => disk.add_fault(rule).map(drop)?,
        Request::FaultClear { id, .. } => disk.clear_faults(id)?,
        Request::PowerCut { cut, .. } => disk.power_cut(cut)?,
        _ => {}
    }
    exercise(&disk);
    // Whatever the daemon stores, the next one can open.
    for found in Storage::new(test.folder.path(), 1 << 30).recover()? {
        assert!(found.is_on_file(), "{:?}", found.metadata().phase);
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut client, daemon) = UnixStream::pair().unwrap();
    // No more than the socket takes without a reader.
    client
        .write_all(&bytes[..bytes.len().min(32 << 10)])
        .unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    let mut connection = Connection::new(daemon);
    if let Ok(request) = connection.accept_request() {
        let _ = serve(&mut connection, request);
    }
});
