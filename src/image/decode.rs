//! Telling an image's format from its first bytes, and unpacking it.

use std::io::{self, BufReader, Read};

/// The longest window that `zstd --long` makes, as a power of two.
const ZSTD_WINDOW_BITS: u32 = 31;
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
pub fn unpack(packing: Packing, packed: impl Read + 'static) -> io::Result<Box<dyn Read>> {
    let packed = BufReader::with_capacity(1 << 18, packed);
    Ok(match packing {
        Packing::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
        Packing::Xz => Box::new(lzma_rust2::XzReader::new(packed, true)),
        Packing::Zstd => {
            let mut decoder = zstd::Decoder::with_buffer(packed)?;
            decoder.window_log_max(ZSTD_WINDOW_BITS)?;
            Box::new(decoder)
        }
    })
}
