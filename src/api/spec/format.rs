//! The formats of image files, and how one is to be read.

use std::fmt;

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::api::values::choice_name;

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    Raw,
    Qcow2,
    Vmdk,
    #[value(alias = "vpc")]
    Vhd,
    Vhdx,
    Vdi,
    Qed,
    #[value(alias = "gz")]
    Gzip,
    #[value(alias = "bz2")]
    Bzip2,
    Xz,
    #[value(alias = "zst")]
    Zstd,
    #[value(alias = "ova")]
    Tar,
}

impl Format {
    pub fn is_compression(self) -> bool {
        matches!(
            self,
            Format::Gzip | Format::Bzip2 | Format::Xz | Format::Zstd
        )
    }

    /// Whether it is a hypervisor's disk format, which qemu-img reads and writes for us.
    pub fn is_container(self) -> bool {
        !self.is_compression() && !matches!(self, Format::Raw | Format::Tar)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&choice_name(self))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Args, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[command(about = None, long_about = None)]
pub struct ImageOptions {
    /// The file's format; raw takes its bytes as they are [default: what its content says]
    #[arg(long, requires = "from")]
    pub format: Option<Format>,
    /// Also read the backing files and extents that the image names
    #[arg(long, requires = "from")]
    pub allow_backing: bool,
}

impl ImageOptions {
    pub fn is_default(&self) -> bool {
        *self == ImageOptions::default()
    }
}
