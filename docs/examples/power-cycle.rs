use std::fs::{self, File};

use tcmu_mem::{Client, DiskSpec, Fs};

#[test]
fn only_what_is_synced_survives() -> Result<(), Box<dyn std::error::Error>> {
    let disk = Client::new()?.create(DiskSpec::new(64 << 20).fs(Fs::Ext4))?;
    let [kept, lost] = ["kept", "lost"].map(|name| disk.mount().join(name));
    fs::write(&kept, "data")?;
    File::open(&kept)?.sync_all()?;
    fs::write(&lost, "data")?;
    disk.power_cycle()?;
    assert_eq!(fs::read(kept)?, b"data");
    assert_eq!(fs::read(lost).unwrap_or_default(), b"");
    Ok(())
}
