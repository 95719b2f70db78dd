use std::fs;
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use indicatif::ProgressBar;

use super::{Draft, Image};
use crate::api::{Connection, Frame};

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

/// The image's bytes, and how many of them had to be stored.
fn load(file: &[u8]) -> Result<(Vec<u8>, usize)> {
    let path = tempfile::NamedTempFile::new()?.into_temp_path();
    fs::write(&path, file)?;
    let (mut bytes, mut stored) = (Vec::new(), 0);
    let len = Image::open(&path, ProgressBar::hidden())?.read(|offset, run| {
        bytes.resize(offset as usize, 0);
        bytes.extend(run);
        stored += run.len();
        Ok(())
    })?;
    bytes.resize(len as usize, 0);
    Ok((bytes, stored))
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
fn a_container_is_refused_even_inside_an_archive() {
    for file in [
        b"QFI\xFB\0\0\0\x03".to_vec(),
        b"KDMV".to_vec(),
        gzip(b"vhdxfile"),
    ] {
        assert!(
            load(&file)
                .unwrap_err()
                .to_string()
                .contains("qemu-img convert")
        );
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
    let open = || Image::open(file.path(), ProgressBar::hidden()).unwrap();
    let send = |image: Image| {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let receiver = std::thread::spawn(move || {
            let (mut connection, mut bytes) = (Connection::new(theirs), Vec::new());
            while let Ok(Frame::Bytes(offset, piece)) = connection.receive_frame() {
                assert!(offset >= 8 << 20);
                bytes.resize(offset as usize, 0);
                bytes.extend(piece);
            }
            bytes
        });
        let sent = image.send(&mut Connection::new(ours), true);
        sent.map(|()| receiver.join().unwrap())
    };
    assert!(send(open()).unwrap() == expected);
    let image = open();
    file.as_file().set_len(9 << 20 | 100).unwrap();
    assert!(
        send(image)
            .unwrap_err()
            .to_string()
            .contains("cannot read the image")
    );
}
