//! The program's system calls on the files under test.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::UNIX_EPOCH;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

/// Tells a file from a later one with its inode, on every mount of its disk.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileId {
    folder: usize,
    inode: u64,
    born: u64,
}

impl FileId {
    /// `folder` says under which mount point it is.
    pub fn of(folder: usize, file: &Metadata) -> FileId {
        let born = file.created().ok();
        let born = born.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        FileId {
            folder,
            inode: file.ino(),
            born: born.map_or(0, |time| time.as_nanos() as u64),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Created {
    File,
    Folder,
    /// One more name of a file.
    Link,
    Other,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Action {
    Create(Created),
    Rename {
        to: String,
        replaced: Option<FileId>,
    },
    Remove,
    Truncate {
        from: u64,
        to: u64,
    },
    Write {
        offset: u64,
        length: u64,
        old_size: u64,
        /// As with `O_DSYNC`.
        is_synced: bool,
        /// None if they came from another file, or the run had written too many to keep.
        #[serde(with = "as_base64")]
        bytes: Option<Vec<u8>>,
    },
    /// `fallocate`, and the calls that share extents.
    Allocate,
    /// Of the mode, the owner or an extended attribute.
    SetAttribute,
    /// A shared mapping of a file that is open for writing. Stores to it make no call.
    Map {
        offset: u64,
        length: u64,
    },
    Sync,
    SyncAll,
    /// It may start writeback, and makes nothing durable.
    WriteBack,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// When it was made, by the timeline's clock.
    pub time: u64,
    pub pid: i32,
    pub program: String,
    /// Of the system call.
    pub name: String,
    pub path: String,
    pub file: FileId,
    pub action: Action,
    /// Only those that say that the disk has failed or is full.
    pub errno: Option<i32>,
    /// A place in the run's stacks.
    pub stack: Option<usize>,
}

/// A function on a call's stack.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    pub function: String,
    pub file: Option<String>,
    pub line: Option<u32>,
}

/// The name without its words that have a digit, so that a numbered series of files has one.
fn pattern(path: &str) -> String {
    let words = path.split_inclusive(|letter: char| !letter.is_alphanumeric());
    let plain = |word: &'_ str| match word.contains(|letter: char| letter.is_ascii_digit()) {
        true => word.replace(char::is_alphanumeric, ""),
        false => word.to_owned(),
    };
    words.map(plain).collect()
}

impl Call {
    /// Equal for calls that do the same to the same kind of file.
    pub fn signature(&self) -> String {
        format!("{} {}", self.name, pattern(&self.path))
    }

    pub fn changes_a_name(&self) -> bool {
        matches!(
            self.action,
            Action::Create(_) | Action::Rename { .. } | Action::Remove
        )
    }

    pub fn is_sync(&self) -> bool {
        matches!(
            self.action,
            Action::Sync
                | Action::SyncAll
                | Action::Write {
                    is_synced: true,
                    ..
                }
        )
    }

    /// Whether a full filesystem could refuse it.
    pub fn takes_space(&self) -> bool {
        matches!(
            self.action,
            Action::Create(_) | Action::Rename { .. } | Action::Write { .. } | Action::Allocate
        )
    }

    /// As in `write(log, 12 bytes at 4096)`.
    pub fn describe(&self) -> String {
        let opens = self.name.starts_with("open") || self.name == "creat";
        let detail = match &self.action {
            Action::Create(_) if opens => ", O_CREAT".to_owned(),
            Action::Truncate { .. } if opens => ", O_TRUNC".to_owned(),
            Action::Truncate { to, .. } => format!(", {to}"),
            Action::Rename { to, .. } => format!(", {to}"),
            Action::Write { offset, length, .. } | Action::Map { offset, length } => {
                format!(", {} at {offset}", count(*length, "byte"))
            }
            _ => String::new(),
        };
        let error = self.errno.map(Errno::from_raw);
        let error = error.map_or(String::new(), |errno| format!(" = {errno:?}"));
        format!("{}({}{detail}){error}", self.name, self.path)
    }
}

/// As in `1 byte` and `2 bytes`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

mod as_base64 {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

    pub fn serialize<S: Serializer>(bytes: &Option<Vec<u8>>, out: S) -> Result<S::Ok, S::Error> {
        let text = bytes.as_ref().map(|bytes| BASE64_STANDARD.encode(bytes));
        text.serialize(out)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(input: D) -> Result<Option<Vec<u8>>, D::Error> {
        let bytes = Option::<String>::deserialize(input)?.map(|text| BASE64_STANDARD.decode(text));
        bytes.transpose().map_err(Error::custom)
    }
}
