//! Finding backstores, and their attributes in configfs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;

use crate::error::Error;
use crate::netlink::Events;

/// Where LIO keeps its backstores.
pub const CORE: &str = "/sys/kernel/config/target/core";
const UIO_CLASS: &str = "/sys/class/uio";

/// An enabled user backstore.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Backstore {
    /// N of `/dev/uioN`.
    pub minor: u32,
    /// N of the folder `user_N` that holds it.
    pub hba: u32,
    /// Its name in targetcli.
    pub name: String,
    /// The handler that it is meant for.
    pub subtype: String,
    /// targetcli's `cfgstring`.
    pub config: String,
    /// A re-created backstore repeats all of the above, but not its inode in sysfs.
    inode: u64,
}

/// The shape of a backstore.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Geometry {
    /// Capacity in bytes.
    pub size: u64,
    /// Bytes in a logical block.
    pub block_size: u32,
    /// Most blocks in one transfer.
    pub max_transfer_blocks: u32,
}

/// Every backstore of a subtype. Subscribe to [`Events`] first, or one may slip between the two.
pub fn scan(subtype: &str) -> Vec<Backstore> {
    let entries = fs::read_dir(UIO_CLASS).into_iter().flatten().flatten();
    let minors = entries.filter_map(|entry| {
        entry
            .file_name()
            .to_str()?
            .strip_prefix("uio")?
            .parse()
            .ok()
    });
    let mut found: Vec<_> = minors
        .filter_map(Backstore::at_minor)
        .filter(|found| found.subtype == subtype)
        .collect();
    found.sort_by_key(|backstore| backstore.minor);
    found
}

/// The first backstore of a subtype, waiting for one if there is none.
pub fn wait_for(subtype: &str) -> Result<Backstore, Error> {
    let mut events = Events::subscribe()?;
    loop {
        if let Some(backstore) = scan(subtype).into_iter().next() {
            return Ok(backstore);
        }
        events.next_event()?;
    }
}

fn sysfs_folder(minor: u32) -> PathBuf {
    Path::new(UIO_CLASS).join(format!("uio{minor}"))
}

fn read_line(path: &Path) -> Result<String, Error> {
    let bytes = fs::read(path).map_err(Error::at(path))?;
    Ok(String::from_utf8_lossy(&bytes)
        .trim_end_matches('\n')
        .to_owned())
}

fn not_a_number(path: &Path) -> Error {
    Error::at(path)(std::io::Error::other("not a number"))
}

impl Backstore {
    /// The backstore behind `/dev/uioN`, if that is one.
    pub fn at_minor(minor: u32) -> Option<Backstore> {
        let folder = sysfs_folder(minor);
        let inode = fs::metadata(&folder).ok()?.ino();
        Backstore::from_uio_name(&read_line(&folder.join("name")).ok()?, minor, inode)
    }

    fn from_uio_name(text: &str, minor: u32, inode: u64) -> Option<Backstore> {
        let mut parts = text.strip_prefix("tcm-user/")?.splitn(4, '/');
        let hba = parts.next()?.parse().ok()?;
        let (name, subtype) = (parts.next()?.to_owned(), parts.next()?.to_owned());
        Some(Backstore {
            minor,
            hba,
            name,
            subtype,
            config: parts.next().unwrap_or("").to_owned(),
            inode,
        })
    }

    /// Whether this very backstore, and not a later one of its name, still exists.
    pub fn exists(&self) -> bool {
        fs::metadata(sysfs_folder(self.minor)).is_ok_and(|folder| folder.ino() == self.inode)
    }

    /// Its folder in configfs.
    pub fn folder(&self) -> PathBuf {
        Path::new(CORE)
            .join(format!("user_{}", self.hba))
            .join(&self.name)
    }

    /// Reads a file of its folder, such as `attrib/cmd_time_out`.
    pub fn read(&self, file: &str) -> Result<String, Error> {
        read_line(&self.folder().join(file))
    }

    /// Reads a file of its folder that holds a number.
    pub fn read_number<T: std::str::FromStr>(&self, file: &str) -> Result<T, Error> {
        self.read(file)?
            .trim()
            .parse()
            .map_err(|_| not_a_number(&self.folder().join(file)))
    }

    /// Writes a file of its folder.
    pub fn write(&self, file: &str, value: &str) -> Result<(), Error> {
        let path = self.folder().join(file);
        fs::write(&path, value).map_err(Error::at(&path))
    }

    /// Waits out the moment between the kernel's announcement of a backstore and the end of its set-up.
    pub fn await_enabled(&self) -> Result<(), Error> {
        retry_while(Errno::EAGAIN, || match self.read("enable")?.as_str() {
            "0" => Err(Error::at(&self.folder().join("enable"))(Errno::EAGAIN)),
            _ => Ok(()),
        })
    }

    /// Its size, block size and transfer limit.
    pub fn geometry(&self) -> Result<Geometry, Error> {
        self.await_enabled()?;
        Ok(Geometry {
            size: self.read_number("attrib/dev_size")?,
            block_size: self.read_number("attrib/hw_block_size")?,
            max_transfer_blocks: self.read_number("attrib/hw_max_sectors")?,
        })
    }

    /// The unit serial number, empty if there is none. targetcli writes it after enabling the backstore.
    pub fn serial(&self) -> Result<String, Error> {
        let line = self.read("wwn/vpd_unit_serial")?;
        Ok(line
            .split_once(':')
            .map_or("", |(_, serial)| serial)
            .trim()
            .to_owned())
    }

    /// Fails every command in the ring. This frees the initiators of a backstore that has no handler.
    pub fn fail_commands(&self) -> Result<(), Error> {
        self.write("action/reset_ring", "2")?;
        // A handler that died while resetting the ring has left it blocked.
        self.write("action/block_dev", "0")
    }

    pub(crate) fn region_len(&self) -> Result<usize, Error> {
        let path = sysfs_folder(self.minor).join("maps/map0/size");
        usize::from_str_radix(read_line(&path)?.trim_start_matches("0x"), 16)
            .map_err(|_| not_a_number(&path))
    }
}

/// Repeats an operation for a few seconds while it fails with an error that is known to pass.
pub(crate) fn retry_while<T>(
    passing: Errno,
    mut attempt: impl FnMut() -> Result<T, Error>,
) -> Result<T, Error> {
    let deadline = Instant::now() + Duration::from_secs(5);
    loop {
        match attempt() {
            Err(error) if error.is_errno(passing) && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(2));
            }
            result => return result,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_config_may_hold_slashes_or_be_absent() {
        let found = Backstore::from_uio_name("tcm-user/3/d/mem/from=/a/b", 1, 0).unwrap();
        assert_eq!(
            (found.hba, &*found.name, &*found.subtype, &*found.config),
            (3, "d", "mem", "from=/a/b")
        );
        assert_eq!(
            Backstore::from_uio_name("tcm-user/3/d/mem", 1, 0)
                .unwrap()
                .config,
            ""
        );
    }

    #[test]
    fn other_uio_devices_are_not_backstores() {
        assert_eq!(Backstore::from_uio_name("uio_pci_generic", 0, 0), None);
        assert_eq!(Backstore::from_uio_name("tcm-user/3/d", 0, 0), None);
    }
}
