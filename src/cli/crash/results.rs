//! Handing over what a crash test has found: the report in each format, and the failing state.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use serde::Serialize;

use super::again::Again;
use super::{html, junit, text};
use crate::api::{DiskOrSnapshot, DiskSpec, NbdAddress, Point, Source, Transport};
use crate::cli::args::CrashArgs;
use crate::cli::create::{Disks, create_each};
use crate::cli::output::{print_json, print_lines, warn};
use crate::cli::save::save;
use crate::crash::{CrashSpec, Report};
use crate::image::Output;

#[derive(Serialize)]
struct Kept {
    name: String,
    device: String,
}

#[derive(Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    report: &'a Report,
    kept: Option<&'a Kept>,
    /// With several disks.
    also_kept: &'a [Kept],
}

pub struct Outputs<'a> {
    arguments: &'a CrashArgs,
    junit: Option<File>,
    html: Option<File>,
}

/// A clone of `source`, reached as the disk of `model` is.
pub fn clone_spec(model: &DiskSpec, source: &str, suffix: &str) -> DiskSpec {
    let mut transport = model.transport.clone();
    match &mut transport {
        Transport::NbdListener(NbdAddress::Unix(path)) => {
            path.as_mut_os_string().push(format!(".{suffix}"))
        }
        Transport::NbdListener(NbdAddress::Tcp(address)) => address.set_port(0),
        _ => {}
    }
    DiskSpec {
        name: format!("{source}-{suffix}"),
        source: Source::Clone(DiskOrSnapshot {
            name: source.to_owned(),
            tag: None,
        }),
        transport,
        paths: 1,
        ..DiskSpec::default()
    }
}

/// The second disk's image is `2-FILE`, which keeps the ending that names its format.
fn image_of(file: &Path, index: usize) -> PathBuf {
    let mut name = std::ffi::OsString::from(if index > 0 {
        format!("{}-", index + 1)
    } else {
        String::new()
    });
    name.push(file.file_name().unwrap_or_default());
    file.with_file_name(name)
}

impl<'a> Outputs<'a> {
    /// A file that cannot be written is better refused before the test than after it.
    pub fn open(arguments: &'a CrashArgs) -> Result<Self> {
        if let Some(path) = &arguments.save {
            Output::new(path, None)?;
        }
        let create =
            |path: &PathBuf| File::create(path).with_context(|| format!("cannot write {path:?}"));
        Ok(Outputs {
            arguments,
            junit: arguments.junit.as_ref().map(create).transpose()?,
            html: arguments.html.as_ref().map(create).transpose()?,
        })
    }

    /// As the crash left them, before any recovery.
    fn preserve(
        &self,
        model: &DiskSpec,
        spec: &CrashSpec,
        state: &[(String, Point)],
        kept: &mut Vec<Kept>,
    ) -> Result<()> {
        for (index, ((log, point), disk)) in state.iter().zip(&spec.disks).enumerate() {
            let clone = |suffix: &str| DiskSpec {
                name: format!("{}-{suffix}", disk.name),
                point: Some(point.clone()),
                ..clone_spec(
                    model,
                    log,
                    &if index > 0 {
                        format!("{suffix}{}", index + 1)
                    } else {
                        suffix.to_owned()
                    },
                )
            };
            if let Some(file) = &self.arguments.save {
                let image = DiskSpec {
                    paths: 0,
                    owned: true,
                    ..clone("saved")
                };
                create_each(&image, 1, &mut Disks::default())?;
                save(
                    DiskOrSnapshot {
                        name: image.name,
                        tag: None,
                    },
                    &image_of(file, index),
                    None,
                )?;
            }
            if self.arguments.keep {
                let (clone, mut made) = (clone("failed"), Disks::default());
                create_each(&clone, 1, &mut made)?;
                kept.push(Kept {
                    name: clone.name,
                    device: made.paths.concat(),
                });
            }
        }
        Ok(())
    }

    /// The verdict stands whatever becomes of these.
    pub fn deliver(self, model: &DiskSpec, spec: &CrashSpec, mut report: Report) -> ExitCode {
        let recording = spec.save_recording.as_ref().or(spec.recording.as_ref());
        let again = Again::new(std::env::args_os(), recording.map(PathBuf::as_path));
        for failure in &mut report.failures {
            failure.command = again.command_for(failure, report.has_unsaved_runs);
        }
        let mut kept = Vec::new();
        let preserved = self.preserve(model, spec, &report.smallest, &mut kept);
        let write = |file: Option<File>, render: fn(&Report) -> Result<String>| {
            file.map_or(Ok(()), |mut file| {
                Ok(file.write_all(render(&report)?.as_bytes())?)
            })
        };
        let written = [
            write(self.junit, junit::render),
            write(self.html, html::render),
        ];
        let printed = if self.arguments.json {
            let (kept, also_kept) = (kept.first(), kept.get(1..).unwrap_or_default());
            print_json(&Json {
                report: &report,
                kept,
                also_kept,
            })
        } else {
            let kept = kept.iter().map(|Kept { name, device }| {
                format!("kept {name} as {device}; remove it with 'tcmu-mem delete --force {name}'")
            });
            print_lines(
                text::causes(&report)
                    .into_iter()
                    .chain(kept)
                    .chain(text::summary(&report)),
            )
        };
        for error in [preserved, printed]
            .into_iter()
            .chain(written)
            .filter_map(Result::err)
        {
            warn(&format!("{error:#}"));
        }
        u8::from(!report.failures.is_empty()).into()
    }
}
