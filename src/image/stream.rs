//! An image that can only be read from start to end.

use std::io::{self, Cursor, Read};

use anyhow::Result;

use super::decode::{Warn, damaged, decompress};
use super::recognise::{
    HEAD_LEN, ISO_DESCRIPTOR, VHD_FOOTER_LEN, recognise, recognise_end, short_iso, vhd_size,
};
use super::runs::{PIECE, for_each_run};
use crate::api::{Format, ImageOptions, require};

/// An archive can hold itself.
const MAX_LAYERS: usize = 4;

/// What is left when all compression has been undone.
pub struct Stream<'a> {
    pub bytes: Box<dyn Read + 'a>,
    pub format: Format,
    /// For messages.
    pub name: String,
    /// The user has said that it is raw.
    verbatim: bool,
    warn: Warn,
}

/// Reads until the buffer has `len` bytes or the stream ends. It keeps the first `kept` of those it has.
fn fill(stream: &mut impl Read, buffer: &mut Vec<u8>, kept: usize, len: usize) -> io::Result<()> {
    // `read_to_end` would zero a buffer that has been used before.
    buffer.resize(len, 0);
    let mut filled = kept;
    while filled < len {
        match stream.read(&mut buffer[filled..]) {
            Ok(0) => break,
            Ok(read) => filled += read,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    buffer.truncate(filled);
    Ok(())
}

pub fn read_head(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    fill(stream, &mut head, 0, HEAD_LEN).map(|()| head)
}

impl<'a> Stream<'a> {
    pub fn open(
        mut bytes: Box<dyn Read + 'a>,
        name: &str,
        options: &ImageOptions,
        warn: Warn,
    ) -> Result<Stream<'a>> {
        let (mut name, mut given) = (name.to_owned(), options.format);
        let mut layers = 0;
        loop {
            let head = read_head(&mut bytes)?;
            let format = recognise(&head).format(
                &name,
                &ImageOptions {
                    format: given.take(),
                    ..options.clone()
                },
            )?;
            bytes = Box::new(Cursor::new(head).chain(bytes));
            if !format.is_compression() {
                return Ok(Stream {
                    bytes,
                    format,
                    name,
                    verbatim: options.format == Some(Format::Raw),
                    warn,
                });
            }
            layers += 1;
            require!(
                layers <= MAX_LAYERS,
                Limit,
                "{name} is compressed more than {MAX_LAYERS} times over; decompress it first"
            );
            bytes = decompress(format, bytes, &name, warn)?;
            if layers == 1 {
                name = format!("the content of {name}");
            }
        }
    }

    /// Calls `store` with each run that is not zeros, in order, and with an empty one now and then.
    /// Returns the length.
    pub fn read(mut self, mut store: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<u64> {
        // The last bytes are held back, since they may be a footer.
        const FULL: usize = PIECE + VHD_FOOTER_LEN;
        let (mut buffer, mut offset) = (Vec::new(), 0);
        fill(&mut self.bytes, &mut buffer, 0, FULL + 1)?;
        let descriptor = buffer
            .get(ISO_DESCRIPTOR)
            .filter(|_| self.format == Format::Raw)
            .unwrap_or_default()
            .to_vec();
        while buffer.len() > FULL {
            for_each_run(offset, &buffer[..PIECE], &mut store)?;
            offset += PIECE as u64;
            // Zeros are not stored, yet a stream of them must end at the disk's size.
            store(offset, &[])?;
            buffer.copy_within(PIECE.., 0);
            fill(&mut self.bytes, &mut buffer, VHD_FOOTER_LEN + 1, FULL + 1)?;
        }
        let last = self.without_footer(offset, &buffer)?;
        for_each_run(offset, last, &mut store)?;
        let len = offset + last.len() as u64;
        short_iso(&descriptor, len, &self.name).inspect(|warning| (self.warn)(warning));
        Ok(len)
    }

    /// Only its end shows that a stream was a fixed VHD, and by then it has been loaded as what it is: raw bytes.
    fn without_footer<'b>(&self, offset: u64, last: &'b [u8]) -> Result<&'b [u8]> {
        let split = last.split_last_chunk::<VHD_FOOTER_LEN>();
        let Some((data, footer)) = split.filter(|_| self.format == Format::Raw && !self.verbatim)
        else {
            return Ok(last);
        };
        recognise_end(footer).format(&self.name, &ImageOptions::default())?;
        let Some(stated) = vhd_size(footer) else {
            return Ok(last);
        };
        let len = offset + data.len() as u64;
        if stated != len {
            let cause = format!("its VHD footer says {stated} bytes, and it has {len}");
            return Err(damaged(&self.name, cause).into());
        }
        Ok(data)
    }
}
