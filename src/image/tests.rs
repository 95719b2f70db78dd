use std::fs;
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::Result;
use indicatif::ProgressBar;

use super::recognise::{Content, recognise};
use super::save::Layers;
use super::{Draft, Image};
use crate::api::{Connection, Format, Frame, ImageOptions, PROTOCOL};

fn sample() -> Vec<u8> {
    [vec![1; 5000], vec![0; 3 << 20], vec![2; 777]].concat()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

fn open(path: &Path) -> Result<Image> {
    Image::open(path, ImageOptions::default(), ProgressBar::hidden(), |_| ())
}

/// The disk's bytes, and how many of them were sent.
fn send(image: Image, protocol: u32) -> Result<(Vec<u8>, usize)> {
    let (ours, theirs) = UnixStream::pair()?;
    let receiver = std::thread::spawn(move || {
        let (mut connection, mut bytes, mut sent) = (Connection::new(theirs), Vec::new(), 0);
        loop {
            let (offset, piece) = match connection.receive_frame() {
                Ok(Frame::Bytes(offset, piece)) => (offset, piece),
                Ok(Frame::End(len)) => (len, &[][..]),
                _ => break,
            };
            bytes.resize(offset as usize, 0);
            bytes.extend(piece);
            sent += piece.len();
        }
        (bytes, sent)
    });
    image.send(&mut Connection::new(ours), protocol)?;
    Ok(receiver.join().unwrap())
}

/// To a daemon of the first release, which would store any zeros that it is sent.
fn load(file: &[u8]) -> Result<(Vec<u8>, usize)> {
    let path = tempfile::NamedTempFile::new()?.into_temp_path();
    fs::write(&path, file)?;
    send(open(&path)?, 1)
}

fn refusal(file: &[u8]) -> String {
    format!("{:#}", load(file).map(drop).unwrap_err())
}

fn tar(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, bytes) in members {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        builder.append_data(&mut header, name, *bytes).unwrap();
    }
    builder.into_inner().unwrap()
}

#[test]
fn zero_pages_are_skipped_and_joined_archives_are_read_through() {
    let sample = sample();
    let (head, tail) = sample.split_at(6000);
    for file in [
        sample.clone(),
        [gzip(head), gzip(tail)].concat(),
        [zstd(head), zstd(tail)].concat(),
    ] {
        let (bytes, stored) = load(&file).unwrap();
        assert!(bytes == sample && stored <= 3 * 4096);
    }
}

#[test]
fn an_archive_that_is_cut_short_is_an_error() {
    for file in [gzip(&sample()), zstd(&sample())] {
        for len in [8, file.len() / 2, file.len() - 1] {
            assert!(
                format!("{:#}", load(&file[..len]).unwrap_err()).contains("cut short"),
                "{len}"
            );
        }
    }
}

#[test]
fn a_zstd_archive_may_have_a_long_window_but_no_wrong_checksum() {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.include_checksum(true).unwrap();
    encoder.window_log(28).unwrap();
    encoder.write_all(&sample()).unwrap();
    let mut file = encoder.finish().unwrap();
    assert!(load(&file).unwrap().0 == sample());
    *file.last_mut().unwrap() ^= 1;
    assert!(format!("{:#}", load(&file).unwrap_err()).contains("checksum"));
}

#[test]
fn padding_or_a_signature_may_follow_gzip_but_no_lost_member() {
    let (sample, noise) = (
        sample(),
        Vec::from_iter((0..100_000u32).map(|n| (n.wrapping_mul(n) >> 7) as u8)),
    );
    for trailer in [&[0; 300_000][..], b"\0\0# signed"] {
        assert!(load(&[&gzip(&sample), trailer].concat()).unwrap().0 == sample);
    }
    let (headless, mut flipped) = (&gzip(&noise)[1..], gzip(b"more"));
    flipped[0] ^= 1;
    for trailer in [
        &b"\x1F"[..],
        &[&[0; 9][..], &gzip(b"more")].concat(),
        headless,
        &flipped,
        &zstd(b"more"),
    ] {
        assert!(refusal(&[&gzip(&sample), trailer].concat()).contains("damaged"));
    }
}

