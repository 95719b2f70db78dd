//! Decompression. Every decoder goes on through joined archives, and verifies the checksums that they have.

use std::io::{self, BufRead, BufReader, Read};

use bzip2::bufread::BzDecoder;
use flate2::bufread::GzDecoder;
use liblzma::bufread::XzDecoder;

use super::recognise::{Content, DMG, HEAD_LEN, recognise};
use crate::api::limits::MAX_WINDOW;
use crate::api::{Error, Format, ImageOptions, error, human_size};

/// What xz needs beside its dictionary.
const XZ_STATE: u64 = 1 << 20;
/// More than any signature. So much that is not zeros is rather an archive whose header is damaged.
const MAX_TRAILER: usize = 16 << 10;

pub type Warn = fn(&str);

/// Words the errors of a reader, unless a reader beneath it has.
pub struct Explained<R, F>(pub R, pub F);

impl<R: Read, F: Fn(&io::Error) -> Error> Read for Explained<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| explain(error, &self.1))
    }
}

pub fn explain(error: io::Error, word: impl Fn(&io::Error) -> Error) -> io::Error {
    let is_worded = error.get_ref().is_some_and(|inner| inner.is::<Error>());
    if is_worded || error.kind() == io::ErrorKind::Interrupted {
        error
    } else {
        io::Error::other(word(&error))
    }
}

pub fn damaged(name: &str, cause: impl std::fmt::Display) -> Error {
    error!(
        Invalid,
        "{name} is cut short or damaged ({cause}); fetch or make it again"
    )
}

/// One member of a gzip or bzip2 file. The decoders for many refuse whatever follows the last.
enum Member<R> {
    Gzip(Box<GzDecoder<R>>),
    Bzip2(BzDecoder<R>),
}

/// Reads member after member, and passes over the padding or the signature that may come after them.
struct Members<R> {
    member: Option<Member<R>>,
    name: String,
    warn: Warn,
}

impl<R: BufRead> Members<R> {
    fn next_member(&self, ended: Member<R>) -> io::Result<Option<Member<R>>> {
        let (mut rest, magic) = match ended {
            Member::Gzip(decoder) => (decoder.into_inner(), b"\x1F\x8B\x08"),
            Member::Bzip2(decoder) => (decoder.into_inner(), b"BZh"),
        };
        // Its first bytes, and those that are not zeros.
        let (mut head, mut trailer) = (Vec::<u8>::new(), Vec::<u8>::new());
        loop {
            let bytes = rest.fill_buf()?;
            match bytes.first() {
                None => break,
                Some(0x1F) if trailer.is_empty() && magic[0] == 0x1F => {
                    return Ok(Some(Member::Gzip(Box::new(GzDecoder::new(rest)))));
                }
                Some(b'B') if trailer.is_empty() && magic[0] == b'B' => {
                    return Ok(Some(Member::Bzip2(BzDecoder::new(rest))));
                }
                Some(_) => trailer.extend(bytes.iter().filter(|&&byte| byte != 0)),
            }
            head.extend(bytes.iter().take(HEAD_LEN - head.len()));
            // A DMG's table, and its footer without the zeros.
            if [&b"<key>blkx</key>"[..], b"koly\x04\x02"]
                .iter()
                .any(|sign| trailer.windows(sign.len()).any(|bytes| bytes == *sign))
            {
                DMG.format(&self.name, &ImageOptions::default())
                    .map_err(io::Error::other)?;
            }
            let like_magic = trailer.iter().take(3).filter(|byte| magic.contains(byte));
            if trailer.len() > MAX_TRAILER
                || like_magic.count() >= 2
                || trailer.windows(3).any(|bytes| bytes == magic)
                || matches!(recognise(&head), Content::Image(format) if format != Format::Raw)
            {
                return Err(io::Error::other("there is data after its end"));
            }
            let len = bytes.len();
            rest.consume(len);
        }
        if !trailer.is_empty() {
            (self.warn)(&format!(
                "{} goes on after the end of its archive, as a signed one does; that part is not loaded",
                self.name
            ));
        }
        Ok(None)
    }
}

impl<R: BufRead> Read for Members<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = match &mut self.member {
                None => return Ok(0),
                Some(Member::Gzip(decoder)) => decoder.read(buffer)?,
                Some(Member::Bzip2(decoder)) => decoder.read(buffer)?,
            };
            match self.member.take_if(|_| read == 0 && !buffer.is_empty()) {
                Some(ended) => self.member = self.next_member(ended)?,
                None => return Ok(read),
            }
        }
    }
}

fn is_past_the_window(error: &io::Error) -> bool {
    let of_xz = error.get_ref().and_then(|inner| inner.downcast_ref());
    matches!(of_xz, Some(liblzma::stream::Error::MemLimit))
        || error.to_string().contains("requires too much memory")
}

fn is_out_of_memory(error: &io::Error) -> bool {
    let of_xz = error.get_ref().and_then(|inner| inner.downcast_ref());
    matches!(of_xz, Some(liblzma::stream::Error::Mem))
        || error.kind() == io::ErrorKind::OutOfMemory
        || error.to_string().contains("not enough memory")
}

/// `format` is a compression.
pub fn decompress<'a>(
    format: Format,
    packed: impl Read + 'a,
    name: &str,
    warn: Warn,
) -> io::Result<Box<dyn Read + 'a>> {
    let (packed, name) = (BufReader::with_capacity(1 << 18, packed), name.to_owned());
    let members = |first| {
        Box::new(Members {
            member: Some(first),
            name: name.clone(),
            warn,
        })
    };
    let decoder: Box<dyn Read + 'a> = match format {
        Format::Gzip => members(Member::Gzip(Box::new(GzDecoder::new(packed)))),
        Format::Bzip2 => members(Member::Bzip2(BzDecoder::new(packed))),
        Format::Xz => {
            use liblzma::stream::{CONCATENATED, Stream};
            let stream = Stream::new_stream_decoder(MAX_WINDOW + XZ_STATE, CONCATENATED)?;
            Box::new(XzDecoder::new_stream(packed, stream))
        }
        _ => {
            let mut decoder = zstd::Decoder::with_buffer(packed)?;
            decoder.window_log_max(MAX_WINDOW.ilog2())?;
            Box::new(decoder)
        }
    };
    Ok(Box::new(Explained(decoder, move |error: &io::Error| {
        if is_past_the_window(error) {
            let most = human_size(MAX_WINDOW);
            error!(
                Limit,
                "{name} asks for a window of more than {most} to decompress; compress it again with a smaller one"
            )
        } else if is_out_of_memory(error) {
            error!(
                Limit,
                "there is not enough memory to decompress {name}; free some or raise 'ulimit -v', or compress it again with a smaller window"
            )
        } else {
            damaged(&name, format_args!("{format}: {error}"))
        }
    })))
}
