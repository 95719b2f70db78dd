//! Writing an image from start to end, compressed or not.

use std::fs::File;
use std::io::{self, Write};
use std::mem::ManuallyDrop;

use bzip2::write::BzEncoder;
use flate2::write::GzEncoder;
use liblzma::write::XzEncoder;

use super::runs::PIECE;
use crate::api::Format;

static ZEROS: [u8; PIECE] = [0; PIECE];

enum Kind<'a> {
    Plain(&'a File),
    Gzip(GzEncoder<&'a File>),
    Bzip2(BzEncoder<&'a File>),
    Xz(XzEncoder<&'a File>),
    Zstd(zstd::Encoder<'static, &'a File>),
}

pub struct Encoder<'a> {
    /// Some end their archive when they are dropped, which would make half an image look whole.
    kind: ManuallyDrop<Kind<'a>>,
    written: u64,
}

impl<'a> Encoder<'a> {
    /// Each compression has its program's default level, and a checksum.
    pub fn new(compression: Option<Format>, file: &'a File) -> io::Result<Encoder<'a>> {
        let kind = match compression {
            None => Kind::Plain(file),
            Some(Format::Gzip) => Kind::Gzip(GzEncoder::new(file, Default::default())),
            Some(Format::Bzip2) => Kind::Bzip2(BzEncoder::new(file, bzip2::Compression::best())),
            Some(Format::Xz) => Kind::Xz(XzEncoder::new(file, 6)),
            Some(_) => {
                let mut encoder = zstd::Encoder::new(file, zstd::DEFAULT_COMPRESSION_LEVEL)?;
                encoder.include_checksum(true)?;
                Kind::Zstd(encoder)
            }
        };
        Ok(Encoder {
            kind: ManuallyDrop::new(kind),
            written: 0,
        })
    }

    /// Writes zeros up to `offset`, and tells `reached` how far it is.
    pub fn skip_to(&mut self, offset: u64, reached: impl Fn(u64)) -> io::Result<()> {
        while self.written < offset {
            self.write_all(&ZEROS[..(offset - self.written).min(PIECE as u64) as usize])?;
            reached(self.written);
        }
        Ok(())
    }

    pub fn finish(self) -> io::Result<()> {
        match ManuallyDrop::into_inner(self.kind) {
            Kind::Plain(file) => Ok(file),
            Kind::Gzip(encoder) => encoder.finish(),
            Kind::Bzip2(encoder) => encoder.finish(),
            Kind::Xz(encoder) => encoder.finish(),
            Kind::Zstd(encoder) => encoder.finish(),
        }
        .map(drop)
    }
}

impl Write for Encoder<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = match &mut *self.kind {
            Kind::Plain(file) => file.write(bytes),
            Kind::Gzip(encoder) => encoder.write(bytes),
            Kind::Bzip2(encoder) => encoder.write(bytes),
            Kind::Xz(encoder) => encoder.write(bytes),
            Kind::Zstd(encoder) => encoder.write(bytes),
        }?;
        self.written += written as u64;
        Ok(written)
    }

    /// Only `finish` flushes.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
