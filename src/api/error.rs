//! Why something was refused: a kind for programs, and a message that names the cause and the remedy.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// What went wrong. `--json` spells these in kebab case.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request makes no sense, by itself or for this disk.
    Invalid,
    /// There is no such disk, snapshot, path, rule, file or program.
    NotFound,
    /// The name is taken.
    AlreadyExists,
    /// Something is using the disk.
    InUse,
    /// The disk has no data to serve, yet or any more.
    NotReady,
    /// A count or the memory is at its limit.
    Limit,
    /// This kernel or transport cannot do it, or the image is in a format that cannot be read.
    Unsupported,
    /// It needs root, or the instance or the file is another user's.
    PermissionDenied,
    /// No daemon runs, or none can be started.
    NoDaemon,
    /// The other end has gone.
    Disconnected,
    /// The other end is of another release.
    Protocol,
    /// The command has done its work on the disk, but the disk's filesystem does not mount.
    NotMounted = 12,
    /// The machine has refused a step. A later release's kinds read as this one too.
    #[serde(other)]
    System = 11,
}

/// Why something was refused.
#[derive(Debug, Clone, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    /// For programs.
    pub kind: ErrorKind,
    /// For people: the cause and the remedy. Its words may change.
    pub message: String,
}

/// The result of every call of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of a kind, with a formatted message.
#[doc(hidden)]
#[macro_export]
macro_rules! __error {
    ($kind:ident, $($message:tt)+) => {
        $crate::api::Error { kind: $crate::api::ErrorKind::$kind, message: format!($($message)+) }
    };
}

/// Returns such an error.
#[doc(hidden)]
#[macro_export]
macro_rules! __refuse {
    ($($error:tt)+) => { return Err($crate::api::error!($($error)+).into()) };
}

/// Returns such an error unless the condition holds.
#[doc(hidden)]
#[macro_export]
macro_rules! __require {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            $crate::api::refuse!($($error)+);
        }
    };
}

pub use {__error as error, __refuse as refuse, __require as require};

#[doc(hidden)]
impl Error {
    /// Puts what was being done in front of the message.
    pub fn during(self, doing: impl fmt::Display) -> Error {
        Error {
            message: format!("{doing}: {}", self.message),
            ..self
        }
    }

    /// Joins the messages of a chain of causes. The outermost of this type gives the kind.
    pub fn from_chain(error: &(dyn std::error::Error + 'static)) -> Error {
        let chain = || std::iter::successors(Some(error), |error| error.source());
        let typed = chain().find_map(|error| {
            let within = || error.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref();
            error.downcast_ref::<Error>().or_else(within)
        });
        Error {
            kind: typed.map_or(ErrorKind::System, |error| error.kind),
            message: chain()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(": "),
        }
    }

    /// For a file or a program that the user has named.
    pub fn of_file(error: &io::Error) -> Error {
        let kind = match error.kind() {
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            io::ErrorKind::PermissionDenied => ErrorKind::PermissionDenied,
            _ => ErrorKind::System,
        };
        let message = error.to_string();
        Error { kind, message }
    }

    pub fn no_such_disk(name: &str) -> Error {
        error!(
            NotFound,
            "there is no disk named {name:?}; 'tcmu-mem list' shows the disks"
        )
    }

    pub fn deleted(name: &str) -> Error {
        error!(NotFound, "{name:?} has been deleted")
    }

    pub fn being_made(name: &str) -> Error {
        error!(
            NotReady,
            "{name:?} is still being made; wait until 'tcmu-mem list' shows it ready"
        )
    }

    pub fn needs_root() -> Error {
        error!(PermissionDenied, "this needs root; run it with sudo")
    }

    pub fn disconnected() -> Error {
        error!(
            Disconnected,
            "the daemon ended before it answered; start it again with 'tcmu-mem serve' and see 'tcmu-mem list'"
        )
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Error {
        Error::from_chain(&error)
    }
}

/// clap's message and tips on one line, without its summary of the usage.
pub fn usage_line(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let paragraphs = text.split("\n\n").filter(|paragraph| {
        !["Usage:", "For more information"]
            .iter()
            .any(|start| paragraph.starts_with(start))
    });
    let lines: Vec<_> = paragraphs
        .map(|paragraph| {
            paragraph
                .lines()
                .map(str::trim)
                .collect::<Vec<_>>()
                .join(" ")
        })
        .collect();
    lines.join("; ").trim_start_matches("error: ").to_owned()
}
