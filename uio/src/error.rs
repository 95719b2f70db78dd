//! What can go wrong between a handler and the kernel.

use std::io;
use std::path::{Path, PathBuf};

/// The ring holds something that the kernel would never write. It stays unusable until it is reset.
///
/// [`Ring::complete`](crate::Ring::complete) also refuses a stale command with it, which harms nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("corrupt command ring: {0}")]
pub struct Corruption(pub(crate) &'static str);

/// A failure of the TCMU interface.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file of configfs, sysfs or `/dev` refused an operation.
    #[error("{}: {cause}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// The kernel's answer.
        cause: io::Error,
    },
    /// The kernel speaks another version of the mailbox.
    #[error("the kernel's TCMU mailbox has version {0}, and only version 2 is supported")]
    Version(u16),
    /// See [`Corruption`].
    #[error(transparent)]
    Corrupt(#[from] Corruption),
    /// Generic netlink failed.
    #[error("TCMU netlink: {0}")]
    Netlink(String),
}

impl Error {
    pub(crate) fn at<E: Into<io::Error>>(path: &Path) -> impl FnOnce(E) -> Error {
        move |cause| Error::File {
            path: path.to_owned(),
            cause: cause.into(),
        }
    }

    pub(crate) fn is_errno(&self, errno: nix::errno::Errno) -> bool {
        matches!(self, Error::File { cause, .. } if cause.raw_os_error() == Some(errno as i32))
    }
}
