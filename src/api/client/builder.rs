//! How a program describes a disk.

use std::path::PathBuf;

use crate::api::error::Result;
use crate::api::spec::folder::Fs;
use crate::api::spec::options::{Cache, Options};
use crate::api::spec::rule::Rule;
use crate::api::spec::transport::{NbdAddress, Transport, Via};
use crate::api::spec::{DiskOrSnapshot, DiskSpec, Source};

impl DiskSpec {
    /// An empty SCSI disk of so many bytes. It takes memory only for what is written.
    pub fn new(size: u64) -> DiskSpec {
        DiskSpec::default().paths(1).size(size)
    }

    /// A disk that holds an image, in any format that `tcmu-mem create --from` reads. The file must be there for the daemon too.
    pub fn from_image(path: impl Into<PathBuf>) -> DiskSpec {
        let mut spec = DiskSpec::default().paths(1);
        spec.options.from = Some(path.into());
        spec
    }

    /// A clone of the disk `NAME` or of the snapshot `NAME@TAG`, whose memory it shares until it is written.
    pub fn clone_of(source: &str) -> Result<DiskSpec> {
        Ok(DiskSpec {
            source: Source::Clone(DiskOrSnapshot::parse(source)?),
            ..DiskSpec::default().paths(1)
        })
    }

    /// The name that commands know it by. Without one it gets a name that no other disk has.
    pub fn name(mut self, name: impl Into<String>) -> DiskSpec {
        self.name = name.into();
        self
    }

    /// Its capacity in bytes, for a disk that is to be larger than its image or its source.
    pub fn size(mut self, bytes: u64) -> DiskSpec {
        self.size = Some(bytes);
        self
    }

    /// Its logical block: 512, 1024, 2048 or 4096 bytes.
    pub fn block_size(mut self, bytes: u32) -> DiskSpec {
        self.block_size = Some(bytes);
        self
    }

    /// The most memory that it may hold. A write past that fails with `ENOSPC`.
    pub fn limit(mut self, bytes: u64) -> DiskSpec {
        self.options.limit = Some(bytes);
        self
    }

    /// Gives it a write cache, which [`Disk::power_cut`](crate::Disk::power_cut) empties.
    pub fn volatile_cache(mut self) -> DiskSpec {
        self.options.cache = Some(Cache::Volatile);
        self
    }

    /// Makes this filesystem and mounts it at [`Disk::mount`](crate::Disk::mount), which needs root. The disk then has
    /// a write cache. A clone or an image keeps its own filesystem, which is only mounted.
    pub fn fs(mut self, fs: Fs) -> DiskSpec {
        self.folder.fs = Some(fs);
        self
    }

    /// Options for each mount, as mount(8) takes them.
    pub fn mount_options(mut self, options: impl Into<String>) -> DiskSpec {
        self.folder.options = Some(options.into());
        self
    }

    /// An empty or missing folder to mount the filesystem at, in place of a new one under `/run`.
    pub fn mount_at(mut self, folder: impl Into<PathBuf>) -> DiskSpec {
        self.folder.at = Some(folder.into());
        self
    }

    /// Sets any disk options, written as in a cfgstring. Those that it does not name stay as they are.
    /// In a clone, `rotational=no` turns off a switch that it would inherit.
    ///
    /// ```
    /// let spec = tcmu_mem::DiskSpec::new(1 << 30).options("zoned=64M;physical=4096")?;
    /// # Ok::<(), tcmu_mem::Error>(())
    /// ```
    pub fn options(mut self, cfgstring: &str) -> Result<DiskSpec> {
        let is_clone = matches!(self.source, Source::Clone(_));
        for row in self
            .options
            .read_cfgstring(cfgstring)?
            .into_iter()
            .filter_map(Options::row)
        {
            self.turned_off.0.retain(|key| key != row.key);
            if is_clone && row.is_inherited && (row.get)(&self.options).is_none() {
                self.turned_off.0.push(row.key.to_owned());
            }
        }
        Ok(self)
    }

    /// Adds a fault rule. It starts once the kernel and udev have had their first look at the disk.
    pub fn fault(mut self, rule: Rule) -> DiskSpec {
        self.faults.push(rule);
        self
    }

    /// The transport of its paths.
    pub fn via(mut self, via: Via) -> DiskSpec {
        self.transport = via.into();
        self
    }

    /// Serves NBD clients at the Unix socket with this absolute path, which needs neither root nor a driver.
    pub fn listen(mut self, socket: impl Into<PathBuf>) -> DiskSpec {
        self.transport = Transport::NbdListener(NbdAddress::Unix(socket.into()));
        self
    }

    /// How many paths lead to it, all with one WWID. A disk that is only to be cloned needs none.
    pub fn paths(mut self, count: u8) -> DiskSpec {
        self.paths = count;
        self
    }
}
