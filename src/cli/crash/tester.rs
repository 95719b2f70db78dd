//! The test itself, in a process of its own whose disks are ready.

use std::fs::{DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::bench::{Bench, Finding};
use super::report::{Failure, Kept, Report};
use super::search::{Searched, search};
use super::states::{States, impossible_loss, marks_before};
use super::{explain, record, shrink};
use crate::api::{DiskOrSnapshot, DiskSpec, Log, NbdAddress, Point, Source, Transport};
use crate::cli::args::CrashArgs;
use crate::cli::create::{Disks, create_each};
use crate::cli::output::{print_json, print_lines, warn};
use crate::cli::save::save;
use crate::image::Output;

#[derive(Serialize, Deserialize)]
pub struct Handover {
    /// The name and the address of the recording disk, and then of each job's clone.
    pub disks: Vec<(String, String)>,
    pub scratch: PathBuf,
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

struct Test<'a> {
    arguments: &'a CrashArgs,
    source: &'a str,
    log: Log,
    benches: &'a [Bench<'a>],
}

impl Test<'_> {
    /// Also returns how many points there were to choose from.
    fn search(&self) -> Result<(Searched, u64)> {
        let Test {
            arguments,
            source,
            log,
            benches,
        } = self;
        let Some(point) = arguments.point.find(source)? else {
            let states = States::new(log, arguments.seed);
            let most = arguments.states.min(states.count());
            return Ok((
                search(source, log, benches, states.points(), most)?,
                states.count(),
            ));
        };
        ensure!(
            point.at <= log.entries.len() as u64 && impossible_loss(log, &point).is_none(),
            "no crash of this run can leave that state, so its writes differ from the earlier run's; leave --at out"
        );
        Ok((search(source, log, benches, [point].into_iter(), 1)?, 1))
    }

    fn explain(&self, mut point: Point, mut finding: Finding) -> Result<(Point, Failure)> {
        let (bench, shrinks) = (&self.benches[0], self.arguments.point.at.is_none());
        if shrinks {
            let (verdict, marks) = (finding.verdict, marks_before(&self.log, point.at));
            point = shrink::shrink(&self.log, &point, |smaller| {
                bench.load(self.source, smaller)?;
                let alike = bench
                    .check(&marks)?
                    .filter(|found| found.verdict == verdict);
                Ok(alike.map(|found| finding = found).is_some())
            })?;
        }
        let mut failure = explain::describe(&self.log, &point, finding, shrinks);
        explain::name_files(bench, self.source, &self.log, &mut failure)?;
        Ok((point, failure))
    }

    /// Also returns the smallest failing state.
    fn report(&self) -> Result<(Report, Option<Point>)> {
        let (
            Searched {
                checked,
                duplicates,
            },
            points,
        ) = self.search()?;
        let states = checked.len() as u64;
        let failed = checked
            .into_iter()
            .filter_map(|(point, finding)| Some((finding?, shrink::earliest(&self.log, &point))));
        let mut failed: Vec<_> = failed.collect();
        failed.sort_by_key(|(_, point)| (point.lost.len(), point.at));
        let (mut explained, mut others) = (Vec::<(Point, Failure)>::new(), Vec::new());
        for (finding, point) in failed {
            if explained
                .iter()
                .any(|(_, earlier)| earlier.kind == finding.verdict)
            {
                others.push(explain::describe(&self.log, &point, finding, false));
            } else {
                explained.push(self.explain(point.clone(), finding.clone()).unwrap_or_else(
                    |error| {
                        warn(&format!("cannot shrink a failure: {error:#}"));
                        let failure = explain::describe(&self.log, &point, finding, false);
                        (point, failure)
                    },
                ));
            }
        }
        explained.sort_by_key(|(point, _)| point.lost.len());
        let smallest = explained.first().map(|(point, _)| point.clone());
        let report = Report {
            states,
            left_out: points - states - duplicates,
            duplicates,
            entries: self.log.entries.len() as u64,
            seed: self.arguments.seed,
            explained: explained.len(),
            failures: explained
                .into_iter()
                .map(|(_, failure)| failure)
                .chain(others)
                .collect(),
            kept: None,
        };
        Ok((report, smallest))
    }

    /// As the crash left it, before any recovery.
    fn preserve(&self, model: &DiskSpec, point: Point, report: &mut Report) -> Result<()> {
        if let Some(file) = &self.arguments.save {
            let bench = &self.benches[0];
            bench.load(self.source, &point)?;
            save(
                DiskOrSnapshot {
                    name: bench.name.clone(),
                    tag: None,
                },
                file,
                None,
            )?;
        }
        if self.arguments.keep {
            let (mut spec, mut kept) = (clone_spec(model, self.source, "failed"), Disks::default());
            spec.point = Some(point);
            create_each(&spec, 1, &mut kept)?;
            report.kept = Some(Kept {
                name: spec.name,
                device: kept.paths.concat(),
            });
        }
        Ok(())
    }
}

pub fn test(arguments: &CrashArgs, model: &DiskSpec, handover: Handover) -> Result<ExitCode> {
    // A file that cannot be written is better refused before the test than after it.
    if let Some(path) = &arguments.save {
        Output::new(path, None)?;
    }
    let junit = arguments
        .junit
        .as_ref()
        .map(|path| File::create(path).with_context(|| format!("cannot write {path:?}")));
    let junit = junit.transpose()?;

    let mount_point = handover.scratch.join("mnt");
    // A check may run as another user.
    for folder in [&handover.scratch, &mount_point] {
        DirBuilder::new()
            .mode(0o755)
            .create(folder)
            .with_context(|| format!("cannot make {folder:?}"))?;
    }
    let bench = |(name, address): (String, String)| Bench {
        arguments,
        marks_file: handover.scratch.join(format!("{name}.marks")),
        mount_point: mount_point.clone(),
        name,
        address,
    };
    let benches: Vec<_> = handover.disks.into_iter().map(bench).collect();
    let (recorded, benches) = benches.split_first().context("there is no disk")?;
    recorded.enter()?;
    let test = Test {
        arguments,
        source: &recorded.name,
        log: record::record(recorded)?,
        benches,
    };
    let (mut report, smallest) = test.report()?;

    // The verdict stands whatever becomes of these.
    let preserved = smallest.map_or(Ok(()), |point| test.preserve(model, point, &mut report));
    let filed = junit.map_or(Ok(()), |mut file| {
        anyhow::Ok(file.write_all(report.junit()?.as_bytes())?)
    });
    let printed = if arguments.json {
        print_json(&report)
    } else {
        print_lines(report.lines())
    };
    for error in [preserved, filed, printed]
        .into_iter()
        .filter_map(Result::err)
    {
        warn(&format!("{error:#}"));
    }
    Ok(u8::from(!report.failures.is_empty()).into())
}
