use std::os::unix::fs::FileExt;

use tcmu_mem::{Client, DiskSpec, Rule};

#[test]
fn a_bad_sector_fails_its_read() -> tcmu_mem::Result<()> {
    let disk = Client::new()?.create(DiskSpec::new(64 << 20))?;
    disk.add_fault(Rule::bad_sector(50_000))?;
    let device = std::fs::File::open(disk.path())?;
    assert!(device.read_exact_at(&mut [0; 512], 50_000 * 512).is_err());
    Ok(())
}
