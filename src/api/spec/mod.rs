//! What a user asks for. The CLI, a cfgstring and the daemon all refuse through `validate`.

pub mod cfgstring;
mod combinations;
pub mod device;
pub mod fault;
pub mod folder;
pub mod format;
pub mod health;
pub mod inheritance;
pub mod layout;
pub mod options;
pub mod power;
pub mod rule;
pub mod settings;
pub mod support;
pub mod table;
pub mod throttle;
pub mod transport;

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use self::folder::Folder;
use self::inheritance::TurnedOff;
use self::layout::{Layout, Place};
use self::options::{DeviceOptions, Options};
use self::rule::Rule;
use self::transport::Transport;
use super::error::{Result, require};
use super::limits::{MAX_DURATION, MAX_NAME_LEN, MAX_PATHS, MAX_RULES};
use super::log::Point;
use super::values::{check_block_size, check_timeout, parse_name};

/// A disk as it is now, or one of its snapshots.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DiskOrSnapshot {
    pub name: String,
    pub tag: Option<String>,
}

impl DiskOrSnapshot {
    /// The name is not held to our rules, since targetcli's are looser.
    pub fn parse(text: &str) -> Result<DiskOrSnapshot> {
        let (name, tag) = text
            .rsplit_once('@')
            .map_or((text, None), |(name, tag)| (name, Some(tag)));
        require!(!name.is_empty(), Invalid, "write NAME or NAME@TAG");
        Ok(DiskOrSnapshot {
            name: name.to_owned(),
            tag: tag.map(parse_name).transpose()?,
        })
    }
}

impl fmt::Display for DiskOrSnapshot {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", self.name)?;
        self.tag
            .as_ref()
            .map_or(Ok(()), |tag| write!(out, "@{tag}"))
    }
}

/// What a new disk starts with.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum Source {
    #[default]
    Empty,
    /// An image that the client sends, with its length if that is known beforehand.
    Image(Option<u64>),
    Clone(DiskOrSnapshot),
}

/// Describes a disk for [`Client::create`](crate::Client::create).
///
/// ```
/// use tcmu_mem::{DiskSpec, Via};
///
/// let spec = DiskSpec::new(1 << 40).block_size(4096).limit(256 << 20).via(Via::Ublk);
/// ```
// A field that is None takes its default, or in a clone its parent's value.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DiskSpec {
    #[doc(hidden)]
    pub name: String,
    #[doc(hidden)]
    pub size: Option<u64>,
    #[doc(hidden)]
    pub block_size: Option<u32>,
    #[doc(hidden)]
    pub timeout_seconds: Option<u32>,
    #[doc(hidden)]
    pub options: Options,
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "TurnedOff::is_empty")]
    pub turned_off: TurnedOff,
    #[doc(hidden)]
    #[serde(rename = "contents")]
    pub source: Source,
    /// Of a clone: the point in its source's log that it starts from.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub point: Option<Point>,
    #[doc(hidden)]
    #[serde(rename = "way")]
    pub transport: Transport,
    /// With a layout, the number of hosts.
    #[doc(hidden)]
    pub paths: u8,
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layout: Option<Layout>,
    #[doc(hidden)]
    pub faults: Vec<Rule>,
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Folder::is_absent")]
    pub folder: Folder,
    /// It goes with the process that asks for it.
    #[doc(hidden)]
    pub owned: bool,
}

#[doc(hidden)]
impl DiskSpec {
    /// A backstore that someone else has made, whose name need only be short enough.
    pub fn of_backstore(
        name: &str,
        size: u64,
        block_size: u32,
        cfgstring: &str,
    ) -> Result<DiskSpec> {
        let spec = DiskSpec {
            name: name.to_owned(),
            size: Some(size),
            block_size: Some(
                check_block_size(block_size.into())
                    .map_err(|error| error.during("bad hw_block_size"))?,
            ),
            options: Options::from_cfgstring(cfgstring)
                .map_err(|error| error.during("bad cfgstring"))?,
            ..DiskSpec::default()
        };
        require!(
            name.len() <= MAX_NAME_LEN,
            Invalid,
            "a name has at most {MAX_NAME_LEN} characters; create it again with a shorter one"
        );
        spec.validate_all_but_name().map(|()| spec)
    }

    /// The image that the daemon has to open, since the client sends none.
    pub fn image_to_open(&self) -> Option<&Path> {
        (self.options.from.as_deref()).filter(|_| self.source == Source::Empty)
    }

    /// For a disk that is not a clone.
    pub fn block_size_or_default(&self) -> u32 {
        self.block_size
            .unwrap_or_else(|| self.options.device.default_block_size())
    }

    /// One for each path. The spec is valid.
    pub fn places(&self) -> Vec<Place> {
        match self.layout {
            Some(layout) => layout.places(self.paths),
            None => vec![Place::ALONE; self.paths.into()],
        }
    }

    /// Refuses what is wrong whatever the daemon holds.
    pub fn validate(&self) -> Result<()> {
        parse_name(&self.name).and_then(|_| self.validate_all_but_name())
    }

    fn validate_all_but_name(&self) -> Result<()> {
        let block_size = check_block_size(self.block_size_or_default().into())?;
        self.turned_off.validate(&self.options)?;
        let mut options = self.options.clone();
        if matches!(self.source, Source::Clone(_)) {
            // It is judged once the parent has filled it in.
            options.device = DeviceOptions::default();
        }
        options.validate(block_size)?;
        self.size
            .map(|size| options.capacity(size, block_size))
            .transpose()?;
        require!(
            self.point.is_none()
                || matches!(&self.source, Source::Clone(source) if source.tag.is_none()),
            Invalid,
            "`at` names a point in a disk's log, and a snapshot has none; leave @TAG out"
        );
        if let Some(layout) = self.layout {
            layout.validate(self.paths)?;
            require!(
                self.transport.abilities().has_layouts,
                Invalid,
                "only tcm_loop has several hosts, targets or LUNs; leave `via` out"
            );
        }
        let timeout = self.timeout_seconds.map_or(MAX_DURATION, |seconds| {
            std::time::Duration::from_secs(seconds.into())
        });
        check_timeout(timeout)?;
        require!(
            self.paths <= MAX_PATHS,
            Invalid,
            "a new disk has at most {MAX_PATHS} paths"
        );
        self.transport.validate()?;
        self.validate_folder()?;
        if self.paths > 0 {
            self.transport.check_support(&self.options, self.size)?;
        }
        require!(
            self.size.is_some() || self.source != Source::Empty || self.options.from.is_some(),
            Invalid,
            "a disk needs `size` or `from`"
        );
        require!(
            self.faults.len() <= MAX_RULES,
            Limit,
            "a disk has at most {MAX_RULES} rules"
        );
        Ok(())
    }
}
