//! Device nodes. A container's `/dev` is often a copy that new devices do not appear in, and in any `/dev`
//! a stray file may have taken a name.
//!
//! Each node that we make has a second hard link in `MADE`, by which any later process knows it for ours.

use std::fs::{self, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use crate::host::files::{entries, file_name, is_same_file, read_attribute};

const MADE: &str = "/dev/.tcmu-mem";
const BLOCK: &str = "block";
/// The classes in sysfs of the devices that we open.
const CLASSES: [&str; 4] = [BLOCK, "uio", "ublk-char", "misc"];

/// A device as sysfs has it now.
struct Device {
    name: String,
    sysfs: PathBuf,
    kind: SFlag,
    number: u64,
}

impl Device {
    fn named(name: &str) -> Option<Device> {
        CLASSES.iter().find_map(|&class| {
            let sysfs = Path::new("/sys/class").join(class).join(name);
            let text = read_attribute(sysfs.join("dev"))?;
            let (major, minor) = text.split_once(':')?;
            Some(Device {
                name: name.to_owned(),
                number: makedev(major.parse().ok()?, minor.parse().ok()?),
                kind: if class == BLOCK {
                    SFlag::S_IFBLK
                } else {
                    SFlag::S_IFCHR
                },
                sysfs,
            })
        })
    }

    fn is_at(&self, path: &Path) -> bool {
        fs::metadata(path).is_ok_and(|node| {
            node.mode() & SFlag::S_IFMT.bits() == self.kind.bits() && node.rdev() == self.number
        })
    }

    /// An NBD device stays after its disk, with no size.
    fn is_unplugged(&self) -> bool {
        self.name.starts_with("nbd")
            && read_attribute(self.sysfs.join("size")).as_deref() == Some("0")
    }

    /// The caller has the lock.
    fn make(&self, owner: Option<u32>) -> std::io::Result<()> {
        let (path, label) = (node_of(&self.name), Path::new(MADE).join(&self.name));
        if self.is_at(&path) {
            return Ok(());
        }
        let _ = fs::remove_file(&label);
        mknod(
            &label,
            self.kind,
            Mode::S_IRUSR | Mode::S_IWUSR,
            self.number,
        )?;
        std::os::unix::fs::chown(&label, owner, None)?;
        match fs::remove_file(&path) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        // The kernel may have come first.
        fs::hard_link(&label, &path).or_else(|error| self.is_at(&path).then_some(()).ok_or(error))
    }
}

fn node_of(name: &str) -> PathBuf {
    Path::new("/dev").join(name)
}

/// Keeps one process from removing a node that another has just made for a new device.
fn lock() -> std::io::Result<File> {
    loop {
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(MADE)?;
        // Whoever had the lock may have removed the folder.
        match File::open(MADE) {
            Ok(folder) => {
                folder.lock()?;
                if folder.metadata()?.nlink() > 0 {
                    return Ok(folder);
                }
            }
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
}

/// Makes `/dev/NAME` lead to the kernel's device of that name, if there is one, in place of whatever is there.
pub fn provide(name: &str) -> Result<()> {
    let path = node_of(name);
    match Device::named(name) {
        Some(device) if !device.is_at(&path) || Path::new(MADE).exists() => {
            lock().and_then(|_lock| device.make(None)).with_context(|| {
                format!("cannot make the node {path:?}; remove what has that name, or give the container CAP_MKNOD and a writable /dev")
            })
        }
        _ => Ok(()),
    }
}

/// Removes our nodes whose devices have gone, and makes those of new partitions of the others.
pub fn refresh() {
    update(|_| false);
}

/// For a daemon that leaves with no disk.
pub fn tidy_up() {
    update(|device| device.name == "ublk-control");
}

fn update(unwanted: fn(&Device) -> bool) {
    let Some(_lock) = Path::new(MADE).exists().then(lock).and_then(Result::ok) else {
        return;
    };
    for label in entries(MADE) {
        let name = file_name(&label);
        let (path, device) = (node_of(&name), Device::named(&name));
        let ours = is_same_file(&path, &label);
        match device.filter(|device| {
            ours && device.is_at(&label) && !device.is_unplugged() && !unwanted(device)
        }) {
            Some(device) => {
                let owner = label.metadata().ok().map(|node| node.uid());
                for folder in entries(&device.sysfs) {
                    if folder.join("partition").exists() {
                        let _ = Device::named(&file_name(&folder)).map(|part| part.make(owner));
                    }
                }
            }
            None => {
                if ours {
                    let _ = fs::remove_file(path);
                }
                let _ = fs::remove_file(label);
            }
        }
    }
    let _ = fs::remove_dir(MADE);
}
