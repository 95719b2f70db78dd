//! The formats of image files.

use std::fmt;

use clap::ValueEnum;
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
    Zip,
}

impl Format {
    pub fn is_compression(self) -> bool {
        matches!(
            self,
            Format::Gzip | Format::Bzip2 | Format::Xz | Format::Zstd
        )
    }

    pub fn is_archive(self) -> bool {
        matches!(self, Format::Tar | Format::Zip)
    }

    /// Whether it is a hypervisor's disk format, which qemu-img reads and writes for us.
    pub fn is_container(self) -> bool {
        !self.is_compression() && !self.is_archive() && self != Format::Raw
    }
}

impl fmt::Display for Format {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&choice_name(self))
    }
}