#[test]
fn a_window_past_the_limit_is_refused() {
    // A frame's header with a window of 4 GiB, and an empty last block.
    let zstd = b"\x28\xB5\x2F\xFD\x00\xB0\x01\x00\x00";
    // A stream's header, and a block's with a dictionary of 3 GiB.
    let mut xz = b"\xFD7zXZ\0\0\x01\x69\x22\xDE\x36\x02\x00\x21\x01\x27\0\0\0".to_vec();
    let mut sum = flate2::Crc::new();
    sum.update(&xz[12..]);
    xz.extend(sum.sum().to_le_bytes());
    for file in [&zstd[..], &xz] {
        assert!(
            refusal(file).contains("window of more than 2G"),
            "{}",
            refusal(file)
        );
    }
}

#[test]
fn a_fixed_vhd_in_a_stream_loses_its_footer_wherever_the_pieces_end() {
    for len in [
        512,
        super::PIECE - 512,
        super::PIECE,
        super::PIECE + 512,
        2 * super::PIECE,
    ] {
        let (disk, mut footer) = (vec![7; len], [b"conectix", &[0; 504][..]].concat());
        footer[48..56].copy_from_slice(&(len as u64).to_be_bytes());
        assert!(load(&zstd(&[&disk[..], &footer].concat())).unwrap().0 == disk);
        assert!(refusal(&zstd(&[&disk[1..], &footer].concat())).contains("footer says"));
    }
}

#[test]
fn a_tar_gives_its_one_image_and_nothing_else() {
    let (sample, sectors) = (sample(), vec![3; 1 << 20]);
    let notes = ("BM notes.txt", &b"text"[..]);
    for (members, disk) in [
        (
            &[
                notes,
                ("._a.img", &[1; 4096]),
                ("a.img", &sample),
                ("a.nvram", &sectors),
            ][..],
            &sample[..],
        ),
        (
            &[
                ("vars.fd", &sectors),
                ("a.vmdk.gz", &gzip(&sample)),
                ("changes.gz", &gzip(b"text")),
            ],
            &sample,
        ),
        (&[("sda", &sectors), notes], &sectors),
    ] {
        assert!(load(&gzip(&tar(members))).unwrap().0 == disk);
    }
    let whole = tar(&[("a.img", &sample)]);
    let mut wrong_sum = gzip(&whole);
    *wrong_sum.iter_mut().rev().nth(5).unwrap() ^= 1;
    for (file, cause) in [
        (tar(&[notes]), "no disk image"),
        (
            tar(&[notes, ("bios.bin", &sectors[..256 << 10])]),
            "no disk image",
        ),
        (
            tar(&[("kernel", &sectors), ("rootfs.zst", &zstd(&sample))]),
            "either",
        ),
        (
            tar(&[(&"a".repeat(17 << 20), &sample)]),
            "header is too long",
        ),
        (tar(&[notes; 30]), "many files"),
        (tar(&[("a.img", &whole)]), "within an archive"),
        (
            tar(&[("a.img", &sample), ("b.img", &sample)]),
            "more than one",
        ),
        (tar(&[("a.img", b"<html>")]), "web page"),
        (whole[..1 << 20].to_vec(), "cut short"),
        (wrong_sum, "damaged"),
    ] {
        assert!(refusal(&file).contains(cause), "{}", refusal(&file));
    }
}

