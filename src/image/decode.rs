//! Telling an image's format from its first bytes, and unpacking it.

use std::io::{self, BufRead, BufReader, Read};

use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

/// Bytes that `recognise` wants.
pub const HEAD_LEN: usize = 512;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Format {
    Raw,
    Packed(Packing),
    /// A virtual machine's disk format, by qemu-img's name for it.
    Container(&'static str),
    /// A compression that we do not read, by the command that does.
    OtherPacking(&'static str),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Packing {
    Gzip,
    Xz,
    Zstd,
}

pub fn recognise(head: &[u8]) -> Format {
    match head {
        [0x1F, 0x8B, 0x08, ..] => Format::Packed(Packing::Gzip),
        [0xFD, b'7', b'z', b'X', b'Z', 0, ..] => Format::Packed(Packing::Xz),
        [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..] => {
            Format::Packed(Packing::Zstd)
        }
        [b'Q', b'F', b'I', 0xFB, 0, 0, 0, 1, ..] => Format::Container("qcow"),
        [b'Q', b'F', b'I', 0xFB, ..] => Format::Container("qcow2"),
        _ if [&b"KDMV"[..], b"COWD", b"# Disk DescriptorFile"]
            .iter()
            .any(|magic| head.starts_with(magic)) =>
        {
            Format::Container("vmdk")
        }
        _ if head.starts_with(b"vhdxfile") => Format::Container("vhdx"),
        _ if head.starts_with(b"conectix") => Format::Container("vpc"),
        _ if head.get(64..68) == Some(&[0x7F, 0x10, 0xDA, 0xBE]) => Format::Container("vdi"),
        _ if head.starts_with(b"BZh") && head.get(4..10) == Some(b"1AY&SY") => {
            Format::OtherPacking("bzip2 -dc")
        }
        [0x04, 0x22, 0x4D, 0x18, ..] => Format::OtherPacking("lz4 -dc"),
        [b'P', b'K', 3, 4, ..] => Format::OtherPacking("unzip -p"),
        _ => Format::Raw,
    }
}

/// Every reader goes on through joined archives, and checks the checksums that an archive has.
pub fn unpack(packing: Packing, packed: impl Read + 'static) -> Box<dyn Read> {
    let packed = BufReader::with_capacity(1 << 16, packed);
    match packing {
        Packing::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
        Packing::Xz => Box::new(lzma_rust2::XzReader::new(packed, true)),
        Packing::Zstd => Box::new(ZstdFrames {
            packed,
            frame: FrameDecoder::new(),
            within_frame: false,
        }),
    }
}

/// ruzstd's own reader stops after one frame and leaves the checksum to its caller.
struct ZstdFrames<R> {
    packed: R,
    frame: FrameDecoder,
    within_frame: bool,
}

impl<R: BufRead> ZstdFrames<R> {
    fn start_frame(&mut self) -> io::Result<()> {
        match self.frame.reset(&mut self.packed) {
            Ok(()) => self.within_frame = true,
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => {
                if io::copy(
                    &mut self.packed.by_ref().take(length.into()),
                    &mut io::sink(),
                )? < length.into()
                {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            Err(error) => return Err(io::Error::other(error.to_string())),
        }
        Ok(())
    }
}

impl<R: BufRead> Read for ZstdFrames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if !self.within_frame {
                if self.packed.fill_buf()?.is_empty() {
                    return Ok(0);
                }
                self.start_frame()?;
            } else if self.frame.can_collect() > 0 {
                return self.frame.read(buffer);
            } else if !self.frame.is_finished() {
                let decoded = self.frame.decode_blocks(
                    &mut self.packed,
                    BlockDecodingStrategy::UptoBytes(buffer.len()),
                );
                decoded.map_err(|error| io::Error::other(error.to_string()))?;
            } else if self
                .frame
                .get_checksum_from_data()
                .is_some_and(|stated| Some(stated) != self.frame.get_calculated_checksum())
            {
                return Err(io::Error::other("its checksum is wrong"));
            } else {
                self.within_frame = false;
            }
        }
    }
}
