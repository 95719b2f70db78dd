//! Packages, kernels and modules each come compressed in several ways, or not at all.

use std::io::{self, BufRead, Read};

pub fn decompress<'a>(mut input: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match input.fill_buf()? {
        [0x1F, 0x8B, ..] => Box::new(flate2::bufread::GzDecoder::new(input)),
        [0xFD, b'7', b'z', ..] => Box::new(liblzma::bufread::XzDecoder::new(input)),
        [0x28, 0xB5, 0x2F, 0xFD, ..] => Box::new(zstd::Decoder::with_buffer(input)?),
        _ => Box::new(input),
    })
}

pub fn decompress_all(input: impl BufRead) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    decompress(input)?.read_to_end(&mut bytes)?;
    Ok(bytes)
}