#[test]
fn what_is_no_image_is_refused_by_name_even_when_compressed() {
    let differencing = [b"conectix", &[0; 55][..], &[4]].concat();
    for (file, name) in [
        (
            &b"\xEF\xBB\xBF\r\n<!doctype html><title>404"[..],
            "a web page",
        ),
        (b"<?xml version=\"1.0\"?><Error>", "XML"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\x3A\xFF\x26\xED\x01\0", "Android sparse"),
        (b"LZIP\x01\x0C", "lzip"),
        (b"# Disk DescriptorFile\n", "`allow-backing`"),
        (
            b"version=1\nCID=1\ncreateType=\"vmfs\"\n",
            "`allow-backing`",
        ),
        (&[b"KDMV", &[0; 600][..]].concat(), "`allow-backing`"),
        (b"QFI\xFB\0\0\0\x01", "version 1"),
        (b"\x5D\0\0\x10\0\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF", "lzma"),
        (b"404: Not Found", "web server"),
        (
            b"\0\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\0\0\x02\0\x01",
            "raw sectors",
        ),
        (
            b"\xEF\xBB\xBFFILE \"a.bin\" BINARY\r\n  TRACK 01 MODE1/2352\r\n",
            "cue sheet",
        ),
        (&[&[0; 600][..], b"NER5\0\0\0\0\0\0\x02\0"].concat(), "Nero"),
        (&differencing, "differencing"),
    ] {
        assert!(
            refusal(file).contains(name) && refusal(&gzip(file)).contains(name),
            "{name}"
        );
    }
    let deep = (0..5).fold(sample(), |file, _| zstd(&file));
    assert!(refusal(&deep).contains("more than 4 times"));
}

#[test]
fn a_disk_may_start_as_a_program_or_a_picture_does() {
    for head in [
        &b"MZ\x90\0"[..],
        b"BM",
        b"\x7FELF",
        b"#!/bin/sh",
        b"%PDF",
        b"\xC7\x71",
    ] {
        assert_eq!(
            recognise(&[head, &[0; 600]].concat()),
            Content::Image(Format::Raw)
        );
    }
}

#[test]
fn a_name_says_what_save_writes() {
    use Format::*;
    for (name, given, container, compression) in [
        ("a.img", None, None, None),
        ("qcow2", None, None, None),
        ("a.QCOW2", None, Some(Qcow2), None),
        ("a.img.zst", None, None, Some(Zstd)),
        ("a.vhd.xz", None, Some(Vhd), Some(Xz)),
        ("a.qcow2.gz", Some(Raw), None, None),
        ("-", Some(Vmdk), Some(Vmdk), None),
    ] {
        let expected = Layers {
            container,
            compression,
        };
        assert_eq!(Layers::of(Path::new(name), given), Ok(expected));
    }
    for name in ["a.tar.gz", "a.ova", "a.zip", "a.gz.zst"] {
        assert!(Layers::of(Path::new(name), None).is_err());
    }
}

#[test]
fn a_draft_replaces_the_file_only_when_it_is_committed() {
    let folder = tempfile::tempdir().unwrap();
    let (path, sample) = (folder.path().join("disk.img"), sample());
    fs::write(&path, "earlier").unwrap();
    let drafts = [(); 2].map(|()| Draft::new(&path).unwrap());
    drafts
        .iter()
        .for_each(|draft| draft.write(0, &sample).unwrap());
    let [abandoned, committed] = drafts;
    drop(abandoned);
    assert_eq!(fs::read(&path).unwrap(), b"earlier");
    committed.commit().unwrap();
    assert!(fs::read(&path).unwrap() == sample && fs::metadata(&path).unwrap().blocks() < 100);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn a_raw_file_is_sent_without_its_holes_and_one_that_shrinks_is_an_error() {
    let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    let expected = [vec![0; 8 << 20], sample()].concat();
    file.as_file().write_all_at(&sample(), 8 << 20).unwrap();
    let (bytes, sent) = send(open(file.path()).unwrap(), PROTOCOL).unwrap();
    assert!(bytes == expected && sent == sample().len());
    let image = open(file.path()).unwrap();
    file.as_file().set_len(9 << 20 | 100).unwrap();
    let error = send(image, PROTOCOL).unwrap_err();
    assert!(error.to_string().contains("cannot read the image"));
}
