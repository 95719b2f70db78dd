//! Telling what a file is from its first bytes.

use byteorder::{BigEndian, ByteOrder, LittleEndian};

use crate::api::{Format, ImageOptions, Result, refuse};

/// Bytes that `recognise` wants.
pub const HEAD_LEN: usize = 4096;
/// A fixed VHD is a raw image with a footer of this length, which starts as a dynamic VHD does.
pub const VHD_FOOTER_LEN: usize = 512;
const VHD_COOKIE: &[u8] = b"conectix";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Content {
    Image(Format),
    /// A VMDK that is only a list of other files.
    VmdkDescriptor,
    /// What it is, and how to make an image of it.
    Unreadable(&'static str, &'static str),
    /// What it is.
    NoDisk(&'static str),
}

use Content::{Image, NoDisk, Unreadable, VmdkDescriptor};

/// It starts with its first piece of data, which may be a bzip2 stream or anything else.
pub const DMG: Content = Unreadable("an Apple disk image", "dmg2img");
/// An ISO 9660's primary volume descriptor, as far as its block size.
pub const ISO_DESCRIPTOR: std::ops::Range<usize> = 32768..32768 + 130;

/// By the extension that `infer` knows each by. Its other signatures are short enough to start a real disk.
const GENERAL: &[(&str, Content)] = &[
    ("tar", Image(Format::Tar)),
    ("gz", Image(Format::Gzip)),
    ("bz2", Image(Format::Bzip2)),
    ("xz", Image(Format::Xz)),
    ("zst", Image(Format::Zstd)),
    ("lz", Unreadable("an lzip archive", "lzip -dc")),
    ("lz4", Unreadable("an lz4 archive", "lz4 -dc")),
    ("bz3", Unreadable("a bzip3 archive", "bzip3 -dc")),
    ("zip", Image(Format::Zip)),
    ("7z", Unreadable("a 7z archive", "7z x -so")),
    ("rar", Unreadable("a RAR archive", "unrar p")),
    ("html", NoDisk("a web page")),
    ("xml", NoDisk("an XML document")),
];

/// What `infer` lacks, by a signature and its offset. The first that matches counts.
#[rustfmt::skip]
const SPECIAL: &[(usize, &[u8], Content)] = &[
    (0, b"QFI\xFB\0\0\0\x01", Unreadable("a qcow image of version 1", "qemu-img convert")),
    (0, b"QFI\xFB", Image(Format::Qcow2)),
    (0, b"QED\0", Image(Format::Qed)),
    (0, b"KDMV", Image(Format::Vmdk)),
    (0, b"# Disk DescriptorFile", VmdkDescriptor),
    (0, b"vhdxfile", Image(Format::Vhdx)),
    (0, VHD_COOKIE, Image(Format::Vhd)),
    (64, b"\x7F\x10\xDA\xBE", Image(Format::Vdi)),
    // A skippable frame that is longer than the head.
    (0, b"\x50\x2A\x4D\x18", Image(Format::Zstd)),
    (0, b"COWD", Unreadable("the delta of a VMware snapshot", "qemu-img convert on its descriptor")),
    (0, b"WithoutFreeSpace", Unreadable("a Parallels image", "qemu-img convert")),
    (0, b"WithouFreSpacExt", Unreadable("a Parallels image", "qemu-img convert")),
    (0, b"\x3A\xFF\x26\xED", Unreadable("an Android sparse image", "simg2img")),
    (0, b"\x89LZO", Unreadable("an lzop archive", "lzop -dc")),
    (0, b"\x02\x21\x4C\x18", Unreadable("an lz4 archive", "lz4 -dc")),
    (0, b"\x1F\x9D\x90", Unreadable("a compress archive", "gzip -dc")),
    (0, b"EVF\x09\x0D\x0A\xFF", Unreadable("an EWF image", "ewfexport")),
    (0, b"partclone-image", Unreadable("a partclone image", "partclone.restore")),
    (0, b"\0ntfsclone-image", Unreadable("an ntfsclone image", "ntfsclone --restore-image")),
    (0, b"VMA\0", Unreadable("a Proxmox backup", "vma extract")),
    (0, b"\0\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\0", Unreadable("a CD's raw sectors, as in a BIN, IMG or MDF file", "iat or bchunk")),
    (0, b"[CloneCD]", Unreadable("the index of a CloneCD image", "ccd2iso on its .img file")),
    (0, b"MEDIA DESCRIPTOR", Unreadable("the index of an MDF image", "mdf2iso on its .mdf file")),
    (0, b"MComprHD", Unreadable("a CHD image", "chdman")),
    (0, b"CISO", Unreadable("a compressed ISO", "maxcso")),
    (0, b"ZISO", Unreadable("a compressed ISO", "maxcso")),
    (0, b"IsZ!", Unreadable("an ISZ image", "isz2iso")),
    (0, b"DAA\0\0\0\0\0", Unreadable("a PowerISO image", "daa2iso")),
    (0, b"ECM\0", Unreadable("an ECM file", "unecm")),
    (0, b"version https://git-lfs", NoDisk("a Git LFS pointer")),
    (0, b"404: Not Found", NoDisk("a web server's error")),
    (0, b"{\"message\":", NoDisk("a web server's error")),
    (0, b"{\"error", NoDisk("a web server's error")),
    (0, b"/annex/objects/", NoDisk("a git-annex pointer")),
];

pub fn recognise(head: &[u8]) -> Content {
    let unmarked = head.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(head);
    let general = GENERAL.iter().find(|(kind, _)| infer::is(unmarked, kind));
    let special = || {
        let found = SPECIAL
            .iter()
            .find(|(offset, signature, _)| has(head, *offset, signature));
        found.map(|&(.., content)| content)
    };
    match general.map(|&(_, content)| content).or_else(special) {
        // qemu-img would take it for a whole disk.
        Some(Image(Format::Vhd)) if has(head, 60, &[0, 0, 0, 4]) => {
            Unreadable("a differencing VHD", "Hyper-V's Merge-VHD")
        }
        // With no capacity of its own it only wraps a descriptor.
        Some(Image(Format::Vmdk)) if has(head, 12, &[0; 8]) => VmdkDescriptor,
        Some(found) => found,
        // These three have no signature.
        None if is_old_tar(head) => Image(Format::Tar),
        None if has(head, 0, b"\x5D\0\0") && has(head, 5, &[0xFF; 8]) => {
            Unreadable("an lzma archive", "xz -dc")
        }
        None if std::str::from_utf8(head).is_ok_and(|text| text.contains("\ncreateType=")) => {
            VmdkDescriptor
        }
        None if is_cue_sheet(unmarked) => Unreadable("a cue sheet", "bchunk"),
        None => Image(Format::Raw),
    }
}

fn is_cue_sheet(head: &[u8]) -> bool {
    let text = String::from_utf8_lossy(head);
    let has_line = |start| {
        text.lines()
            .any(|line| line.trim_start().starts_with(start))
    };
    !head.contains(&0) && has_line("FILE ") && has_line("TRACK 0")
}

fn is_old_tar(head: &[u8]) -> bool {
    head.get(..512).is_some_and(|block| {
        let mut header = tar::Header::from_byte_slice(block).clone();
        let stated = header.cksum().ok();
        header.set_cksum();
        stated.is_some() && stated == header.cksum().ok()
    })
}

/// The length that a VHD's footer gives its disk.
pub fn vhd_size(footer: &[u8; VHD_FOOTER_LEN]) -> Option<u64> {
    footer
        .starts_with(VHD_COOKIE)
        .then(|| BigEndian::read_u64(&footer[48..]))
}

/// For a file whose first bytes say nothing.
pub fn recognise_end(footer: &[u8]) -> Content {
    match footer {
        _ if footer.starts_with(VHD_COOKIE) => Image(Format::Vhd),
        [b'k', b'o', b'l', b'y', 0, 0, 0, 4, ..] => DMG,
        // Each ends with the offset of its index.
        [.., b'N', b'E', b'R', b'5', 0, 0, _, _, _, _, _, _]
        | [.., 0, 0, 0, 0, b'N', b'E', b'R', b'O', _, _, _, _] => Unreadable("a Nero image", "iat"),
        _ => Image(Format::Raw),
    }
}

/// For a file of `len` bytes. The footer of a shorter file than that is zeros.
pub fn recognise_both_ends(head: &[u8], footer: &[u8; VHD_FOOTER_LEN], len: u64) -> Content {
    let (by_start, by_end) = (recognise(head), recognise_end(footer));
    // The disk in a fixed VHD may start with anything.
    let is_fixed_vhd = vhd_size(footer).is_some_and(|size| size == len - VHD_FOOTER_LEN as u64);
    match by_start == Image(Format::Raw) || by_end == DMG || is_fixed_vhd {
        true => by_end,
        false => by_start,
    }
}

/// Whether a disk of this size, saved as it is, would load as it is.
pub fn looks_raw(size: u64, read: impl Fn(u64, &mut [u8])) -> bool {
    let (mut head, mut footer) = (
        vec![0; size.min(HEAD_LEN as u64) as usize],
        [0; VHD_FOOTER_LEN],
    );
    read(0, &mut head);
    read(size.saturating_sub(VHD_FOOTER_LEN as u64), &mut footer);
    recognise_both_ends(&head, &footer, size) == Image(Format::Raw)
}

/// A warning if this descriptor is that of an ISO of more than `len` bytes.
pub fn short_iso(descriptor: &[u8], len: u64, name: &str) -> Option<String> {
    let descriptor = descriptor
        .get(..ISO_DESCRIPTOR.len())
        .filter(|bytes| bytes.starts_with(b"\x01CD001"))?;
    let stated = u64::from(LittleEndian::read_u32(&descriptor[80..]))
        * u64::from(LittleEndian::read_u16(&descriptor[128..]));
    (len < stated).then(|| {
        format!("{name} is an ISO of {stated} bytes that is cut short at {len}; fetch it again")
    })
}

fn has(head: &[u8], offset: usize, signature: &[u8]) -> bool {
    head.get(offset..)
        .is_some_and(|rest| rest.starts_with(signature))
}

impl Content {
    /// Refuses what cannot become a disk.
    pub fn format(self, name: &str, options: &ImageOptions) -> Result<Format> {
        const OVERRIDE: &str = "`format=raw` takes a file's bytes as they are";
        match options.format {
            // qemu-img would look for a descriptor in anything else.
            Some(Format::Vmdk) if self != Image(Format::Vmdk) && !options.allow_backing => refuse!(
                Invalid,
                "{name} is not a VMDK that holds its own data; leave `format` out, or for a descriptor that you trust add `allow-backing`"
            ),
            Some(given) => return Ok(given),
            None => {}
        }
        match self {
            Image(format) => Ok(format),
            VmdkDescriptor if options.allow_backing => Ok(Format::Vmdk),
            VmdkDescriptor => refuse!(
                Invalid,
                "{name} is a VMDK descriptor, whose data is in the extent files that it names; add `allow-backing` if you trust it"
            ),
            Unreadable(what, tool) => refuse!(
                Unsupported,
                "{name} is {what}, which tcmu-mem cannot read; get the disk out of it with {tool}, and load that ({OVERRIDE})"
            ),
            NoDisk(what) => refuse!(
                Invalid,
                "{name} is {what}, not a disk image; fetch the image itself ({OVERRIDE})"
            ),
        }
    }
}
