//! Checking states, a job on each clone, until enough have been or none is left.

use std::collections::HashSet;

use anyhow::Result;
use parking_lot::Mutex;

use super::bench::{Bench, Finding};
use super::states::marks_before;
use crate::api::{Log, Point};
use crate::cli::output::{counter_bar, warn};

#[derive(Default)]
pub struct Searched {
    /// None is a pass.
    pub checked: Vec<(Point, Option<Finding>)>,
    pub duplicates: u64,
}

struct Progress<I> {
    points: I,
    /// The digest of each state's bytes, with the number of its marks.
    seen: HashSet<(String, usize)>,
    /// Until the end each has its place among the points.
    checked: Vec<(u64, Point, Option<Finding>)>,
    duplicates: u64,
    has_failed: bool,
}

pub fn search(
    source: &str,
    log: &Log,
    benches: &[Bench],
    points: impl Iterator<Item = Point> + Send,
    most: u64,
) -> Result<Searched> {
    let progress = Mutex::new(Progress {
        points: (0..).zip(points),
        seen: HashSet::new(),
        checked: Vec::new(),
        duplicates: 0,
        has_failed: false,
    });
    let bar = counter_bar("checking states", most);
    let job = |bench: &Bench| -> Result<()> {
        bench.enter()?;
        loop {
            // States are loaded in turn, so that which are checked does not depend on the jobs' pace.
            let mut shared = progress.lock();
            let goes_on = !shared.has_failed && (shared.seen.len() as u64) < most;
            let Some((place, point)) = goes_on.then(|| shared.points.next()).flatten() else {
                return Ok(());
            };
            let marks = marks_before(log, point.at);
            if !shared
                .seen
                .insert((bench.load(source, &point)?, marks.len()))
            {
                shared.duplicates += 1;
                continue;
            }
            drop(shared);
            let finding = bench.check(&marks)?;
            progress.lock().checked.push((place, point, finding));
            bar.inc(1);
        }
    };
    let outcome = std::thread::scope(|scope| {
        let run = |bench| {
            let (job, progress) = (&job, &progress);
            scope.spawn(move || job(bench).inspect_err(|_| progress.lock().has_failed = true))
        };
        let jobs: Vec<_> = benches.iter().map(run).collect();
        jobs.into_iter().try_for_each(|job| {
            job.join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    });
    let Progress {
        mut checked,
        duplicates,
        ..
    } = progress.into_inner();
    match outcome {
        // A failure that has been found stands.
        Err(error) if checked.iter().any(|(.., finding)| finding.is_some()) => {
            warn(&format!("the test has ended early: {error:#}"))
        }
        outcome => outcome?,
    }
    checked.sort_by_key(|(place, ..)| *place);
    let checked = checked
        .into_iter()
        .map(|(_, point, finding)| (point, finding))
        .collect();
    Ok(Searched {
        checked,
        duplicates,
    })
}
