//! What was asked for: a `DiskSpec` with its defaults filled in.

use std::time::Duration;

use crate::api::limits::{DEFAULT_TIMEOUT_SECONDS, MAX_SIZE};
use crate::api::{DiskSpec, Options, Result, Source, human_size, human_sizes, require};

#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    pub name: String,
    /// 0 while an image of unknown length is loading.
    pub size: u64,
    pub block_size: u32,
    pub options: Options,
    /// The serial that it has unless its options give one.
    pub own_serial: String,
    pub timeout_seconds: u32,
}

impl Config {
    pub fn new(name: &str, size: u64, block_size: u32, options: Options) -> Config {
        Config {
            name: name.to_owned(),
            size,
            block_size,
            options,
            own_serial: uuid::Uuid::new_v4().to_string(),
            timeout_seconds: DEFAULT_TIMEOUT_SECONDS,
        }
    }

    /// For a disk that is not a clone.
    pub fn of(spec: &DiskSpec) -> Result<Config> {
        let block_size = spec.block_size_or_default();
        let size = spec
            .size
            .map_or(Ok(0), |size| spec.options.capacity(size, block_size))?;
        if let Source::Image(Some(len)) = spec.source {
            require!(
                size == 0 || len <= size,
                Invalid,
                "the image has {len} bytes, which is larger than the disk's {size}; give a larger size, or none"
            );
        }
        let config = Config {
            timeout_seconds: spec.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS),
            ..Config::new(&spec.name, size, block_size, spec.options.clone())
        };
        config
            .options
            .throttle
            .check_timeout(config.timeout())
            .map(|()| config)
    }

    /// A clone of `len` bytes of this disk looks like it, but has its own serial and may be written.
    pub fn of_clone(&self, spec: &DiskSpec, len: u64) -> Result<Config> {
        let options = spec
            .options
            .clone()
            .for_clone_of(&self.options, &spec.turned_off);
        let block_size = spec.block_size.unwrap_or(self.block_size);
        options.validate(block_size)?;
        let size = spec.size.unwrap_or(len.next_multiple_of(block_size.into()));
        let size = options.capacity(size, block_size)?;
        require!(
            size >= len,
            Invalid,
            "a clone cannot be smaller than its source in {:?}, which has {}; leave `size` out",
            self.name,
            human_sizes(len, size).0
        );
        let clone = Config {
            timeout_seconds: spec.timeout_seconds.unwrap_or(self.timeout_seconds),
            ..Config::new(&spec.name, size, block_size, options)
        };
        require!(
            clone.zone_layout() == self.zone_layout(),
            Invalid,
            "a clone has the write pointers of {:?}, so it cannot gain zones or change them, their blocks or their number; leave those options out, or save an image and use `from`",
            self.name
        );
        clone
            .options
            .throttle
            .check_timeout(clone.timeout())
            .map(|()| clone)
    }

    /// All that gives a write pointer its meaning.
    fn zone_layout(&self) -> Option<impl PartialEq + use<>> {
        let device = &self.options.device;
        let zones = (
            device.zoned?,
            device.zone_conventional.unwrap_or(0),
            device.max_open_zones(),
            device.short_zone_capacity(),
        );
        Some((
            zones,
            self.size,
            self.block_size,
            self.physical_block_size(),
        ))
    }

    pub fn physical_block_size(&self) -> u32 {
        self.options.physical.unwrap_or(self.block_size)
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.into())
    }

    pub(super) fn check_image_len(&self, len: u64) -> Result<()> {
        match self.size {
            0 => require!(
                len <= MAX_SIZE,
                Limit,
                "the image is larger than any disk; the most is {}",
                human_size(MAX_SIZE)
            ),
            size => require!(
                len <= size,
                Invalid,
                "the image is larger than the disk's {}; give a larger size, or none",
                human_size(size)
            ),
        }
        Ok(())
    }
}
