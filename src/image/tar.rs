//! Reading the files of a tar or an OVA.

use std::cell::Cell;
use std::io::{self, Cursor, Read};

use anyhow::Result;
use tar::{Archive, Builder, Entry, EntryType};

use super::archive::Chooser;
use super::decode::{Explained, damaged, explain};
use crate::api::error;

/// The library keeps a member's name, attributes and map in memory.
const MAX_HEADER_LEN: u64 = 16 << 20;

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

/// The headers of a member that is sparse in the pax format, as the start of an archive of its own.
fn pax_sparse_headers(entry: &mut Entry<impl Read>) -> io::Result<Option<Vec<u8>>> {
    let mut header = tar::Header::new_ustar();
    header.set_path(
        entry
            .path()?
            .file_name()
            .filter(|name| name.len() < 100)
            .unwrap_or("file".as_ref()),
    )?;
    header.set_size(entry.size());
    header.set_cksum();
    let pairs = entry.pax_extensions()?.into_iter().flatten().flatten();
    let pairs = pairs.filter_map(|pair| Some((pair.key().ok()?, pair.value_bytes())));
    let sparse: Vec<_> = pairs
        .filter(|(key, _)| key.starts_with("GNU.sparse."))
        .collect();
    if sparse.is_empty() {
        return Ok(None);
    }
    let mut builder = Builder::new(Vec::new());
    builder.append_pax_extensions(sparse)?;
    Ok(Some([builder.get_ref(), &header.as_bytes()[..]].concat()))
}

pub fn load(bytes: impl Read, mut chooser: Chooser) -> Result<u64> {
    let name = chooser.name;
    let word = |error: &io::Error| match error.to_string().contains("MiB limit") {
        true => error!(
            Limit,
            "{name} has a sparse file of too many pieces; pipe it in with 'tar -xOf'"
        ),
        false => damaged(name, format_args!("tar: {error}")),
    };
    let worded = |error| explain(error, word);
    let allowed = Cell::new(0);
    let mut archive = Archive::new(Rationed(bytes, &allowed));
    let mut entries = archive.entries().map_err(worded)?;
    loop {
        allowed.set(MAX_HEADER_LEN);
        let Some(mut entry) = entries.next().transpose().map_err(worded)? else {
            break;
        };
        if !matches!(
            entry.header().entry_type(),
            EntryType::Regular | EntryType::GNUSparse
        ) {
            continue;
        }
        allowed.set(u64::MAX);
        let headers = pax_sparse_headers(&mut entry).map_err(worded)?;
        let (path, len) = (entry.path().map_err(worded)?.into_owned(), entry.size());
        let mut stored = Explained(Whole(entry.take(len)), word);
        // Only the second library expands such a member. It is stricter with all the rest, and takes smaller maps.
        if let Some(headers) = headers {
            let mut alone = jdx_tar::Archive::new(Cursor::new(headers).chain(&mut stored));
            if let Some(entry) = alone.entries()?.next().transpose().map_err(worded)? {
                let path = entry.path()?.into_owned();
                if chooser.looks_at(&path) {
                    chooser.offer(path, entry.size(), Explained(entry, word))?;
                }
            }
        } else if chooser.looks_at(&path) {
            chooser.offer(path, len, &mut stored)?;
        }
        io::copy(&mut stored, &mut io::sink())?;
    }
    // A compressed tar has its checksum at the very end.
    io::copy(&mut archive.into_inner().0, &mut io::sink())?;
    chooser.finish()
}
