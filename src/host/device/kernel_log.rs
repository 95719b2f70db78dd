//! What the kernel says about a device, since a failed mount's errno says next to nothing.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;

const MOST_LINES: usize = 6;

pub struct KernelLog(Option<File>);

impl KernelLog {
    /// From now on. A container may not have the log.
    pub fn open() -> KernelLog {
        let opened = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open("/dev/kmsg");
        KernelLog(
            opened
                .and_then(|mut log| log.seek(SeekFrom::End(0)).map(|_| log))
                .ok(),
        )
    }

    /// The last lines that name it.
    pub fn about(self, device: &str) -> Option<String> {
        let (mut log, mut record, mut lines) = (self.0?, [0; 8192], Vec::new());
        while let Ok(len @ 1..) = log.read(&mut record) {
            let text = String::from_utf8_lossy(&record[..len]);
            let line = text
                .split_once(';')
                .and_then(|(_, rest)| rest.lines().next())
                .unwrap_or_default();
            if line
                .split(|letter: char| !letter.is_ascii_alphanumeric())
                .any(|word| word == device)
            {
                lines.push(line.to_owned());
            }
        }
        (!lines.is_empty()).then(|| lines[lines.len().saturating_sub(MOST_LINES)..].join("; "))
    }
}
