//! The one image in a tar or an OVA.

use std::cell::Cell;
use std::io::{self, Cursor, Read};
use std::path::Path;

use anyhow::Result;
use tar::{Archive, EntryType};

use super::decode::{Explained, Warn, damaged, explain};
use super::recognise::{Content, recognise};
use super::stream::{Stream, read_head};
use crate::api::{Format, refuse, require};

/// An appliance has a few beside its disk: a description, checksums, a licence.
const MAX_OTHER_FILES: usize = 20;
/// The library keeps a member's name, attributes and map in memory.
const MAX_HEADER_LEN: u64 = 16 << 20;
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

/// Reads no more than its owner allows.
struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(read as u64);
        self.1
            .set(left.ok_or_else(|| io::Error::other("a header is too long"))?);
        Ok(read)
    }
}

/// A member that the archive's end cuts short would otherwise just be shorter.
struct Whole<R>(io::Take<R>);

impl<R: Read> Read for Whole<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 && !buffer.is_empty() => {
                Err(io::ErrorKind::UnexpectedEof.into())
            }
            read => Ok(read),
        }
    }
}

/// Calls `load` with the image's bytes and name, and returns what that does once the rest has been seen.
pub fn load_only_image(
    Stream { bytes, name, .. }: Stream,
    warn: Warn,
    mut load: impl FnMut(Box<dyn Read + '_>, &str) -> Result<u64>,
) -> Result<u64> {
    const REMEDY: &str = "pipe the image in: tar -xOf FILE MEMBER | tcmu-mem create NAME `from=-`";
    let word = |error: &io::Error| damaged(&name, format_args!("tar: {error}"));
    let worded = |error| explain(error, word);
    let allowed = Cell::new(0);
    let mut archive = Archive::new(Rationed(bytes, &allowed));
    let (mut loaded, mut others, mut rival) = (None, 0, None);
    let mut entries = archive.entries().map_err(worded)?;
    loop {
        allowed.set(MAX_HEADER_LEN);
        let next = entries.next().transpose().map_err(worded)?;
        let Some(mut entry) = next else { break };
        let kind = entry.header().entry_type();
        if !matches!(kind, EntryType::Regular | EntryType::GNUSparse) {
            continue;
        }
        // The library would give such a member's map and data as they are stored.
        let mut extensions = entry
            .pax_extensions()
            .map_err(worded)?
            .into_iter()
            .flatten();
        require!(
            !extensions
                .any(|pair| pair.is_ok_and(|pair| pair.key_bytes().starts_with(b"GNU.sparse."))),
            Unsupported,
            "{name} is a tar with a sparse file in the pax format, which tcmu-mem cannot read; {REMEDY}"
        );
        let (path, len) = (entry.path().map_err(worded)?.into_owned(), entry.size());
        require!(
            path.extension().is_none_or(|number| number != "000000000"),
            Unsupported,
            "{name} has its disk in numbered chunks, which tcmu-mem cannot read; unpack it with tar, join them with cat, and load that"
        );
        allowed.set(u64::MAX);
        let mut member = Explained(Whole(entry.take(len)), word);
        let head = read_head(&mut member)?;
        let class = classify(&path, len, recognise(&head));
        match (class, &loaded) {
            (Member::Image | Member::LikelyImage, None) => {
                let bytes = Box::new(Cursor::new(head).chain(member));
                loaded = Some((load(bytes, &format!("{path:?} in {name}"))?, path, class));
                continue;
            }
            (Member::Image | Member::LikelyImage, Some((_, first, _))) => refuse!(
                Invalid,
                "{name} is a tar with more than one image, {first:?} and {path:?}; {REMEDY}"
            ),
            (Member::PossibleImage, _) => rival = Some(path),
            (Member::Other, _) => {}
        }
        others += 1;
        require!(
            others <= MAX_OTHER_FILES,
            Invalid,
            "{name} is a tar of many files, not of one disk image; unpack it onto a mounted disk, or {REMEDY}"
        );
        io::copy(&mut member, &mut io::sink())?;
    }
    // A compressed tar has its checksum at the very end.
    io::copy(&mut archive.into_inner().0, &mut io::sink())?;
    match (loaded, rival) {
        (Some((len, _, Member::Image)), _) => Ok(len),
        (Some((len, path, _)), None) => {
            if others > 0 {
                warn(&format!(
                    "{path:?} is taken for the image in {name}, by its size"
                ));
            }
            Ok(len)
        }
        (Some((_, path, _)), Some(rival)) => refuse!(
            Invalid,
            "{name} is a tar in which either {path:?} or {rival:?} may be the image; {REMEDY}"
        ),
        (None, _) => refuse!(
            Invalid,
            "{name} is a tar with no disk image in it; unpack it onto a mounted disk, or {REMEDY}"
        ),
    }
}
