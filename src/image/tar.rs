//! The one image in a tar or an OVA.

use std::io::{self, Cursor, Read};
use std::path::Path;

use anyhow::Result;
use tar::{Archive, EntryType};

use super::decode::{Explained, damaged, explain};
use super::recognise::{Content, recognise};
use super::stream::{Stream, read_head};
use crate::api::{Format, error, refuse, require};

/// An appliance has a few beside its disk: a description, checksums, a licence.
const MAX_OTHER_FILES: usize = 20;
/// A raw image has no signature. Under another name it is known by being this long, and in whole sectors.
const EXTENSIONS: [&str; 7] = ["img", "raw", "iso", "dd", "wic", "vhd", "qcow2"];
const LEAST_UNNAMED: u64 = 64 << 10;

fn is_image(path: &Path, len: u64, content: Content) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = name.to_ascii_lowercase();
    let (rest, last) = name.rsplit_once('.').unwrap_or((&name, ""));
    let inner = rest.rsplit_once('.').map_or("", |(_, inner)| inner);
    match content {
        // macOS adds such a file for each, with its attributes.
        _ if name.starts_with("._") || len == 0 => false,
        Content::Image(format) if format.is_container() => true,
        Content::Image(format) if format.is_compression() => EXTENSIONS.contains(&inner),
        _ if EXTENSIONS.contains(&last) => true,
        Content::Image(Format::Raw) => {
            len >= LEAST_UNNAMED && len.is_multiple_of(512) && last != "nvram"
        }
        _ => false,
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
    mut load: impl FnMut(Box<dyn Read + '_>, &str) -> Result<u64>,
) -> Result<u64> {
    const REMEDY: &str = "pipe the image in: tar -xOf FILE MEMBER | tcmu-mem create NAME --from -";
    let word = |error: &io::Error| damaged(&name, format_args!("tar: {error}"));
    let worded = |error| explain(error, word);
    let mut archive = Archive::new(bytes);
    let (mut loaded, mut others) = (None, 0);
    for entry in archive.entries().map_err(worded)? {
        let mut entry = entry.map_err(worded)?;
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
        let mut member = Explained(Whole(entry.take(len)), word);
        let head = read_head(&mut member)?;
        if !is_image(&path, len, recognise(&head)) {
            others += 1;
            require!(
                others <= MAX_OTHER_FILES,
                Invalid,
                "{name} is a tar of many files, not of one disk image; unpack it onto a mounted disk, or {REMEDY}"
            );
        } else if let Some((first, _)) = loaded {
            refuse!(
                Invalid,
                "{name} is a tar with more than one image, {first:?} and {path:?}; {REMEDY}"
            );
        } else {
            let bytes = Box::new(Cursor::new(head).chain(member));
            let len = load(bytes, &format!("{path:?} in {name}"))?;
            loaded = Some((path, len));
        }
    }
    // A compressed tar has its checksum at the very end.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    let none = || {
        error!(
            Invalid,
            "{name} is a tar with no disk image in it; unpack it onto a mounted disk, or {REMEDY}"
        )
    };
    Ok(loaded.ok_or_else(none)?.1)
}
