//! Choosing the image among the files of a tar, an OVA or a zip.

use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::decode::Warn;
use super::recognise::{Content, recognise};
use super::stream::read_head;
use crate::api::{Format, refuse, require};

/// An appliance has a few beside its disk: a description, checksums, a licence.
const MAX_OTHER_FILES: usize = 20;
const EXTENSIONS: [&str; 12] = [
    "img", "raw", "iso", "dd", "wic", "ext4", "qcow2", "vmdk", "vhd", "vhdx", "vdi", "qed",
];
const FIRMWARE: [&str; 3] = ["nvram", "fd", "rom"];
const LARGE: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Member {
    Image,
    /// Large and in whole sectors. A raw image has no signature, so that has to do where no other could be one.
    LikelyImage,
    /// Large or compressed.
    PossibleImage,
    Other,
}

fn classify(path: &Path, len: u64, content: Content) -> Member {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = name.to_ascii_lowercase();
    let (rest, last) = name.rsplit_once('.').unwrap_or((&name, ""));
    let inner = rest.rsplit_once('.').map_or("", |(_, inner)| inner);
    match content {
        // macOS adds such a file for each, with its attributes.
        _ if name.starts_with("._") || len == 0 => Member::Other,
        // Its extent may be there too.
        Content::VmdkDescriptor => Member::Other,
        Content::Image(format) if format.is_container() => Member::Image,
        _ if EXTENSIONS.contains(&last) => Member::Image,
        Content::Image(Format::Raw) if len < LARGE => Member::Other,
        Content::Image(Format::Raw) if len.is_multiple_of(512) && !FIRMWARE.contains(&last) => {
            Member::LikelyImage
        }
        Content::Image(format) if format.is_compression() && EXTENSIONS.contains(&inner) => {
            Member::Image
        }
        Content::NoDisk(_) => Member::Other,
        _ => Member::PossibleImage,
    }
}

/// Takes the image's bytes and name, and returns the disk's length.
pub type Load<'a> = &'a mut dyn FnMut(Box<dyn Read + '_>, &str) -> Result<u64>;

/// Is offered each file in turn, and loads the image as it passes.
pub struct Chooser<'a> {
    /// The archive's, for messages.
    pub name: &'a str,
    wanted: Option<&'a Path>,
    warn: Warn,
    load: Load<'a>,
    loaded: Option<(u64, PathBuf, Member)>,
    /// The first few of the files that were passed over.
    others: Vec<PathBuf>,
    rival: Option<PathBuf>,
}

impl<'a> Chooser<'a> {
    pub fn new(name: &'a str, wanted: Option<&'a str>, warn: Warn, load: Load<'a>) -> Self {
        let wanted = wanted.map(Path::new);
        Chooser {
            name,
            wanted,
            warn,
            load,
            loaded: None,
            others: Vec::new(),
            rival: None,
        }
    }

    /// Whether `offer` needs that file's bytes. If not, it has taken note of it.
    pub fn looks_at(&mut self, path: &Path) -> bool {
        let is_wanted = self
            .wanted
            .is_none_or(|wanted| match wanted.starts_with(".") {
                true => Path::new(".").join(path) == wanted,
                false => path.ends_with(wanted),
            });
        if !is_wanted && self.others.len() < MAX_OTHER_FILES {
            self.others.push(path.to_owned());
        }
        is_wanted
    }

    pub fn offer(&mut self, path: PathBuf, len: u64, mut bytes: impl Read) -> Result<()> {
        let name = self.name;
        require!(
            path.extension().is_none_or(|number| number != "000000000"),
            Unsupported,
            "{name} has its disk in numbered chunks, which tcmu-mem cannot read; unpack it with tar, join them with cat, and load that"
        );
        let head = read_head(&mut bytes)?;
        let class = self
            .wanted
            .map_or_else(|| classify(&path, len, recognise(&head)), |_| Member::Image);
        match (class, &self.loaded) {
            (Member::Image | Member::LikelyImage, None) => {
                let bytes = Box::new(Cursor::new(head).chain(bytes));
                self.loaded = Some((
                    (self.load)(bytes, &format!("{path:?} in {name}"))?,
                    path,
                    class,
                ));
                return Ok(());
            }
            (Member::Image | Member::LikelyImage, Some((_, first, _))) => {
                refuse!(
                    Invalid,
                    "{name} has more than one image, {first:?} and {path:?}; choose one with `member`, as ./ and its whole path"
                )
            }
            (Member::PossibleImage, _) => self.rival = Some(path.clone()),
            (Member::Other, _) => {}
        }
        self.others.push(path);
        require!(
            self.others.len() <= MAX_OTHER_FILES,
            Invalid,
            "{name} has many files; name the image with `member`, or unpack it onto a mounted disk"
        );
        Ok(())
    }

    /// Returns the disk's length.
    pub fn finish(self) -> Result<u64> {
        let (name, others) = (self.name, &self.others);
        match (self.loaded, self.rival, self.wanted) {
            (Some((len, _, Member::Image)), ..) => Ok(len),
            (Some((len, path, _)), None, _) => {
                if !others.is_empty() {
                    (self.warn)(&format!(
                        "{path:?} is taken for the image in {name}, by its size"
                    ));
                }
                Ok(len)
            }
            (Some((_, path, _)), Some(rival), _) => {
                refuse!(
                    Invalid,
                    "in {name} either {path:?} or {rival:?} may be the image; choose one with `member`"
                )
            }
            (None, _, Some(wanted)) => refuse!(
                NotFound,
                "{name} has no file {wanted:?}; its first files are {others:?}"
            ),
            (None, ..) => refuse!(
                Invalid,
                "{name} has no disk image among {others:?}; name one with `member`, or unpack it onto a mounted disk"
            ),
        }
    }
}
