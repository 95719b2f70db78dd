//! A kernel's image in the form that boots fastest. A guest would take seconds to decompress it when emulated.

use byteorder::{ByteOrder, LittleEndian};
use object::Endianness;
use object::read::elf::{ElfFile64, ProgramHeader};

use super::compression::decompress_all;

/// The note that gives the PVH entry point, at which QEMU can start an ELF kernel.
const XEN_ELFNOTE_PHYS32_ENTRY: u32 = 18;

fn word(image: &[u8], at: usize) -> Option<usize> {
    Some(LittleEndian::read_u32(image.get(at..at + 4)?) as usize)
}

fn has_pvh_entry(image: &[u8]) -> Option<()> {
    let elf = ElfFile64::<Endianness>::parse(image).ok()?;
    let endian = elf.endian();
    (elf.elf_program_headers().iter())
        .filter_map(|segment| segment.notes(endian, image).ok()?)
        .flat_map(|mut notes| std::iter::from_fn(move || notes.next().ok()?))
        .find(|note| note.name() == b"Xen" && note.n_type(endian) == XEN_ELFNOTE_PHYS32_ENTRY)
        .map(drop)
}

/// x86's boot protocol says where the payload is. Its last four bytes are its length, which only gzip expects.
fn from_bzimage(image: &[u8]) -> Option<Vec<u8>> {
    image.get(0x202..0x206).filter(|magic| magic == b"HdrS")?;
    let start = (usize::from(image[0x1F1]) + 1) * 512 + word(image, 0x248)?;
    let payload = image.get(start..start + word(image, 0x24C)?)?;
    let elf = decompress_all(&payload[..payload.len().checked_sub(4)?])
        .or_else(|_| decompress_all(payload))
        .ok()?;
    has_pvh_entry(&elf).map(|()| elf)
}

/// An arm64 kernel may be wrapped in an EFI program, which most releases of QEMU cannot start.
fn from_zboot(image: &[u8]) -> Option<Vec<u8>> {
    image.get(4..8).filter(|magic| magic == b"zimg")?;
    let start = word(image, 8)?;
    decompress_all(image.get(start..start + word(image, 12)?)?).ok()
}

pub fn unpack(image: Vec<u8>) -> Vec<u8> {
    (from_bzimage(&image).or_else(|| from_zboot(&image))).unwrap_or(image)
}
