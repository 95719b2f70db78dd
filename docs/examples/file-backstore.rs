//! Another backstore from the crates `scsi` and `uio` alone: `file-backstore IMAGE` serves that
//! file to the first user backstore whose `dev_config` is `file/ANYTHING`.
use std::{error::Error, fs::File, os::unix::fs::FileExt};

use scsi::{Config, Identity, Store, StoreError, StoreError::Failed, Unit};
use uio::{Device, Status, Wake};

struct Image(File);
impl Store for Image {
    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), StoreError> {
        self.0.read_exact_at(buffer, offset).or(Err(Failed))
    }
    fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), StoreError> {
        self.0.write_all_at(data, offset).or(Err(Failed))
    }
    fn flush(&mut self) -> Result<(), StoreError> {
        self.0.sync_data().or(Err(Failed))
    }
}

struct Data<'a>(uio::Buffer<'a>);
impl scsi::Pieces for Data<'_> {
    fn left(&self) -> usize {
        self.0.remaining()
    }
    fn take(&mut self, max: usize) -> &mut [u8] {
        self.0.take(max)
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).ok_or("give the image's path")?;
    let mut image = Image(File::options().read(true).write(true).open(path)?);
    let backstore = uio::wait_for("file")?;
    let shape = backstore.geometry()?;
    let identity = Identity::new("EXAMPLE", "File", &backstore.name);
    let mut config = Config::new(shape.size, shape.block_size, identity);
    config.write_cache = true;
    let (mut unit, mut device) = (Unit::new(config), Device::open(&backstore)?);
    while device.wait(None)? != Wake::Removed {
        device.serve_batch(64, |cdb, buffer, sense| {
            let mut data = Data(buffer);
            let Err(error) = unit.execute(cdb, &mut data, &mut image) else {
                return data.0.finish(Status::Good);
            };
            unit.encode_sense(error, sense);
            data.0.finish(Status::CheckCondition)
        })?;
    }
    Ok(())
}
