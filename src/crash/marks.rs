//! How the program's marks reach the recorder. Neither way needs the daemon, so any user can make them.

use std::fs::{self, File};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::spec::CrashSpec;
use super::timeline::Entry;
use crate::host::monotonic_time;

/// Names a folder with a file for each disk that a crash test is recording.
const FOLDER_VARIABLE: &str = "TCMU_MEM_MARKS";

/// Returns false if this process is not part of a crash test of that disk.
pub fn send_mark(disk: &str, text: &str) -> io::Result<bool> {
    let Some(folder) = std::env::var_os(FOLDER_VARIABLE) else {
        return Ok(false);
    };
    match File::options()
        .append(true)
        .open(Path::new(&folder).join(disk))
    {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        file => {
            file?.write_all(format!("{} {text}\n", monotonic_time()).as_bytes())?;
            Ok(true)
        }
    }
}

struct Lines<R> {
    source: R,
    unfinished: Vec<u8>,
}

impl<R: Read> Lines<R> {
    /// The lines that have been finished since the last time. `echo` gets all that is read.
    fn take(&mut self, mut echo: impl Write) -> Vec<String> {
        let known = self.unfinished.len();
        // An empty pipe is an error, which leaves what was read before it.
        let _ = self.source.read_to_end(&mut self.unfinished);
        let _ = echo.write_all(&self.unfinished[known..]);
        let Some(last) = self.unfinished[known..]
            .iter()
            .rposition(|&byte| byte == b'\n')
        else {
            return Vec::new();
        };
        let rest = self.unfinished.split_off(known + last + 1);
        let whole = std::mem::replace(&mut self.unfinished, rest);
        String::from_utf8_lossy(&whole)
            .lines()
            .map(str::to_owned)
            .collect()
    }
}

pub struct Marks {
    folder: PathBuf,
    sent: Lines<File>,
    printed: Option<(Lines<PipeReader>, PipeWriter)>,
}

impl Marks {
    pub fn new(spec: &CrashSpec) -> Result<Marks> {
        let folder = spec.scratch.join("marks");
        let _ = fs::remove_dir_all(&folder);
        super::disks::make_folder(&folder)?;
        let first = folder.join(&spec.disks[0].name);
        File::create(&first)?;
        chown(
            &first,
            spec.user.as_ref().map(|user| user.uid.as_raw()),
            None,
        )?;
        for disk in &spec.disks[1..] {
            fs::hard_link(&first, folder.join(&disk.name))?;
        }
        let mut printed = None;
        if spec.marks_are_printed {
            let (source, writer) = io::pipe()?;
            fcntl(&source, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            // For a command that opens /dev/stdout.
            std::os::unix::fs::fchown(
                &source,
                spec.user.as_ref().map(|user| user.uid.as_raw()),
                None,
            )?;
            printed = Some((
                Lines {
                    source,
                    unfinished: Vec::new(),
                },
                writer,
            ));
        }
        let sent = Lines {
            source: File::open(first)?,
            unfinished: Vec::new(),
        };
        Ok(Marks {
            folder,
            sent,
            printed,
        })
    }

    /// Lets it call `mark`. Standard output is for the result alone.
    pub fn connect(&self, command: &mut Command, is_the_program: bool) -> Result<()> {
        command.env(FOLDER_VARIABLE, &self.folder);
        match &self.printed {
            Some((_, writer)) if is_the_program => command.stdout(writer.try_clone()?),
            _ if is_the_program => command.stdout(io::stderr()),
            _ => command,
        };
        Ok(())
    }

    pub fn pipe(&self) -> Option<BorrowedFd<'_>> {
        self.printed.as_ref().map(|(lines, _)| lines.source.as_fd())
    }

    /// The device and the inode of each file that marks are written to.
    pub fn outputs(&self) -> Result<Vec<(u64, u64)>> {
        let sent = self.sent.source.metadata()?;
        let pipe = self.pipe().map(nix::sys::stat::fstat).transpose()?;
        let pipe = pipe.map(|pipe| (pipe.st_dev, pipe.st_ino));
        Ok([(sent.dev(), sent.ino())].into_iter().chain(pipe).collect())
    }

    /// Those made since the last time. At the end, a last line needs no line end.
    pub fn take(&mut self, is_the_end: bool) -> Vec<Entry> {
        let sent = self.sent.take(io::sink()).into_iter().filter_map(|line| {
            let (time, text) = line.split_once(' ')?;
            Some(Entry::mark(time.parse().ok()?, text.to_owned()))
        });
        let mut marks: Vec<_> = sent.collect();
        if let Some((lines, _)) = &mut self.printed {
            let mut printed = lines.take(io::stderr());
            if is_the_end && !lines.unfinished.is_empty() {
                printed.push(String::from_utf8_lossy(&lines.unfinished).into_owned());
            }
            let now = monotonic_time();
            marks.extend(printed.into_iter().map(|text| Entry::mark(now, text)));
        }
        marks
    }
}
